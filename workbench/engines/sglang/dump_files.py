"""The files of SGLang's dumper, by forward pass and rank. Each holds one value, and its name says which."""

import io
import pickle
import re
import warnings
import zipfile
from collections import defaultdict
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.parsing import Json, read_limited
from workbench.errors import WorkbenchError
from workbench.progress import Progress

MAX_FILES, MAX_FILE_BYTES = 2_000_000, 16 * 10**9
AGAIN = "Stop the server before you copy the folder, or record it again."
_PATTERN = "step=*___rank=*___dump_index=*.pt"
_NAME = re.compile(r"step=(\d+)___rank=(\d+)___dump_index=(\d+)___name=(?:non_intrusive__)?(.+?)(___[a-z]\w*=.*)?\.pt")
_LAYER = re.compile(r"___layer_id=(\d+)")


class File(NamedTuple):
    order: int  # of writing, on its rank
    name: str  # a module's path with `.inputs.N` or `.output`, or a field of the batch
    layer: int | None  # the one that was running
    path: Path


class Listing(NamedTuple):
    folder: Path
    steps: dict[int, dict[int, list[File]]]  # by step and rank, in the order of writing
    missing: int  # files, by the gaps in their numbers


def list_dump(folder: Path, progress: Progress) -> Listing | None:
    """Of the folder, or of the one run inside it. None if there is none."""
    runs = [one for one in (folder, *sorted(folder.glob("*/"))) if any(one.glob(_PATTERN))]
    if not runs:
        return None
    if runs[0] != folder and runs[1:]:
        raise WorkbenchError(f"{folder} holds {len(runs)} of SGLang's dumps. Give one of them, such as {runs[-1]}.")
    folder, paths = runs[0], list(islice(runs[0].glob(_PATTERN), MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise WorkbenchError(f"{folder} has more than the limit of {MAX_FILES:,} files. Record fewer tokens or layers.")
    steps: dict[int, dict[int, list[File]]] = defaultdict(lambda: defaultdict(list))
    written: dict[int, set[int]] = defaultdict(set)
    for done, path in enumerate(paths):
        progress("Listing the dump", done, len(paths))
        if not (match := _NAME.fullmatch(path.name)):
            raise WorkbenchError(f"{path} is not named as SGLang's dumper names its files.")
        if not path.is_file() or not zipfile.is_zipfile(path):
            raise _damaged(path)
        (step, rank, order), layer = map(int, match.groups()[:3]), _LAYER.search(match[5] or "")
        if order in written[rank]:
            raise WorkbenchError(f"{folder} holds the files of more than one run. Record it again, in a new folder.")
        written[rank].add(order)
        steps[step][rank].append(File(order, match[4], int(layer[1]) if layer else None, path))
    ordered = {step: {rank: sorted(files) for rank, files in steps[step].items()} for step in sorted(steps)}
    return Listing(folder, ordered, sum(max(own) - min(own) + 1 - len(own) for own in written.values()))


def read_file(file: File) -> tuple[Any, Json]:
    """Its value, and what the dumper says of the engine."""
    data = io.BytesIO(read_limited(file.path, MAX_FILE_BYTES))
    try:
        # torch does not check the checksums, and a damaged value would be blamed on the engine.
        with zipfile.ZipFile(data) as archive, warnings.catch_warnings(action="ignore"):
            if any(one.compress_type != zipfile.ZIP_STORED for one in archive.infolist()) or archive.testzip():
                raise zipfile.BadZipFile
            data.seek(0)
            stored = torch.load(data, weights_only=True, map_location="cpu")
    except pickle.UnpicklingError:
        raise WorkbenchError(
            f"{file.path} holds objects other than tensors and plain values. Loading them could run code, so it is "
            "refused. SGLang's hooks write no such file."
        ) from None
    except Exception:  # a damaged archive fails in many ways
        raise _damaged(file.path) from None
    if not isinstance(stored, dict) or "value" not in stored or not isinstance(stored.get("meta"), dict):
        raise WorkbenchError(f"{file.path} does not hold the `value` and `meta` that SGLang's dumper writes.")
    return stored["value"], stored["meta"]


def read_tensor(file: File) -> Tensor | None:
    """None if it holds no dense tensor with values of its own."""
    value = read_file(file)[0]
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta or value.is_nested:
        return None
    return value.detach() if value.ndim and 0 < value.nbytes <= value.untyped_storage().nbytes() else None


def _damaged(path: Path) -> WorkbenchError:
    return WorkbenchError(f"{path} is cut short or damaged. {AGAIN}")
