"""Why an engine built a module as it did, from what its own matchers were asked and answered."""

from collections.abc import Iterable
from typing import NamedTuple

from workbench.checkpoint.parsing import Json
from workbench.intent.matching import NameList

IGNORED = "ignored"  # an ignore entry matched
UNTARGETED = "untargeted"  # no entry of the list of layers to quantize did
UNMATCHED = "unmatched"  # no ignore entry matched, and it is quantized
UNCONSULTED = "unconsulted"  # it is quantized, and the matcher that other layers go through was not asked
NO_CONFIG = "no-config"  # the model class gave it no quant config
LEFT_PLAIN = "left-plain"  # it is unquantized, though no ignore entry matched
PASSED_OVER = "passed-over"  # it is unquantized, and the matcher was not asked
NOT_KNOWN = "not-known"


class Why(NamedTuple):
    outcome: str
    matcher: str = ""  # the engine's function
    asked_as: str = ""  # the module's name, as the engine spelt it to the matcher
    entries: frozenset[str] = frozenset()  # all that the matcher held, as the engine spelt them
    entry: str = ""  # the one that matched
    method: str = ""  # the class that the engine chose; empty if it chose none

    @property
    def clause(self) -> str:
        name = f"`{self.asked_as}`" if self.asked_as else "an empty name"
        asked, count = f"its `{self.matcher}` was asked about {name}, and", len(self.entries)
        held = "the one entry" if count == 1 else f"any of the {count:,} entries"
        missed = f"{asked} did not match {held} that it holds" if count else f"{asked} holds no entries"
        kind = f"module (`{self.method}`)" if self.method else "module"
        return {
            IGNORED: f"{asked} matched `{self.entry}`" if self.entry else f"{asked} answered that it is ignored",
            UNTARGETED: f"{asked} found it among none of the layers to quantize",
            UNMATCHED: missed,
            UNCONSULTED: f"it chose `{self.method}` without asking `{self.matcher}` about it",
            NO_CONFIG: "its model class builds this module with no quantization config",
            LEFT_PLAIN: f"it leaves this {kind} unquantized, though {missed}",
            PASSED_OVER: f"it leaves this module unquantized without asking `{self.matcher}` about it",
            NOT_KNOWN: "the reason is not known, since the probe saw none of this release's matchers decide it",
        }[self.outcome]


class Matching:
    """The record that `worker/matchers.py` and `worker/ignore_lists.py` make."""

    def __init__(self, answer: Json) -> None:
        self._record, self._keys = answer["matching"], answer["ignore_lists"]
        self._lists = [frozenset(entries) for entries in self._record["lists"]]
        self._without_config = set(self._record["without_config"])
        ignoring = [call for calls in self._record["calls"].values() for call in calls if call[1]]
        self._matcher = ignoring[0][0] if ignoring else ""
        self._held = frozenset[str]().union(*(self._lists[at] for at in {call[3] for call in ignoring}))

    def why(self, path: str, quantized: bool, layer_class: str = "") -> Why:
        """`layer_class` is for an engine that quantizes a layer by replacing it, and has no `get_quant_method`."""
        method = layer_class or self._record["chosen"].get(path, "")
        calls = {
            (ignores, matched): Why("", matcher, name, self._lists[held], entry, method)
            for matcher, ignores, name, held, matched, entry in self._record["calls"].get(path, ())
        }
        is_asked = path in self._record["chosen"]
        if quantized:
            if call := calls.get((True, False)):
                return call._replace(outcome=UNMATCHED)
            if is_asked and self._matcher and (True, True) not in calls:
                return Why(UNCONSULTED, self._matcher, method=method)
        elif call := calls.get((True, True)):
            return call._replace(outcome=IGNORED)
        elif call := calls.get((False, False)):
            return call._replace(outcome=UNTARGETED)
        elif path in self._without_config and not layer_class:
            return Why(NO_CONFIG)
        elif call := calls.get((True, False)):
            return call._replace(outcome=LEFT_PLAIN)
        elif is_asked and self._matcher:
            return Why(PASSED_OVER, self._matcher, method=method)
        return Why(NOT_KNOWN, method=method)

    def ignore_key(self, lists: Iterable[NameList]) -> str:
        """The list that it reads, which may have no entries. Empty if there is none, or that is not known."""
        held = (names.key for names in lists if self._held.issuperset(names.entries))
        return next(iter((*self._keys["read"], *self._keys["hidden_by"].values(), *held)), "")

    def unread_lists(self, lists: Iterable[NameList]) -> dict[str, str]:
        read, hidden_by = self._keys["read"], self._keys["hidden_by"]
        is_known = bool(read or hidden_by or (self._matcher and not self._held))
        unread = (names for names in lists if names.key not in read and not self._held.issuperset(names.entries))
        return {names.key: hidden_by.get(names.key, "") for names in unread if is_known}
