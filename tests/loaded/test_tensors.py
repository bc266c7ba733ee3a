"""Weights, activations and single layers of a loaded model."""

import fnmatch

import pytest
import torch
from transformers import AutoModelForCausalLM

import workbench
from tests import hub, needs
from tests.architectures import tiny_architecture
from tests.loaded.conftest import DEPLOYMENT
from tests.models import tensors_of, tiny_model

LAYER = "model.layers.1"
DOWN = f"{LAYER}.mlp.experts.3.down_proj"
PROMPTS = [[5, 6, 7], [9, 8, 7, 6, 5, 4, 3, 2, 1, 10, 11], [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]]


def decoded(tensors, name):
    """With none of our code."""
    scales = tensors[f"{name}.weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return tensors[f"{name}.weight"].float() * scales


def hooked(whole, prompts, names):
    """By name, the input and output that hooks see in transformers, prompt after prompt."""
    seen, handles = {name: [] for name in names}, []

    def keep(name, args, kwargs, output):
        ends = args[0] if args else kwargs["hidden_states"], output[0] if isinstance(output, tuple) else output
        ends = [end.transpose(1, 2) if end.ndim == 4 and end.shape[1] != len(ids) else end for end in ends]
        seen[name].append([end.reshape(len(ids), -1).float() for end in ends])

    for name, path in names.items():
        hook = lambda _, *call, name=name: keep(name, *call)  # noqa: E731
        handles.append(whole.get_submodule(path).register_forward_hook(hook, with_kwargs=True))
    with torch.no_grad():
        for ids in prompts:
            whole(input_ids=torch.tensor([ids]))
    for handle in handles:
        handle.remove()
    return {name: [torch.cat(column) for column in zip(*rows, strict=True)] for name, rows in seen.items()}


def median_error(got, wanted):
    return ((got.reshape(wanted.shape) - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-9)).median().item()


def test_weights_equal_an_independent_decode(model, demo_fp8, demo_bf16):
    stored, original = tensors_of(demo_fp8), tensors_of(demo_bf16)
    for name in model.names():
        wanted = decoded(stored, name) if f"{name}.weight_scale_inv" in stored else stored[f"{name}.weight"].float()
        assert torch.equal(model.weight(name, stored=True), wanted), name
        assert torch.equal(model.reference.weight(name), original[f"{name}.weight"].float())
    assert torch.equal(model[DOWN + ".weight"], decoded(stored, DOWN)) and model[DOWN].dtype == torch.float32


def test_a_weight_is_what_the_deployment_holds(model, demo_fp8):
    """On Hopper, DeepGEMM rounds the linears again. On an A100, Marlin does not."""
    name = f"{LAYER}.self_attn.q_proj"
    assert 0.01 < median_error(model.weight(name), model.weight(name, stored=True)) < 0.04
    assert torch.equal(workbench.load_model(demo_fp8, gpu="a100", **DEPLOYMENT)[name], model.weight(name, stored=True))


def test_fused_experts_go_by_either_name(tmp_path):
    whole = tiny_model("granitemoe", tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8")
    model = workbench.load_model(tmp_path / "fp8", tmp_path / "bf16", **DEPLOYMENT)
    block, both = f"{LAYER}.block_sparse_moe", whole.model.layers[1].block_sparse_moe.experts.gate_up_proj.float()
    (fused,) = (name for name in model.reference.names(block) if name.endswith(("input_linear", "gate_up_proj")))
    assert torch.equal(model.reference.weight(fused), both) and torch.equal(
        model.reference.weight(f"{fused}[2]"), both[2]
    )
    assert torch.equal(model.reference.weight(f"{block}.experts.2.up_proj"), both[2, 256:])
    assert torch.equal(model.weight("lm_head"), whole.lm_head.weight.float())


@pytest.mark.parametrize("scheme", ["nvfp4", "int4", "channel"])
def test_other_formats_are_decoded(demo_bf16, tmp_path, scheme):
    workbench.quantize(demo_bf16, tmp_path / "made", scheme=scheme)
    model = workbench.load_model(tmp_path / "made", demo_bf16, **DEPLOYMENT)
    assert 0.01 < median_error(model.weight(DOWN), model.reference.weight(DOWN)) < 0.15


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        (f"{LAYER}.mlp.experts.3.down_prj", DOWN),
        ("layers.1.self_attn.q_proj", f"{LAYER}.self_attn.q_proj"),
        ("lmhead", "lm_head"),
    ],
)
def test_a_wrong_name_gets_the_nearest_right_ones(model, typed, nearest):
    with pytest.raises(workbench.WorkbenchError, match=f"The nearest are `{nearest}`"):
        model.weight(typed)


