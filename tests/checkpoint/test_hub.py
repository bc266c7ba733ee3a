"""Hub ids, through the real client: against a server on this machine, and for Granite against the hub."""

import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download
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
    for module in (_http, file_download):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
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


@pytest.fixture
def cdn(hub, monkeypatch):
    """It holds each address to the range that it was signed for, and takes no token. Headers are over 128 KiB."""
    for shard in hub.folder.glob("*.safetensors"):
        raw = shard.read_bytes()
        end = 8 + int.from_bytes(raw[:8], "little")
        shard.write_bytes((end - 8 + 2**17).to_bytes(8, "little") + raw[8:end] + b" " * 2**17 + raw[end:])
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with serving(hub.folder) as hub.cdn:
        yield hub.cdn


@pytest.mark.parametrize("values", [False, True])
def test_a_signed_address_is_reused_only_if_it_serves_every_range(hub, cdn, values):
    assert finds_the_router("org/model", values=values)
    assert (hub.signed, cdn.refused) == (4, 0)  # for each shard, the first read and all the rest


def test_an_address_that_has_expired_is_signed_again(cdn):
    cdn.most_uses = 2
    assert finds_the_router("org/model", values=True) and cdn.refused


@pytest.mark.parametrize("states_length", [True, False])
def test_one_cut_of_each_response_ends_nothing(hub, cdn, states_length):
    hub.cut, cdn.cut, cdn.states_length = "api/|json", "safetensors", states_length
    assert finds_the_router("org/model", values=True)
    assert len(hub.cuts) >= 3 and len(cdn.cuts) >= 3


@pytest.mark.parametrize("cut", ["api/", "config.json", "safetensors$"])
def test_a_response_that_is_always_cut_is_not_called_offline(hub, cut):
    hub.cut, hub.most_cuts = cut, float("inf")
    with pytest.raises(workbench.WorkbenchError, match=r"^org/model: the hub's response broke off"):
        workbench.audit("org/model", engine="rules")


def test_a_token_opens_a_gated_model(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert finds_the_router("org/gated")


def test_a_shard_that_was_uploaded_in_part_is_named(hub):
    shard = max(hub.folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(workbench.WorkbenchError, match=f"{shard.name} is cut short"):
        workbench.audit("org/model", engine="rules")


def test_offline_only_a_whole_cached_copy_is_used(hub):
    assert finds_the_router("org/headers") and finds_the_router(open_checkpoint("org/whole", access="download"))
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
