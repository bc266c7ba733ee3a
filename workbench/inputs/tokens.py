"""The tokens that are measured."""

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.errors import WorkbenchError
from workbench.inputs.prompt_rows import Answered, Chat, Prompt
from workbench.inputs.prompts import read_prompts
from workbench.inputs.tokenizer import Tokenizer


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

    def in_context(self, position: int) -> tuple[str, str]:
        """A token's text, and that of the few before it."""
        offset = position
        for sequence in self.sequences:
            if offset < len(sequence):
                break
            offset -= len(sequence)
        before = self.decode(sequence[max(offset - 8, 0) : offset]).lstrip("\ufffd")  # the cut may fall inside a letter
        return self.decode([sequence[offset]]), before


def tokenize(prompts: list[Prompt], limit: int, tokenizer: Tokenizer | None, vocabulary: int, window: int) -> Tokens:
    """A prompt that is longer than `window`, the model's own limit, is cut into pieces of that length."""
    window = window or limit
    builtin = prompts == read_prompts(None)
    if tokenizer is None and not all(isinstance(prompt, list) for prompt in prompts):
        if not builtin:
            raise WorkbenchError("The model has no tokenizer.json, so each prompt must be given as token ids.")
        encoded = random_ids(limit, vocabulary)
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
    return Tokens(list(sequences), tokenizer, tuple(notes), numbers, builtin)


def random_ids(count: int, vocabulary: int) -> list[list[int]]:
    draw = random.Random(0)
    return [[draw.randrange(vocabulary) for _ in range(min(256, count - at))] for at in range(0, count, 256)]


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
