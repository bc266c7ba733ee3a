"""Prompt files and tokenizers."""

from __future__ import annotations

import json
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import read_config
from workbench.errors import WorkbenchError
from workbench.numerics.records import TokenError, figure
from workbench.resources import shipped

Prompt = str | list[dict[str, Any]]  # text, or chat messages
PromptSource = str | Path | Sequence[Prompt] | None
MAX_TEXT_CHARACTERS = 200_000_000
_FIELDS = ("text", "prompt", "messages")
WINDOW = 1024  # a longer prompt is cut into windows, so that time grows in step with --tokens


def read_prompts(source: PromptSource) -> list[Prompt]:
    if source is not None and not isinstance(source, str | Path):
        return [_prompt(prompt, f"Prompt {number}") for number, prompt in enumerate(source, 1)]
    path = Path(os.path.expanduser(source or shipped("data") / "prompts.jsonl"))  # noqa: PTH111 (never raises)
    split = _read_text(path).split("\n")  # splitlines would also cut at U+2028
    lines = {number: line.strip() for number, line in enumerate(split, 1) if line.strip()}
    if not lines:
        raise WorkbenchError(f"{path} holds no prompts.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _is_record(next(iter(lines.values()))):
        return [_record(line, f"{path}, line {number}") for number, line in lines.items()]
    return list(lines.values())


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


def _is_record(line: str) -> bool:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and not record.keys().isdisjoint(_FIELDS)


def _record(line: str, where: str) -> Prompt:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise WorkbenchError(
            f"{where}: broken JSON ({getattr(error, 'msg', error)}). Give one object a line."
        ) from None
    if isinstance(record, dict):
        given = [record[key] for key in _FIELDS if record.get(key) is not None]
        record = next(filter(None, given), given[0] if given else None)
    return _prompt(record, where)


def _prompt(prompt: object, where: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    if prompt and isinstance(prompt, list) and all(isinstance(turn, dict) and "role" in turn for turn in prompt):
        return [turn | {"content": _content(turn.get("content"))} for turn in prompt]
    raise WorkbenchError(f"{where}: expected an object with `text`, `prompt`, or `messages` with a `role` each.")


def _content(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) if isinstance(part, dict) else str(part) for part in content)
    return "" if content is None else str(content)


class Tokenizer:
    """Built from `tokenizer.json` alone, so that no code of the checkpoint's can run."""

    def __init__(self, folder: Path) -> None:
        import tokenizers

        self._folder = folder
        settings_file = folder / "tokenizer_config.json"
        self._settings = read_config(settings_file) if settings_file.exists() else {}
        try:
            self._inner = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
        except Exception as error:  # the library raises the bare class
            raise WorkbenchError(f"{folder / 'tokenizer.json'} is not a readable tokenizer: {error}.") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        template_file = folder / "chat_template.jinja"
        template = _read_text(template_file) if template_file.exists() else self._settings.get("chat_template")
        if isinstance(template, list):  # several, by name
            template = next(
                (t.get("template") for t in template if isinstance(t, dict) and t.get("name") == "default"), None
            )
        self.chat_template = template if isinstance(template, str) else None

    @staticmethod
    def find(*checkpoints: Checkpoint) -> Tokenizer | None:
        folders = (checkpoint.folder for checkpoint in checkpoints if checkpoint.folder)
        return next((Tokenizer(folder) for folder in folders if (folder / "tokenizer.json").exists()), None)

    def encode(self, prompt: Prompt, ask: bool = False) -> list[int]:
        templated = not isinstance(prompt, str) and self.chat_template is not None
        if not isinstance(prompt, str):
            prompt = self._chat(prompt, ask) if templated else "\n".join(turn["content"] for turn in prompt)
        return self._inner.encode(prompt.encode(errors="replace").decode(), add_special_tokens=not templated).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def end_id(self) -> int | None:
        return self._inner.token_to_id(self._special_tokens().get("eos_token", ""))

    def _special_tokens(self) -> dict[str, str]:
        named = {key: value for key, value in self._settings.items() if key.endswith("_token")}
        texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        return {key: value for key, value in texts.items() if isinstance(value, str)}

    def _chat(self, messages: list[dict[str, Any]], ask: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # renders in Jinja's sandbox

        try:
            return render_jinja_template(
                [messages], chat_template=self.chat_template, add_generation_prompt=ask, **self._special_tokens()
            )[0][0]
        except Exception as error:  # a template may raise anything
            raise WorkbenchError(f"The chat template in {self._folder} fails on these messages: {error}") from None


@dataclass(frozen=True)
class Tokens:
    """The sequences measured, longest first. Everything per token is in this order."""

    sequences: list[list[int]]
    tokenizer: Tokenizer | None

    @property
    def count(self) -> int:
        return sum(map(len, self.sequences))

    def describe(self, position: int, error: float) -> TokenError:
        offset = position
        for sequence in self.sequences:
            if offset < len(sequence):
                break
            offset -= len(sequence)
        decode = self.tokenizer.decode if self.tokenizer else lambda ids: "".join(f"<{id}>" for id in ids)
        before = decode(sequence[max(offset - 8, 0) : offset]).lstrip("\ufffd")  # the cut may fall inside a letter
        return TokenError(position, decode([sequence[offset]]), before, figure(error))


def tokenize(prompts: list[Prompt], limit: int, tokenizer: Tokenizer | None, vocabulary: int, window: int) -> Tokens:
    window = min(window or WINDOW, WINDOW)

    def encoded() -> Iterator[list[int]]:
        if tokenizer is None:
            draw = random.Random(0)
            while True:
                yield [draw.randrange(vocabulary) for _ in range(256)]
        yield from map(tokenizer.encode, prompts)

    sequences, left = [], limit
    for ids in encoded():
        ids = ids[:left]
        if max(ids, default=0) >= vocabulary:
            raise WorkbenchError(f"tokenizer.json gives id {max(ids)}, but the model's vocabulary has {vocabulary}.")
        sequences += [ids[start : start + window] for start in range(0, len(ids), window)]
        if not (left := left - len(ids)):
            break
    if not sequences:
        raise WorkbenchError("The prompts hold no tokens.")
    return Tokens(sorted(sequences, key=len, reverse=True), tokenizer)
