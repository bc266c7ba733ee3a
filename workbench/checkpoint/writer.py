"""Writes a checkpoint to a new folder, shard by shard. The folder appears whole or not at all."""

import json
import os
import shutil
import struct
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.checkpoint.companions import find_companions
from workbench.checkpoint.copying import bytes_on_disk, copy_sparse, hard_link, reflink
from workbench.checkpoint.fetched import make_room
from workbench.checkpoint.folder import CONFIG, INDEX, SIDE_CONFIG
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.parsing import Json
from workbench.checkpoint.ranges import RemoteShard
from workbench.checkpoint.tensors import DTYPES, LazyTensor, Shard, Stored, byte_size, total_bytes
from workbench.errors import WorkbenchError
from workbench.paths import check_writable, cleaning_up_on_termination, real_path
from workbench.progress import Progress, silent

SHARD_BYTES = 5 * 10**9
FLUSH_BYTES = 32 << 20
Tensors = dict[str, LazyTensor]
MapWork = Callable[[Callable[[list[str]], int], Iterable[list[str]]], Iterable[int]]


def check_destination(out: Path, *sources: Checkpoint | None) -> None:
    if os.path.lexists(out) or os.path.lexists(real_path(out)):
        raise WorkbenchError(f"{out} already exists. Choose a new folder; nothing is overwritten.")
    for source in sources:
        if source and source.folder and real_path(out).is_relative_to(real_path(source.folder)):
            raise WorkbenchError(f"{out} is inside the source checkpoint {source.name}. Choose a folder outside it.")
    check_writable(out)


def write_checkpoint(
    checkpoint: Checkpoint,
    out: Path,
    extra_files: Mapping[str, Json] | None = None,
    progress: Progress = silent,
    link: bool = False,
    map_work: MapWork = map,
) -> list[str]:
    """Gives notes on the source's files that were left out.

    With `link`, untouched shards are hard links, so writing to one of them would change the source.
    `map_work` may make several modules' tensors at once.
    """
    check_destination(out, checkpoint)
    target = real_path(out)
    partial, lock = (target.with_name(f".{target.name}.{suffix}") for suffix in ("partial", "lock"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock.touch()  # filelock would report an unwritable place as a lock that is taken
        with cleaning_up_on_termination(), FileLock(lock, timeout=0):
            try:
                shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed
                partial.mkdir()
                notes = _fill(checkpoint, partial, extra_files or {}, progress, link, map_work)
                check_destination(target)
                partial.rename(target)
                return notes
            finally:
                shutil.rmtree(partial, ignore_errors=True)
                lock.unlink(missing_ok=True)
    except Timeout:
        raise WorkbenchError(f"{out} is being written by another process.") from None
    except OSError as error:
        cause = f"{error.strerror or error}" + (f" ({error.filename})" if error.filename else "")
        raise WorkbenchError(f"{out} could not be written: {cause}. Nothing was kept.") from None


def _fill(
    checkpoint: Checkpoint,
    folder: Path,
    extra_files: Mapping[str, Json],
    progress: Progress,
    link: bool,
    map_work: MapWork,
) -> list[str]:
    shards = _plan_shards(checkpoint)
    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    if len(shards) == 1:
        names = ["model.safetensors"]
    written = {CONFIG, SIDE_CONFIG, INDEX, *extra_files, *checkpoint.files}
    companions, notes = find_companions(checkpoint, written, folder)
    to_write, to_copy, to_fetch = {}, {}, {}
    for name, (tensors, whole) in zip(names, shards, strict=True):
        if whole is None:
            to_write[name] = tensors
        elif isinstance(whole, RemoteShard):
            to_fetch[name] = whole
        elif not (hard_link if link else reflink)(whole, folder / name):
            to_copy[name] = whole
    for name, path in companions.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not reflink(path, folder / name):
            to_copy[name] = path
    needed = sum(map(total_bytes, to_write.values())) + sum(map(bytes_on_disk, to_copy.values()))
    needed += sum(whole.size for whole in to_fetch.values())
    if needed > (free := make_room(folder, needed)):
        problem = f"{folder.parent} has {free / 1e9:.2f} GB of free space, and {needed / 1e9:.2f} GB is needed."
        if to_copy.keys() & names:
            problem += " With --link, on the source's file system, untouched shards would take none."
        raise WorkbenchError(problem)
    writes = [_write_shard(folder / name, tensors, map_work) for name, tensors in to_write.items()]
    copies = [copy_sparse(whole, folder / name) for name, whole in to_copy.items()]
    copies += [whole.copy(folder / name) for name, whole in to_fetch.items()]
    done = flushed = 0
    for name, counts in zip([*to_write, *to_copy, *to_fetch], writes + copies, strict=True):
        with closing(counts):  # so that an interrupt stops all work
            for count in counts:
                done += count
                progress("Writing", done, needed)
                if done - flushed >= FLUSH_BYTES:
                    _start_flush(folder / name)
                    flushed = done

    weight_map = {tensor: name for name, (tensors, _) in zip(names, shards, strict=True) for tensor in tensors}
    index = {
        "metadata": {"total_size": total_bytes(checkpoint.tensors)},
        "weight_map": dict(sorted(weight_map.items())),
    }
    documents = {CONFIG: checkpoint.config, SIDE_CONFIG: checkpoint.side_config, INDEX: index, **extra_files}
    for name, content in checkpoint.files.items():
        if content is not None:
            (folder / name).write_bytes(content)
    for name, document in documents.items():
        if document is not None:
            (folder / name).write_text(json.dumps(document, indent=2) + "\n")
    return notes


def _plan_shards(checkpoint: Checkpoint) -> list[tuple[Tensors, Path | RemoteShard | None]]:
    """Each shard's tensors, and the file that already holds exactly those, if one does."""
    by_shard: dict[Shard, Tensors] = defaultdict(dict)
    for name, tensor in checkpoint.tensors.items():
        if isinstance(tensor, Stored) and tensor.name == name:
            by_shard[tensor.shard][name] = tensor
    shards: list[tuple[Tensors, Path | RemoteShard | None]] = [
        (tensors, shard.remote if isinstance(shard.remote, RemoteShard) else shard.path)
        for shard, tensors in by_shard.items()
        if len(tensors) == shard.tensor_count and not shard.defect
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


def _write_shard(path: Path, tensors: Tensors, map_work: MapWork) -> Generator[int, None, None]:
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

    def write(names: list[str]) -> int:
        with path.open("r+b") as file:
            written = 0
            for name in names:
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                written += sum(map(file.write, tensors[name].chunks()))
        return written

    # A weight and its scales are made together.
    yield from map_work(write, [list(names) for _, names in groupby(tensors, owner_of)])
    with path.open("r+b") as whole:
        os.fsync(whole.fileno())


def _start_flush(path: Path) -> None:
    """So that the disk works meanwhile. Linux starts writing what is new, and frees the pages of what is written."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), path.open("rb") as file:  # only advice: `fsync` reports a failed write
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
