"""lm-eval builds each request, tokenizes it as its transformers back end does, and marks the answers."""

import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator_utils import get_sample_size
from lm_eval.models.huggingface import HFLM

from workbench.checkpoint.model import Checkpoint
from workbench.errors import WorkbenchError, summary
from workbench.inputs.auto_tokenizer import auto_tokenizer
from workbench.inputs.requests import Answer, Requests
from workbench.inputs.tasks.hub_only import hub_only
from workbench.inputs.tasks.lookup import find_tasks
from workbench.inputs.tokenizer import Tokenizer
from workbench.progress import Progress

METRICS = ("acc", "acc_norm")
_TOKENIZED_AT_ONCE = 256

Marks = dict[str, list[bool]]  # by metric, whether each document was answered correctly


class Group(NamedTuple):
    """One whose figure in lm-eval is the mean over all its documents."""

    name: str
    tasks: list[str]
    metrics: list[str]


@dataclass(frozen=True)
class Task:
    name: str
    shots: int
    requests: slice  # among those of all tasks
    inner: Any

    @property
    def is_limited(self) -> bool:
        return self.inner.instances[-1].doc_id + 1 < len(self.inner.task_docs)

    def marks(self, answers: Sequence[Answer]) -> Marks:
        """Of the metrics that are right or wrong for every document."""
        values: dict[str, list[Any]] = {}
        with _loading(self.name):
            for instance, answer in zip(self.inner.instances, answers[self.requests], strict=True):
                instance.resps = [tuple(answer)] * instance.repeats
            self.inner.apply_filters()
            for _, group in groupby(self.inner.instances, lambda instance: instance.doc_id):
                own = list(group)
                for name in own[0].filtered_resps:
                    scores = self.inner.process_results(own[0].doc, [one.filtered_resps[name] for one in own])
                    for metric in (metric for metric in METRICS if metric in scores):
                        values.setdefault(metric if name == "none" else f"{metric},{name}", []).append(scores[metric])
        return {metric: list(map(bool, own)) for metric, own in values.items() if all(one in (0, 1) for one in own)}


class Tasks(NamedTuple):
    tasks: list[Task]
    groups: list[Group]
    requests: Requests


class _Tokenizing(HFLM):  # type: ignore[misc]
    """It has no model, and answers each request with its ids."""

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[Any]:
        return [(context, continuation) for _, context, continuation in requests]


def load_tasks(
    words: Sequence[str],
    checkpoints: Sequence[Checkpoint],
    limit: float | None,
    shots: int | None,
    chat: bool,
    progress: Progress,
) -> Tasks:
    """The tokenizer and the longest sequence are those of the first checkpoint that has a tokenizer."""
    progress("Loading tasks", 0, 0)
    manager, specs = find_tasks(words)
    tasks = []
    with _seeded(), _quiet():
        lm = _tokenizing(checkpoints, chat)
        with _loading(", ".join(words), "its data set could not be fetched, or does not fit its YAML: "):
            loaded = manager.load(specs)
        requests = Requests(lm.max_length)
        for done, (name, inner) in enumerate(loaded["tasks"].items()):
            (tick := partial(progress, "Building requests", done, len(loaded["tasks"])))()
            with _loading(name):
                _build(inner, lm, limit, shots, chat)
            first = len(requests.all)
            for at in range(0, len(inner.instances), _TOKENIZED_AT_ONCE):
                tick()
                with _loading(name):
                    _add(requests, lm.loglikelihood(inner.instances[at : at + _TOKENIZED_AT_ONCE], disable_tqdm=True))
            tasks.append(task := Task(name, inner.config.num_fewshot, slice(first, len(requests.all)), inner))
            if not task.marks([Answer(-1.0, False)] * len(requests.all)):
                raise WorkbenchError(
                    f"The task {name} cannot be scored: it has no `acc` or `acc_norm` that is right or wrong."
                )
    return Tasks(tasks, list(map(_group, loaded["groups"].values())), requests)


def _tokenizing(checkpoints: Sequence[Checkpoint], chat: bool) -> Any:
    for checkpoint in checkpoints:
        if ours := Tokenizer.find(checkpoint):
            if chat and ours.chat_template is None:
                raise WorkbenchError(f"--apply-chat-template: {checkpoint.name} has no chat template.")
            try:
                tokenizer = auto_tokenizer(checkpoint)
            except WorkbenchError as error:
                raise WorkbenchError(f"--tasks needs the tokenizer, and {error}") from None
            tokenizer.chat_template = ours.chat_template
            config = SimpleNamespace(max_position_embeddings=checkpoint.size("max_position_embeddings") or None)
            return _Tokenizing(SimpleNamespace(device="cpu", config=config), backend="causal", tokenizer=tokenizer)
    raise WorkbenchError(f"--tasks needs a tokenizer.json, and {checkpoints[0].name} has none.")


def _build(task: Any, lm: Any, limit: float | None, shots: int | None, chat: bool) -> None:
    """As `simple_evaluate` does, where a task that states 0 shots keeps that."""
    own = task.get_config("num_fewshot")
    task.set_config(key="num_fewshot", value=(own or 0) if shots is None or own == 0 else shots)
    task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
    task.build_all_requests(
        limit=get_sample_size(task, limit),
        apply_chat_template=chat,
        fewshot_as_multiturn=chat,
        chat_template=lm.apply_chat_template if chat else None,
    )


def _add(requests: Requests, pairs: Iterable[tuple[list[int], list[int]]]) -> None:
    for context, continuation in pairs:
        if not context or not 0 < len(continuation) <= requests.window:
            raise WorkbenchError(f"a context or a choice has no tokens, or a choice has over {requests.window:,}")
        requests.add(context, continuation)


def _group(group: Any) -> Group:
    metrics = [one.metric for one in group.aggregate_metric_list or () if one.weight_by_size]
    return Group(group.name, list(dict.fromkeys(task.task_name for task in group.get_all_tasks())), metrics)


@contextmanager
def _loading(name: str, lead: str = "") -> Iterator[None]:
    try:
        with hub_only():
            yield
    except Exception as error:  # a task's templates and functions may raise anything
        why = str(error) if isinstance(error, WorkbenchError) else lead + " ".join(summary(error).split())
        raise WorkbenchError(f"The task {name} cannot be scored: {why.rstrip('.')}.") from None


@contextmanager
def _seeded() -> Iterator[None]:
    """With lm-eval's seeds, since some tasks shuffle their choices. The caller's state is put back."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def _quiet() -> Iterator[None]:
    """Less its progress bar for each task, and its warning that it was given no model's name."""
    with (
        patch("lm_eval.api.task.tqdm", lambda items, **_: items),
        patch.object(logging.getLogger(HFLM.__module__), "disabled", True),
    ):
        yield
