"""Decides which files make up a checkpoint, for a folder and a hub repository alike.

The choice is a serving engine's: a consolidated set if there is one, else what the index lists, else every file.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path, PurePosixPath

from workbench.checkpoint.model import Checkpoint, FileDefect, stamp_of
from workbench.checkpoint.parsing import Json, read_config, read_header, read_json
from workbench.checkpoint.tensors import Stored, Traffic
from workbench.errors import WorkbenchError

CONFIG = "config.json"
SIDE_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
MAX_LAYERS = 2_000
MAX_EXPERTS = 20_000
CONSOLIDATED_INDEX = "consolidated.safetensors.index.json"
MISTRAL_CONFIG = "params.json"
TOKENIZER, TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
_NOT_THE_MODEL = re.compile(r"consolidated|adapter|optimizer")
Headers = Mapping[str, dict[str, Stored]]  # by file


def open_folder(folder: Path, name: str | None = None) -> Checkpoint:
    name = name or str(folder)
    files = {path.name for path in folder.iterdir()}
    if CONFIG not in files and (inner := sorted([*folder.glob(f"*/{CONFIG}"), *folder.glob(f"snapshots/*/{CONFIG}")])):
        raise WorkbenchError(f"{name} has no {CONFIG}. Did you mean {inner[0].parent}?")
    index = read_index(folder, files)
    files |= {shard for shard in set(index.values()) if (folder / shard).exists()}
    shards = choose_shards(name, files, index)
    stamps = {folder / file: stamp_of(folder / file) for file in (CONFIG, SIDE_CONFIG, *shards)}
    headers = {shard: read_header(folder / shard) for shard in shards}
    return replace(assemble(name, folder, files, index, headers, Traffic()), stamps=stamps)


def _consolidated(files: Collection[str]) -> list[str]:
    return sorted(file for file in files if file.startswith("consolidated") and file.endswith(".safetensors"))


def index_name(files: Collection[str]) -> str:
    # With its own config a consolidated set is in Mistral's format, whose names we do not read.
    return CONSOLIDATED_INDEX if _consolidated(files) and MISTRAL_CONFIG not in files else INDEX


def _weight_files(files: Collection[str]) -> list[str]:
    return sorted(file for file in files if file.endswith(".safetensors") and "/" not in file and file[0] != ".")


def read_index(folder: Path, files: Collection[str]) -> dict[str, str]:
    path = folder / index_name(files)
    if not os.path.lexists(path):
        return {}
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not set(map(type, index.values())) <= {str}:
        raise WorkbenchError(f"{path}: `weight_map` must map tensor names to file names.")
    for shard in set(index.values()):
        parts = PurePosixPath(shard.replace("\\", "/"))
        if parts.is_absolute() or ".." in parts.parts or ":" in shard:
            raise WorkbenchError(f"{path} points outside the checkpoint's folder: {shard!r}.")
        if not shard.isprintable() or not 0 < len(shard) < 256:
            raise WorkbenchError(f"{path}: {shard[:80]!r} is not a file name.")
    return index


def choose_shards(name: str, files: Collection[str], index: Mapping[str, str]) -> list[str]:
    if indexed := sorted(set(index.values()) & set(files)):
        return indexed
    if index_name(files) == CONSOLIDATED_INDEX:
        return _consolidated(files)
    if shards := [file for file in _weight_files(files) if not _NOT_THE_MODEL.match(file)]:
        return shards
    if index:
        raise WorkbenchError(f"{name}: the shards that {INDEX} lists are all missing, {min(index.values())} first.")
    if consolidated := _consolidated(files):
        return consolidated
    for endings, advice in (
        ((".bin", ".pt", ".pth"), "Pickled weights are never loaded: convert them to safetensors."),
        ((".gguf",), "GGUF is not supported: use the safetensors checkpoint."),
        ((".safetensors",), "An adapter is not a whole model: merge it first."),
    ):
        if found := sorted(file for file in files if file.endswith(endings)):
            raise WorkbenchError(f"{name} has {found[0]} but no safetensors model. {advice}")
    raise WorkbenchError(f"{name} has no .safetensors files.")


def assemble(
    name: str, folder: Path, files: Collection[str], index: Mapping[str, str], headers: Headers, traffic: Traffic
) -> Checkpoint:
    """`folder` holds the configs, `files` names all that the checkpoint has, and `headers` are the chosen shards'."""
    if CONFIG not in files:
        raise WorkbenchError(f"{name} has no {CONFIG}.")
    config = read_config(folder / CONFIG)
    side_config = read_config(folder / SIDE_CONFIG) if SIDE_CONFIG in files else None
    stale = bool(index) and min(headers) not in index.values()
    if stale or not index:
        index, headers = {}, _without_copies(headers)
    tensors = _joined(name, headers)

    unread = [file for file in _weight_files(files) if file not in headers]
    more = f" and {len(unread) - 3} more" if len(unread) > 3 else ""
    notes = [f"Not read, as no part of the model's shards: {', '.join(unread[:3])}{more}."] if unread else []
    shards = {file: next(iter(header.values())).shard for file, header in headers.items() if header}
    defects = list(_encoding_defects(folder, files, config))
    defects += [FileDefect("shard-layout", file, shard.defect) for file, shard in shards.items() if shard.defect]
    if stale:
        defects.append(FileDefect("stale-index", index_name(files), "it lists only shards that are not there"))
    if MISTRAL_CONFIG in files and (consolidated := _consolidated(unread)):
        defects.append(FileDefect("other-format", consolidated[0], f"it is in Mistral's format, with {MISTRAL_CONFIG}"))
    elif not index and not stale and index_name(files) == INDEX:
        defects += [FileDefect("stray-weights", file, "it is no part of the model") for file in unread]
    absent = {tensor: index[tensor] for tensor in filterfalse(tensors.__contains__, index)}
    checkpoint = Checkpoint(
        name, config, tensors, side_config, folder, absent, tuple(notes), tuple(defects), shards=tuple(headers)
    )
    if checkpoint.layer_count > MAX_LAYERS or checkpoint.expert_count > MAX_EXPERTS:
        raise WorkbenchError(f"{folder / CONFIG} is past the limit of {MAX_LAYERS} layers or {MAX_EXPERTS} experts.")
    for shard in shards.values():
        shard.traffic = traffic
        traffic.add(shard.data_start if shard.path else 0)
    return replace(checkpoint, traffic=traffic)


