"""We run inside notebooks and trainers: their settings of torch do not reach us, and ours do not reach them."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import workbench
from tests.engines.stand_in_llm import llm_holding
from tests.faults import FAULTS
from tests.leftovers import torch_settings
from tests.models import edited, tensors_of, tiny_model
from tests.needs import ROOT
from workbench.isolation import isolated
from workbench.runners.devices import make_runtime
from workbench.torch_state import DefaultDtype, Settings, ieee_float32

QUICK = {"engine": "rules", "tokens": 48, "device": "cpu", "memory": "1GB"}


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def in_a_trainer(dtype=torch.bfloat16):
    """The meta device stands for a card: whatever is made there by default cannot be mixed with our tensors."""
    torch.set_float32_matmul_precision("medium")
    try:
        with default_dtype(dtype), torch.device("meta"), torch.inference_mode(), torch.autocast("cpu", torch.float16):
            yield
    finally:
        torch.set_float32_matmul_precision("highest")


def bits(named_tensors):
    return {name: (t.dtype, t.flatten().view(torch.uint8).numpy().tobytes()) for name, t in named_tensors}


def measured(result):
    return result.status, result.findings, result.layers, result.output


@pytest.fixture(scope="module")
def given(demo_bf16, demo_fp8, tmp_path_factory):
    broken = edited(demo_fp8, tmp_path_factory.mktemp("isolation") / "broken", FAULTS["scales_doubled"].plant)
    return SimpleNamespace(bf16=demo_bf16, fp8=demo_fp8, broken=broken, tensors=tensors_of(demo_bf16))


def written(result, out):
    return result.status, bits(tensors_of(out).items())


def verified(given, out):
    """Against an engine that holds the embedding alone, and another value of it."""
    name, model = "model.embed_tokens.weight", torch.nn.Module()
    model.model = torch.nn.Module()
    model.model.embed_tokens = torch.nn.Embedding.from_pretrained(given.tensors[name].flip(1))
    with llm_holding(model, given.bf16) as llm:
        result = workbench.verify(llm, iter([(name, given.tensors[name])]))
        sent = workbench.digest(llm, iter([(name, given.tensors[name])]))
        assert dict(sent).keys() == {name} and workbench.verify(llm, sent).findings == result.findings
    assert result.status == "broken"
    return result.findings


ROLLOUTS = [{"prompt_ids": [5, 6], "response_ids": list(range(40)), "logprobs": [-1.5] * 40}]
JOBS = {
    "audit": lambda g, out: measured(workbench.audit(g.broken, values=True, engine="rules")),
    "sample": lambda g, out: measured(workbench.compare(g.broken, g.bf16, sample="1MB", engine="rules")),
    "compare": lambda g, out: measured(workbench.compare(g.broken, g.bf16, **QUICK)),
    "diff": lambda g, out: measured(workbench.diff(g.fp8, g.broken, **QUICK)),
    "fix": lambda g, out: written(workbench.fix(g.broken, out, reference=g.bf16, **QUICK), out),
    "plan": lambda g, out: written(workbench.plan(g.fp8, g.bf16, out=out, **QUICK | {"tokens": 256}), out),
    "quantize": lambda g, out: written(workbench.quantize(g.bf16, out, scheme="nvfp4"), out),
    "record": lambda g, out: (
        workbench.record(g.bf16, out, tokens=48, device="cpu").status,
        measured(workbench.compare(g.fp8, out, **QUICK)),
    ),
    "sync": lambda g, out: measured(workbench.sync(g.fp8, g.bf16, lambda pairs: (pair for pair in pairs), **QUICK)),
    "generate": lambda g, out: workbench.generate(g.fp8, "The capital of", max_tokens=3, engine="rules").text,
    "verify": verified,
    "mismatch": lambda g, out: workbench.mismatch(g.fp8, g.bf16, iter(ROLLOUTS), engine="rules", device="cpu").mismatch,
    "SyncQuantizer": lambda g, out: bits(workbench.SyncQuantizer(g.fp8)(iter(g.tensors.items()))),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_a_trainers_settings_change_no_result_and_stay_as_they_were(job, given, tmp_path):
    wanted = JOBS[job](given, tmp_path / "usual")
    with in_a_trainer():
        before = torch_settings(), dict(os.environ), torch.get_rng_state().tolist()
        assert JOBS[job](given, tmp_path / "trainer") == wanted
        assert (torch_settings(), dict(os.environ), torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize(("family", "dtype"), [("qwen3_next", torch.float64), ("deepseek_v3", torch.float16)])
def test_nor_does_another_default_dtype_in_another_family(family, dtype, tmp_path):
    tiny_model(family, tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8")
    wanted = measured(workbench.compare(tmp_path / "fp8", tmp_path / "bf16", **QUICK))
    with default_dtype(dtype):
        assert measured(workbench.compare(tmp_path / "fp8", tmp_path / "bf16", **QUICK)) == wanted


# In a new process, where the threads also race to import torch and transformers.
THREE_AT_ONCE = """
import os, sys, workbench
from concurrent.futures import ThreadPoolExecutor
from tests.leftovers import torch_settings

