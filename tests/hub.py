"""A stand-in for the hub on this machine, which the real client talks to."""

import errno
import json
import os
import re
import shutil
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode, urlsplit

COMMIT, TOKEN = "1" * 40, "hf_" + "t" * 34
NEXT_COMMIT = "2" * 40
REFUSALS = {
    "org/gated": (401, "GatedRepo"),
    "org/absent": (404, "RepoNotFound"),
    "org/busy": (429, ""),
    "org/forbidden": (403, ""),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        asked = re.match(r"(?:/api/models)?/(org/\w+)(?:/(?:revision|resolve|tree)/(\w+))?/?([^?]*)", self.path)
        repo, revision, file = asked.groups()
        folder = self.server.others.get(repo.removeprefix("org/"), self.server.folder)
        request = self.command, self.path
        if self.server.hiccup and request not in self.server.failed:
            self.server.failed.add(request)
            return self.answer(self.server.hiccup, b"{}")
        if repo in REFUSALS and self.headers.get("authorization") != f"Bearer {TOKEN}":
            return self.answer(REFUSALS[repo][0], b"{}", {"X-Error-Code": REFUSALS[repo][1]})
        if revision not in (None, "main", "v2", COMMIT, NEXT_COMMIT):
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        commit = revision if revision in (COMMIT, NEXT_COMMIT) else self.server.head
        folder = self.server.pushed if commit == NEXT_COMMIT else folder
        if self.server.pushed:
            self.server.head = NEXT_COMMIT
        files = sorted(folder.iterdir())
        if "/tree/" in self.path:
            tree = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": COMMIT} for f in files]
            return self.answer(200, json.dumps(tree).encode())
        if not file:
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": f.name} for f in files]}
            return self.answer(200, json.dumps(info).encode())
        stat = (folder / file).stat()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{sha256(f"{file} {stat.st_mtime_ns}".encode()).hexdigest()}"'}
        if self.server.cdn and file.endswith(".safetensors"):
            self.server.signed += 1
            signature = urlencode({"range": self.headers.get("range", ""), "number": self.server.signed})
            headers |= {"Location": f"{self.server.cdn.endpoint}{self.path}?{signature}", "X-Linked-Size": stat.st_size}
            return self.answer(302, b"", headers)
        if "number" in (signature := dict(parse_qsl(urlsplit(self.path).query))):
            self.server.uses[signature["number"]] += 1
            expired = self.server.uses[signature["number"]] > self.server.most_uses
            other_range = signature.get("range") not in (None, self.headers.get("range"))
            if expired or other_range or "authorization" in self.headers:
                self.server.refused += 1
                return self.answer(403, b"{}")
        with (folder / file).open("rb") as opened:
            if self.server.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))):
                start = opened.seek(int(wanted[1]))
                part = opened.read(int(wanted[2]) + 1 - start)
                headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{stat.st_size}"
                return self.answer(206, part, headers)
            return self.answer(200, opened.read(), headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), **(headers or {})}
        if self.command == "GET" and self.server.cut and re.search(self.server.cut, self.path):
            request = urlsplit(self.path).path, self.headers.get("range")
            self.server.cuts[request] += 1
            if self.server.cuts[request] <= self.server.most_cuts:
                body = body[: len(body) // 2]
                if status == 206 and not self.server.states_length:
                    del headers["Content-Length"]
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.server.sent.append(len(body) * (self.command == "GET"))  # before the client can have it
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder, **others):
    """`org/NAME` is one of the others, or else the folder. `sent` counts the bytes of all bodies."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.others, server.ranges, server.sent = folder, others, True, []
        server.head, server.pushed = COMMIT, None  # a folder that becomes the next commit, after one more request
        server.hiccup, server.failed = None, set()  # a status that each request gets once
        server.cut, server.most_cuts, server.cuts = "", 1, Counter()  # responses to these paths stop half way
        server.states_length = True  # of a range that is cut
        server.cdn, server.signed = None, 0  # another server, which shards are redirected to
        server.uses, server.most_uses, server.refused = Counter(), float("inf"), 0  # of signed addresses, at the CDN
        server.handle_error = lambda *arguments: None  # the client hangs up on a whole shard
        server.socket.listen(64)
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


class Disk:
    """Pretends that what is fetched goes to a disk of `size` bytes, and that `apart` is on another."""

    def __init__(self, size, apart, monkeypatch):
        from workbench.checkpoint.fetched import Scratch

        self.size, self.peak, self._files, lock = size, 0, weakref.WeakSet(), threading.RLock()
        usage, opened, pwrite = shutil.disk_usage, Scratch.__init__, os.pwrite

        def open_file(file, folder):
            opened(file, folder)
            with lock:
                self._files.add(file)

        def write(descriptor, piece, position):
            with lock:
                if self.used + max(position + len(piece) - os.fstat(descriptor).st_size, 0) > self.size:
                    raise OSError(errno.ENOSPC, "No space left on device")
                written = pwrite(descriptor, piece, position)
                self.peak = max(self.peak, self.used)
                return written

        def disk_usage(path):
            with lock:
                return usage(path) if Path(path).is_relative_to(apart) else SimpleNamespace(free=self.size - self.used)

        monkeypatch.setattr("workbench.checkpoint.fetched._STORES", weakref.WeakSet())  # none of an earlier test's
        monkeypatch.setattr(Scratch, "__init__", open_file)
        monkeypatch.setattr(os, "pwrite", write)
        monkeypatch.setattr(shutil, "disk_usage", disk_usage)

    @property
    def used(self):
        return sum(os.fstat(file.descriptor).st_size for file in self._files)


def point_at(server, monkeypatch, scratch):
    """This process's client, with an empty cache."""
    from huggingface_hub import constants

    template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(scratch / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(scratch / "no token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
