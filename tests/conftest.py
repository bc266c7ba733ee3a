import os
import tempfile

import pytest

from tests import needs
from tests.leftovers import nothing_left_behind  # noqa: F401 (every test uses it)

# Before anything can import vLLM or the hub client.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # tests share their cores with probes and browsers
os.environ["FP8_WORKBENCH_CACHE_SIZE"] = "0"  # no test sees another's answers, or the developer's

PASSED_QUICK = "workbench/passed-quick"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave out slow tests, and all that need something outside.")
    parser.addoption("--after-quick", action="store_true", help="Leave out those that passed the last --quick run.")


def pytest_configure(config):
    if config.getoption("quick"):
        home = tempfile.TemporaryDirectory()  # so that no installed engine is found
        config.add_cleanup(home.cleanup)
        os.environ.update({needs.QUICK: "1", "FP8_WORKBENCH_HOME": home.name})
        config.option.markexpr = config.option.markexpr or "not slow"


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("quick") and not hasattr(config, "workerinput"):
        config.cache.set(PASSED_QUICK, [report.nodeid for report in terminalreporter.stats.get("passed", [])])


def pytest_collection_modifyitems(config, items):
    if config.getoption("after_quick"):
        passed = set(config.cache.get(PASSED_QUICK, []))
        items[:] = [item for item in items if item.nodeid not in passed]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI's whole run, a test may skip only for want of a card or of ../shared."""
    report = yield
    excused = (
        item.config.getoption("quick") or item.get_closest_marker("gpu") or needs.NOT_SHARED in str(report.longrepr)
    )
    if report.skipped and os.environ.get("CI") and not excused:
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """Switches the cache on, empty."""
    from workbench import cache

    monkeypatch.delenv(cache.SIZE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return cache.folder()


@pytest.fixture
def ordered_sums(monkeypatch):
    """For equality to the last bit: oneDNN and threads split a sum differently for each shape of matrix."""
    import torch

    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def demo_bf16():
    from workbench.resources import DEMO_MODEL

    return DEMO_MODEL


@pytest.fixture(scope="session")
def demo_fp8(demo_bf16, tmp_path_factory):
    import workbench

    out = tmp_path_factory.mktemp("demo") / "fp8"
    workbench.quantize(demo_bf16, out, pow2_scales=False)
    return out
