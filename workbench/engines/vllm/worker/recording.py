"""Sends prompts through a `vllm.LLM` while its workers record. It runs in whichever Python holds that engine."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from workbench.engines.worker.exchange import Unsupported
from workbench.engines.worker.recorder import DECODED_TOKENS

from . import hooks
from .digests import digests


def record(
    llm: Any,
    prompts: list[list[int]],
    layers: list[int],
    layer_count: int,
    fused: dict[str, list[str]],
    folder: Path,
    report: Callable[[str, int, int], None],
) -> dict[str, Any]:
    """Gives the `batches` for `recorded_trace`, and the `engine`. Raises Unsupported, or whatever the engine does."""
    import vllm

    config = llm.llm_engine.vllm_config
    if (longest := max(map(len, prompts))) + DECODED_TOKENS >= (limit := config.model_config.max_model_len):
        raise Unsupported(f"a prompt has {longest:,} tokens, and its context holds {limit:,}. Lower `tokens`")
    params = vllm.SamplingParams(temperature=0, max_tokens=DECODED_TOKENS + 1, ignore_eos=True, detokenize=False)
    batches, ranks, groups = [], [], _batches(prompts)
    for number, group in enumerate(groups):
        report("Recording the engine", number, len(groups))
        (own := folder / str(number)).mkdir()
        # With a salt of its own, no prompt is answered from the prefix cache, where no hook would see it.
        asked = [{"prompt_token_ids": prompts[at], "cache_salt": f"{folder.name}-{at}"} for at in group]
        start = partial(hooks.start, folder=str(own), layers=layers, layer_count=layer_count, fused=fused)
        try:
            _require(llm.collective_rpc(start))
            answers = llm.generate(asked, params, use_tqdm=False)
        except BaseException:
            with suppress(Exception):  # a dead engine has no hooks left
                llm.collective_rpc(hooks.stop)
            raise
        ranks = [json.loads(answer) for answer in llm.collective_rpc(hooks.stop)]
        _require([rank["failure"] for rank in ranks])
        requests: list[dict[str, Any]] = [
            {"prompt": at, "ids": [*prompts[at], *answer.outputs[0].token_ids]}
            for at, answer in zip(group, answers)  # noqa: B905
        ]
        seen = {position for step in ranks[0]["positions"] for position in step}
        if group[1:] and not seen.issuperset(range(len(requests[0]["ids"]) - 1)):
            groups += [[at] for at in group]  # its positions are wrong, so only a lone request's rows can be told
            continue
        batches.append({"folder": own.name, "positions": ranks[0]["positions"], "requests": requests})
    return {"batches": batches, "engine": _described(config, ranks) | {"version": vllm.__version__}}


def weight_digests(llm: Any, fused: dict[str, Any]) -> list[dict[str, Any]]:
    return [json.loads(answer) for answer in llm.apply_model(partial(digests, fused=fused))]


def _require(failures: list[str]) -> None:
    for failure in filter(None, failures):
        raise Unsupported(f"its modules could not be recorded ({failure})")


def _batches(prompts: list[list[int]]) -> list[list[int]]:
    """The prompts' numbers. Hooks see positions and no request, so those of a batch never decode at one position."""
    batches: list[list[int]] = []
    for at in sorted(range(len(prompts)), key=lambda at: -len(prompts[at])):
        fits = (batch for batch in batches if len(prompts[batch[-1]]) - len(prompts[at]) > DECODED_TOKENS + 2)
        if batch := next(fits, None):
            batch.append(at)
        else:
            batches.append([at])
    return batches


def _described(config: Any, ranks: list[dict[str, Any]]) -> dict[str, Any]:
    model, parallel = config.model_config, config.parallel_config
    owners = {expert: rank["rank"] for rank in ranks for expert in rank["experts"]}
    overrides = model.hf_overrides or {}
    return {
        "model": str(model.model),
        "ranks": ranks[0]["ranks"],
        "pp": parallel.pipeline_parallel_size,
        "dtype": str(model.dtype).removeprefix("torch."),
        "kv_cache": next((rank["kv_cache"] for rank in ranks if rank["kv_cache"] != "auto"), "auto"),
        "quantization": model.quantization or "",
        "overrides": None if callable(overrides) else overrides,
        "kernels": {name: kernel for rank in ranks for name, kernel in rank["kernels"].items()},
        "expert_ranks": [owners[expert] for expert in sorted(owners)],
        "fused": sorted({name for rank in ranks for name in rank["fused"]}),
        "versions": ranks[0]["versions"],
    }
