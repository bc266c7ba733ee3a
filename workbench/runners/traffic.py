"""Requests like those of a server's users: many at once, on a repeated prefix, and longer than one prefill chunk.

An engine that scores a prompt reuses no prefix, and holds logits for all of it, which a busy server may have no room
for. So only short prompts are scored. Any other tells of its last position alone, and so many lengths are sent.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from threading import Barrier

from workbench.engines.completions import Request, Row, Scored
from workbench.engines.server import Server, new_salt
from workbench.inputs.tokens import Tokens
from workbench.progress import Progress
from workbench.runners.server import id_finder

AT_ONCE, AT_ONCE_PROMPT, AT_ONCE_DECODED = 16, 64, 8  # requests, and the most tokens that each gives and makes
PREFIX_REQUESTS, LEAST_PREFIX, AFTER_PREFIX = 32, 64, 96  # and tokens
LONG_REQUESTS, AFTER_CHUNK = 16, 128
DECODED = 48  # after the longest prompt. They read all that it left in the cache, and cost little


class Traffic:
    """Its prompts are the measured ones end to end, over and over."""

    def __init__(self, server: Server, tokens: Tokens, progress: Progress) -> None:
        self._server, self._progress, self._id_of = server, progress, id_finder(tokens)
        self._text = [id for ids in tokens.sequences for id in ids]

    def load(self, longest: int, together: bool) -> list[Scored]:
        """Prompts of many lengths, so that some are prefilled while others decode, and batches need padding."""
        stride, requests = max(len(self._text) // AT_ONCE, 1), []
        for number in range(AT_ONCE):
            length = max(longest - number * longest // (AT_ONCE + 4), 2)
            # The first token may be one that the model expects there.
            prompt = [self._text[0], *self._span(2 + number * stride, length - 1)]
            requests.append(Request(prompt, AT_ONCE_DECODED, echo=number % 2 == 0))
        if not together:
            return self._in_turn(requests, "Sending the same requests alone")
        self._progress("Sending requests at once", 0, 1)
        start = Barrier(len(requests))

        def send(request: Request) -> Scored:
            start.wait()
            return self._server.complete(request, self._id_of)

        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(send, requests))

    def repeated(self, prefix: int, longest: int, shared: bool) -> Scored:
        """The prefix once, and then prompts that go on from it."""
        salt = new_salt() if shared else ""
        if shared:
            self._server.complete(Request(self._span(0, prefix), salt=salt), self._id_of)
        # A gateway may drop the salt, and a scored prompt is computed whole all the same.
        like = Request([], echo=not shared, salt=salt)
        return self._growing(like, prefix, longest, PREFIX_REQUESTS, "Sending a repeated prefix")

    def long(self, chunk: int, longest: int) -> Scored:
        """Prompts that end after `chunk`, each computed from its start."""
        return self._growing(Request([]), chunk, longest, LONG_REQUESTS, "Sending long prompts")

    def _growing(self, like: Request, start: int, longest: int, count: int, task: str) -> Scored:
        """All on one sequence, so that the emulation runs it once. The longest goes first, and is continued."""
        self._progress(task, 0, count)
        whole = self._server.complete(like._replace(prompt=self._span(0, longest), max_tokens=DECODED), self._id_of)
        prompt = whole.prompt
        start = start if start < len(prompt) else max(len(prompt) - longest + start, 1)  # the server took less
        lengths = sorted({len(prompt) - step * (len(prompt) - start) // count for step in range(count)} - {len(prompt)})
        # With a scored prompt, the first token that is made is reported only if a second is asked for.
        requests = [like._replace(prompt=prompt[:length], max_tokens=1 + like.echo) for length in lengths]
        rows: list[Row] = [{} for _ in prompt[1:]] + whole.logprobs[len(prompt) - 1 :]
        for length, one in zip(lengths, self._in_turn(requests, task), strict=True):
            rows[length - 1] = one.logprobs[length - 1] if one.made else {}
        return whole._replace(logprobs=rows)

    def _in_turn(self, requests: Sequence[Request], task: str) -> list[Scored]:
        scored = []
        for done, request in enumerate(requests):
            self._progress(task, done, len(requests))
            scored.append(self._server.complete(request, self._id_of))
        return scored

    def _span(self, start: int, length: int) -> list[int]:
        return list(islice(cycle(self._text), start, start + length))
