"""Where a run may write its JSON, report and summary: never over anything that it reads or exports."""

import os
from collections.abc import Iterable
from pathlib import Path

from workbench.checkpoint.folder import CONFIG, INDEX, SIDE_CONFIG
from workbench.checkpoint.sources import folder_of
from workbench.errors import WorkbenchError
from workbench.fixes.plan import PLAN_FILE
from workbench.paths import check_writable, is_stream, real_path


def check_outputs(outputs: list[Path], sources: Iterable[str], inputs: Iterable[Path], export: Path | None) -> None:
    """`sources` name the run's checkpoints, `inputs` are its other files and folders, and `export` is `--out`."""
    folders = [folder for source in sources if (folder := folder_of(source))]
    read = [*folders, *inputs]
    for number, output in enumerate(outputs):
        if is_stream(output):
            continue
        path = real_path(output)
        if path.is_dir() or (export and real_path(export).is_relative_to(path)):
            raise WorkbenchError(f"{output} cannot be written: it is a folder.")
        check_writable(output)
        if path in map(real_path, outputs[:number]):
            raise WorkbenchError(f"{output} is given for two outputs.")
        for place in read:
            if _holds(place, output):
                raise WorkbenchError(f"{output} is part of {place}, which this run reads and never changes.")
        if export and path.is_relative_to(real_path(export)):
            name = path.relative_to(real_path(export))
            copied = any((folder / name).exists() for folder in folders)
            if copied or name.suffix == ".safetensors" or str(name) in (CONFIG, SIDE_CONFIG, INDEX, PLAN_FILE):
                raise WorkbenchError(f"{output} would be part of the checkpoint that is written to {export}.")


def _holds(place: Path, output: Path) -> bool:
    """By its name, or as the same file under a link."""
    if any(
        path.is_relative_to(real_path(place)) for path in (real_path(output), real_path(output.parent) / output.name)
    ):
        return True
    files = (Path(folder, name) for folder, _, names in os.walk(place) for name in names) if place.is_dir() else [place]
    return output.exists() and any(file.exists() and file.samefile(output) for file in files)
