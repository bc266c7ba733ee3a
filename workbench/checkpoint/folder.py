"""Decides which files make up a checkpoint, for a folder and a hub repository alike."""

import os
import re
from collections.abc import Collection, Mapping
from itertools import filterfalse
from pathlib import Path, PurePosixPath

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import read_config, read_header, read_json
from workbench.checkpoint.tensors import Stored
from workbench.errors import WorkbenchError

CONFIG = "config.json"
SIDE_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
MAX_LAYERS = 2_000
MAX_EXPERTS = 20_000
_STRAY = re.compile(r"consolidated|adapter|optimizer|\.")


def open_folder(folder: Path, name: str | None = None) -> Checkpoint:
    name = name or str(folder)
    files = {path.name for path in folder.iterdir()}
    if CONFIG not in files and (inner := sorted([*folder.glob(f"*/{CONFIG}"), *folder.glob(f"snapshots/*/{CONFIG}")])):
        raise WorkbenchError(f"{name} has no {CONFIG}. Did you mean {inner[0].parent}?")
    index = read_index(folder)
    files |= {shard for shard in set(index.values()) if (folder / shard).exists()}
    shards = choose_shards(name, files, index)
    return assemble(name, folder, files, index, {shard: read_header(folder / shard) for shard in shards})


def read_index(folder: Path) -> dict[str, str]:
    path = folder / INDEX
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
    present = sorted(file for file in files if file.endswith(".safetensors") and "/" not in file)
    if "model.safetensors" in present:
        return ["model.safetensors"]
    if shards := [file for file in present if not _STRAY.match(file)]:
        return [file for file in shards if file.startswith("model")] or shards
    if index:
        raise WorkbenchError(f"{name}: the shards that {INDEX} lists are all missing, {min(index.values())} first.")
    if "consolidated.safetensors" in present:
        return ["consolidated.safetensors"]
    for endings, advice in (
        ((".bin", ".pt", ".pth"), "Pickled weights are never loaded: convert them to safetensors."),
        ((".gguf",), "GGUF is not supported: use the safetensors checkpoint."),
        ((".safetensors",), "An adapter is not a whole model: merge it first."),
    ):
        if found := sorted(file for file in files if file.endswith(endings)):
            raise WorkbenchError(f"{name} has {found[0]} but no safetensors model. {advice}")
    raise WorkbenchError(f"{name} has no .safetensors files.")


def assemble(
    name: str, folder: Path, files: Collection[str], index: Mapping[str, str], headers: Mapping[str, dict[str, Stored]]
) -> Checkpoint:
    """`folder` holds the configs, `files` names all that the checkpoint has, and `headers` are the chosen shards'."""
    if CONFIG not in files:
        raise WorkbenchError(f"{name} has no {CONFIG}.")
    config = read_config(folder / CONFIG)
    side_config = read_config(folder / SIDE_CONFIG) if SIDE_CONFIG in files else None
    tensors = _joined(name, headers)

    notes = []
    if index and min(headers) not in index.values():
        notes.append(f"{INDEX} is stale: it names none of the files present, so it was set aside.")
        index = {}
    if strays := sorted(f for f in files if f.endswith(".safetensors") and f not in headers and "/" not in f):
        more = f" and {len(strays) - 3} more" if len(strays) > 3 else ""
        notes.append(f"Not read, as no part of the model's shards: {', '.join(strays[:3])}{more}.")
    absent = {tensor: index[tensor] for tensor in filterfalse(tensors.__contains__, index)}
    checkpoint = Checkpoint(name, config, tensors, side_config, folder, absent, tuple(notes))
    if checkpoint.layer_count > MAX_LAYERS or checkpoint.expert_count > MAX_EXPERTS:
        raise WorkbenchError(f"{folder / CONFIG} is past the limit of {MAX_LAYERS} layers or {MAX_EXPERTS} experts.")
    return checkpoint


def _joined(name: str, headers: Mapping[str, dict[str, Stored]]) -> dict[str, Stored]:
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
