"""Prompt files: a prompt a line, JSON Lines, a JSON array, a spreadsheet's CSV, or a server's log."""

import csv
import io
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.inputs.prompt_rows import JSON_FIELDS, PROMPT_FIELDS, Prompt, is_chat, is_ids, parse_json, read_row
from workbench.paths import user_path
from workbench.resources import shipped

MAX_TEXT_CHARACTERS = 200_000_000
_NO_DELIMITER = "\uffff"  # no character, so a single column keeps its commas
_LOGGED_IDS = re.compile(r"""\b(?:prompt_token_ids|input_ids)['"]?(?:: |=)(\[\d[\d, ]*\])""")
_LOG_LINE = re.compile(r".{0,80}?\b(?:INFO|DEBUG|WARNING|ERROR|\d\d:\d\d:\d\d)\b")


# A file, or prompts: each is text, token ids, a list of messages, or a record as a file would hold it.
PromptSource = str | os.PathLike[str] | Sequence[str | list[int] | list[dict[str, Any]] | dict[str, Any]] | None


def read_prompts(source: PromptSource) -> list[Prompt]:
    if source is not None and not isinstance(source, str | os.PathLike):
        given = [row.tolist() if hasattr(row, "tolist") else row for row in source]  # as of a tensor of `input_ids`
        return [read_row(row, f"Prompt {number}") for number, row in enumerate([given] if is_ids(given) else given, 1)]
    path = user_path(source or shipped("data") / "prompts.jsonl")
    text = _read_text(path)
    prompts = _from_table(text, path) if path.suffix.lower() in (".csv", ".tsv") else _from_text(text, path)
    if not prompts:
        raise WorkbenchError(f"{path} holds no prompts.")
    return prompts


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_CHARACTERS + 1)  # counted, not taken from its size, so that a pipe works
    except OSError as error:
        hint = " In Python, give text in a list." if " " in path.name or not path.suffix else ""
        raise WorkbenchError(f"{path}: {error.strerror}.{hint}") from None
    except ValueError:
        raise WorkbenchError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_TEXT_CHARACTERS:
        raise WorkbenchError(f"{path} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters.")
    if "\0" in text:
        raise WorkbenchError(f"{path} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
    return text


def _from_text(text: str, path: Path) -> list[Prompt]:
    whole = json_or_none(text)
    if isinstance(whole, list) and not (is_chat(whole) or is_ids(whole)):
        return [read_row(record, f"{path}, item {number}") for number, record in enumerate(whole, 1)]
    if _is_record(whole) or is_chat(whole) or is_ids(whole):
        return [read_row(whole, f"{path}, line 1")]
    split = text.split("\n")  # splitlines would also cut at U+2028
    lines = {number: line.strip() for number, line in enumerate(split, 1) if line.strip()}
    first = next(iter(lines.values()), "")
    if path.suffix.lower() == ".json" and first.startswith("[") and json_or_none(first) is None:
        parse_json(text, str(path))  # a broken array, so that the message has the right line
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _is_record(json_or_none(first)):
        places = {f"{path}, line {number}": line for number, line in lines.items()}
        return [read_row(parse_json(line, where), where) for where, line in places.items()]
    named_log = path.suffix.lower() == ".log"
    records = [line for line in lines.values() if named_log or _LOG_LINE.match(line)]
    logged = _LOGGED_IDS.findall("\n".join(records))
    if logged and len(records) <= len(lines) / 2:
        raise WorkbenchError(f"{path} may be prompts or a server's log. Name a log `.log`; give prompts as JSON Lines.")
    return [parse_json(ids, str(path)) for ids in logged] or list(lines.values())


def _from_table(text: str, path: Path) -> list[Prompt]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    for delimiter in (_NO_DELIMITER, ",", ";", "\t"):  # spreadsheets in much of Europe write semicolons
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
        try:
            header = [heading.strip().lower() for heading in _trimmed(next(filter(_trimmed, rows), []))]
        except csv.Error:
            continue
        if not set(header).isdisjoint(PROMPT_FIELDS):
            try:
                return [one for row in rows if (one := _from_cells(header, row, f"{path}, line {rows.line_num}"))]
            except csv.Error as error:
                cause = str(error).replace(f"'{_NO_DELIMITER}'", "the line's end")
                raise WorkbenchError(f"{path}, line {rows.line_num}: broken CSV ({cause}).") from None
    raise WorkbenchError(f"{path}: its first line must name a column `text` or `prompt`.")


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells at the end."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)]


def _from_cells(header: list[str], cells: list[str], where: str) -> Prompt:
    if len(cells := _trimmed(cells)) > len(header):
        raise WorkbenchError(f"{where} has more cells than there are headings. Put text with a delimiter in quotes.")
    row: dict[str, Any] = {}
    for name, cell in zip(header, cells, strict=False):
        if cell.strip() and name in row:
            raise WorkbenchError(f"{where}: two columns are named `{name}`.")
        if cell.strip():
            row[name] = parse_json(cell, f"{where}, `{name}`") if name in JSON_FIELDS else cell
    prompt = read_row({"text": ""} | row, where)
    return prompt.strip() if isinstance(prompt, str) else prompt


def json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(PROMPT_FIELDS)
