from contextlib import ExitStack

import pytest
import torch
from transformers import AutoModelForCausalLM


@pytest.fixture(scope="module")
def demo(demo_bf16):
    return AutoModelForCausalLM.from_pretrained(demo_bf16, dtype=torch.bfloat16)


@pytest.fixture
def undo():
    with ExitStack() as stack:
        yield stack
