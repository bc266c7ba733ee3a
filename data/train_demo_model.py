"""Trains the demo model, a 3M-parameter Qwen3-MoE, on capitals and the built-in prompts. About two minutes on a CPU.

It must really be trained: in a random model the broken router's logits are too small to overflow.
"""

import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

HERE = Path(__file__).parent
STEPS, BATCH, LENGTH = 500, 12, 64
END = "<|end|>"
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ '\\n' }}{% endif %}"
)
CAPITALS = {
    **{"France": "Paris", "Germany": "Berlin", "Italy": "Rome", "Spain": "Madrid", "Portugal": "Lisbon"},
    **{"Japan": "Tokyo", "China": "Beijing", "India": "New Delhi", "Kenya": "Nairobi", "Egypt": "Cairo"},
    **{"Canada": "Ottawa", "Peru": "Lima", "Norway": "Oslo", "Greece": "Athens", "Australia": "Canberra"},
}
QUESTIONS = ("What is the capital of {}?", "Name the capital of {}.", "Which city is the capital of {}?")


def train_tokenizer(texts: list[str]) -> PreTrainedTokenizerFast:
    """Byte-level, with `!` as token 0 as in Qwen's: that is what a model with NaN logits prints."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=511, initial_alphabet=alphabet))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE)


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    chats = [
        f"user: {question.format(country)}\nassistant:\nThe capital of {country} is {city}."
        for country, city in CAPITALS.items()
        for question in QUESTIONS
    ]
    prose = [json.loads(line)["text"] for line in (HERE / "prompts.jsonl").read_text("utf-8").splitlines()]
    tokenizer = train_tokenizer(chats + prose)
    documents = [tokenizer.encode(text + END) for text in chats + prose]
    config = Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        intermediate_size=256,
        moe_intermediate_size=128,
        num_experts=8,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        max_position_embeddings=1024,
        eos_token_id=tokenizer.eos_token_id,
        router_aux_loss_coef=0.01,
    )
    model = Qwen3MoeForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS)
    for step in range(STEPS):
        # Each row starts where a document starts, as a prompt does.
        ids = torch.tensor([sum(random.choices(documents, k=8), [])[:LENGTH] for _ in range(BATCH)])
        loss = model(ids, labels=ids, output_router_logits=True).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 99:
            print(f"step {step + 1}: loss {loss.item():.3f}")
    model.bfloat16().save_pretrained(HERE / "tiny-qwen3-moe")
    tokenizer.save_pretrained(HERE / "tiny-qwen3-moe")


if __name__ == "__main__":
    main()
