import pytest
import torch

import workbench
from tests.engines import tiny
from tests.models import edited, problems, tensors_of, tiny_model
from workbench.checkpoint.sources import open_checkpoint
from workbench.weight_sync.given import in_parts

QUICK = {"engine": "rules", "tokens": 64, "device": "cpu"}
FUSED = {f"model.layers.{layer}.mlp.experts.{leaf}" for layer in range(3) for leaf in ("gate_up_proj", "down_proj")}


def fuse(tensors, config=None, layers=3, experts=8):
    for layer in range(layers):
        block = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.{e}.{part}_proj.weight") for e in range(experts)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{block}.gate_up_proj"], tensors[f"{block}.down_proj"] = torch.cat([gate, up], 1), down
    return tensors


@pytest.fixture(scope="module")
def trainer(demo_bf16, tmp_path_factory):
    return edited(demo_bf16, tmp_path_factory.mktemp("sync") / "trainer", fuse)


def test_old_verl_skips_exactly_the_fused_tensors_and_every_layer_shows_it(demo_fp8, trainer):
    result = workbench.sync(demo_fp8, trainer, "verl-0.9.0", **QUICK)
    assert problems(result) == {"sync-skips-tensor": FUSED}
    assert all(layer.moe_error > 0.9 for layer in result.layers)


def test_a_sender_that_would_crash_is_an_error(demo_fp8, trainer):
    result = workbench.sync(demo_fp8, trainer, "verl-0.9.1", **QUICK)
    assert problems(result) == {"sync-skips-tensor": FUSED}
    assert "crashes" in result.errors[0].message


@pytest.mark.parametrize("sender", ["verl-0.9.0", "verl-0.9.1", "workbench"])
def test_per_expert_names_pass(demo_fp8, demo_bf16, sender):
    assert problems(workbench.sync(demo_fp8, demo_bf16, sender, **QUICK)) == {}


def test_our_sender_gives_what_quantizing_gives(demo_fp8, demo_bf16, trainer):
    result = workbench.sync(demo_fp8, trainer, "workbench", **QUICK)
    assert problems(result) == {}
    assert result.output.kl == workbench.compare(demo_fp8, demo_bf16, **QUICK).output.kl


def test_a_trainer_that_has_moved_on_is_no_fault(demo_fp8, trainer, tmp_path):
    moved = edited(trainer, tmp_path / "moved", lambda tensors, _: [tensor.mul_(1.2) for tensor in tensors.values()])
    assert problems(workbench.sync(demo_fp8, moved, "workbench", **QUICK)) == {}


def test_own_predicate(demo_fp8, trainer):
    result = workbench.sync(demo_fp8, trainer, lambda name: "proj" in name or name.endswith("gate.weight"), **QUICK)
    assert problems(result) == {"sync-skips-tensor": {f"model.layers.{layer}.mlp.gate" for layer in range(3)}}


def test_own_stream(demo_fp8, trainer):
    sent = dict(workbench.SyncQuantizer(demo_fp8)(tensors_of(trainer).items()))
    assert problems(workbench.sync(demo_fp8, trainer, sent.items(), **QUICK)) == {}
    wrong, lost = "model.layers.0.self_attn.o_proj", "model.layers.2.self_attn.o_proj"
    sent[f"{wrong}.weight_scale_inv"] = 1 / sent[f"{wrong}.weight_scale_inv"]
    del sent[f"{lost}.weight_scale_inv"]
    found = problems(workbench.sync(demo_fp8, trainer, sent.items(), **QUICK))
    assert found == {"scale-inverted": {wrong}, "sync-skips-tensor": {lost}}


@pytest.mark.parametrize("scheme", ["block", "channel", "tensor"])
def test_quantizer_is_right_for_fused_ragged_and_all_zero_blocks(tmp_path, scheme):
    tiny_model("qwen3_moe", tmp_path / "bf16", hidden_size=384, head_dim=48)
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8", scheme=scheme)
    original, served = tensors_of(tmp_path / "bf16"), tensors_of(tmp_path / "fp8")
    original["model.layers.0.mlp.experts.1.up_proj.weight"] = torch.zeros(128, 384, dtype=torch.bfloat16)
    sent = dict(workbench.SyncQuantizer(tmp_path / "fp8")(fuse(dict(original), layers=2, experts=4).items()))
    assert {name: (t.dtype, t.shape) for name, t in sent.items()} == {n: (t.dtype, t.shape) for n, t in served.items()}
    for name, wanted in original.items():
        values = sent[name].float()
        if (scale := sent.get(f"{name}_scale", sent.get(f"{name}_scale_inv"))) is not None:
            assert (scale > 0).all()
            if scheme == "block":
                scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(values), : values.shape[1]]
            values = values * scale
        assert (values - wanted).norm() <= 0.03 * wanted.float().norm(), name


