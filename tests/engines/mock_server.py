"""A server whose numbers come from our own decoder, and which can be wrong on one kind of request.

With no `owner` it answers as a gateway might, with tokens as text and no ids, unless it gives `alternatives`.
"""

import copy
import itertools
import json
import threading
import time
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.engines.test_forward import TRITON
from workbench.checkpoint.sources import open_checkpoint
from workbench.engines import choose_engine, read_launch
from workbench.inputs.tokenizer import Tokenizer
from workbench.runners import traffic
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.generation import Decoder
from workbench.runners.emulation.meta_model import MetaModel

BLOCK = 16


@cache
def loaded(folder):
    engine, checkpoint = choose_engine("rules", **read_launch(TRITON)[1]), open_checkpoint(folder)
    weights, runtime = engine.loader(checkpoint, engine.load(checkpoint)).weights, make_runtime("cpu")
    return Decoder(weights, MetaModel(weights, runtime.device), runtime)


@cache
def continued(folder, prompt, count):
    """The ids, and the logits after each but the last."""
    decoder, ids = copy.copy(loaded(folder)), list(prompt)
    decoder._cache = []
    with make_runtime("cpu").computing():
        rows = [decoder.logits(ids)]
        for step in range(count):
            ids.append(int(rows[-1][-1].argmax()))
            rows += [decoder.logits(ids[-1:])] if step < count - 1 else []
    return ids, torch.cat(rows).float()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.keys.add(self.headers["authorization"])
        if self.path == "/v1/models":
            return self.answer(*self.server.listing or (200, {"data": [{"id": "m", "owned_by": self.server.owner}]}))
        return (
            self.answer(200, self.server.pages[self.path]) if self.path in self.server.pages else self.answer(404, {})
        )

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        asked = SimpleNamespace(body=body, path=self.path, salt=body.get("cache_salt") if server.salts else None)
        if native := self.path == "/generate":
            asked.prompt, asked.count = body["input_ids"], body["sampling_params"]["max_new_tokens"]
            asked.echo = body["logprob_start_len"] == 0
        else:
            asked.prompt, asked.count, asked.echo = body["prompt"], body["max_tokens"], body["echo"]
        if len(asked.prompt) + asked.count > server.length:
            return self.answer(400, {"message": f"This model's maximum context length is {server.length} tokens."})
        asked.others = self.batched_with(asked)
        time.sleep(server.delay)
        with server.computing:
            asked.cached = self.cached(asked)
            server.asked.append(asked)
            if not (refusal := server.refusal(asked)):
                ids, logits = continued(server.folder(asked), tuple(asked.prompt), asked.count)
                rows = server.values(logits.clone(), ids, asked)
        return self.answer(*refusal or (200, (self.native if native else self.openai)(asked, ids, rows)))

    def batched_with(self, asked):
        """The first requests of a load wait for each other, so that the luck of threads leaves none of them alone."""
        server = self.server
        if not server.batch or asked.count != traffic.AT_ONCE_DECODED or next(server.arrived) >= server.batch.parties:
            return 0
        server.batch.wait(timeout=120)
        return server.batch.parties - 1

    def cached(self, asked):
        """As in both engines, a prompt that is scored reuses nothing."""
        blocks = [(asked.salt, *asked.prompt[:stop]) for stop in range(BLOCK, len(asked.prompt) + 1, BLOCK)]
        found = 0 if asked.echo else BLOCK * sum(block in self.server.blocks for block in blocks)
        self.server.blocks.update(blocks)
        return found

    def openai(self, asked, ids, rows):
        shown = slice(0 if asked.echo else len(asked.prompt), None)
        values = [None, *rows[range(len(rows)), ids[1:]].tolist()]
        scored = {"tokens": [self.server.tokenizer.decode([id]) for id in ids[shown]], "token_logprobs": values[shown]}
        if self.server.alternatives:
            tops = [{f"token_id:{id}": value for value, id, _ in top} for top in tops_of(rows)]
            scored |= {"tokens": [f"token_id:{id}" for id in ids[shown]], "top_logprobs": [None, *tops][shown]}
        return {"choices": [{"logprobs": scored}]}

    def native(self, asked, ids, rows):
        own = [
            (value, id, None) for value, id in zip([None, *rows[range(len(rows)), ids[1:]].tolist()], ids, strict=True)
        ]
        tops, start, said = [None, *tops_of(rows)], len(asked.prompt), {"cached_tokens": asked.cached}
        for side, shown in (("input", slice(0 if asked.echo else start, start)), ("output", slice(start, None))):
            said |= {f"{side}_token_logprobs": own[shown], f"{side}_top_logprobs": tops[shown]}
        return {"meta_info": said}

    def answer(self, status, document, headers=()):
        self.send_response(status)
        for name, value in {"content-type": "application/json", **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((document if isinstance(document, str) else json.dumps(document)).encode())

    def log_message(self, *arguments):
        pass


def tops_of(rows):
    values, ids = (part.tolist() for part in rows.topk(10))
    return [[(value, id, None) for value, id in zip(*row, strict=True)] for row in zip(values, ids, strict=True)]


class Mock(ThreadingHTTPServer):
    request_queue_size, daemon_threads = 64, False

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.tokenizer = f"http://127.0.0.1:{self.server_port}", Tokenizer.find(open_checkpoint(folder))
        self.folder, self.refusal = lambda asked: folder, lambda asked: None
        self.values = lambda rows, *_: rows.log_softmax(-1)
        self.owner, self.listing, self.pages = None, None, {}
        self.length, self.delay, self.alternatives, self.salts = 48, 0, False, True
        self.keys, self.blocks, self.asked, self.computing = set(), set(), [], threading.Lock()
        self.batch, self.arrived = None, itertools.count()

    def wrong_if(self, condition, folder):
        right = self.folder
        self.folder = lambda asked: folder if condition(asked) else right(asked)

    def handle_error(self, *arguments):
        """The client hangs up on a slow one."""


@contextmanager
def mocked(folder):
    """Fewer requests are sent meanwhile, since each is a pass through the model."""
    fewer = {"AT_ONCE": 4, "AT_ONCE_DECODED": 3, "PREFIX_REQUESTS": 8, "LONG_REQUESTS": 8, "DECODED": 24}
    with Mock(folder) as server, patch.multiple(traffic, **fewer):
        (thread := threading.Thread(target=server.serve_forever, args=[0.01], daemon=True)).start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
