"""Rollouts made by transformers, with none of our code: it decodes with a KV cache, and hooks round as FP8 does."""

import copy
import json

import torch

from workbench.resources import shipped


def texts():
    return [json.loads(line)["text"] for line in (shipped("data") / "prompts.jsonl").read_text("utf-8").splitlines()]


def prompts(tokenizer, count=16):
    """From the middle of texts that the demo knows by heart, so that it is unsure of what follows."""
    return [tokenizer.encode(text)[9 + at % 5 :][:8] for at, text in enumerate(texts()[:count])]


def trained(model, tokenizer, rate=1e-4, steps=3):
    """A copy, a few steps on."""
    model = copy.deepcopy(model).float()
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for step in range(steps):
        ids = torch.tensor([tokenizer.encode(text)[::-1][:24] for text in texts()[4 * step : 4 * step + 4]])
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.bfloat16()


def by_row(x, largest=448):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / largest
    return ((x.float() / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


@torch.no_grad()
def as_engine(model, inputs=True, largest=448):
    """A copy in FP8, with a scale for each output channel and each token."""
    model = copy.deepcopy(model)
    for name, weight in model.model.layers.named_parameters():
        if "_proj" in name:
            weight.copy_(by_row(weight, largest))
    for name, module in model.model.layers.named_modules() if inputs else ():
        if name.endswith(("_proj", ".experts")):
            module.register_forward_pre_hook(lambda _, args: (by_row(args[0]), *args[1:]))
        if name.endswith(".experts"):
            module._apply_gate = lambda both, apply=module._apply_gate: by_row(apply(both))
    return model


@torch.no_grad()
def sampled(model, prompts, length=40, seed=0, temperature=1.0, top_p=1.0, raw=False):
    """Rows with `routed_experts`, as vLLM gives them."""
    draw, ids, cache, logprobs = torch.Generator().manual_seed(seed), torch.tensor(prompts), None, []
    routing = [[] for _ in model.model.layers]
    hooks = [
        layer.mlp.experts.register_forward_pre_hook(lambda _, args, own=own: own.append(args[1].view(len(ids), -1, 2)))
        for layer, own in zip(model.model.layers, routing, strict=True)
    ]
    for _ in range(length):
        output = model(input_ids=ids if cache is None else ids[:, -1:], past_key_values=cache, use_cache=True)
        cache, logits = output.past_key_values, output.logits[:, -1].float()
        scaled, order = (logits / temperature).sort(descending=True)
        before = scaled.softmax(-1).cumsum(-1) - scaled.softmax(-1)
        scaled = torch.empty_like(scaled).scatter_(1, order, scaled.masked_fill(before >= top_p + 1e-6, -torch.inf))
        ids = torch.cat([ids, chosen := torch.multinomial(scaled.softmax(-1), 1, generator=draw)], 1)
        logprobs.append((logits if raw else scaled).log_softmax(-1).gather(1, chosen))
    for hook in hooks:
        hook.remove()
    experts = torch.stack([torch.cat(own, 1) for own in routing], 2)
    columns = prompts, ids[:, -length:].tolist(), torch.cat(logprobs, 1).tolist(), experts.tolist()
    names = "prompt_token_ids", "response_token_ids", "rollout_logprobs", "routed_experts"
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


@torch.no_grad()
def scored(model, rows, temperature=1.0):
    """With the trainer's log-probabilities."""
    made = []
    for row in rows:
        ids, length = torch.tensor(row["prompt_token_ids"] + row["response_token_ids"]), len(row["response_token_ids"])
        logits = model(input_ids=ids[None]).logits[0, -length - 1 : -1].float() / temperature
        made.append(row | {"trainer_logprobs": logits.log_softmax(-1).gather(1, ids[-length:, None])[:, 0].tolist()})
    return made


def without(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def causes(result):
    return [found.details.get("cause", found.code) for found in result.findings if found.severity != "info"]