def compare(_):
    return workbench.compare(*sys.argv[1:], engine="rules", tokens=48, device="cpu", memory="1GB")

with ThreadPoolExecutor(3) as pool:
    results = list(pool.map(compare, range(3)))
    import torch
    assert torch.get_default_dtype() == torch.float32
    torch.set_float32_matmul_precision("high")
    before, torch.set_default_dtype = torch_settings(), None  # not even for a moment
    results += pool.map(compare, range(3))
assert torch_settings() == before and before["threads"][0] == before["threads"][1]
assert all((result.status, result.output) == ("sound", results[0].output) for result in results)
assert not [name for name in os.environ if "CACHE_CAPACITY" in name]
"""


def test_three_threads_compare_at_once(demo_fp8, demo_bf16):
    environment = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    command = [sys.executable, "-c", THREE_AT_ONCE, demo_fp8, demo_bf16]
    subprocess.run(command, check=True, cwd=ROOT, env=environment | {"OMP_NUM_THREADS": "2"})


def test_the_callers_own_code_runs_under_the_callers_settings():
    @isolated
    def job(pairs, callback):
        yield from (Settings.current(), next(pairs), callback(), Settings.current())

    with in_a_trainer():
        theirs = Settings.current()
        seen = [(inner, Settings.current()) for inner in job((Settings.current() for _ in "x"), Settings.current)]
    assert theirs != Settings() and seen == [(inner, theirs) for inner in (Settings(), theirs, theirs, Settings())]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_threads_own_default_dtype_acts_as_torchs_does(dtype):
    def made():
        whole, noise = torch.arange(1001, 1004), torch.Generator().manual_seed(0)
        literal = torch.tensor([[0.1]]), torch.full((2,), 1e30), torch.full((2,), 3), torch.arange(0.1, 1)
        promoted = whole / 7, 7 / whole, whole / whole, whole * 0.1, whole.sqrt(), torch.where(whole > 1001, 0.1, 0.3)
        stated = whole.half(), whole.double(), whole.to(dtype), torch.tensor(whole.double().numpy()), whole + 1
        return bits(enumerate([*literal, *promoted, *stated, torch.randn(3, generator=noise), torch.zeros(1)]))

    wanted = made()
    with default_dtype(dtype), DefaultDtype(torch.float32):
        assert made() == wanted


def test_tf32_stays_off_until_the_last_run_has_ended():
    first, second = ieee_float32(), ieee_float32()
    with in_a_trainer():
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert torch.get_float32_matmul_precision() == "highest"
        second.__exit__(None, None, None)
        assert torch.get_float32_matmul_precision() == "medium"


def test_workers_share_the_cores_and_other_threads_keep_them_all():
    def work(_):
        together.wait()
        with ThreadPoolExecutor(1) as pool:
            return torch.get_num_threads(), pool.submit(torch.get_num_threads).result()

    together, usual = threading.Barrier(2, timeout=60), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert list(make_runtime("cpu").map(work, range(2), 2)) == [(1, 2)] * 2
    finally:
        torch.set_num_threads(usual)


LEAVING = """
import threading, pytest, torch, tests.leftovers
from tests.leftovers import nothing_left_behind
tests.leftovers.STOPPING_SECONDS = 0

def start(stop):
    threading.Thread(target=stop.wait, name="forgotten", daemon=True).start()

@pytest.fixture(scope="module")
def server():
    start(stop := threading.Event())
    yield
    stop.set()

def test_dtype(): torch.set_default_dtype(torch.bfloat16)
def test_thread(): start(threading.Event())
def test_innocent(server): pass
"""


def test_a_test_that_leaves_something_behind_fails(tmp_path):
    (tmp_path / "test_leaving.py").write_text(LEAVING)
    command = [sys.executable, "-m", "pytest", "-q", tmp_path]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert "3 passed, 2 errors" in said and "the thread forgotten is running" in said
    assert "default dtype went from torch.float32 to torch.bfloat16" in said
