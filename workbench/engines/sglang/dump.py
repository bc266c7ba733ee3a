"""What SGLang's own dumper wrote, as a `Trace`. It needs no SGLang, and a layer's files are read when it is judged."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from workbench.checkpoint.model import Checkpoint
from workbench.engines.deployment import Deployment
from workbench.engines.overrides import overridden
from workbench.engines.sglang import PACKAGE
from workbench.engines.sglang.dump_experts import fused_tensors, settled
from workbench.engines.sglang.dump_files import AGAIN, File, Listing, list_dump, read_file, read_tensor
from workbench.engines.sglang.dump_recipe import RECIPE
from workbench.engines.sglang.dump_requests import FIELDS, Batch, computed_requests, read_batch
from workbench.engines.sglang.dump_tensors import FIRST_NORM, Calls, final_tensors, layer_tensors
from workbench.engines.sglang.launch import cache_of, launch_line, read_launch
from workbench.engines.tracing.steps import Step, gathered
from workbench.engines.tracing.trace import ByRank, Trace, TracedEngine, TracedSequence
from workbench.engines.worker.recorder import LOGITS, LOGITS_ROWS
from workbench.errors import WorkbenchError
from workbench.progress import Progress

_END = "output.next_token_logits"  # the model's own output, with which a pass ends
_SPLITS = {"pp_size": "pipeline", "attn_dp_size": "attention data", "attn_cp_size": "context", "moe_dp_size": "data"}
# With these the rows or the experts' numbers are not the checkpoint's, or more than its weights is applied.
_UNREADABLE = re.compile(r"speculative|eplb|expert-location|redundant-experts|two-batch-overlap|lora|input-scattered")
_IN_THE_DUMP = re.compile(r"--(?:device|ep-size) ")  # it shows their effect


class _Ranks(NamedTuple):
    size: int
    expert_ranks: int
    model: str


@dataclass(frozen=True)
class _Pass:
    batch: Batch
    files: list[dict[int | None, list[File]]]  # by rank and layer

    def calls(self, layer: int | None) -> list[Calls]:
        return [Calls(own.get(layer, []), len(self.batch.ids)) for own in self.files]

    def read(self, model: Checkpoint, layer: int | None) -> ByRank:
        ranks = self.calls(layer)
        own = [final_tensors(calls) if layer is None else layer_tensors(calls, model, len(ranks)) for calls in ranks]
        shared = {name: [one[name] for one in own] for name in own[0] if all(name in one for one in own)}
        alike = {name: every for name, every in shared.items() if len({one.shape for one in every}) == 1}
        return alike | (self._logits(ranks[0]) if layer is None else {})

    def _logits(self, calls: Calls) -> ByRank:
        """They are of each request's last row."""
        logits, rows = read_tensor(calls.by_name[_END]), [rows[-1] for _, rows in self.batch.requests]
        fits = logits is not None and logits.ndim == 2 and len(logits) == len(rows)
        return {LOGITS: [logits], LOGITS_ROWS: [torch.tensor(rows)]} if fits else {}  # type: ignore[list-item]


