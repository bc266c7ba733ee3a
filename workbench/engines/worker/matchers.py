"""Records what an engine's own matchers are asked about each layer, and what they answer.

Each list is kept once, and each layer keeps one call of a kind, so the record grows with the layers and no faster.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple


class Matcher(NamedTuple):
    """A function, or a method of the quant config. One with other parameters than these is not watched."""

    function: str
    name: str  # the parameter that holds the layer's name
    entries: str  # the one that holds the list, or `parameter.attribute`
    ignores: bool = True  # otherwise its entries are the layers to quantize
    matched: Callable[[Any], bool] = bool  # from its answer
    applies: Callable[[dict[str, Any]], bool] = lambda arguments: True  # for a function with several uses


class Recorder:
    def __init__(self) -> None:
        self.lists: dict[tuple[str, ...], int] = {}
        self.calls: dict[Any, dict[bool, list[Any]]] = defaultdict(dict)  # by layer or name, then by `ignores`
        self.chosen: dict[Any, str] = {}  # the class that `get_quant_method` gave each layer
        self._layer: Any = None
        self._busy = False  # a matcher that another calls is a part of that one

    def watch(self, matchers: Sequence[Matcher], packages: tuple[str, ...], config_class: type) -> None:
        """Wherever these packages have imported them. Call it once the quant config is read."""
        modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in packages]
        for owner in (*filter(None, modules), *config_class.__mro__):
            for matcher in matchers:
                if inspect.isfunction(function := vars(owner).get(matcher.function)):
                    signature = inspect.signature(function)
                    if {matcher.name, matcher.entries.partition(".")[0]} <= signature.parameters.keys():
                        setattr(owner, matcher.function, self._watched(matcher, function, signature))

    @contextlib.contextmanager
    def asking_about(self, layer: Any) -> Iterator[None]:
        outer, self._layer = self._layer, layer
        try:
            yield
        finally:
            self._layer = outer

    def describe(self, layers: dict[str, Any]) -> dict[str, Any]:
        """`layers` are by path. `reasons.Matching` reads this."""
        return {
            "lists": list(self.lists),
            "calls": {
                path: list(calls.values())
                for path, layer in layers.items()
                if (calls := self.calls.get(layer) or self.calls.get(path))
            },
            "chosen": {path: self.chosen[layer] for path, layer in layers.items() if layer in self.chosen},
            "without_config": [
                path
                for path, layer in layers.items()
                if layer not in self.chosen and getattr(layer, "quant_config", None) is None
            ],
        }

    def _watched(self, matcher: Matcher, function: Any, signature: inspect.Signature) -> Any:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._busy:
                return function(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            if not matcher.applies(bound.arguments):
                return function(*args, **kwargs)
            self._busy = True
            try:
                answer = function(*args, **kwargs)
                self._note(_Call(matcher, function, bound), matcher.matched(answer))
                return answer
            finally:
                self._busy = False

        return watched

    def _note(self, call: _Call, matched: bool) -> None:
        matcher, name = call.matcher, call.bound.arguments[call.matcher.name] or ""
        calls = self.calls[name if self._layer is None else self._layer]
        earlier = calls.get(matcher.ignores)
        if (entries := call.entries()) is None or (earlier and (earlier[4] or not matched)):
            return
        entry = call.deciding_entry(entries) if matched and matcher.ignores else ""
        held = self.lists.setdefault(entries, len(self.lists))
        calls[matcher.ignores] = [matcher.function, matcher.ignores, name, held, matched, entry]


class _Call:
    def __init__(self, matcher: Matcher, function: Any, bound: inspect.BoundArguments) -> None:
        self.matcher, self.function, self.bound = matcher, function, bound
        parameter, _, attribute = matcher.entries.partition(".")
        self.holder = getattr(bound.arguments[parameter], "__dict__", {}) if attribute else bound.arguments
        self.key = attribute or parameter

    def entries(self) -> tuple[str, ...] | None:
        """None if they cannot be seen."""
        held = self.holder.get(self.key) or ()
        if self.key not in self.holder or not isinstance(held, Collection):
            return None
        return (held,) if isinstance(held, str) else tuple(map(str, held))

    def deciding_entry(self, entries: tuple[str, ...]) -> str:
        """A matcher does not say which entry it matched, so it is asked again with fewer."""
        if self._matches(()):
            return ""
        while len(entries) > 1:
            halves = entries[: len(entries) // 2], entries[len(entries) // 2 :]
            if (half := next(filter(self._matches, halves), None)) is None:
                break
            entries = half
        # A fused layer may need an entry for each part. Find the first of them.
        low, high = 0, len(entries)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._matches(entries[middle:]) else (low, middle)
        return entries[low] if entries else ""

    def _matches(self, entries: tuple[str, ...]) -> bool:
        held = self.holder[self.key]
        self.holder[self.key] = {entry: held[entry] for entry in entries} if isinstance(held, dict) else list(entries)
        try:
            return self.matcher.matched(self.function(*self.bound.args, **self.bound.kwargs))
        except Exception:  # as when only some parts of a fused layer are left
            return False
        finally:
            self.holder[self.key] = held
