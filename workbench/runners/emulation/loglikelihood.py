"""The log-likelihoods of many requests, with all of them taken through one layer before the next.

What does not fit in memory at once is cut into chunks, whose hidden states wait on disk. The layer's weights then stay
in memory from one chunk to the next, as far as they fit. Letters: R rows that predict a continuation, T its tokens.
"""

import math
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.ranges import layer_of, prefetched
from workbench.errors import WorkbenchError
from workbench.formats.weight import Weight
from workbench.inputs.requests import Answer, Requests
from workbench.inputs.tokens import Tokens
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights
from workbench.paths import cleaning_up_on_termination
from workbench.progress import Progress
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.emulation.requirements import least_memory, needed_shapes
from workbench.runners.emulation.runner import Emulation
from workbench.runners.emulation.streaming import BatchedModel, State
from workbench.runners.logits import Logits
from workbench.runners.runner import Runner, Tick, run_layers
from workbench.runners.runtime import Runtime, usable_memory

HARNESS_BYTES, REQUEST_BYTES = 250_000_000, 4_000  # lm-eval with its libraries, and its record of one request
_TEXT_BYTES = 12  # a token's id, and its text in lm-eval


class Budget(NamedTuple):
    chunks: list[list[int]]  # the numbers of their sequences, longest first
    weight_bytes: int  # that may stay in memory between chunks
    runtime: Runtime


class Scored(NamedTuple):
    answers: list[Answer]
    reads: int  # of the layers' weight that was read most often


def budget_for(requests: Requests, meta_model: MetaModel, runtime: Runtime) -> Budget:
    """A third each for a chunk, the weights that stay, and the experts at work. Raises if that is too little."""
    shapes, sequences = needed_shapes(meta_model), requests.sequences
    order = sorted(range(len(sequences)), key=lambda number: -len(sequences[number]))
    longest, on_cpu = len(sequences[order[0]]), runtime.device.type == "cpu"
    fixed = least_memory(meta_model, shapes, 0)
    per_token = least_memory(meta_model, shapes, 1) - fixed + 4 * longest  # with its row of the attention mask
    if on_cpu:
        fixed += HARNESS_BYTES + REQUEST_BYTES * len(requests.all) + _TEXT_BYTES * requests.token_count
    if (needed := fixed + 3 * longest * per_token) > runtime.memory:
        raise WorkbenchError(
            f"--tasks, with {len(requests.all):,} requests of up to {longest:,} tokens, needs about {needed / 1e9:.2f} "
            f"GB, and the budget is {runtime.memory / 1e9:.2f} GB. Raise --memory, or lower --limit or --num-fewshot."
        )
    third, left = (runtime.memory - fixed) // 3, 0
    chunks: list[list[int]] = []
    for number in order:
        if len(sequences[number]) > left:
            chunks.append([])
            left = third // per_token
        chunks[-1].append(number)
        left -= len(sequences[number])
    streams = getattr(meta_model.config, "hc_mult", 1)
    disk, folder = 2 * (1 + streams) * meta_model.embedding_shape[1] * requests.token_count, tempfile.gettempdir()
    if chunks[1:] and disk > (free := shutil.disk_usage(folder).free):
        raise WorkbenchError(
            f"--tasks needs {disk / 1e9:,.1f} GB for hidden states, and {folder} has {free / 1e9:,.1f} GB free. "
            "Set TMPDIR to a folder with room, or lower --limit."
        )
    return Budget(
        chunks, third if on_cpu else usable_memory(torch.device("cpu")) // 2, replace(runtime, memory=3 * third)
    )


def score_requests(
    weights: Weights, meta_model: MetaModel, requests: Requests, budget: Budget, progress: Progress, task: str
) -> Scored:
    with cleaning_up_on_termination(), tempfile.TemporaryDirectory() as folder:
        runner, count = _Chunked(weights, meta_model, requests, budget, Path(folder)), len(meta_model)
        with prefetched(layer_of(None, weights.checkpoint), progress):
            runner.embed(lambda: progress(task, 0, count + 1))
            for _ in run_layers([runner], range(count), progress, task, [weights.checkpoint]):
                pass
            return Scored(runner.answers(lambda: progress(task, count, count + 1)), runner.kept.most_reads)


class _KeptWeights:
    """Keeps what is read, until it is full."""

    def __init__(self, source: Weights, size: int) -> None:
        self._source, self._size, self._lock = source, size, threading.Lock()
        self._reads: Counter[Key] = Counter()
        self.clear()

    def clear(self) -> None:
        self._kept: dict[tuple[Key, Rows], Weight] = {}
        self._left = self._size

    @property
    def most_reads(self) -> int:
        return max(count for key, count in self._reads.items() if key.layer is not None)

    def read(self, key: Key, rows: Rows = None) -> Weight:
        if weight := self._kept.get((key, rows)):
            return weight
        weight = self._source.read(key, rows)
        size = sum(tensor.untyped_storage().nbytes() for tensor in weight.tensors().values())
        with self._lock:
            self._reads[key] += 1
            if size <= self._left:
                self._kept[key, rows], self._left = weight, self._left - size
        return weight


