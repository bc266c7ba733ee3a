"""Updates of 4-bit models."""

import shutil

import pytest
import torch

import workbench
from tests import needs
from tests.jobs.test_sync import fuse
from tests.models import edited, problems, tensors_of, tiny_model

QUICK = {"engine": "rules", "tokens": 32, "device": "cpu"}
HEADERS = {"engine": "rules", "measure": False}
QUERY, KEY, VALUE = (f"model.layers.1.self_attn.{part}_proj" for part in "qkv")


@pytest.fixture(scope="module")
def served(demo_bf16, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    for scheme in ("nvfp4", "mxfp4", "int4"):
        workbench.quantize(demo_bf16, folder / scheme, scheme=scheme, engine="rules")
    return folder


def as_bytes(tensors):
    return {n: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes()) for n, t in dict(tensors).items()}


def in_one_buffer(tensors):
    buffer = torch.empty(max(tensor.numel() for tensor in tensors.values()), dtype=torch.bfloat16)
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor) if "_proj" in name else tensor


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "int4"])
def test_the_quantizer_yields_what_quantize_writes_in_any_order_and_layout(served, demo_bf16, scheme):
    quantize, trained = workbench.SyncQuantizer(served / scheme), tensors_of(demo_bf16)
    wanted = as_bytes(tensors_of(served / scheme))
    assert as_bytes(quantize(in_one_buffer(trained))) == wanted
    assert as_bytes(quantize(reversed(fuse(trained).items()))) == wanted


def test_gpt_oss_has_its_experts_turned_and_interleaved(tmp_path):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64}  # down is square
    tiny_model("gpt_oss", tmp_path / "bf16", **sizes)
    workbench.quantize(tmp_path / "bf16", tmp_path / "mxfp4", scheme="mxfp4", engine="rules")
    sent = workbench.SyncQuantizer(tmp_path / "mxfp4")(tensors_of(tmp_path / "bf16").items())
    assert as_bytes(sent) == as_bytes(tensors_of(tmp_path / "mxfp4"))


def test_a_global_scale_is_shared_and_follows_the_weights(served, demo_bf16):
    quantize, trained = workbench.SyncQuantizer(served / "nvfp4"), tensors_of(demo_bf16)
    pairs = [(f"{name}.weight", trained[f"{name}.weight"] * gain) for name, gain in ((QUERY, 1), (KEY, 8), (VALUE, 1))]
    scales = [tensor.item() for name, tensor in quantize(pairs) if name.endswith("global_scale")]
    assert scales == [pytest.approx(6 * 448 / pairs[1][1].abs().max().item())] * 3
    with pytest.raises(workbench.WorkbenchError, match=r"only part of .*k_proj.*share a global scale"):
        list(quantize(pairs[:2]))


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "w4a16"])
def test_llmcompressors_models_get_their_own_tensors_and_a_sound_update(name):
    model, trainer = needs.shared(f"produced/{name}"), needs.shared("produced/bf16")
    sent, stored = as_bytes(workbench.SyncQuantizer(model)(tensors_of(trainer).items())), as_bytes(tensors_of(model))
    assert {name: one[:2] for name, one in sent.items()} == {name: one[:2] for name, one in stored.items()}
    assert all(sent[name] == stored[name] for name in stored if name.endswith(("input_global_scale", "_shape")))
    result = workbench.sync(model, trainer, **QUICK)
    assert (result.status, problems(result)) == ("sound", {}) and any("GPTQ" in note for note in result.notes)


def test_input_scales_that_the_new_weights_outgrow_are_named(tmp_path):
    model, norm = needs.shared("produced/nvfp4"), "model.layers.1.input_layernorm.weight"
    grown = edited(needs.shared("produced/bf16"), tmp_path / "grown", lambda tensors, _: tensors[norm].mul_(8))
    assert QUERY in problems(workbench.sync(model, grown, gpu="b200", **QUICK))["activation-clipping"]


def test_an_update_is_measured_with_the_trainers_weights(served, demo_bf16, tmp_path):
    moved = edited(demo_bf16, tmp_path / "moved", lambda tensors, _: [tensor.mul_(1.2) for tensor in tensors.values()])
    workbench.quantize(moved, tmp_path / "nvfp4", scheme="nvfp4", engine="rules")
    result = workbench.sync(served / "nvfp4", moved, **QUICK)
    assert (
        result.status == "sound" and result.output.kl == workbench.compare(tmp_path / "nvfp4", moved, **QUICK).output.kl
    )


