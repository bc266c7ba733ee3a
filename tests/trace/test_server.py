"""A server beside a trace, which only eager mode can give."""

import pytest

import workbench
from tests.engines.mock_server import mocked
from tests.models import reconfigured
from tests.trace.test_saved import rewritten

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clean(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    workbench.trace(demo, tokens=32, save=folder / "eager")
    return rewritten(folder / "eager", folder / "compiles", name="vllm", compiles=True)


def checked(model, served, dump, **options):
    with mocked(served) as server:
        server.owner, server.alternatives, server.length = "vllm", True, 100
        return workbench.trace(model, dump=dump, server=server.url, engine="rules", tokens=64, **options)


def test_a_wrong_server_with_a_clean_trace_points_at_compilation(demo_bf16, clean, tmp_path):
    served = reconfigured(demo_bf16, tmp_path / "served", norm_topk_prob=False)
    result = checked(demo_bf16, served, clean)
    (found,) = result.errors
    assert found.code == "server-mismatch" and found.details["eager_is_right"] and "CUDA graphs" in found.explanation
    assert result.server.agrees is False and not any(row.is_wrong for row in result.trace)
    assert "eager_is_right" not in checked(demo_bf16, served, clean, layers="0").errors[0].details


def test_a_right_server_leaves_it_sound(demo_bf16, clean):
    result = checked(demo_bf16, demo_bf16, clean)
    assert result.status == "sound" and "the server" in result.verdict
