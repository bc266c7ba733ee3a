"""Wide smoothing factors in four bits, where a small column rounds to zeros, and norms that multiply by 1 + w."""

import pytest
import torch

import workbench
from tests.models import edited, problems, tiny_model

QUICK = {"engine": "rules", "tokens": 64, "device": "cpu"}
READERS = {
    "input_layernorm": ("self_attn.q", "self_attn.k", "self_attn.v"),
    "post_attention_layernorm": ("mlp.gate", "mlp.up"),
}
NORMS = {f"model.layers.{layer}.{norm}" for layer in (0, 1) for norm in READERS}
OFFSETS = {"gemma": 1, "llama": 0}


@pytest.fixture(scope="module", params=OFFSETS)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    tiny_model(request.param, folder, head_dim=64)
    return folder, OFFSETS[request.param]


def smoothed(source, folder, offset, scheme, damage=lambda tensors: None):
    def smooth(tensors, _):
        noise = torch.Generator().manual_seed(3)
        for layer in ("model.layers.0.", "model.layers.1."):
            for norm, readers in READERS.items():
                factors = torch.empty(256).log_normal_(0, 0.6, generator=noise)
                weight = tensors[f"{layer}{norm}.weight"]
                weight.copy_((weight.float() + offset) / factors - offset)
                for reader in readers:
                    tensors[f"{layer}{reader}_proj.weight"] *= factors
            factors = torch.empty(256).log_normal_(0, 0.6, generator=noise)
            tensors[f"{layer}mlp.up_proj.weight"] /= factors[:, None]
            tensors[f"{layer}mlp.down_proj.weight"] *= factors
        damage(tensors)

    workbench.quantize(edited(source, folder / "smoothed", smooth), folder / "model", scheme=scheme, engine="rules")
    return folder / "model"


@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
def test_wide_factors_are_no_fault(family, tmp_path, scheme):
    source, offset = family
    result = workbench.compare(smoothed(source, tmp_path, offset, scheme), source, **QUICK)
    assert problems(result).keys() <= {"unknown-architecture"}


def test_the_wrong_offset_is_named_and_fixed(family, tmp_path):
    source, offset = family
    result = workbench.fix(smoothed(source, tmp_path, 1 - offset, "int4"), reference=source, dry_run=True, **QUICK)
    (found,) = result.before.errors
    assert (found.code, set(found.modules)) == ("norm-offset", NORMS)
    assert f"multiplies by {'1 + w' if offset else 'w'}." in found.message
    assert result.errors == [] and result.output.kl < result.before.output.kl


def test_a_few_wrong_channels_of_a_smoothed_norm_are_still_found(family, tmp_path):
    source, offset = family
    norm = "model.layers.1.input_layernorm"
    model = smoothed(source, tmp_path, offset, "int4", lambda tensors: tensors[f"{norm}.weight"][::16].add_(1))
    (found,) = workbench.compare(model, source, **QUICK).errors
    assert (found.code, found.modules) == ("unexplained-error", [norm])
