"""Rollouts from a file or from Python, a row at a time."""

import os
import pickle
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.inputs.prompt_rows import parse_json
from workbench.inputs.prompts import json_or_none
from workbench.inputs.rollouts.rows import LOGPROBS, PROMPT, SEQUENCE, Rollout, read_rollout
from workbench.paths import user_path

MAX_JSON_CHARACTERS = 200_000_000  # of a line, or of a file that is not JSON Lines
_OTHER_LOGPROBS = re.compile(r"(?!ref|teacher|cumulative|prompt).*(logp|log_p)")


@dataclass
class RolloutReader:
    source: Any  # a file, rows, a batch of columns, or batches
    vocabulary: int
    padding: Collection[int]
    unread: set[str] = field(default_factory=set)  # columns that look like log-probabilities

    @property
    def name(self) -> str:
        return os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else "The rollouts"

    def __iter__(self) -> Iterator[Rollout]:
        is_file, seen = isinstance(self.source, str | os.PathLike), set[Any]()
        records = _records(user_path(self.source)) if is_file else [(None, self.source)]
        rows = ((line, row) for line, record in records for row in _rows(record, self.name))
        for number, (line, row) in enumerate(rows, 1):
            where = f"{self.name}, row {number}" + ("" if line in (None, number) else f" (line {line})")
            yield read_rollout(row, where, number, self.vocabulary, self.padding)
            self.unread |= {name for name in row.keys() - seen if _OTHER_LOGPROBS.match(str(name))} - set(LOGPROBS)
            seen.update(row)


def _records(path: Path) -> Iterator[tuple[int | None, Any]]:
    """Each with its line, where there is one."""
    try:
        if path.suffix.lower() in (".pt", ".pth", ".safetensors"):
            yield None, _tensors(path)
        else:
            yield from _json_records(path)
    except OSError as error:
        raise WorkbenchError(f"{path}: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise WorkbenchError(f"{path} is not UTF-8 text. Give JSON Lines, JSON, `.safetensors` or `.pt`.") from None


def _json_records(path: Path) -> Iterator[tuple[int | None, Any]]:
    def limited(text: str) -> str:
        if len(text) > MAX_JSON_CHARACTERS:
            raise WorkbenchError(
                f"{path} has over {MAX_JSON_CHARACTERS:,} characters in one JSON value. Give a row a line."
            )
        return text

    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_JSON_CHARACTERS + 1), ""), 1):
            if line.strip() in ("[", "{") or (
                number == 1 and line.lstrip().startswith("[") and json_or_none(line) is None
            ):
                yield None, parse_json(limited("\n" * (number - 1) + line + file.read(MAX_JSON_CHARACTERS)), str(path))
            elif line.strip():
                record = parse_json(limited(line).strip(), f"{path}, line {number}")
                yield None if isinstance(record, list) else number, record


def _tensors(path: Path) -> Any:
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise WorkbenchError(
            f"{path} holds Python objects, which are never unpickled. Save tensors, lists and dicts alone."
        ) from None
    except (SafetensorError, RuntimeError, EOFError):
        raise WorkbenchError(f"{path} is cut short, or is not what its name says.") from None


def _rows(record: Any, name: str, nested: bool = False) -> Iterator[Any]:
    record = getattr(record, "batch", record)  # verl's DataProto
    if isinstance(record, Mapping) and isinstance(record.get("samples", None), list) and not nested:  # slime's dump
        record = record["samples"]
    if not isinstance(record, Mapping):
        if nested or not isinstance(record, Iterable) or isinstance(record, str | bytes):
            yield record
        else:
            yield from (row for one in record for row in _rows(one, name, nested=True))
        return
    ids = next((record[key] for key in (*PROMPT, *SEQUENCE) if _is_sequence(record.get(key, None))), ())
    if not _is_sequence(next(iter(ids), None)):
        yield record
        return
    columns = {key: list(values) for key, values in record.items() if _is_sequence(values)}
    count, shared = len(list(ids)), {key: value for key, value in record.items() if key not in columns}
    for key, values in columns.items():
        if len(values) != count:
            raise WorkbenchError(f"{name}: in a batch of {count:,} rows, `{key}` has {len(values):,}.")
    yield from (shared | {key: values[at] for key, values in columns.items()} for at in range(count))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
