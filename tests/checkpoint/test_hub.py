"""Hub ids, through the real client: against a server on this machine, and for Granite against the hub."""

import json
import re
import threading
import time
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http, get_session

import workbench
from tests import needs
from tests.checkpoint.listings import error, fp8_moe, problems

COMMIT, TOKEN = "1" * 40, "hf_" + "t" * 34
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
        folder = self.server.folder
        request = self.command, self.path
        if self.server.hiccup and request not in self.server.failed:
            self.server.failed.add(request)
            return self.answer(self.server.hiccup, b"{}")
        if repo in REFUSALS and self.headers.get("authorization") != f"Bearer {TOKEN}":
            return self.answer(REFUSALS[repo][0], b"{}", {"X-Error-Code": REFUSALS[repo][1]})
        if revision not in (None, "main", "v2", COMMIT):
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = sorted(folder.iterdir())
        if "/tree/" in self.path:
            tree = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": COMMIT} for f in files]
            return self.answer(200, json.dumps(tree).encode())
        if not file:
            info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": f.name} for f in files]}
            return self.answer(200, json.dumps(info).encode())
        whole = (folder / file).read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{sha256(whole).hexdigest()}"'}
        if self.server.ranges and (wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("range", ""))):
            part = whole[: int(wanted[1]) + 1]
            return self.answer(206, part, headers | {"Content-Range": f"bytes 0-{len(part) - 1}/{len(whole)}"})
        return self.answer(200, whole, headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def moved(monkeypatch, tmp_path):
    """Gives the bytes that the client has received, from an empty cache."""
    responses = []
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(get_session().event_hooks, "response", [responses.append])
    return lambda: sum(response.num_bytes_downloaded for response in responses)


@pytest.fixture
def hub(monkeypatch, tmp_path, moved):
    listing = fp8_moe()
    listing.ignore_list().remove("model.layers.1.mlp.gate")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.ranges = listing.write(tmp_path / "served", shards=2, filled=True), True
        server.hiccup, server.failed = None, set()  # a status that each request gets once
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
        server.handle_error = lambda *arguments: None  # the client hangs up on a whole shard
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def finds_the_router(source, **options):
    found = problems(workbench.audit(source, engine="rules", **options))
    return found == [error("unquantized-in-fp8-module", "model.layers.1.mlp.gate")]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("source", ["org/model", "org/model@v2"])
def test_an_audit_reads_only_headers_even_from_a_mirror_that_ignores_ranges(hub, moved, source, ranges):
    hub.ranges = ranges
    assert finds_the_router(source)
    assert 0 < moved() < sum(file.stat().st_size for file in hub.folder.iterdir()) / 5


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("org/gated", "is gated"),
        ("org/absent", "not found on the hub"),
        ("org/busy", "rate limit"),
        ("org/forbidden", "refused access"),
        ("org/model@v3", "no such revision"),
    ],
)
def test_each_refusal_has_its_own_message(hub, source, said):
    with pytest.raises(workbench.WorkbenchError, match=f"^{source}.*{said}"):
        workbench.audit(source, engine="rules")


@pytest.mark.parametrize("values", [False, True])
@pytest.mark.parametrize("status", [429, 500, 503])
def test_one_failure_of_each_request_ends_nothing(hub, status, values):
    hub.hiccup = status
    assert finds_the_router("org/model", values=values)
    assert len(hub.failed) >= 5


def test_a_token_opens_a_gated_model(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert finds_the_router("org/gated")


def test_a_shard_that_was_uploaded_in_part_is_named(hub):
    shard = max(hub.folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(workbench.WorkbenchError, match=f"{shard.name} is cut short"):
        workbench.audit("org/model", engine="rules")


def test_offline_only_a_whole_cached_copy_is_used(hub):
    assert finds_the_router("org/headers") and finds_the_router("org/whole", values=True)
    hub.shutdown()
    hub.server_close()
    assert finds_the_router("org/whole")
    with pytest.raises(workbench.WorkbenchError, match="offline"):
        workbench.audit("org/headers", engine="rules")


def test_an_audit_of_granite_moves_under_5_mb(request):
    needs.granite()
    moved = request.getfixturevalue("moved")
    result = workbench.audit(needs.GRANITE, engine="rules")
    assert result.findings == [] and {row.layer for row in result.modules} >= set(range(24))
    assert 0 < moved() < 5e6
