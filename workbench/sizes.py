"""Sizes and layer numbers as users write them."""

import re

from workbench.errors import WorkbenchError

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}


def parse_size(size: str | int, flag: str = "--memory", whole: int | None = None) -> int:
    """With `whole`, it may also be a percentage of that."""
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT]I?|)B?|(%))\s*", str(size).upper())
    if not match or (match[3] and whole is None):
        examples = "4GB or 512MiB" if whole is None else "500MB or 2%"
        raise WorkbenchError(f"{flag} {size!r} is not a size. Write it like {examples}.")
    return int(float(match[1]) * ((whole or 0) / 100 if match[3] else _UNITS[match[2]]))


def parse_layers(text: str, count: int, flag: str = "--layers") -> set[int]:
    layers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,6})\s*(?:-\s*([0-9]{1,6})\s*)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise WorkbenchError(f"{flag} {text[:80]!r} is not a list of layers. Write it like 0-3,60.")
        if int(match[2] or match[1]) >= count:
            raise WorkbenchError(f"{flag} asks for layer {match[2] or match[1]}, and the model's are 0 to {count - 1}.")
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return layers
