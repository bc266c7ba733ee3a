"""A running OpenAI-compatible server, asked for the log-probabilities of token ids."""

import copy
import ipaddress
import json
import math
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from workbench.checkpoint.parsing import Json
from workbench.engines.completions import Completions, IdOf, NotANumber, Request, Scored
from workbench.engines.serving import Serving
from workbench.errors import WorkbenchError

TOP = 10  # alternatives asked for at each position
TIMEOUT_SECONDS, LISTING_SECONDS = 300.0, 20.0
_MASKED = -9999.0  # what servers write for minus infinity
_NAN = "Out of range float values"
_SCORES = "OpenAI-style answer with the prompt's log-probabilities"
_ASK_FOR_LESS = " Try fewer --tokens, or when it is less busy."
_MOST_LOGPROBS = re.compile(r"max(?:imum)? allowed:? (\d+)")
_MOST_TOKENS = re.compile(r"(?:context|model) length (?:is |of |\()?(\d+)")
_VERSION = re.compile(r"\d[\w.+-]{0,60}")


class Refused(WorkbenchError):
    """The server does not take such a request."""


class Denied(WorkbenchError):
    """The server does not take the key."""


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
        self.model, self.top, self.is_adapter = str(chosen["id"]), TOP, bool(chosen.get("parent"))
        self.api, self.serving = Completions(), Serving()  # until its engine has looked: `Engine.read_server`
        self.engine = str(chosen.get("owned_by") or "")  # an engine puts its own name there, and a gateway anything
        self.most_tokens = length if isinstance(length, int) and length > 2 else math.inf

    @property
    def is_local(self) -> bool:
        """Whether its address is one of this machine's."""
        import psutil

        own = {address.address.partition("%")[0] for card in psutil.net_if_addrs().values() for address in card}
        with self._explained():
            found = {str(entry[4][0]).partition("%")[0] for entry in socket.getaddrinfo(urlsplit(self.url).hostname, 0)}
        addresses = map(ipaddress.ip_address, found)
        return bool(own & found) or any(one.is_loopback or one.is_unspecified for one in addresses)

    def with_key(self, key: str) -> "Server":
        """For pages that need another key. An empty one changes nothing."""
        other = copy.copy(self)
        if key:
            other._key, other._client = key, self._client.with_options(api_key=key)
        return other

    def page(self, path: str) -> str:
        """One of those beside `/v1`. Empty where the server, or a gateway before it, does not give it."""
        import openai

        with suppress(openai.OpenAIError):
            client = self._client.with_options(timeout=LISTING_SECONDS, max_retries=0)
            return client.get(self._url_of(path), cast_to=bytes).decode(errors="replace")
        return ""

    def document(self, path: str) -> Json:
        with suppress(ValueError, RecursionError):
            if isinstance(document := json.loads(self.page(path)), dict):
                return document
        return {}

    def ask(self, path: str, body: Json | None = None) -> Json | None:
        """A page beside `/v1`, by POST if there is a body. None where there is no such page; other failures raise."""
        import openai

        client, url = self._client.with_options(max_retries=0), self._url_of(path)
        with self._explained(f"JSON object at /{path}", ""):
            try:
                raw = client.get(url, cast_to=bytes) if body is None else client.post(url, cast_to=bytes, body=body)
            except openai.NotFoundError:
                return None
            return {**json.loads(raw)}

    def complete(self, request: Request, id_of: IdOf) -> Scored:
        """Of as much of the prompt as the server takes.

        What it made is left out if the values are those of the greedy choice, which say nothing of the model.
        """
        request, answer = self._answer(request._replace(salt=request.salt or new_salt()))
        with self._explained():
            scored = self.api.read(request, answer, id_of)
            if len(scored.logprobs) != len(scored.ids) - 1 or not isinstance(scored.cached, int | None):
                raise ValueError
        prompt = request.prompt
        made = [value for row in scored.logprobs[len(prompt) - 1 :] for value in row.values()]
        if all(value == 0 or value <= _MASKED for value in made):
            return Scored(prompt, scored.logprobs[: len(prompt) - 1], 0, scored.cached)
        return scored

    def _answer(self, request: Request) -> tuple[Request, Any]:
        """Asks for less until the server's limits are met."""
        while True:
            top, most = self.top, self.most_tokens  # other threads may lower them meanwhile
            count = int(min(request.max_tokens, most // 2 if most < math.inf else most))
            request = request._replace(
                prompt=request.prompt[: int(min(len(request.prompt), most - count))], max_tokens=count
            )
            try:
                with self._explained():
                    body = self.api.body(request, self.model, top)
                    return request, json.loads(self._client.post(self._url_of(self.api.path), cast_to=bytes, body=body))
            except Refused as refusal:
                allowed, length = (pattern.search(str(refusal)) for pattern in (_MOST_LOGPROBS, _MOST_TOKENS))
                if length and 2 < int(length[1]) < most:
                    self.most_tokens = int(length[1])
                elif "logprobs" in str(refusal) and top:
                    self.top = min(int(allowed[1]), top - 1) if allowed else top // 2
                else:
                    raise

    def _url_of(self, path: str) -> str:
        """The URL that was given stands for `/v1`, whatever it ends in."""
        return self.url + path[2:] if path.startswith("v1/") else f"{self.url.removesuffix('/v1')}/{path}"

    @contextmanager
    def _explained(self, wanted: str = _SCORES, advice: str = _ASK_FOR_LESS) -> Iterator[None]:
        import openai

        server = f"The server at {self.url}"
        try:
            yield
        except openai.APITimeoutError:
            raise WorkbenchError(f"{server} did not answer in time.{advice}") from None
        except (openai.APIConnectionError, socket.gaierror):
            raise WorkbenchError(f"{server} cannot be reached. Check the URL, and that it has started.") from None
        except openai.APIStatusError as error:
            status, text = error.status_code, error.response.text
            if _NAN in text:
                raise NotANumber from None
            if status in (401, 403):
                raise Denied(f"{server} refused access (HTTP {status}). Set OPENAI_API_KEY to its key.") from None
            said = " ".join((text.replace(self._key, "[hidden]") if self._key else text).split())[:400]
            kind = Refused if status in (400, 422) else WorkbenchError
            raise kind(f"{server} answered HTTP {status}: {said or 'no reason was given'}") from None
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError):
            raise WorkbenchError(f"{server} gave no {wanted}.") from None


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


def new_salt() -> str:
    return secrets.token_hex(16)


def version_in(document: Json) -> str:
    """Empty unless it looks like one, since reports show it."""
    return version if _VERSION.fullmatch(version := str(document.get("version"))) else ""
