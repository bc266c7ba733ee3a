"""The files that a result is saved as. Each replaces only an earlier one of its own kind."""

import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from workbench.errors import WorkbenchError
from workbench.fixes.plan import plan_document
from workbench.paths import is_stream, write_file
from workbench.views.result import Result

_LARGEST = 500 * 10**6  # no result that can be read back is larger
_REPORT = re.compile(r"\s*<!doctype html>.{0,1000}?<title>fp8-workbench .*</html>\s*", re.DOTALL)


class Kind(NamedTuple):
    noun: str
    text: Callable[[Result, bool], str]  # given whether it may quote the user's prompts
    recognises: Callable[[str], object]


def _indented(document: object) -> str:
    return json.dumps(document, indent=2) + "\n"


def _keys(text: str) -> set[str]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return set()
    return set(document) if isinstance(document, dict) else set()


def _with_checksum(noun: str, text: Callable[[Result, bool], str], line: Callable[[int], str]) -> Kind:
    """For a file that people edit. Its last line is a checksum of the rest, so an edited one is not replaced."""

    def closed(body: str) -> str:
        return f"{body}\n{line(zlib.crc32((noun + body).encode(errors='replace')))}\n"

    def is_unedited(old: str) -> bool:
        return old == closed(old[:-1].rpartition("\n")[0])

    return Kind(noun, lambda result, quote: closed(text(result, quote)), is_unedited)


def _comment(checksum: int) -> str:
    return f"<!-- fp8-workbench {checksum:08x} -->"


def _blanks(checksum: int) -> str:
    """JSON has no comments, and its readers pass over spaces and tabs."""
    return f"{checksum:032b}".replace("0", " ").replace("1", "\t")


KINDS = {
    "json": Kind(
        "a result",
        lambda result, _: result.to_json(),
        lambda text: _keys(text) >= {"schema_version", "command", "model", "engine", "findings"},
    ),
    "html": Kind("a report", lambda result, quote: result.to_html(quote_prompts=quote), _REPORT.fullmatch),
    "markdown": _with_checksum("a summary", lambda result, quote: result.to_markdown(quote_prompts=quote), _comment),
    "card": _with_checksum("a card's section", lambda result, _: result.to_card(), _comment),
    "plan": Kind(
        "a plan",
        lambda result, _: _indented(plan_document([applied.fix for applied in result.fixes])),
        lambda text: _keys(text) == {"schema_version", "fixes"},
    ),
    "ignore_list": _with_checksum("an ignore list", lambda result, _: _indented(result.ignore), _blanks),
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
