"""A checkpoint's tokenizer, and the tokens that are measured."""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.checkpoint.folder import GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from workbench.checkpoint.model import Checkpoint
from workbench.errors import WorkbenchError
from workbench.numerics.prompt_rows import Answered, Chat, Prompt
from workbench.numerics.prompts import read_prompts
from workbench.numerics.records import TokenError, figure

TEMPLATE, OLD_TEMPLATE = "chat_template.jinja", "chat_template.json"
_SPARE_TOKENS = 256  # where text is cut, its last few tokens may differ from the whole text's


class Tokenizer:
    """Built from `tokenizer.json` alone, so that no code of the checkpoint's can run."""

    def __init__(self, checkpoint: Checkpoint, definition: bytes) -> None:
        import tokenizers

        self._name, self.definition = checkpoint.name, definition
        self._settings = checkpoint.read_settings(TOKENIZER_CONFIG)
        try:
            self._inner = tokenizers.Tokenizer.from_str(definition.decode(json.detect_encoding(definition)))
        except Exception as error:  # the library raises the bare class
            raise WorkbenchError(f"{self._name}/{TOKENIZER} is not a readable tokenizer: {error}.") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        template = (checkpoint.read_settings(OLD_TEMPLATE) or self._settings).get("chat_template")
        if (raw := checkpoint.read_file(TEMPLATE)) is not None:
            template = raw.decode("utf-8-sig", errors="replace")
        if isinstance(template, list):  # several, by name
            template = next(
                (t.get("template") for t in template if isinstance(t, dict) and t.get("name") == "default"), None
            )
        self.chat_template = template if isinstance(template, str) else None

    @staticmethod
    def find(*checkpoints: Checkpoint) -> Tokenizer | None:
        return next((Tokenizer(one, raw) for one in checkpoints if (raw := one.read_file(TOKENIZER)) is not None), None)

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._inner.get_vocab()

    @property
    def added_ids(self) -> set[int]:
        """Of the markers that are no ordinary text."""
        return set(self._inner.get_added_tokens_decoder())

    def encode(self, prompt: Prompt, ask: bool = False, most: int | None = None) -> list[int]:
        """With `most`, only as much of the text is tokenized as gives that many ids."""
        if isinstance(prompt, list):
            return prompt[:most]
        if isinstance(prompt, Answered):
            ids, response = self.encode(prompt.prompt, ask=True, most=most), prompt.response
            if isinstance(response, str):
                held = prompt.maybe_whole and response.strip() in self.decode(ids)
                response = [] if held else self._encode_text(response, False, most)
            return (ids + response)[:most]
        templated = isinstance(prompt, Chat) and self.chat_template is not None
        if isinstance(prompt, Chat):
            prompt = self.render(prompt, ask) if templated else "\n".join(turn["content"] for turn in prompt.messages)
        return self._encode_text(prompt, not templated, most)

    def _encode_text(self, prompt: str, special: bool, most: int | None) -> list[int]:
        length = len(prompt) if most is None else 4 * (most + _SPARE_TOKENS)
        while True:
            text = prompt[:length].encode(errors="replace").decode()
            ids = self._inner.encode(text, add_special_tokens=special).ids
            if most is None or length >= len(prompt) or len(ids) >= most + _SPARE_TOKENS:
                return ids[:most]
            length *= 2

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def single_id(self, text: str) -> int | None:
        """Of the one token that is this text."""
        ids = self._inner.encode(text, add_special_tokens=False).ids
        return ids[0] if len(ids) == 1 else None

    def end_id(self) -> int | None:
        return self._inner.token_to_id(self.named_tokens.get("eos_token", ""))

    @property
    def named_tokens(self) -> dict[str, str]:
        named = {key: value for key, value in self._settings.items() if key.endswith("_token")}
        texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        return {key: value for key, value in texts.items() if isinstance(value, str)}

    def render(self, chat: Chat, ask: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # renders in Jinja's sandbox

        try:
            return render_jinja_template(
                [chat.messages],
                chat.tools,
                chat_template=self.chat_template,
                add_generation_prompt=ask,
                **self.named_tokens,
            )[0][0]
        except Exception as error:  # a template may raise anything
            raise WorkbenchError(f"The chat template in {self._name} fails on these messages: {error}") from None


def stop_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> set[int]:
    """The ids that end a generation. The generation config overrules the model's config."""
    configs = checkpoint.read_settings(GENERATION_CONFIG), checkpoint.config, checkpoint.text_config
    configured = next((ids for config in configs if (ids := config.get("eos_token_id")) is not None), None)
    stated = configured, tokenizer.end_id() if tokenizer else None
    return {id for ids in stated for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)}


