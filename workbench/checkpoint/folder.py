"""Decides which files make up a checkpoint, for a folder and a hub repository alike."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import read_config, read_header, read_json
from workbench.checkpoint.tensors import LazyTensor, Stored
from workbench.errors import WorkbenchError

CONFIG = "config.json"
SIDE_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
MAX_LAYERS = 2_000
MAX_EXPERTS = 20_000
_STRAY = re.compile(r"consolidated|adapter|optimizer|\.")


def open_folder(folder: Path, name: str | None = None) -> Checkpoint:
    files = {path.name for path in folder.iterdir()}
    index = read_index(folder)
    files |= {shard for shard in set(index.values()) if (folder / shard).exists()}
    shards = choose_shards(name or str(folder), files, index)
    return assemble(name or str(folder), folder, index, shards, (read_header(folder / shard) for shard in shards))


def read_index(folder: Path) -> dict[str, str]:
    path = folder / INDEX
    if not path.exists():
        return {}
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not set(map(type, index.values())) <= {str}:
        raise WorkbenchError(f"{path}: `weight_map` must map tensor names to file names.")
    for shard in set(index.values()):
        parts = PurePosixPath(shard.replace("\\", "/"))
        if parts.is_absolute() or ".." in parts.parts or ":" in shard:
            raise WorkbenchError(f"{path} points outside the checkpoint's folder: {shard!r}.")
        if not shard.isprintable() or len(shard) > 255:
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
    name: str, folder: Path, index: Mapping[str, str], shards: list[str], headers: Iterable[dict[str, Stored]]
) -> Checkpoint:
    if not (folder / CONFIG).exists():
        raise WorkbenchError(f"{name} has no {CONFIG}.")
    config = read_config(folder / CONFIG)
    side_config = read_config(folder / SIDE_CONFIG) if (folder / SIDE_CONFIG).exists() else None
    tensors: dict[str, LazyTensor] = {}
    for shard, header in zip(shards, headers, strict=True):
        if twice := tensors.keys() & header.keys():
            first = tensors[min(twice)]
            assert isinstance(first, Stored)
            raise WorkbenchError(f"{name}: tensor {min(twice)} is in two shards, {first.shard.name} and {shard}.")
        tensors |= header
    if not tensors:
        raise WorkbenchError(f"{name}: {shards[0]} holds no tensors.")

    notes: tuple[str, ...] = ()
    if index and shards[0] not in set(index.values()):
        notes, index = (f"{INDEX} is stale: it names none of the files present, so it was set aside.",), {}
    absent = {tensor: shard for tensor, shard in index.items() if tensor not in tensors}
    checkpoint = Checkpoint(name, config, tensors, side_config, folder, absent, notes)
    if checkpoint.layer_count > MAX_LAYERS or checkpoint.expert_count > MAX_EXPERTS:
        raise WorkbenchError(f"{folder / CONFIG} is past the limit of {MAX_LAYERS} layers or {MAX_EXPERTS} experts.")
    return checkpoint