def read_dump(folder: Path, checkpoint: Checkpoint, line: str | None, progress: Progress) -> Trace | None:
    if (listing := list_dump(folder, progress)) is None:
        return None
    folder, ranks = listing.folder, _ranks(listing)
    deployment = _deployment(line, ranks, folder)
    model = overridden(checkpoint, deployment.overrides, merges_rope=True).checkpoint
    passes = list(_passes(listing, ranks.size))
    requests, cached = computed_requests([one.batch for one in passes], folder)
    if not requests:
        raise WorkbenchError(f"No request in {folder} is there from its first token, as after a cache hit. {RECIPE}")
    first = passes[requests[0].places[0][0]]
    layers = sorted({layer for one in passes for layer in _recorded_layers(one)})
    if not layers:
        raise WorkbenchError(f"{folder} has no layer's tensors. {RECIPE}")

    unchecked = [(f"the effect of `{flag}`", "it is not followed") for flag in deployment.unfollowed]
    if cached:
        why = "their first tokens are not in the dump (`--disable-radix-cache`)"
        unchecked.append((f"{cached:,} of the requests", why))
    if listing.missing:
        unchecked.append((f"{listing.missing:,} of the dump's files", "SGLang numbered them, and they are not there"))
    calls = [first.calls(layer)[0] for layer in layers]
    fused = {name for own in calls for name in fused_tensors(own, model)}
    fused |= {"self_attn.kv_b_proj.output"} if model.size("kv_lora_rank") else set()
    hidden, experts = calls[0].input(FIRST_NORM), model.expert_count
    engine = TracedEngine(
        PACKAGE.name,
        "(version not recorded)",
        ranks.model,
        ranks.size,
        dtype=str(torch.bfloat16 if hidden is None else hidden.dtype).removeprefix("torch."),
        kv_cache=cache_of(deployment, model),
        quantization=deployment.quantization,
        overrides=deployment.overrides,
        launch=launch_line(deployment, "MODEL") if line else "",
        expert_ranks=[at * ranks.size // experts for at in range(experts)] if deployment.expert_parallel else [],
        fused=sorted(fused),
        unchecked=unchecked,
        compiles=True,
        assumes_defaults=not line,
    )
    steps = [Step(one.batch.positions, partial(one.read, model)) for one in passes]
    places = [place for request in requests for place in request.places]

    def read(layer: int | None) -> ByRank:
        return settled(gathered(steps, places, layer), model, engine.fused)

    return Trace(str(folder), engine, [TracedSequence(one.ids, one.prefilled) for one in requests], layers, read)


def _ranks(listing: Listing) -> _Ranks:
    file = next(iter(next(iter(listing.steps.values())).values()))[0]
    meta = read_file(file)[1]
    sizes, count = meta.get("sglang_parallel_info"), meta.get("world_size")
    if not isinstance(sizes, dict) or type(count) is not int or type(sizes.get("moe_ep_size", 1)) is not int:
        raise WorkbenchError(
            f"{file.path} does not say how SGLang split the model, so it is not from an SGLang server."
        )
    for key, kind in _SPLITS.items():
        if sizes.get(key, 1) != 1:
            raise WorkbenchError(f"{listing.folder} was recorded with {kind} parallelism. Record it again without.")
    present = {rank for step in listing.steps.values() for rank in step}
    if present != set(range(min(count, len(present) + 1))):
        raise WorkbenchError(
            f"{listing.folder} is cut short: it has the files of {len(present)} of SGLang's {count} ranks. "
            "Copy each node's files into the one folder."
        )
    return _Ranks(count, sizes.get("moe_ep_size", 1), str(meta.get("tokenizer_path", "")))


def _deployment(line: str | None, ranks: _Ranks, folder: Path) -> Deployment:
    """A dump has only the parallel sizes. The rest is from the launch line, or SGLang's defaults."""
    if not line:
        return Deployment(PACKAGE.name, None, tp=ranks.size, expert_parallel=ranks.expert_ranks == ranks.size > 1)
    if (fields := read_launch(line)) is None:
        raise WorkbenchError(f"{folder} is SGLang's dump, and --launch does not start SGLang.")
    given = Deployment(PACKAGE.name, None, **fields)
    if (given.tp, given.expert_parallel) != (ranks.size, ranks.expert_ranks == ranks.size > 1):
        sizes = f"--tp-size {ranks.size} --ep-size {ranks.expert_ranks}"
        raise WorkbenchError(f"{folder} was recorded with `{sizes}`, and --launch has other sizes.")
    scattered = (
        [f"--moe-a2a-backend {name}"] if (name := dict(given.flags).get("moe-a2a-backend", "none")) != "none" else []
    )
    if flags := [*filter(_UNREADABLE.search, given.unfollowed), *scattered]:
        raise WorkbenchError(f"A dump that was recorded with `{flags[0]}` cannot be read. Record it again without.")
    return replace(given, unfollowed=tuple(flag for flag in given.unfollowed if not _IN_THE_DUMP.match(flag)))


def _passes(listing: Listing, ranks: int) -> Iterator[_Pass]:
    folder, steps = listing.folder, listing.steps
    names = {file.name for step in steps.values() for files in step.values() for file in files}
    if not any(".inputs." in name for name in names) or not names >= {*FIELDS}:
        what = "modules' tensors" if names >= {*FIELDS} else "`input_ids`, `positions` or lengths of the requests"
        raise WorkbenchError(f"{folder} has no {what}. {RECIPE}")
    not_eager = WorkbenchError(
        f"{folder} lacks passes that SGLang ran as CUDA graphs, where hooks do not run. {RECIPE}"
    )
    if len(steps) <= max(steps) - min(steps) and not listing.missing:
        raise not_eager
    for step, by_rank in steps.items():
        every = [_last_pass(by_rank.get(rank, [])) for rank in range(ranks)]
        for rank, files in enumerate(every):
            outside = [file.name for file in files if file.layer is None]
            if not {*outside} >= {*FIELDS} or outside.count(_END) != 1:
                raise WorkbenchError(f"{folder} is cut short: step {step} of rank {rank} is not whole. {AGAIN}")
        if all(file.layer is None for file in every[0]) and not listing.missing and len(steps) > 1:
            raise not_eager
        yield _Pass(read_batch([file for file in every[0] if file.layer is None]), list(map(_by_layer, every)))


def _last_pass(files: list[File]) -> list[File]:
    """The dummy passes with which SGLang tunes its kernels have the number of the step that follows them."""
    ends = [at + 1 for at, file in enumerate(files[:-1]) if file.name == _END]
    return files[ends[-1] if ends else 0 :]


def _by_layer(files: list[File]) -> dict[int | None, list[File]]:
    layers: dict[int | None, list[File]] = {}
    for file in files:
        layers.setdefault(file.layer, []).append(file)
    return layers


def _recorded_layers(one: _Pass) -> Iterator[int]:
    """A filter may keep only the first norm of a layer, which has the output of the layer before."""
    for layer, files in one.files[0].items():
        if layer is not None and any(f".{FIRST_NORM}." not in file.name for file in files):
            yield layer