@pytest.mark.parametrize("family", ["demo", "deepseek_v3", "gemma3_text", "granitemoe", "mixtral"])
def test_the_references_activations_equal_those_from_hooks_on_transformers(demo_bf16, tmp_path, family):
    folder = demo_bf16 if family == "demo" else tmp_path
    whole = AutoModelForCausalLM.from_pretrained(folder) if family == "demo" else tiny_architecture(family, folder)
    seen = workbench.load_model(folder, **DEPLOYMENT).reference.activations(PROMPTS, "*")
    renamed = {"block_sparse_moe": "mlp"} if family == "mixtral" else {"router.layer": "router"}
    names = {name: name.replace(*next(iter(renamed.items()))) for name in seen if ".experts." not in name}
    assert {"model.embed_tokens", LAYER, f"{LAYER}.self_attn.o_proj", "model.norm", "lm_head"} <= names.keys()
    assert seen.ids == sum(PROMPTS, []) and seen.prompts[:4] == [0, 0, 0, 1]
    for name, ends in hooked(whole, PROMPTS, names).items():
        assert max(map(median_error, (seen[name].input.float(), seen[name].output), ends)) < 0.02, name


def test_one_experts_rows_add_up_to_the_experts_output(model):
    seen = model.activations(["The capital of France is"], f"{LAYER}.mlp.experts*")
    whole, total = seen[f"{LAYER}.mlp.experts"], 0
    for expert in range(8):
        one, down = (seen[f"{LAYER}.mlp.experts.{expert}{leaf}"] for leaf in ("", ".down_proj"))
        assert torch.equal(one.input, whole.input[one.tokens]) and down.input.shape == (len(one.tokens), 128)
        shares = whole.topk_weights[whole.topk_ids == expert]
        total = total + torch.zeros_like(whole.output).index_add(0, one.tokens, one.output * shares[:, None])
    assert median_error(total, whole.output) < 0.01 and "".join(seen.tokens) == "The capital of France is"


@pytest.mark.parametrize("index", [0, 1])
def test_a_layer_runs_on_the_users_own_tensor(model, index):
    seen = model.activations(PROMPTS[1:2], f"model.layers.{index}")[f"model.layers.{index}"]
    layer = model.layer(index)
    assert median_error(layer(seen.input), seen.output) < 0.005
    assert torch.equal(layer(torch.stack([seen.input.flip(0), seen.input]))[1], layer(seen.input))
    assert 0.005 < median_error(model.reference.layer(index)(seen.input), seen.output) < 0.1


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda model: model.layer(3), "are 0 to 2"),
        (lambda model: model.layer(1)(torch.zeros(4, 100)), "takes 256 values"),
        (lambda model: model.layer(1)([1.0]), "tensor of floats"),
        (lambda model: model.activations(["a"]), "Say which modules"),
        (lambda model: model.activations(["a"], "*.mpl"), "The nearest are"),
        (lambda model: model.activations("Some text", LAYER), "give text in a list"),
        (lambda model: model.compare(prompts=[]), "hold no tokens"),
        (lambda model: model.weight(3), "is text"),
        (lambda model: workbench.load_model(3), "not a int"),
        (lambda model: workbench.audit({}), "not a dict"),
    ],
)
def test_bad_input_gets_one_message(model, call, said):
    with pytest.raises(workbench.WorkbenchError, match=said):
        call(model)


def test_more_than_fits_is_refused_with_the_size(demo_fp8):
    model = workbench.load_model(demo_fp8, memory="200KB", **DEPLOYMENT)
    with pytest.raises(workbench.WorkbenchError, match="0.000524 GB in float32"):
        model.weight("lm_head")
    with pytest.raises(workbench.WorkbenchError, match="3 modules on 100 tokens would take 0.000614 GB"):
        model.activations([[1] * 100], "model.layers.*.mlp")
    with pytest.raises(workbench.WorkbenchError, match="no `reference`"):
        model.reference.names()