class _Chunked(Runner[None]):
    gives = ()

    def __init__(
        self, weights: Weights, meta_model: MetaModel, requests: Requests, budget: Budget, folder: Path
    ) -> None:
        self.kept = _KeptWeights(weights, budget.weight_bytes if budget.chunks[1:] else 0)
        self._weights, self._meta_model = replace(weights, read=self.kept.read), meta_model
        self._requests, self._budget, self._folder = requests, budget, folder
        self._state: State  # of the chunk that was run last

    def embed(self, tick: Tick) -> None:
        for at, model in enumerate(self._models(tick)):
            self._state = model.start(self._weights)
            self._save(at, "embedded", self._state.embedded)
            self._save(at, "hidden", (None, ()))

    def step(self, index: int, tick: Tick) -> None:
        for at, emulation in enumerate(self._emulations(tick)):
            emulation.step(index, tick)
            self._state = emulation.state
            self._save(at, "hidden", (self._state.hidden, self._state.carried))

    def answers(self, tick: Tick) -> list[Answer]:
        requests, answers = self._requests, {}
        by_sequence: list[list[int]] = [[] for _ in requests.sequences]
        for number, request in enumerate(requests.all):
            by_sequence[request.sequence].append(number)
        for chunk, emulation in zip(self._budget.chunks, self._emulations(tick), strict=True):
            positions: list[int] = []
            targets: list[int] = []
            numbers, end = [], 0
            for sequence in chunk:
                end += len(requests.sequences[sequence])
                for number in by_sequence[sequence]:
                    continuation = requests.all[number].continuation
                    numbers.append(number)
                    positions += range(end - len(continuation), end)
                    targets += continuation
            rows, row_of = torch.tensor(positions).unique(return_inverse=True)
            logprobs, greedy = _picked(emulation.logits(rows), len(rows), row_of, torch.tensor(targets), tick)
            lengths = [len(requests.all[number].continuation) for number in numbers]
            for number, own, is_top in zip(numbers, logprobs.split(lengths), greedy.split(lengths), strict=True):
                answers[number] = Answer(own.sum().item(), bool(is_top.all()))
        return [answers[number] for number in range(len(requests.all))]

    def _models(self, tick: Tick) -> Iterator[BatchedModel]:
        self.kept.clear()
        for chunk in self._budget.chunks:
            tick()
            tokens = Tokens([list(self._requests.sequences[number]) for number in chunk], None)
            yield BatchedModel.of(self._meta_model, tokens)

    def _emulations(self, tick: Tick) -> Iterator[Emulation]:
        for at, model in enumerate(self._models(tick)):
            if self._budget.chunks[1:]:
                embedded, (hidden, carried) = (
                    torch.load(self._folder / f"{at}-{name}", weights_only=True) for name in ("embedded", "hidden")
                )
                self._state = State(embedded, self._state.outer, hidden, carried)
            yield Emulation(self._weights, model, self._state, self._budget.runtime)

    def _save(self, at: int, name: str, value: object) -> None:
        if self._budget.chunks[1:]:
            try:
                torch.save(value, self._folder / f"{at}-{name}")
            except (OSError, RuntimeError):  # torch reports a failed write as either
                raise WorkbenchError(
                    f"Hidden states could not be written to {self._folder.parent}. Set TMPDIR to a folder with room."
                ) from None


def _picked(
    logits: Logits, count: int, rows: torch.Tensor, targets: torch.Tensor, tick: Tick
) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probability of each of the targets [T] in its row, and whether it is the likeliest there."""
    rows, targets = rows.to(logits.device), targets.to(logits.device)
    total, best = torch.full((2, count), -math.inf, device=logits.device)
    likeliest, picked = rows.new_zeros(count), total.new_full(targets.shape, math.nan)
    for span, ids in logits.tiles(count):
        tick()
        tile = logits.read(span, ids)
        top, column = tile.max(-1)
        total[span] = torch.logaddexp(total[span], tile.logsumexp(-1))
        likeliest[span] = torch.where(top > best[span], column + ids[0], likeliest[span])
        best[span] = torch.maximum(best[span], top)
        inside = (rows >= span.start) & (rows < span.stop) & (targets >= ids[0]) & (targets < ids[1])
        picked[inside] = tile[rows[inside] - span.start, targets[inside] - ids[0]]
    return (picked - total[rows]).cpu(), (likeliest[rows] == targets).cpu()
