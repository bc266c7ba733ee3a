"""Prompt files: a prompt a line, JSON Lines, a JSON array, a spreadsheet's CSV, or a server's log."""

import csv
import io
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.paths import user_path
from workbench.resources import shipped

MAX_TEXT_CHARACTERS = 200_000_000
_IDS = ("prompt_token_ids", "input_ids", "token_ids")
_FIELDS = ("text", "prompt", "messages")
_LOGGED_IDS = re.compile(r"""\b(?:prompt_token_ids|input_ids)['"]?(?:: |=)(\[\d[\d, ]*\])""")
_LOG_LINE = re.compile(r"\b(?:Received request|Receive: obj=)")


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


Prompt = str | Chat | list[int]
# A file, or prompts: each is text, token ids, a list of messages, or a record as a file would hold it.
PromptSource = str | os.PathLike[str] | Sequence[str | list[int] | list[dict[str, Any]] | dict[str, Any]] | None


def read_prompts(source: PromptSource) -> list[Prompt]:
    if source is not None and not isinstance(source, str | os.PathLike):
        return [_prompt(prompt, f"Prompt {number}") for number, prompt in enumerate(source, 1)]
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
        raise WorkbenchError(f"{path}: {error.strerror}.") from None
    except ValueError:
        raise WorkbenchError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_TEXT_CHARACTERS:
        raise WorkbenchError(f"{path} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters.")
    if "\0" in text:
        raise WorkbenchError(f"{path} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
    return text


def _from_text(text: str, path: Path) -> list[Prompt]:
    whole = _json_or_none(text)
    if isinstance(whole, list) and not (_is_chat(whole) or _is_ids(whole)):
        return [_prompt(record, f"{path}, item {number}") for number, record in enumerate(whole, 1)]
    if _is_record(whole) or _is_chat(whole) or _is_ids(whole):
        return [_prompt(whole, f"{path}, line 1")]
    split = text.split("\n")  # splitlines would also cut at U+2028
    lines = {number: line.strip() for number, line in enumerate(split, 1) if line.strip()}
    first = next(iter(lines.values()), "")
    if path.suffix.lower() == ".json" and first.startswith("[") and _json_or_none(first) is None:
        _parse(text, str(path))  # a broken array, so that the message has the right line
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _is_record(_json_or_none(first)):
        places = {f"{path}, line {number}": line for number, line in lines.items()}
        return [_prompt(_parse(line, where), where) for where, line in places.items()]
    logged = _LOGGED_IDS.findall(text) if path.suffix.lower() == ".log" or _LOG_LINE.search(text) else []
    return [_parse(ids, str(path)) for ids in logged] or list(lines.values())


def _from_table(text: str, path: Path) -> list[Prompt]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    for delimiter in ",;\t":  # spreadsheets in much of Europe write semicolons
        rows = csv.reader(io.StringIO(text.lstrip("\n")), delimiter=delimiter, strict=True)
        try:
            header = [heading.strip().lower() for heading in next(rows, [])]
        except csv.Error:
            continue
        if columns := [header.index(field) for field in _FIELDS[:2] if field in header]:
            try:
                cells = (next((row[at] for at in columns if at < len(row) and row[at].strip()), "") for row in rows)
                return [cell.strip() for cell in cells if cell]
            except csv.Error as error:
                raise WorkbenchError(f"{path}, line {rows.line_num}: broken CSV ({error}).") from None
    raise WorkbenchError(f"{path}: its first line must name a column `text` or `prompt`.")


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) and "\n" in text else ""
        cause = getattr(error, "msg", error)
        raise WorkbenchError(f"{where}{line}: broken JSON ({cause}). Give an array, or one object a line.") from None


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint((*_FIELDS, *_IDS))


def _is_ids(value: object) -> bool:
    return bool(value) and isinstance(value, list) and all(type(id) is int and id >= 0 for id in value)


def _is_chat(value: object) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def _prompt(prompt: Any, where: str) -> Prompt:
    tools = None
    if isinstance(prompt, dict):
        tools, given = (
            prompt.get("tools") or None,
            [prompt[key] for key in (*_IDS, *_FIELDS) if prompt.get(key) is not None],
        )
        prompt = next(filter(None, given), given[0] if given else None)
    if isinstance(prompt, str) or _is_ids(prompt):
        return prompt
    if not _is_chat(prompt):
        raise WorkbenchError(
            f"{where}: expected an object with `text`, `prompt`, `input_ids`, or `messages` with a `role` each."
        )
    if isinstance(tools, str):  # as many data sets store them
        tools = _parse(tools, f"{where}, `tools`")
    if tools is not None and not isinstance(tools, list):
        raise WorkbenchError(f"{where}: `tools` must be a list.")
    return Chat([turn | {"content": _content(turn.get("content"))} for turn in prompt], tools)


def _content(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) if isinstance(part, dict) else str(part) for part in content)
    return "" if content is None else str(content)
