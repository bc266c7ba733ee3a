"""A format that the product has never heard of works once it is listed and a config reader gives it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import workbench
from tests.faults import ROUTERS, S, W, expert
from tests.models import edited, problems, tensors_of
from workbench import formats, intent
from workbench.checkpoint.tensors import read_bytes
from workbench.formats.format import Format, has_magnitude

QUICK = {"engine": "rules", "tokens": 64, "device": "cpu"}
MODULE = expert(4, "down")


class E5M2(Format):
    quantized = True
    dtypes = ("F8_E5M2",)
    max_value = 57344.0
    rounding_error = 0.053

    def encode(self, values):
        return values.clamp(-self.max_value, self.max_value).to(torch.float8_e5m2)

    def has_non_finite(self, tensor):
        return has_magnitude(tensor, 1, 0x7C)

    def nonzero(self, tensor):
        return (np.frombuffer(read_bytes(tensor), np.uint8) & 0x7F) != 0


def write_e5m2(tensors, config):
    config |= {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config["modules_to_not_convert"] = ["lm_head", *ROUTERS]
    for module in [name.removesuffix(W) for name in tensors if name.endswith("_proj.weight")]:
        blocks = tensors[module + W].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scale = tensors[module + S] = blocks.abs().amax((1, 3)) / 57344
        tensors[module + W] = (blocks / scale[:, None, :, None]).flatten(2).flatten(0, 1).to(torch.float8_e5m2)


@pytest.fixture
def model(monkeypatch, demo_bf16, tmp_path):
    format = E5M2("E5M2")

    def read(settings, config):
        scheme = replace(formats.SCHEMES["block"], format=format)
        return replace(intent.native._uniform("fp8", settings, scheme), scale_leaf="weight_scale_inv")

    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, format])
    monkeypatch.setitem(intent._READERS, "fp8", read)
    formats.format_of_dtype.cache_clear()
    yield edited(demo_bf16, tmp_path / "model", write_e5m2)
    formats.format_of_dtype.cache_clear()


def test_it_is_judged_by_its_own_rounding(model, demo_bf16):
    result = workbench.compare(model, demo_bf16, **QUICK)
    assert result.findings == [] and "E5M2" in {row.engine for row in result.modules}
    for layer in result.layers:
        assert layer.weight_error == pytest.approx(0.053, abs=0.003) and layer.weight_error < layer.weight_limit
    assert "Paris" in workbench.generate(model, "What is the capital of France?", engine="rules").text


FAULTS = {
    "scale-gain": lambda tensors, _: tensors[MODULE + S].mul_(1.5),
    "nan-weight": lambda tensors, _: tensors[MODULE + W].view(torch.uint8)[0].fill_(0x7C),  # a number in E4M3
    "bad-scale": lambda tensors, _: tensors[MODULE + S].zero_(),
    "missing-scale": lambda tensors, _: tensors.pop(MODULE + S),
}


@pytest.mark.parametrize("code", FAULTS)
def test_a_fault_in_it_is_found_and_fixed_in_that_format(model, demo_bf16, tmp_path, code):
    broken = edited(model, tmp_path / "broken", FAULTS[code])
    result = workbench.fix(broken, tmp_path / "fixed", reference=demo_bf16, **QUICK)
    assert (problems(result.before), problems(result)) == ({code: {MODULE}}, {})
    fixed, sound = (tensors_of(folder)[MODULE + W] for folder in (tmp_path / "fixed", model))
    assert fixed.dtype == sound.dtype and torch.equal(fixed.float(), sound.float())