@pytest.mark.parametrize(("name", "why"), [("quip-w4a16", "rotated"), ("smoothquant-fp8", "SmoothQuantModifier")])
def test_a_declared_transform_is_refused(name, why):
    model, trainer = needs.shared(f"produced/{name}"), needs.shared("produced/bf16")
    for attempt in (lambda: workbench.SyncQuantizer(model), lambda: workbench.sync(model, trainer, **HEADERS)):
        with pytest.raises(workbench.WorkbenchError, match=f"cannot be made from a trainer's weights.*{why}"):
            attempt()


def test_smoothing_that_is_not_declared_is_seen_in_the_values(tmp_path):
    model = shutil.copytree(
        needs.shared("produced/smoothquant-fp8"), tmp_path / "m", ignore=shutil.ignore_patterns("*.yaml")
    )
    with pytest.raises(workbench.WorkbenchError, match=r"factors were moved from .*layernorm"):
        workbench.sync(model, needs.shared("produced/bf16"), **QUICK)


def test_a_rotation_that_is_not_declared_is_seen_in_the_values(served, demo_bf16, tmp_path):
    def rotate(tensors, _):
        rows = tensors["model.embed_tokens.weight"]
        rows.copy_(rows.float() @ torch.linalg.qr(torch.randn(rows.shape[1], rows.shape[1])).Q)

    with pytest.raises(workbench.WorkbenchError, match="its embedding is the trainer's, rotated"):
        workbench.sync(edited(served / "int4", tmp_path / "model", rotate), demo_bf16, **QUICK)


def test_reordered_groups_are_refused(served, demo_bf16, tmp_path):
    def reorder(_, config):
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    model = edited(served / "int4", tmp_path / "model", reorder)
    for attempt in (lambda: workbench.SyncQuantizer(model), lambda: workbench.sync(model, demo_bf16, **HEADERS)):
        with pytest.raises(workbench.WorkbenchError, match="INT4 with reordered groups"):
            attempt()


@pytest.mark.parametrize(
    ("sender", "sent"),
    [("verl-0.9.1", "BF16"), ("verl-sglang", "FP8 block 128x128"), ("prime-rl", "FP8 block 128x128")],
)
def test_a_sender_of_fp8_is_wrong_for_every_packed_weight(served, demo_bf16, sender, sent):
    result = workbench.sync(served / "nvfp4", demo_bf16, sender, **QUICK)
    (found,) = result.errors
    assert (found.details["sent"], len(found.modules), result.output) == (sent, 84, None)
    assert "holds NVFP4 in groups of 16" in found.message and "near zero" not in found.message


def test_slime_packs_int4_and_whatever_the_ignore_list_leaves(served, demo_bf16, tmp_path):
    (found,) = workbench.sync(served / "int4", demo_bf16, "slime", **HEADERS).errors
    assert found.modules == ["model.embed_tokens"]
    listed = edited(served / "int4", tmp_path / "m", lambda _, config: config["ignore"].append("model.embed_tokens"))
    assert workbench.sync(listed, demo_bf16, "slime", **HEADERS).status == "sound"
    errors = workbench.sync(served / "mxfp4", demo_bf16, "slime", **HEADERS).errors
    assert {found.details["sent"] for found in errors} == {"INT4 in groups of 32, weights only"}


def apart(sent):
    """It still decodes rightly on its own."""
    sent[f"{QUERY}.weight_global_scale"] = sent[f"{QUERY}.weight_global_scale"] / 4
    sent[f"{QUERY}.weight_scale"] = (sent[f"{QUERY}.weight_scale"].float() / 4).to(torch.float8_e4m3fn)


STREAMS = {
    "sound": (lambda sent: None, None, None),
    "unshared": (apart, "global-scale-mismatch", None),
    "no global scale": (
        lambda sent: sent.pop(f"{QUERY}.weight_global_scale"),
        "sync-skips-tensor",
        "NVFP4 with no scales",
    ),
    "cut": (
        lambda sent: sent.update({f"{QUERY}.weight_scale": sent[f"{QUERY}.weight_scale"][:, ::2]}),
        "sync-skips-tensor",
        "NVFP4 with scales that do not fit",
    ),
    "another dialect": (
        lambda sent: sent.update({f"{QUERY}.weight": sent.pop(f"{QUERY}.weight_packed")}),
        "sync-skips-tensor",
        "NVFP4 under other names",
    ),
}


@pytest.mark.parametrize("case", STREAMS)
def test_a_users_own_stream_is_judged_as_it_was_sent(served, demo_bf16, case):
    plant, code, words = STREAMS[case]
    plant(sent := dict(workbench.SyncQuantizer(served / "nvfp4")(tensors_of(demo_bf16).items())))
    result = workbench.sync(served / "nvfp4", demo_bf16, sent.items(), **QUICK)
    assert problems(result) == ({code: {QUERY}} if code else {})
    assert [found.details.get("sent") for found in result.errors] == ([words] if code else [])
