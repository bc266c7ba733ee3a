"""Tab completion of names inside the strings that a loaded model's methods take.

The cell's text is only scanned, and one variable is looked up by its name. None of the user's code is run.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import translate
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.names import natural_key

if TYPE_CHECKING:
    from workbench.jobs.loaded.loaded import Loaded

_IDENTIFIER = "fp8-workbench.names"
_VARIANTS = {"keep_bf16", "requantize", "replace"}
_TAKE_PATTERNS = {"activations", "keep_bf16", "requantize", "names"}
_TAKE_NAMES = {"weight", "inspect", "replace"}
_TOKEN = re.compile(
    r"""(?P<comment>\#.*)
    | (?s:'{3}.*?(?:'{3}|\Z) | "{3}.*?(?:"{3}|\Z))
    | '(?:\\.|[^'\\\n])*' | "(?:\\.|[^"\\\n])*"
    | (?P<open>["'].*\Z)
    | (?P<name>\w+) | \S""",
    re.VERBOSE,
)
_FITS_A_STRING = re.compile(r"""[^"'\\]+""")


@dataclass
class _Bracket:
    called: list[str]  # as `model`, `reference`, `weight`
    argument: int = 0


def complete_names(loaded_of: Callable[[object], Loaded | None]) -> None:
    """Once, and only if IPython is running."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or any(getattr(one, "matcher_identifier", "") == _IDENTIFIER for one in shell.Completer.matchers):
        return
    from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher

    def matcher(context: CompletionContext) -> Any:
        before = [*context.full_text.split("\n")[: context.cursor_line], context.text_until_cursor]
        (variable, *steps, method), typed = _call_at_end("\n".join(before)) or (["", ""], "")
        loaded = loaded_of(shell.user_ns.get(variable)) if set(steps) <= {"reference", *_VARIANTS} else None
        if loaded and "reference" in steps:
            loaded = loaded.reference
        parts = _next_parts(loaded, method, typed) if loaded else []
        return {
            "completions": [SimpleCompletion(part, type="module") for part in parts],
            "matched_fragment": typed.rpartition(".")[2],
            "suppress": True,
            "ordered": True,
        }

    shell.Completer.custom_matchers.append(context_matcher(identifier=_IDENTIFIER, priority=100)(matcher))


def _call_at_end(code: str) -> tuple[list[str], str] | None:
    """If the code ends inside a string that is a name for one of the methods: the call's chain, and the string."""
    brackets: list[_Bracket] = []
    chain: list[str] = []
    last = ["", ""]
    for token in _TOKEN.finditer(code):
        text = token[0]
        if token["comment"]:
            continue
        if token["open"]:
            return (brackets[-1].called, text[1:]) if brackets and _takes_name(brackets[-1], last) else None
        if token["name"]:
            chain = [*chain, text] if last[1] == "." and chain else [] if last[1] == "." else [text]
        elif text in ("(", "[", "{"):
            brackets.append(_Bracket(chain if text == "(" else []))
            chain = []
        elif text in (")", "]", "}"):
            chain = brackets.pop().called if brackets else []
        elif text != ".":
            chain = []
            if text == "," and brackets:
                brackets[-1].argument += 1
        last = [last[1], text]
    return None


def _takes_name(bracket: _Bracket, last: list[str]) -> bool:
    if len(bracket.called) < 2 or (method := bracket.called[-1]) not in _TAKE_NAMES | _TAKE_PATTERNS:
        return False
    if last[1] == "=":
        return last[0] in ("name", "pattern")
    at = bracket.argument
    return last[1] in ("(", ",") and (at > 0 if method == "activations" else at == 0 or method == "keep_bf16")


def _next_parts(loaded: Loaded, method: str, typed: str) -> list[str]:
    """One part of a name at a time, since a large model has a hundred thousand names."""
    parent, dot, start = typed.rpartition(".")
    glob = translate((parent + dot).replace("[", "[[]")) if method in _TAKE_PATTERNS else re.escape(parent + dot)
    under, names = re.compile(glob).fullmatch, set(_names(loaded, method))
    children: dict[str, set[str]] = {}
    for name in names:
        while name:
            above, dot, part = name.rpartition(".")
            siblings = children.setdefault(above + dot, set())
            name = "" if part in siblings else above
            siblings.add(part)
    takes_containers = method not in ("weight", "replace")
    parts = {
        part if above + part in names or (takes_containers and re.search(r"\d", above + part)) else f"{part}."
        for above in filter(under, children)
        for part in children[above]
        if part.startswith(start) and part.isprintable() and _FITS_A_STRING.fullmatch(part)
    }
    return sorted(parts, key=natural_key)


def _names(loaded: Loaded, method: str) -> Iterator[str]:
    """From the headers, so that Tab waits for neither the engine nor transformers."""
    slots = loaded.stored.slots
    for name, keys in (loaded.names if method == "names" else loaded.every_name).items():
        module = slots[keys[0]].module
        if keys[0].expert is None:
            is_run = module.weight != module.name
        else:
            is_run = name.startswith(f"{module.place.group}.{keys[0].expert}.") and len(keys) == 1
        if method != "activations" or (is_run and keys[0].tower == "text"):
            yield name
