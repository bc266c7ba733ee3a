"""What a test may not leave behind: a changed setting of torch's, or a running thread."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

STOPPING_SECONDS = 10  # for a thread that has been told to stop
_usual = {}


def torch_settings():
    """Empty until something has imported torch."""
    if "torch" not in sys.modules:
        return {}
    import torch

    with ThreadPoolExecutor(1) as pool:
        for_new_threads = pool.submit(torch.get_num_threads).result()
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:
        precision = "old and new settings disagree"
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    return {
        "default dtype": torch.get_default_dtype(),
        "default device": torch.get_default_device(),
        "function modes": torch._C._len_torch_function_stack(),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")],
        "matmul precision": [precision, *(backend.fp32_precision.replace("none", "ieee") for backend in backends)],
        "threads": (torch.get_num_threads(), for_new_threads),
        "oneDNN": torch.backends.mkldnn.enabled,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def _belongs_to_a_library(thread):
    """Such as tqdm's monitor, which stays for the life of the process."""
    package = (getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__).split(".")[0]
    foreign = isinstance(thread, threading._DummyThread)
    return foreign or thread.daemon and package not in {"workbench", "tests", *sys.stdlib_module_names}


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """Fixtures of a wider scope are set up before this one, so their servers may run on."""
    threads = set(threading.enumerate())
    before = torch_settings()
    _usual.update(_usual or before)
    yield
    started = [thread for thread in set(threading.enumerate()) - threads if not _belongs_to_a_library(thread)]
    if started:
        gc.collect()  # a traceback may still hold a generator, and so its pool
    for thread in started:
        thread.join(STOPPING_SECONDS)
    left = [f"the thread {thread.name} is running" for thread in started if thread.is_alive()]
    after = torch_settings()
    left += [f"torch's {name} went from {old} to {after[name]}" for name, old in _usual.items() if after[name] != old]
    _usual.update(after)  # so that only the test at fault is blamed
    if left:
        pytest.fail(f"After this test, {'; '.join(left)}.", pytrace=False)
