"""Finds which of a config's ignore lists an engine reads.

Engines rename the entries, so comparing lists would not tell. The engine's reader is given a copy of the config with a
mark in each list, and the marks are looked for in what it makes. The model is never built from that copy.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock


def lists_read(config_class: type, reader: str, read_config: Callable[[], Any], keys: Sequence[str]) -> dict[str, Any]:
    """`read_config` makes the engine call `config_class.<reader>`. `keys` are those of the lists that have entries.

    Gives the keys that it reads, and for each that it would read but for another key, that other key.
    """
    settings = _given_to(config_class, reader, read_config) if keys else {}

    def read_without(left_out: str) -> list[str]:
        marked = copy.deepcopy(settings)
        for section in _sections(marked):
            section.pop(left_out, None)
            section.update({key: [*section[key], _mark(key)] for key in keys if isinstance(section.get(key), list)})
        try:
            held = list(_strings(getattr(config_class, reader)(marked)))
        except Exception:  # it may need the key that was left out
            return []
        return [key for key in keys if any(_mark(key) in entry for entry in held)]

    read = read_without("") if settings else []
    hidden_by: dict[str, str] = {}
    if len(read) < len(keys):
        rivals = [key for part in _sections(settings) for key, value in part.items() if value in (None, [])]
        for rival in (*read, *rivals):
            hidden_by = {key: rival for key in read_without(rival) if key not in read} | hidden_by
    return {"read": read, "hidden_by": hidden_by}


def _given_to(config_class: type, reader: str, read_config: Callable[[], Any]) -> dict[str, Any]:
    """Empty if this release reads its config in another way."""
    with contextlib.suppress(Exception):
        with mock.patch.object(config_class, reader, wraps=getattr(config_class, reader)) as spy:
            read_config()
        return dict(spy.call_args.args[0])
    return {}


def _mark(key: str) -> str:
    return f"<{key}>"


def _sections(settings: dict[str, Any]) -> list[dict[str, Any]]:
    return [settings, *(value for value in settings.values() if isinstance(value, dict))]


def _strings(config: Any, depth: int = 2) -> Iterator[str]:
    """Those in its lists. A dict is passed over, since it may be the whole config as it came."""
    for value in getattr(config, "__dict__", {}).values() if depth else ():
        if isinstance(value, (list, tuple, set, frozenset)):
            yield from (entry for entry in value if isinstance(entry, str))
        else:
            yield from _strings(value, depth - 1)
