"""Writes a checkpoint to a new folder, shard by shard. The folder appears whole or not at all."""

import json
import os
import shutil
import struct
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.checkpoint.folder import CONFIG, INDEX, SIDE_CONFIG
from workbench.checkpoint.model import Checkpoint, Json
from workbench.checkpoint.tensors import DTYPES, LazyTensor, Shard, Stored, byte_size, total_bytes
from workbench.errors import WorkbenchError
from workbench.progress import Progress, silent

SHARD_BYTES = 5 * 10**9
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".index.json")
Tensors = dict[str, LazyTensor]


def check_destination(out: Path, *sources: Checkpoint | None) -> None:
    if os.path.lexists(out):
        raise WorkbenchError(f"{out} already exists. Choose a new folder; nothing is overwritten.")
    for source in sources:
        if source and source.folder and out.resolve().is_relative_to(source.folder.resolve()):
            raise WorkbenchError(f"{out} is inside the source checkpoint {source.name}. Choose a folder outside it.")


def write_checkpoint(
    checkpoint: Checkpoint, out: Path, extra_files: Mapping[str, Json] | None = None, progress: Progress = silent
) -> None:
    check_destination(out, checkpoint)
    partial = out.with_name(f".{out.name}.partial")
    lock = out.with_name(f".{out.name}.lock")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            try:
                shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed
                partial.mkdir()
                _fill(checkpoint, partial, extra_files or {}, progress)
                check_destination(out)
                partial.rename(out)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
                lock.unlink(missing_ok=True)
    except Timeout:
        raise WorkbenchError(f"{out} is being written by another process.") from None
    except OSError as error:
        raise WorkbenchError(f"{out} could not be written: {error.strerror or error}. Nothing was kept.") from None


def _fill(checkpoint: Checkpoint, folder: Path, extra_files: Mapping[str, Json], progress: Progress) -> None:
    shards = _plan_shards(checkpoint)
    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    if len(shards) == 1:
        names = ["model.safetensors"]
    to_write = {
        name: tensors
        for name, (tensors, whole) in zip(names, shards, strict=True)
        if whole is None or not _link(whole, folder / name)
    }
    needed, free = sum(total_bytes(tensors) for tensors in to_write.values()), shutil.disk_usage(folder).free
    if needed > free:
        copied = any(whole and name in to_write for name, (_, whole) in zip(names, shards, strict=True))
        raise WorkbenchError(
            f"{folder.parent} has {free / 1e9:.2f} GB of free space, and {needed / 1e9:.2f} GB is needed."
            + (" On the source's file system, untouched shards would be linked and take none." if copied else "")
        )
    done = 0
    for name, tensors in to_write.items():
        _write_shard(folder / name, tensors, progress, done, needed)
        done += total_bytes(tensors)

    weight_map = {tensor: name for name, (tensors, _) in zip(names, shards, strict=True) for tensor in tensors}
    index = {
        "metadata": {"total_size": total_bytes(checkpoint.tensors)},
        "weight_map": dict(sorted(weight_map.items())),
    }
    documents = {CONFIG: checkpoint.config, SIDE_CONFIG: checkpoint.side_config, INDEX: index, **extra_files}
    if checkpoint.folder:
        _copy_companions(checkpoint.folder, folder, set(documents))
    for name, document in documents.items():
        if document is not None:
            (folder / name).write_text(json.dumps(document, indent=2) + "\n")


def _plan_shards(checkpoint: Checkpoint) -> list[tuple[Tensors, Path | None]]:
    """Each shard's tensors, and the file that already holds exactly those, if one does."""
    by_shard: dict[Shard, Tensors] = defaultdict(dict)
    for name, tensor in checkpoint.tensors.items():
        if isinstance(tensor, Stored) and tensor.name == name:
            by_shard[tensor.shard][name] = tensor
    shards: list[tuple[Tensors, Path | None]] = [
        (tensors, shard.path) for shard, tensors in by_shard.items() if len(tensors) == shard.tensor_count
    ]
    kept = {name for tensors, _ in shards for name in tensors}
    filled = SHARD_BYTES
    for name in sorted(checkpoint.tensors.keys() - kept):  # sorted, so that a scale follows its weight
        if filled >= SHARD_BYTES:
            shards.append(({}, None))
            filled = 0
        tensor = shards[-1][0][name] = checkpoint.tensors[name]
        filled += byte_size(tensor.dtype, tensor.shape)
    return shards


def _link(source: Path, target: Path) -> bool:
    """A hard link costs no space and outlives the source. It cannot cross file systems."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        return False
    return True


def _write_shard(path: Path, tensors: Tensors, progress: Progress, done: int, total: int) -> None:
    # safetensors' own writer wants every tensor in memory at once. Wide dtypes go first, which keeps all aligned.
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -DTYPES[item[1].dtype][0]):
        start, end = end, end + byte_size(tensor.dtype, tensor.shape)
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, tensor in tensors.items():
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            for chunk in tensor.chunks():
                done += file.write(chunk)
                progress("Writing", done, total)
        file.flush()
        os.fsync(file.fileno())


def _copy_companions(source: Path, target: Path, replaced: set[str]) -> None:
    """The tokenizer and other files, but no weights in other formats: those would now be stale."""
    for folder, subfolders, files in os.walk(source):
        here = Path(folder)
        subfolders[:] = [name for name in subfolders if name[0] != "." and not (here / name / CONFIG).exists()]
        for name in files:
            relative = (here / name).relative_to(source)
            if (here / name).is_file() and str(relative) not in replaced and not name.endswith(_OTHER_WEIGHTS):
                (target / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(here / name, target / relative)
