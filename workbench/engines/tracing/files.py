"""A trace as a folder of safetensors files. `docs/trace.md` describes the format."""

import json
import zlib
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save

from workbench.checkpoint.parsing import Json, read_json, read_limited
from workbench.engines.tracing.trace import ByRank, Trace, TracedEngine, TracedSequence
from workbench.engines.worker.recorder import LOGITS, LOGITS_ROWS
from workbench.errors import WorkbenchError
from workbench.paths import write_file
from workbench.progress import Progress

INDEX, DIGESTS = "trace.json", "digests.json.zlib"
FORMAT, VERSION = "fp8-workbench trace", 1
MAX_FILE_BYTES = 64 * 10**9


@dataclass(frozen=True)
class _Index:
    engine: TracedEngine
    sequences: list[TracedSequence]
    layers: list[int]
    checksums: dict[str, int]  # by file


def _file_name(layer: int | None) -> str:
    return "final.safetensors" if layer is None else f"layer-{layer}.safetensors"


def write_trace(trace: Trace, layer_count: int, folder: Path, progress: Progress) -> None:
    """The index goes last, so that a folder with one is whole."""
    layers = [*sorted({index + step for index in trace.layers for step in (0, 1)} - {layer_count}), None]
    checksums = {}

    def write(name: str, data: bytes) -> None:
        write_file(folder / name, data, replace=False)
        checksums[name] = zlib.crc32(data)

    for done, layer in enumerate(layers):
        progress("Saving the trace", done, len(layers))
        by_rank = trace.read(layer).items()
        tensors = {f"{name}/{rank}": one.contiguous().clone() for name, own in by_rank for rank, one in enumerate(own)}
        write(_file_name(layer), save(tensors))
    write(DIGESTS, zlib.compress(json.dumps(trace.digests()).encode()))
    index = asdict(_Index(trace.engine, trace.sequences, trace.layers, checksums))
    write_file(folder / INDEX, json.dumps({"format": FORMAT, "version": VERSION, **index}).encode(), replace=False)


def is_saved_trace(folder: Path) -> bool:
    """Also one that has lost its index."""
    return (folder / INDEX).exists() or (folder / _file_name(None)).exists() or any(folder.glob("layer-*.safetensors"))


def read_trace(folder: Path) -> Trace:
    path = folder / INDEX
    if not path.exists():
        raise WorkbenchError(
            f"{folder} is cut short: it has no {INDEX}, which is written last. Copy or record it again."
        )
    document = read_json(path)
    if (document.get("format"), document.get("version")) != (FORMAT, VERSION):
        raise WorkbenchError(f"{path} is not a trace of version {VERSION}. A newer fp8-workbench may read it.")
    try:
        index = TypeAdapter(_Index).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise WorkbenchError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    for name in (*map(_file_name, (*index.layers, None)), *index.checksums):
        if name not in index.checksums or Path(name).name != name or not (folder / name).exists():
            raise WorkbenchError(f"{folder} is cut short: {name} is missing. Copy or record it again.")
    if not index.sequences or not all(sequence.ids for sequence in index.sequences):
        raise WorkbenchError(f"{path} is damaged: it lists no tokens.")
    count = sum(len(sequence.ids) for sequence in index.sequences)
    return Trace(
        str(folder),
        index.engine,
        index.sequences,
        index.layers,
        partial(_read_layer, folder, index, count),
        partial(_read_digests, folder, index),
    )


def _checked(path: Path, index: _Index) -> bytes:
    data = read_limited(path, MAX_FILE_BYTES)
    if zlib.crc32(data) != index.checksums[path.name]:
        raise WorkbenchError(f"{path} is cut short or damaged: its checksum does not match. Copy or record it again.")
    return data


def _read_layer(folder: Path, index: _Index, count: int, layer: int | None) -> ByRank:
    if (path := folder / _file_name(layer)).name not in index.checksums:
        return {}
    tensors: ByRank = {}
    try:
        stored = load(_checked(path, index))
        for key in sorted(stored, key=lambda key: int(key.rpartition("/")[2])):
            tensors.setdefault(key.rpartition("/")[0], []).append(stored[key])
    except (SafetensorError, ValueError) as error:
        raise WorkbenchError(f"{path} is damaged: {error}.") from None
    rows = tensors.get(LOGITS_ROWS, [torch.zeros(0)])[0]
    for name, ranks in tensors.items():
        shape = (len(rows) if name.startswith(LOGITS) else count, *ranks[0].shape[1:2])
        fits = ranks[0].ndim == (1 if name == LOGITS_ROWS else 2) and all(one.shape == shape for one in ranks)
        if not fits or ((rows < 0) | (rows >= count)).any():
            raise WorkbenchError(f"{path} is damaged: `{name}` does not fit the {count:,} tokens of {INDEX}.")
    return tensors


def _read_digests(folder: Path, index: _Index) -> list[Json]:
    return json.loads(zlib.decompress(_checked(folder / DIGESTS, index))) if DIGESTS in index.checksums else []
