"""Bad dumps, with no SGLang. `test_sglang_dump.py` has the real dumper, whose files these imitate."""

import os
import re
import shutil

import pytest
import torch
import transformers

import workbench
from tests.models import tiny_model
from workbench import WorkbenchError
from workbench.checkpoint.sources import open_checkpoint
from workbench.engines.sglang import dump_recipe
from workbench.engines.sglang.dump_experts import settled
from workbench.engines.sglang.engine import Sglang
from workbench.progress import silent
from workbench.resources import DEMO_MODEL

LINE = "sglang serve --model-path MODEL"
PROMPTS = [list(range(40, 60)), list(range(90, 100))]


def write_dump(folder, batches, rank=0, ranks=1, **sizes):
    """A batch is its requests' names, first positions and ids, and then the rows of padding."""
    model, files = transformers.AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.bfloat16), []
    folder.mkdir(exist_ok=True)

    def hook(name, _, given, made):
        named = {"inputs.0": given[0], "output": made[0] if isinstance(made, tuple) else made}
        named |= {"inputs.1.0": given[2], "inputs.1.1": given[1]} if name.endswith("experts") else {}
        for end, tensor in named.items():
            seen.setdefault(f"{name}.{end}", []).append(tensor if tensor.ndim == 2 else tensor[0])

    for name, module in model.named_modules():
        if re.search(r"(norm|proj|gate|experts|mlp)$", name):
            module.register_forward_hook(lambda *call, name=name: hook(name, *call))
    for step, (requests, padding) in enumerate(batches):
        seen, names = {}, [name for name, _, _ in requests]
        with torch.no_grad():
            logits = [model(torch.tensor([ids])).logits[0, -1] for _, _, ids in requests]
        values = {
            "input_ids": [id for _, start, ids in requests for id in ids[start:]] + [0] * padding,
            "seq_lens": [len(ids) for _, _, ids in requests],
            "positions": [at for _, start, ids in requests for at in range(start, len(ids))] + [0] * padding,
            "req_pool_indices": [ord(name) for name in names],
        }
        values = {name: torch.tensor(numbers) for name, numbers in values.items()} | {"rids": names}
        for name, tensors in seen.items():
            rows = [one[start:] for one, (_, start, _) in zip(tensors, requests, strict=True)]
            values[f"non_intrusive__{name}"] = torch.cat([*rows, rows[0][:1].repeat_interleave(padding, 0) * 0])
        values["non_intrusive__output.next_token_logits"] = torch.stack(logits).float()
        files += [(step, name, value) for name, value in values.items()]
    for order, (step, name, value) in enumerate(files, 1):
        layer = f"___layer_id={found[1]}" if (found := re.search(r"layers\.(\d+)", name)) else ""
        meta = {"world_size": ranks, "sglang_parallel_info": {"tp_size": ranks, **sizes}}
        tags = f"step={step}___rank={rank}___dump_index={order}___name={name}___recompute_status=disabled{layer}"
        torch.save({"value": value, "meta": meta}, folder / f"{tags}.pt")
    return folder


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The second prompt is prefilled in two chunks, and the last pass is padded."""
    first, second = PROMPTS
    batches = [
        ([("a", 0, first), ("b", 0, second[:4])], 0),
        ([("b", 4, second)], 0),
        ([("b", 10, [*second, 7]), ("a", 20, [*first, 8])], 2),
    ]
    return write_dump(tmp_path_factory.mktemp("whole"), batches)


@pytest.fixture
def dump(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "dump_1")


def read(folder, line=None):
    trace = Sglang.read_dump(folder, open_checkpoint(DEMO_MODEL), line, silent)
    for layer in (*trace.layers, None):
        trace.read(layer)
    return trace


def one_file(folder):
    return next(folder.glob("step=0_*layers.1.self_attn.o_proj.output_*"))


def remove(folder, pattern):
    paths = list(folder.glob(pattern))
    assert paths
    for path in paths:
        path.unlink()


def test_rows_are_put_in_order_by_request_and_padding_is_left_out(dump):
    trace = read(dump.parent)
    assert [(one.ids, one.prefilled) for one in trace.sequences] == [([*PROMPTS[0], 8], 20), ([*PROMPTS[1], 7], 10)]
    embedding = transformers.AutoModelForCausalLM.from_pretrained(DEMO_MODEL).get_input_embeddings().weight
    assert torch.equal(trace.read(0)["layer.input"][0], embedding[[*PROMPTS[0], 8, *PROMPTS[1], 7]])
    assert sorted(trace.read(None)["logits.rows"][0].tolist()) == [19, 20, 24, 30, 31]


def cut_file(folder):
    os.truncate(one_file(folder), 2000)


def changed_byte(folder):
    data = bytearray(one_file(folder).read_bytes())
    data[len(data) // 2] ^= 1
    one_file(folder).write_bytes(data)


def second_run(folder):
    shutil.copy(one_file(folder), folder / one_file(folder).name.replace("step=0", "step=1"))


def graph_pass(folder):
    for path in folder.glob("step=2_*"):
        path.rename(folder / path.name.replace("step=2", "step=5"))


def rewritten(pattern, value):
    return lambda folder: torch.save({"value": value, "meta": {}}, next(folder.glob(pattern)))


DAMAGE = {
    "a cut file": (cut_file, r"o_proj.output.*\.pt is cut short or damaged"),
    "an empty file": (lambda folder: os.truncate(one_file(folder), 0), r"\.pt is cut short or damaged"),
    "a changed byte": (changed_byte, r"o_proj.output.*\.pt is cut short or damaged"),
    "no end": (lambda folder: remove(folder, "step=2_*logits*"), "cut short: step 2 of rank 0 is not whole"),
    "no start": (lambda folder: remove(folder, "step=1_*input_ids*"), "cut short: step 1 of rank 0 is not whole"),
    "no tokens": (lambda folder: remove(folder, "*input_ids*"), "has no `input_ids`"),
    "the default mode": (lambda folder: remove(folder, "*non_intrusive*"), "has no modules' tensors.*MODE=all"),
    "a cached prefix": (lambda folder: remove(folder, "step=0_*"), "first token.*--disable-radix-cache"),
    "two runs in one": (second_run, "more than one run"),
    "graphs": (graph_pass, "CUDA graphs.*--disable-decode-cuda-graph"),
    "a bare tensor": (lambda folder: torch.save(torch.ones(3), one_file(folder)), "does not hold the `value`"),
    "text for ids": (rewritten("step=1_*input_ids*", "text"), "does not hold a list of integers"),
    "other lengths": (rewritten("step=1_*seq_lens*", torch.tensor([10**12])), "do not fit the lengths"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_dump_gets_one_message(dump, kind):
    damage, message = DAMAGE[kind]
    damage(dump)
    with pytest.raises(WorkbenchError, match=message) as error:
        read(dump)
    assert str(dump) in str(error.value)


def test_a_pickle_that_holds_code_is_refused_and_never_run(dump, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"value": Code(), "meta": {}}, one_file(dump))
    with pytest.raises(WorkbenchError, match=r"o_proj.output.* holds objects other than tensors"):
        read(dump)
    assert not (tmp_path / "ran").exists()


def test_every_rank_must_be_there_to_the_end(tmp_path):
    batches = [([("a", 0, [5, 6])], 0), ([("a", 2, [5, 6, 7])], 0)]
    with pytest.raises(WorkbenchError, match="cut short: it has the files of 1 of SGLang's 2 ranks"):
        read(write_dump(tmp_path, batches, ranks=2))
    with pytest.raises(WorkbenchError, match="cut short: step 1 of rank 1"):
        read(write_dump(tmp_path, batches[:1], rank=1, ranks=2))


def test_pipeline_parallelism_is_refused(tmp_path):
    with pytest.raises(WorkbenchError, match="pipeline parallelism"):
        read(write_dump(tmp_path, [([("a", 0, [5])], 0)], pp_size=2))


def test_a_cached_prefix_is_not_taken_from_another_request_of_that_length(tmp_path):
    trace = read(write_dump(tmp_path, [([("a", 0, [5, 6])], 0), ([("b", 2, [8, 9, 7])], 0)]))
    assert [one.ids for one in trace.sequences] == [[5, 6]]
    assert [what for what, _ in trace.engine.unchecked] == ["1 of the requests"]


def test_a_dummy_pass_is_left_out(tmp_path):
    write_dump(tmp_path, [([("a", 0, [0, 0, 0])], 0), ([("b", 0, [5, 6])], 0)])
    for path in list(tmp_path.glob("step=1_*")):
        path.rename(tmp_path / path.name.replace("step=1", "step=0"))
    assert [one.ids for one in read(tmp_path).sequences] == [[5, 6]]


def test_a_blocks_output_may_be_summed_over_the_ranks_in_only_some_passes():
    first, second = torch.tensor([[3.0], [1.0]]), torch.tensor([[3.0], [4.0]])
    ranks = settled({"mlp.output": [first, second]}, open_checkpoint(DEMO_MODEL), [])["mlp.output"]
    assert sum(ranks).tolist() == [[3.0], [5.0]]


@pytest.mark.slow
def test_a_kernel_that_routes_by_itself_is_judged_by_its_output(dump):
    for path in dump.glob("*experts.inputs.1.1_*"):
        stored = torch.load(path, weights_only=True)
        torch.save(stored | {"value": torch.zeros(len(stored["value"]), 8)}, path)
    result = workbench.trace(DEMO_MODEL, dump=dump)
    steps = {row.step for row in result.trace}
    assert result.status == "sound" and "experts" in steps and "routing" not in steps


def test_one_of_several_runs_must_be_chosen(dump):
    shutil.copytree(dump, dump.parent / "dump_2")
    with pytest.raises(WorkbenchError, match=r"holds 2 of SGLang's dumps.*dump_2"):
        read(dump.parent)


def test_the_launch_line_gives_what_the_dump_does_not_say(whole):
    flags = """--kv-cache-dtype fp8_e5m2 --quantization fp8 --json-model-override-args '{"rms_norm_eps": 0.1}'"""
    engine = read(whole, f"{dump_recipe.VARIABLES} {LINE} {flags} {dump_recipe.FLAGS} --api-key SECRET").engine
    assert (engine.kv_cache, engine.quantization, engine.overrides) == ("fp8_e5m2", "fp8", '{"rms_norm_eps": 0.1}')
    assert not engine.unchecked and not engine.assumes_defaults and "SECRET" not in engine.launch
    assert read(whole, f"{LINE} --new-flag").engine.unchecked == [("the effect of `--new-flag`", "it is not followed")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{LINE} --tp 2", "recorded with `--tp-size 1"),
        (f"{LINE} --enable-eplb", "`--enable-eplb` cannot be read"),
        (f"{LINE} --moe-a2a-backend deepep", "deepep` cannot be read"),
        ("vllm serve MODEL", "does not start SGLang"),
    ],
)
def test_a_launch_line_that_does_not_fit_is_refused(whole, line, message):
    with pytest.raises(WorkbenchError, match=message):
        read(whole, line)


def test_sglang_is_not_started_and_the_message_says_how_to_dump():
    with pytest.raises(WorkbenchError, match=r"DUMPER_ENABLE=1.*--disable-radix-cache.*/generate.*--dump"):
        workbench.trace(DEMO_MODEL, launch=LINE)


@pytest.mark.parametrize(
    "changes", [{"num_hidden_layers": 2}, {"hidden_size": 128}, pytest.param({}, marks=pytest.mark.slow)]
)
def test_another_models_dump_is_refused(whole, tmp_path, changes):
    tiny_model("qwen3_moe", tmp_path, **{"num_hidden_layers": 3, "num_experts": 8, "vocab_size": 512} | changes)
    with pytest.raises(WorkbenchError, match="has the tensors of another model"):
        workbench.trace(tmp_path, dump=whole)


def test_a_missing_module_is_unchecked(dump):
    assert workbench.trace(DEMO_MODEL, dump=dump).status == "sound"
    remove(dump, "*layers.1.self_attn.o_proj*")
    result = workbench.trace(DEMO_MODEL, dump=dump)
    assert (result.status, result.findings) == ("undecided", [])
    assert "model.layers.1.self_attn.o_proj" in str(result.coverage.open_gaps[0])