@pytest.mark.parametrize("name", ["layers.0.self_attn.q_proj", "layers.0.mlp.gate", "embed_tokens", "norm"])
def test_quantizer_refuses_a_rank_s_slice(demo_fp8, demo_bf16, name):
    name = f"model.{name}.weight"
    with pytest.raises(workbench.WorkbenchError, match="Gather it whole"):
        list(workbench.SyncQuantizer(demo_fp8)([(name, tensors_of(demo_bf16)[name].chunk(2)[0])]))


def test_quantizer_refuses_a_model_with_nothing_quantized(demo_bf16):
    with pytest.raises(workbench.WorkbenchError, match=f"nothing of .*{demo_bf16.name} quantized"):
        workbench.SyncQuantizer(demo_bf16)


@pytest.fixture
def shard():
    """As FSDP2 does, on the first of two ranks. torch's fake process group opens no socket."""
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield lambda whole: DTensor.from_local(whole.chunk(2)[0], DeviceMesh("cpu", [0, 1]), [Shard(0)])
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.weight", "model.norm.weight"])
def test_a_tensor_that_has_the_whole_shape_and_not_the_values_is_refused(demo_fp8, demo_bf16, shard, name):
    whole = tensors_of(demo_bf16)[name]
    takers = (
        lambda pairs: list(workbench.SyncQuantizer(demo_fp8)(pairs)),
        lambda pairs: list(in_parts(dict(pairs), open_checkpoint(demo_fp8))),
        lambda pairs: workbench.sync(demo_fp8, demo_bf16, pairs, measure=False, engine="rules"),
    )
    for tensor, said in ((shard(whole), "is a DTensor"), (whole.to("meta"), "is on the meta device")):
        assert tensor.shape == whole.shape
        for take in takers:
            with pytest.raises(workbench.WorkbenchError, match=f"`{name}` {said}"):
                take([(name, tensor)])


@pytest.mark.parametrize("sender", ["slime", "prime-rl"])
def test_a_sender_with_a_fixed_list_is_named_with_what_it_quantizes_wrongly_or_skips(sender):
    def blamed(family, **options):
        result = workbench.sync(
            tiny.quantized(family, **options), tiny.plain(family), sender, measure=False, engine="rules"
        )
        assert all(sender in found.message for found in result.errors)
        return {found.details["sent"]: found.modules for found in result.errors}

    kept = "model.layers.1.self_attn.o_proj"
    assert blamed("qwen3_moe") == blamed("deepseek_v3") == {}
    assert blamed("qwen3_moe", keep=lambda m: tiny.usually_plain(m) or m.name == kept) == {"FP8 with scales": [kept]}
    assert "model.layers.0.linear_attn.in_proj_qkvz" in blamed("qwen3_next")["BF16"]


def test_a_users_own_sender_may_be_a_function_of_the_named_tensors(demo_fp8, demo_bf16):
    quantize, lost = workbench.SyncQuantizer(demo_fp8), "model.layers.1.self_attn.o_proj"

    def forgetful(named_tensors):
        yield from quantize((name, tensor) for name, tensor in named_tensors if not name.startswith(lost))

    results = [workbench.sync(demo_fp8, demo_bf16, own, measure=False, engine="rules") for own in (quantize, forgetful)]
    assert [[found.modules for found in result.errors] for result in results] == [[], [[lost]]]


def test_the_quantizer_takes_a_state_dict_and_refuses_nan_that_four_bits_would_hide(demo_bf16, tmp_path):
    workbench.quantize(demo_bf16, tmp_path / "served", scheme="mxfp4")
    name, quantize = "model.layers.0.self_attn.o_proj.weight", workbench.SyncQuantizer(tmp_path / "served")
    assert len(list(quantize({name: torch.ones(256, 256)}))) == 2
    with pytest.raises(workbench.WorkbenchError, match="holds NaN"):
        list(quantize({name: torch.full((256, 256), torch.nan)}))
