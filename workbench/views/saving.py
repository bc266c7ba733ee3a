"""The files that a result is saved as. Each replaces only an earlier one of its own kind, from any release."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.fixes.plan import plan_document
from workbench.paths import is_stream, write_file
from workbench.views.card import is_card
from workbench.views.markdown import is_summary
from workbench.views.result import Result

_LARGEST = 500 * 10**6  # no result that can be read back is larger
_REPORT = re.compile(r"\s*<!doctype html>.{0,1000}?<title>fp8-workbench .*</html>\s*", re.DOTALL)


class Kind(NamedTuple):
    noun: str
    text: Callable[[Result, bool], str]  # given whether it may quote the user's prompts
    recognises: Callable[[str], object]


def _indented(document: object) -> str:
    return json.dumps(document, indent=2) + "\n"


def _parsed(text: str, kind: type) -> Any:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return kind()
    return document if isinstance(document, kind) else kind()


def _is_ignore_list(text: str) -> bool:
    """It has no mark, so it is known by its first entry and its layout."""
    entries = _parsed(text, list)
    return entries[:1] in ([], ["lm_head"]) and text == _indented(entries)


KINDS = {
    "json": Kind(
        "a result",
        lambda result, _: result.to_json(),
        lambda text: _parsed(text, dict).keys() >= {"schema_version", "command", "model", "engine", "findings"},
    ),
    "html": Kind("a report", lambda result, quote: result.to_html(quote_prompts=quote), _REPORT.fullmatch),
    "markdown": Kind("a summary", lambda result, quote: result.to_markdown(quote_prompts=quote), is_summary),
    "card": Kind("a card's section", lambda result, _: result.to_card(), is_card),
    "plan_file": Kind(
        "a plan",
        lambda result, _: _indented(plan_document([applied.fix for applied in result.fixes])),
        lambda text: _parsed(text, dict).keys() == {"schema_version", "fixes"},
    ),
    "ignore_list": Kind("an ignore list", lambda result, _: _indented(result.ignore), _is_ignore_list),
}


def check_replaceable(path: Path, kind: str) -> None:
    """For use before the work. `save` checks again."""
    if is_stream(path) or not path.is_file():
        return
    if path.stat().st_size <= _LARGEST:
        text = path.read_text("utf-8", errors="replace")
        if not text.strip() or KINDS[kind].recognises(text):
            return
    raise WorkbenchError(
        f"{path} holds something other than {KINDS[kind].noun} as fp8-workbench writes it, which would be lost. "
        "Name a new file."
    )


def save(result: Result, kind: str, path: Path, quote_prompts: bool = False) -> None:
    """`kind` is a key of `KINDS`."""
    data = KINDS[kind].text(result, quote_prompts).encode(errors="replace")
    existed = path.exists()
    check_replaceable(path, kind)
    write_file(path, data, replace=existed)
