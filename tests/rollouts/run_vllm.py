"""Runs in the Python of vLLM's CPU back end: real engines sample rollouts, which are written as JSON Lines."""

import json
import sys
from pathlib import Path

import vllm

from benchmarks.trace import SMALL_ENGINE

folder, running = Path(sys.argv[1]), []  # an engine that is collected takes the others' process groups with it
prompts = [{"prompt_token_ids": ids} for ids in json.loads((folder / "prompts.json").read_text())]


def write(name, llm, **sampling):
    settings = vllm.SamplingParams(max_tokens=32, logprobs=0, ignore_eos=True, **sampling)
    with (folder / f"{name}.jsonl").open("w") as file:
        for answer in llm.generate(prompts, settings, use_tqdm=False):
            (made,) = answer.outputs
            row = {"prompt_token_ids": answer.prompt_token_ids, "response_token_ids": made.token_ids}
            row["rollout_logprobs"] = [each[id].logprob for id, each in zip(made.token_ids, made.logprobs, strict=True)]
            file.write(json.dumps(row) + "\n")


for name in ("stale", "skipped", "healthy"):
    options = SMALL_ENGINE | {"skip_tokenizer_init": True, "logprobs_mode": "processed_logprobs", "max_num_seqs": 12}
    running.append(vllm.LLM(str(folder / name), **options))
    write(name, running[-1])
write("temperature", running[-1], temperature=0.8)
write("truncation", running[-1], top_k=5, temperature=1.3)
