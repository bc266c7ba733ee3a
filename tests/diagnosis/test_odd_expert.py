"""Experts that are stored alike are checked once. That must give what checking each of them gives."""

import random
from dataclasses import replace

import pytest

import workbench
from tests import needs
from tests.checkpoint.listings import DIALECTS, fp8_moe
from workbench.checkpoint import model
from workbench.checkpoint.folder import open_folder
from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.tensors import Computed, total_bytes


def other_suffix(name, tensor):
    stem, _, leaf = name.rpartition(".")
    other = {"weight_scale": "weight_scale_inv", "weight_scale_inv": "weight_scale", "weight": "weight_packed"}
    return {name: None, f"{stem}.{other.get(leaf, 'activation_scale')}": tensor}


def one_more(leaf):
    return lambda name, tensor: {f"{owner_of(name)}.{leaf}": Computed("F32", (3,), None)}


ODDITIES = {
    "absent": lambda name, tensor: {name: None},
    "dtype": lambda name, tensor: {name: Computed("F16", tensor.shape, None)},
    "shape": lambda name, tensor: {name: Computed(tensor.dtype, (*tensor.shape[:-1], 7), None)},
    "suffix": other_suffix,
    **{leaf: one_more(leaf) for leaf in ("scale", "input_scale", "weight_scale_2", "weight_zero_point", "bias")},
}


def with_odd_expert(checkpoint, oddity, draw):
    name = draw.choice([name for name in checkpoint.tensors if ".experts." in name])
    return checkpoint.with_tensors(ODDITIES[oddity](name, checkpoint.tensors[name]))


@pytest.fixture(params=[*DIALECTS, "produced/nvfp4", "produced/w4a16"])
def healthy(request, tmp_path):
    name = request.param
    return open_folder(fp8_moe(name).write(tmp_path) if name in DIALECTS else needs.shared(name))


def test_one_odd_expert_is_told_as_if_each_were_checked(healthy, monkeypatch):
    assert healthy.alike == healthy.places.keys()
    draw = random.Random(0)
    odd = [with_odd_expert(healthy, oddity, draw) for oddity in ODDITIES for _ in range(2)]
    results = [workbench.audit(checkpoint, engine="rules") for checkpoint in (healthy, *odd)]
    assert any(result.findings != results[0].findings for result in results)
    for checkpoint, result in zip((healthy, *odd), results, strict=True):
        owned = {name for module in checkpoint.modules.values() for name in module.tensor_names}
        assert checkpoint.loose_tensors == checkpoint.tensors.keys() - owned
        assert result.stored_bytes == total_bytes(checkpoint.tensors)
    monkeypatch.setattr(model, "are_stored_alike", lambda *given: False)
    assert [workbench.audit(replace(checkpoint), engine="rules") for checkpoint in (healthy, *odd)] == results