def test_a_transformers_model_in_memory_is_read_as_its_folder_is(demo_bf16, demo_fp8):
    whole = AutoModelForCausalLM.from_pretrained(demo_bf16)
    model, saved = (workbench.load_model(one, **DEPLOYMENT) for one in (whole, demo_bf16))
    assert model.names() == saved.names() and torch.equal(model[DOWN], saved[DOWN])
    results = [workbench.compare(demo_fp8, one, tokens=32, **DEPLOYMENT) for one in (whole, demo_bf16)]
    assert results[0].ok and results[0].output.kl == results[1].output.kl

    variant = model.requantize(LAYER, "block")
    before = variant.compare(tokens=32).output.reference_perplexity
    layer, hidden = model.layer(0), torch.linspace(-1, 1, 512).view(2, 256)
    output = layer(hidden)
    whole.model.layers[0].self_attn.o_proj.weight.data.zero_()
    assert not torch.equal(layer(hidden), output)
    assert not model["model.layers.0.self_attn.o_proj"].any()
    assert variant.compare(tokens=32).output.reference_perplexity > 1.1 * before


@pytest.mark.slow
def test_one_expert_of_deepseek_is_all_that_is_read(tmp_path, monkeypatch):
    folder = needs.sparse_checkpoint("deepseek-ai--DeepSeek-V3.2", tmp_path / "model")
    name, size = "model.layers.30.mlp.experts.200.down_proj", 7168 * 2048 + 56 * 16 * 4
    model = workbench.load_model(folder, **DEPLOYMENT)
    before = model.checkpoint.traffic.bytes
    assert model.weight(name).shape == (7168, 2048) and model.checkpoint.traffic.bytes - before == size
    with hub.serving(folder) as server:
        hub.point_at(server, monkeypatch, tmp_path)
        model = workbench.load_model("org/model", **DEPLOYMENT)
        before = sum(server.sent)
        assert model.weight(name).shape == (7168, 2048) and sum(server.sent) - before == size


def test_names_are_iterated_tested_and_matched_as_the_tree_folds_them(model):
    assert list(model) == model.names() and DOWN in model and "lmhead" not in model
    assert model.names("model.layers.{0,2}.mlp.experts.{6-7}.up_proj") == [
        f"model.layers.{layer}.mlp.experts.{expert}.up_proj" for layer in (0, 2) for expert in (6, 7)
    ]


def test_ids_may_be_a_tensor_or_one_flat_list(model):
    for given in (torch.tensor([[5, 6, 7]]), torch.tensor([5, 6, 7]), [5, 6, 7]):
        assert model.activations(given, LAYER).ids == [5, 6, 7]


@pytest.mark.parametrize(("family", "leaf"), [("deepseek_v4", "compressor.*norm"), ("llama4_text", "qk_norm")])
def test_a_module_without_one_row_for_each_token_is_left_out(tmp_path, family, leaf):
    tiny_architecture(family, tmp_path)
    model = workbench.load_model(tmp_path, **DEPLOYMENT)
    for prompts in ([list(range(24))], PROMPTS):
        seen = model.activations(prompts, "*")
        assert not fnmatch.filter(seen, f"*.{leaf}") and "Left out" in seen.notes[-1]
        with pytest.raises(workbench.WorkbenchError, match="not called once with a row"):
            model.activations(prompts, f"*.{leaf}")


def test_text_for_a_model_with_no_tokenizer_is_refused(tmp_path):
    tiny_model("granitemoe", tmp_path)
    with pytest.raises(workbench.WorkbenchError, match="given as token ids"):
        workbench.compare(tmp_path, prompts=["hello"], **DEPLOYMENT)


def test_a_quantized_model_in_memory_is_refused():
    with pytest.raises(workbench.WorkbenchError, match="Give its folder"):
        workbench.load_model(AutoModelForCausalLM.from_pretrained(needs.shared("produced/fp8-dynamic")))


def test_the_inspector_says_where_its_error_is_not_that_of_weight(model):
    name = f"{LAYER}.self_attn.q_proj"
    assert "second time" in model.inspect(name, input=False).notes[0] and not model.inspect(DOWN, input=False).notes
    smoothed = workbench.load_model(
        *(needs.shared(f"produced/{one}") for one in ("smoothquant-fp8", "bf16")), **DEPLOYMENT
    )
    assert "changed as the model was" in smoothed.inspect(name, input=False).notes[0]
