"""The files beside a model's shards that can change what it does, for holding two checkpoints against each other."""

import filecmp
import json
import os
import re
from contextlib import suppress
from pathlib import Path

from workbench.checkpoint.companions import find_companions
from workbench.checkpoint.folder import INDEX
from workbench.checkpoint.model import Checkpoint

_FOR_PEOPLE = re.compile(
    r"(.*/)?((licen[cs]e|notice|readme|\.git)[^/]*|recipe\.yaml|fp8-workbench-plan\.json)"
    r"|.*\.(md|pdf|html|png|jpe?g|gif|svg|webp|mp4|log)",
    re.IGNORECASE,
)


def model_files(checkpoint: Checkpoint) -> set[str]:
    """Those that an export would have, less documents."""
    names = {*find_companions(checkpoint, [INDEX], Path(os.devnull))[0], *checkpoint.files}
    return {name for name in names if checkpoint.files.get(name, b"") is not None and not _FOR_PEOPLE.fullmatch(name)}


def same_file(first: Checkpoint, second: Checkpoint, name: str) -> bool:
    """JSON is the same if it says the same."""
    if first.folder and second.folder and not name.endswith(".json") and name not in {*first.files, *second.files}:
        return filecmp.cmp(first.folder / name, second.folder / name, shallow=False)
    contents = first.read_file(name) or b"", second.read_file(name) or b""
    with suppress(ValueError, RecursionError):
        return json.loads(contents[0]) == json.loads(contents[1])
    return contents[0] == contents[1]
