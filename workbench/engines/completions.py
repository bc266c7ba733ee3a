"""A request for log-probabilities and its answer, and their form in the OpenAI API."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from workbench.checkpoint.parsing import Json

# Some servers give log-probabilities after penalties, whose defaults come from generation_config.json.
NO_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
_TOKEN_ID = re.compile(r"token_id:(\d+)")

Row = dict[int, float]  # log-probabilities by token id
IdOf = Callable[[str], int | None]


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int = 1  # to make, greedily
    echo: bool = False  # whether the prompt is scored too. An engine then computes all of it, and reuses no prefix
    salt: str = ""  # only requests with the same one share a cached prefix. Without one it shares with none


class Scored(NamedTuple):
    ids: list[int]
    logprobs: list[Row]  # what follows each token but the last; empty where that was not scored
    made: int = 0  # how many of the ids the server chose
    cached: int | None = None  # tokens of the prompt that it says it reused

    @property
    def prompt(self) -> list[int]:
        return self.ids[: len(self.ids) - self.made]


class NotANumber(Exception):
    """The server's logits are NaN."""


class Completions:
    """An engine with a better API of its own has a subclass."""

    path = "v1/completions"

    def body(self, request: Request, model: str, top: int) -> Json:
        asked = {"model": model, "prompt": request.prompt, "max_tokens": request.max_tokens, "temperature": 0}
        asked |= {"logprobs": top, "echo": request.echo, "cache_salt": request.salt, "ignore_eos": True}
        asked |= {"return_tokens_as_token_ids": True, "return_token_ids": True}
        return asked | NO_PENALTIES | ({"prompt_logprobs": top} if request.echo else {})

    def read(self, request: Request, answer: Any, id_of: IdOf) -> Scored:
        """It ends early at a token that the server names only by text that `id_of` lacks."""
        choice, prompt = answer["choices"][0], request.prompt
        echoed, logprobs = len(prompt) if request.echo else 0, choice.get("logprobs")
        if not request.echo:
            rows: list[Row] = [{} for _ in prompt[1:]]
        elif listed := choice.get("prompt_logprobs"):
            rows = [{int(id): finite(entry["logprob"]) for id, entry in row.items()} for row in listed[1:]]
        else:
            rows = _rows(logprobs, prompt[1:], 1)
        made: list[Any] = []
        if request.max_tokens > 1 or not request.echo:
            made = choice.get("token_ids") or [_id_in(text, id_of) for text in logprobs["tokens"][echoed:]]
            made = made[: made.index(None)] if None in made else made
        cached = ((answer.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens")
        return Scored([*prompt, *made], [*rows, *_rows(logprobs, made, echoed)], len(made), cached)


def finite(logprob: float | None) -> float:
    if logprob is None or math.isnan(logprob):  # JSON has no NaN, so some servers write null
        raise NotANumber
    return max(float(logprob), -1e4)


def _id_in(text: str, id_of: IdOf) -> int | None:
    return int(match[1]) if (match := _TOKEN_ID.fullmatch(text)) else id_of(text)


def _rows(logprobs: Any, ids: list[int], first: int) -> list[Row]:
    """Each token's own, and its alternatives where the server names them by id."""
    rows = []
    for at, id in enumerate(ids, first):
        top = (tops[at] if (tops := logprobs.get("top_logprobs")) else None) or {}
        named = {int(match[1]): finite(value) for text, value in top.items() if (match := _TOKEN_ID.fullmatch(text))}
        rows.append(named | {id: finite(logprobs["token_logprobs"][at])})
    return rows
