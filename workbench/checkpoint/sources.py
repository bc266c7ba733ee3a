"""From what the user typed to a checkpoint."""

import os
import re
from pathlib import Path

from workbench.checkpoint.folder import CONFIG, open_folder
from workbench.checkpoint.model import Checkpoint
from workbench.errors import WorkbenchError

Source = str | os.PathLike[str] | Checkpoint

RECORDING_FORMAT = "fp8-workbench recording"
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")


def open_checkpoint(source: Source, *, values: bool = True, stream: bool = False, in_part: bool = False) -> Checkpoint:
    """Opens a folder, a file in one, or `org/model[@revision]`.

    Without `values`, the hub gives headers only. With `stream`, values are fetched when they are read, and not kept.
    `in_part` refuses a hub that can only send whole files.
    """
    if isinstance(source, Checkpoint):
        return source
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    try:
        if path.is_file() and is_marked_as_recording(path):
            raise WorkbenchError(f"{path} is a recording, which only `compare --reference` takes. Give the weights.")
        if text and path.exists():
            # Not resolved: in the hub's cache a file is a link into a folder of blobs.
            return open_folder(path if path.is_dir() else path.parent)
    except OSError as error:
        raise WorkbenchError(f"{error.filename or path}: {error.strerror}.") from None
    if isinstance(source, str) and (match := _HUB_ID.fullmatch(text)):
        from workbench.checkpoint import hub

        access = "headers" if not values else "stream" if stream else "download"
        return hub.open_hub(match[1], match[2], access, in_part)
    raise WorkbenchError(f"{text!r}: no such folder or file, and not a hub id of the form org/model.")


def is_marked_as_recording(path: Path) -> bool:
    with path.open("rb") as file:
        return f'"format":"{RECORDING_FORMAT}"'.encode() in file.read(4096)


def folder_of(source: str) -> Path | None:
    """Where a source's files are or will be: its folder, a recording, or a hub id's place in the cache."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if source and os.path.exists(path):  # noqa: PTH110 (never raises)
        return path.parent if not path.is_dir() and (path.parent / CONFIG).exists() else path
    if match := _HUB_ID.fullmatch(source):
        from workbench.checkpoint.hub import cache_folder

        return cache_folder(match[1])
    return None
