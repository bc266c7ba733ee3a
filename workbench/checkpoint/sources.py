"""From what the user typed to a checkpoint."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from workbench.checkpoint.folder import CONFIG, open_folder
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import HUB_ID
from workbench.checkpoint.ranges import Access
from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.checkpoint.in_memory import InMemory


@runtime_checkable
class HasCheckpoint(Protocol):
    """Such as a loaded model."""

    @property
    def checkpoint(self) -> Checkpoint: ...


Source = str | os.PathLike[str] | Checkpoint | HasCheckpoint  # or a transformers model

RECORDING_FORMAT = "fp8-workbench recording"


def open_checkpoint(source: Source, *, values: bool = True, access: Access = "keep", commit: str = "") -> Checkpoint:
    """Opens a folder, a file in one, or `org/model[@revision]`.

    Without `values`, the hub gives headers only. `commit` is that of an earlier opening, since a revision may move.
    """
    if not isinstance(source, str | os.PathLike):
        opened = source if isinstance(source, Checkpoint) else getattr(in_memory(source) or source, "checkpoint", None)
        if not isinstance(opened, Checkpoint):
            kinds = "a folder, a hub id, a transformers model or one from `load_model`"
            raise WorkbenchError(f"A model is {kinds}, and not a {type(source).__name__}.")
        return opened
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
    if isinstance(source, str) and (match := HUB_ID.fullmatch(text)):
        from workbench.checkpoint import hub

        return hub.open_hub(match[1], match[2], access if values else "headers", commit)
    raise WorkbenchError(f"{text!r}: no such folder or file, and not a hub id of the form org/model.")


def in_memory(source: object) -> "InMemory | None":
    """None unless it is a transformers model."""
    if "transformers" not in sys.modules or not isinstance(source, sys.modules["transformers"].PreTrainedModel):
        return None
    from workbench.checkpoint.in_memory import InMemory

    return InMemory(source)


def is_marked_as_recording(path: Path) -> bool:
    with path.open("rb") as file:
        return f'"format":"{RECORDING_FORMAT}"'.encode() in file.read(4096)


def folder_of(source: str) -> Path | None:
    """Where a source's files are or will be: its folder, a recording, or a hub id's place in the cache."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if source and os.path.exists(path):  # noqa: PTH110 (never raises)
        return path.parent if not path.is_dir() and (path.parent / CONFIG).exists() else path
    if match := HUB_ID.fullmatch(source):
        from workbench.checkpoint.hub import cache_folder

        return cache_folder(match[1])
    return None
