import json
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from workbench.runners.devices import make_runtime

# In a process of its own, since torch cannot unset these. Each setting is made in a fork.
PRECISIONS = """
import json, os, sys, torch
from workbench.runners.devices import make_runtime

def settings():
    try:
        old = torch.get_float32_matmul_precision()
    except RuntimeError:
        old = "mixed"
    return [old, torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision]

for line in sys.argv[1:]:
    if os.fork() == 0:
        exec(line)
        before = settings()
        with make_runtime("cpu").computing():
            during = settings()
        after = settings()
        torch.backends.fp32_precision = "ieee"
        print(json.dumps([before, during, after, settings()]), flush=True)
        os._exit(0)
    os.wait()
"""


def test_tf32_is_off_while_computing_and_restored_however_the_caller_set_it():
    lines = ["torch.backends.fp32_precision = 'tf32'", "pass", "torch.backends.cuda.matmul.fp32_precision = 'tf32'"]
    lines += ["torch.set_float32_matmul_precision('medium')", "torch.backends.cuda.matmul.allow_tf32 = True"]
    printed = subprocess.check_output([sys.executable, "-c", PRECISIONS, *lines], text=True)
    runs = list(map(json.loads, printed.splitlines()))
    assert len(runs) == len(lines)
    for before, during, after, _ in runs:
        assert during == ["highest", "ieee", "ieee"] and after == before
    assert runs[0][3] == ["highest", "ieee", "ieee"]  # still following the global setting


def test_several_readers_read_at_once_in_order_and_only_so_far_ahead():
    runtime, started = replace(make_runtime("cpu"), readers=4), []
    together = threading.Barrier(4, timeout=60)

    def read(item):
        started.append(item)
        if item < 4:
            together.wait()
        return [item]

    for expected, (item, weights) in zip(range(20), runtime.read_ahead(range(20), read), strict=True):
        assert (item, weights) == (expected, [expected]) and max(started) <= item + 4


def test_a_readers_failure_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(replace(make_runtime("cpu"), readers=4).read_ahead(range(9), lambda item: [1 / (item - 5)]))
