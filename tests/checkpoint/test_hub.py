"""Hub ids, through the real client: against a server on this machine, and for Granite against the hub."""

import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http, get_session

import workbench
from tests import needs
from tests.checkpoint.listings import error, fp8_moe, problems
from tests.hub import TOKEN, point_at, serving
from workbench.checkpoint.sources import open_checkpoint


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
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    with serving(listing.write(tmp_path / "served", shards=2, filled=True)) as server:
        point_at(server, monkeypatch, tmp_path)
        yield server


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
    assert finds_the_router("org/headers") and finds_the_router(open_checkpoint("org/whole"))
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