def _without_copies(headers: Headers) -> Headers:
    """Less the files of another save, which repeat tensors of the usually named ones."""
    usual = [shard for shard in headers if shard == "model.safetensors"] or [
        s for s in headers if s.startswith("model-")
    ]
    names = {name for shard in usual for name in headers[shard]} if len(usual) < len(headers) else set()
    return {shard: header for shard, header in headers.items() if shard in usual or names.isdisjoint(header)}


def _encoding_defects(folder: Path, files: Collection[str], config: Json) -> Iterator[FileDefect]:
    side_config = [] if "quantization_config" in config else [SIDE_CONFIG]
    for name in (CONFIG, *side_config, index_name(files), GENERATION_CONFIG, TOKENIZER_CONFIG, TOKENIZER):
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                encoding = json.detect_encoding(file.read(4))
            if encoding != "utf-8":
                detail = "it starts with a byte-order mark" if encoding == "utf-8-sig" else f"it is {encoding.upper()}"
                yield FileDefect("encoding", name, detail)


def _joined(name: str, headers: Headers) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for shard, header in headers.items():
        expected = len(tensors) + len(header)
        tensors |= header
        if len(tensors) < expected:
            other, twice = next((o, t) for o in headers if o != shard for t in header if t in headers[o])
            raise WorkbenchError(f"{name}: tensor {twice} is in two shards, {other} and {shard}.")
    if not tensors:
        raise WorkbenchError(f"{name}: {min(headers)} holds no tensors.")
    return tensors
