"""A running OpenAI-compatible server, asked for the log-probabilities of token ids."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit, urlunsplit

from workbench.errors import WorkbenchError

TOP = 10  # alternatives asked for at each position
TIMEOUT_SECONDS, LISTING_SECONDS = 300.0, 20.0
# Some servers give log-probabilities after penalties, whose defaults come from generation_config.json.
_NO_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
_MASKED = -9999.0  # what servers write for minus infinity
_NAN = "Out of range float values"
_MOST_LOGPROBS = re.compile(r"max(?:imum)? allowed:? (\d+)")
_MOST_TOKENS = re.compile(r"(?:context|model) length (?:is |of |\()?(\d+)")
_TOKEN_ID = re.compile(r"token_id:(\d+)")


class Scored(NamedTuple):
    ids: list[int]
    first: int  # the first position that has log-probabilities
    logprobs: list[dict[int, float]]  # by token id, for each position from `first` on


class NotANumber(Exception):
    """The server's logits are NaN."""


class _Refused(WorkbenchError):
    pass


class Server:
    def __init__(self, url: str, wanted: str) -> None:
        """`wanted` is the checkpoint's name, which decides only where several models are served."""
        import openai

        self._key, self.url = os.environ.get("OPENAI_API_KEY", "").strip(), base_url(url)
        # No redirect and no proxy, so that only this URL is contacted.
        transport = openai.DefaultHttpxClient(follow_redirects=False, trust_env=False)
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            timeout=TIMEOUT_SECONDS,
            max_retries=1,
            http_client=transport,
        )
        with self._explained():
            listed = self._client.with_options(timeout=LISTING_SECONDS, max_retries=0).models.list()
            models = [model.to_dict() for model in listed.data]
            named = (m for m in models if wanted.rstrip("/") in (m["id"], m.get("root")))
            chosen = next(named, None) or next((m for m in models if not m.get("parent")), None)
        if chosen is None:
            raise WorkbenchError(f"The server at {self.url} lists no model.")
        length = chosen.get("max_model_len")
        self.model, self.top = str(chosen["id"]), TOP
        self.engine = str(chosen.get("owned_by") or "")  # an engine puts its own name there, and a gateway anything
        self.most_tokens = length if isinstance(length, int) and length > 2 else math.inf

    def prefill(self, ids: list[int]) -> Scored:
        """Of as many of these tokens as the server takes."""
        ids, choice = self._complete(ids, 1, echo=True)
        with self._explained():
            if listed := choice.get("prompt_logprobs"):
                rows = [{int(id): _finite(entry["logprob"]) for id, entry in row.items()} for row in listed[1:]]
            else:
                rows = _rows(choice["logprobs"], ids, 1)
            if len(rows) != len(ids) - 1:
                raise ValueError
        return Scored(ids, 1, rows)

    def decode(self, prompt: list[int], count: int, id_of: Callable[[str], int | None]) -> Scored:
        """A greedy continuation. It ends early at a token that the server names only by text that `id_of` lacks.

        It is empty if the values are those of the greedy choice, which say nothing of the model.
        """
        prompt, choice = self._complete(prompt, int(min(count, self.most_tokens // 2)), echo=False)
        with self._explained():
            made = choice.get("token_ids") or [_id_in(text, id_of) for text in choice["logprobs"]["tokens"]]
            made = made[: made.index(None)] if None in made else made
            rows = _rows(choice["logprobs"], made, 0)
        if all(value == 0 or value <= _MASKED for row in rows for value in row.values()):
            made, rows = [], []
        return Scored([*prompt, *made], len(prompt), rows)

    def _complete(self, ids: list[int], count: int, echo: bool) -> tuple[list[int], Any]:
        """Asks for less until the server's limits are met."""
        while True:
            ids = ids[: max(int(min(len(ids), self.most_tokens - count)), 1)]
            extra: dict[str, Any] = {"return_tokens_as_token_ids": True, "return_token_ids": True, "ignore_eos": True}
            extra |= {"prompt_logprobs": self.top} if echo else {}
            try:
                with self._explained():
                    answer = self._client.completions.with_raw_response.create(
                        model=self.model,
                        prompt=ids,
                        max_tokens=count,
                        temperature=0,
                        logprobs=self.top,
                        echo=echo,
                        extra_body=extra | _NO_PENALTIES,
                    )
                    return ids, answer.http_response.json()["choices"][0]
            except _Refused as refusal:
                top, length = (pattern.search(str(refusal)) for pattern in (_MOST_LOGPROBS, _MOST_TOKENS))
                if length and 2 < int(length[1]) < self.most_tokens:
                    self.most_tokens = int(length[1])
                elif "logprobs" in str(refusal) and self.top:
                    self.top = min(int(top[1]), self.top - 1) if top else self.top // 2
                else:
                    raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        import openai

        server = f"The server at {self.url}"
        try:
            yield
        except openai.APITimeoutError:
            raise WorkbenchError(
                f"{server} did not answer in time. Try fewer --tokens, or when it is less busy."
            ) from None
        except openai.APIConnectionError:
            raise WorkbenchError(f"{server} cannot be reached. Check the URL, and that it has started.") from None
        except openai.APIStatusError as error:
            status, text = error.status_code, error.response.text
            if _NAN in text:
                raise NotANumber from None
            if status in (401, 403):
                raise WorkbenchError(
                    f"{server} refused access (HTTP {status}). Set OPENAI_API_KEY to its key."
                ) from None
            said = " ".join((text.replace(self._key, "[hidden]") if self._key else text).split())[:400]
            kind = _Refused if status in (400, 422) else WorkbenchError
            raise kind(f"{server} answered HTTP {status}: {said or 'no reason was given'}") from None
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError):
            raise WorkbenchError(f"{server} gave no OpenAI-style answer with the prompt's log-probabilities.") from None


def base_url(url: str) -> str:
    """Less any password or query, since results hold it."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise WorkbenchError("--server takes a URL such as http://localhost:8000/v1.")
    path = re.sub(r"/(?:chat/completions|completions|models)$", "", parts.path.rstrip("/"))
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], path or "/v1", "", ""))


def _id_in(text: str, id_of: Callable[[str], int | None]) -> int | None:
    return int(match[1]) if (match := _TOKEN_ID.fullmatch(text)) else id_of(text)


def _rows(logprobs: Any, ids: list[int], first: int) -> list[dict[int, float]]:
    """Each token's own, and its alternatives where the server names them by id."""
    rows = []
    for at in range(first, len(ids)):
        top = (logprobs.get("top_logprobs") or [None] * len(ids))[at] or {}
        named = {int(match[1]): _finite(value) for text, value in top.items() if (match := _TOKEN_ID.fullmatch(text))}
        rows.append(named | {ids[at]: _finite(logprobs["token_logprobs"][at])})
    return rows


def _finite(logprob: float | None) -> float:
    if logprob is None or math.isnan(logprob):  # JSON has no NaN, so some servers write null
        raise NotANumber
    return max(float(logprob), -1e4)
