"""Lists of module names and patterns, matched the way each producer matches them."""

import fnmatch
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from workbench.checkpoint.modules import Module
from workbench.checkpoint.names import EXPERT_NAMES
from workbench.errors import WorkbenchError

MAX_PATTERN_LENGTH = 10_000
MAX_PATTERN_REPEATS = 100_000
MAX_PATTERNS = 5_000
# Processor time for one pattern on one name. A sound one takes microseconds.
SLOW_SECONDS = 0.0005
MATCH_SECONDS = 0.1
MAX_SLOW_MATCHES = 200
_PROJECTION = "|".join(name for names in EXPERT_NAMES.values() for name in names)
_INSIDE_EXPERTS = re.compile(rf"(?:^|\.)experts\.|^(?:\d+\.?)?(?:{_PROJECTION})?$")


def compile_pattern(entry: str, expression: str, origin: str) -> Callable[[str], bool]:
    """A test that matches from the start of a name, and refuses an invalid or runaway expression."""
    import regex  # unlike `re`, it can give up

    shown = f"{origin}: the pattern {entry[:120]!r}"
    repeats = math.prod(max(int(count[:9]), 1) for count in regex.findall(r"\{(\d+)", expression[:MAX_PATTERN_LENGTH]))
    if len(expression) > MAX_PATTERN_LENGTH or repeats > MAX_PATTERN_REPEATS:
        raise WorkbenchError(f"{shown} is past the limit of {MAX_PATTERN_LENGTH} characters or repeats too often.")
    try:
        compiled = regex.compile(expression)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise WorkbenchError(f"{shown} is not a valid regular expression: {error}.") from None

    slow_matches = 0

    def matches(name: str) -> bool:
        nonlocal slow_matches
        for seconds in (SLOW_SECONDS, MATCH_SECONDS, MATCH_SECONDS):  # one slow try may be a busy machine
            try:
                return compiled.match(name, timeout=seconds) is not None
            except TimeoutError:
                if (slow_matches := slow_matches + 1) > MAX_SLOW_MATCHES:
                    break
        raise WorkbenchError(f"{shown} runs away: it takes too long on {name}. Simplify it.")

    return matches


@dataclass(frozen=True)
class NameList:
    """An ignore or target list.

    `exact` takes whole names and `re:` patterns, as compressed-tensors does. `loose` also takes globs, a parent's
    name, a name's last parts, and the engine's name for a fused module, as other producers' lists hold them.
    """

    key: str  # where the config has it
    entries: tuple[str, ...]
    style: str = "loose"
    origin: str = "config.json"
    _group_entries: dict[str, str | None] = field(default_factory=dict, init=False, repr=False, compare=False)

    def match(self, module: Module) -> str | None:
        """The first entry that covers this module."""
        if self.style == "exact":
            return next(self.entries_for(module.name), None)
        if module.expert is None or self.names_single_experts:
            return next(self.entries_for(module.name), None) or self._group_entry(module.place.group)
        return self._group_entry(module.place.group)

    def entries_for(self, name: str) -> Iterator[str]:
        if self.style == "exact":
            if name in self._literal:
                yield name
        elif self._literal:
            parts = ["model", *name.split(".")]  # transformers adds that to the names of some towers
            ends = [b for b in range(len(parts), 0, -1) if parts[b - 1] in self._last_parts]
            runs = (".".join(parts[a:b]) for b in ends for a in range(b))
            yield from (run for run in runs if run in self._literal)
        for entry, matches in self._patterns:
            if matches(name):
                yield entry

    @property
    def has_patterns(self) -> bool:
        return bool(self._patterns)

    def unused(self, names: Iterable[str]) -> list[str]:
        """The entries that match none of these names."""
        used = {entry for name in names for entry in self.entries_for(name)}
        return [entry for entry in self.entries if entry not in used]

    def _group_entry(self, group: str) -> str | None:
        if group not in self._group_entries:
            self._group_entries[group] = next(self.entries_for(group), None)
        return self._group_entries[group]

    @cached_property
    def names_single_experts(self) -> bool:
        """If not, a layer's thousands of expert modules are decided once."""
        return bool(self._patterns) or any(map(_INSIDE_EXPERTS.search, self._literal))

    @cached_property
    def _literal(self) -> frozenset[str]:
        return frozenset(entry for entry in self.entries if self._expression(entry) is None)

    @cached_property
    def _last_parts(self) -> frozenset[str]:
        return frozenset(entry.rpartition(".")[2] for entry in self._literal)

    @cached_property
    def _patterns(self) -> list[tuple[str, Callable[[str], bool]]]:
        entries = [entry for entry in self.entries if entry not in self._literal]
        origin = f"{self.origin}, `{self.key}`"
        if len(entries) > MAX_PATTERNS:
            raise WorkbenchError(f"{origin} is past the limit of {MAX_PATTERNS} patterns.")
        return [(entry, compile_pattern(entry, self._expression(entry) or "", origin)) for entry in entries]

    def _expression(self, entry: str) -> str | None:
        if entry.startswith("re:"):
            return entry[3:]
        if self.style == "loose" and entry.startswith(".*"):  # transformers reads entries as expressions
            return entry
        if self.style == "loose" and "*" in entry:
            return f"{fnmatch.translate(entry)}|{fnmatch.translate(entry + '.*')}"
        return None