@dataclass(frozen=True)
class Tokens:
    """The sequences measured, longest first. Everything per token is in this order."""

    sequences: list[list[int]]
    tokenizer: Tokenizer | None
    notes: tuple[str, ...] = ()  # on how they differ from the prompts that were given
    prompts: tuple[int, ...] = ()  # for each sequence, the number of its prompt, from 1
    builtin: bool = False  # known to be from the built-in prompts, which a report may quote

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.sequences).encode()).hexdigest()[:32]

    @property
    def count(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def targets(self) -> list[int]:
        """Each position's next token, or -1."""
        return [id for ids in self.sequences for id in (*ids[1:], -1)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer else "".join(f"<{id}>" for id in ids)

    def describe(self, position: int, error: float) -> TokenError:
        offset = position
        for sequence in self.sequences:
            if offset < len(sequence):
                break
            offset -= len(sequence)
        before = self.decode(sequence[max(offset - 8, 0) : offset]).lstrip("\ufffd")  # the cut may fall inside a letter
        return TokenError(position, self.decode([sequence[offset]]), before, figure(error))


def tokenize(prompts: list[Prompt], limit: int, tokenizer: Tokenizer | None, vocabulary: int, window: int) -> Tokens:
    """A prompt that is longer than `window`, the model's own limit, is cut into pieces of that length."""
    window = window or limit
    if tokenizer is None and not (prompts and all(isinstance(prompt, list) for prompt in prompts)):
        draw = random.Random(0)
        encoded = [[draw.randrange(vocabulary) for _ in range(min(256, limit - at))] for at in range(0, limit, 256)]
        notes = ["There is no tokenizer.json, so seeded random ids were used. KL and perplexity mean less on those."]
    else:
        encoded, notes = _encode(prompts, limit, tokenizer)
        if long := sum(len(ids) > window for ids in encoded):
            notes.append(
                f"{long:,} of the prompts had over the model's {window:,} tokens, and were cut into windows of that."
            )
    if (largest := max((id for ids in encoded for id in ids), default=-1)) >= vocabulary:
        raise WorkbenchError(
            f"The prompts or tokenizer.json give id {largest}, but the model's vocabulary has {vocabulary}."
        )
    if largest < 0:
        raise WorkbenchError("The prompts hold no tokens.")
    pieces = [
        (number, ids[at : at + window]) for number, ids in enumerate(encoded, 1) for at in range(0, len(ids), window)
    ]
    numbers, sequences = zip(*sorted(pieces, key=lambda piece: -len(piece[1])), strict=True)
    return Tokens(list(sequences), tokenizer, tuple(notes), numbers, builtin=prompts == read_prompts(None))


def _encode(prompts: list[Prompt], limit: int, tokenizer: Tokenizer | None) -> tuple[list[list[int]], list[str]]:
    """The first `limit` ids, by prompt, and notes on what was left out."""
    encoded, notes, left, cut = [], [], limit, False
    for prompt in prompts:
        ids = tokenizer.encode(prompt, most=left + 1) if tokenizer else prompt if isinstance(prompt, list) else []
        encoded.append(ids[:left])
        cut, left = len(ids) > left, left - len(encoded[-1])
        if not left:
            break
    if cut or len(encoded) < len(prompts):
        partly = ", the last of them only in part" if cut else ""
        notes.append(
            f"--tokens {limit} covered {len(encoded):,} of {len(prompts):,} prompts{partly}. The rest was dropped."
        )
    used = (one.prompt if isinstance(one, Answered) else one for one in prompts[: len(encoded)])
    chats = [prompt for prompt in used if isinstance(prompt, Chat)]
    template = tokenizer and tokenizer.chat_template
    if chats and template is None:
        notes.append("There is no chat template, so messages were joined as plain text, with no roles or tools.")
    elif any(chat.tools for chat in chats) and "tools" not in (template or ""):
        notes.append("The chat template does not use `tools`, so those were left out.")
    return encoded, notes
