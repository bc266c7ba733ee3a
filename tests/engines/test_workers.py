"""The worker extension, `digest`, and servers that cannot be asked. The real engines are in test_trainers.py."""

import json
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import torch

import workbench
from tests.engines.stand_in_llm import llm_holding
from tests.models import edited, tensors_of, tiny_model
from workbench import WorkbenchError
from workbench.checkpoint.sources import open_checkpoint
from workbench.engines.worker.sketches import SIDE, sketch
from workbench.weight_sync.given import in_parts

EMBEDDING = "model.embed_tokens.weight"
QUESTION = json.dumps({"fused": {}, "layout": False, "layers": [0, 1, 1]})


def module_of(tensors):
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        owner, *path, leaf = root, *name.split(".")
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        owner.register_parameter(leaf, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    return root


@pytest.fixture(scope="module")
def dense(demo_bf16):
    return {name: tensor for name, tensor in tensors_of(demo_bf16).items() if ".experts." not in name}


class Bare:
    def __init__(self, module, served=""):
        self.get_model = lambda: module
        self.model_config = SimpleNamespace(model=str(served), revision=None)

    sleep = wake_up = discard = lambda self, *args, **kwargs: None


class Extended(Bare, workbench.WorkerExtension):
    pass


@contextmanager
def serving(worker, ranks=1, dev_mode=True):
    """Gives its URL, and the methods that were called."""
    called = []
    pages = {"/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}, "/version": {"version": "0.35.0"}}
    pages |= {"/get_world_size": {"world_size": ranks}} if dev_mode else {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(pages.get(self.path))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            called.append(method := body["method"].replace("__getattr__", "__getattribute__"))
            self.reply({"results": [getattr(worker, method)(*body["args"])]})

        def reply(self, page):
            self.send_response(200 if page else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(page).encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", called
        finally:
            server.shutdown()
            thread.join()


@pytest.mark.parametrize("ours_first", [True, False])
def test_another_extension_gets_its_arguments_on_either_side_of_ours(ours_first):
    class Other:
        def __new__(cls, **kwargs):
            worker = super().__new__(cls)
            worker.given = kwargs
            return worker

    both = (workbench.WorkerExtension, Other) if ours_first else (Other, workbench.WorkerExtension)
    worker = type("Worker", (Bare, *both), {})(module=None)
    worker.sleep(level=1)
    assert worker.given == {"module": None} and json.loads(worker.workbench_digests(QUESTION)) == {"asleep": True}


def test_only_the_weights_need_be_awake():
    worker = Extended(torch.nn.Linear(2, 2))
    for method, arguments, asleep in [
        ("sleep", [2], True),
        ("wake_up", [["kv_cache"]], True),
        ("wake_up", [["weights"]], False),
        ("discard", [("kv_cache",)], False),
        ("discard", [("weights",)], True),
        ("wake_up", [], False),
    ]:
        getattr(worker, method)(*arguments)
        assert ("asleep" in json.loads(worker.workbench_digests(QUESTION))) == asleep, (method, arguments)


def test_a_workers_failure_comes_back_as_an_answer_and_is_one_message(demo_bf16):
    worker = Extended(torch.nn.Linear(2, 2, device="meta"), demo_bf16)  # as in the middle of a reload
    with serving(worker) as (url, _), pytest.raises(WorkbenchError, match="workers could not read their weights"):
        workbench.verify(url, demo_bf16)


def test_a_server_without_the_extension_is_never_called_by_its_methods(demo_bf16):
    with serving(Bare(None)) as (url, called), pytest.raises(WorkbenchError, match="workbench.WorkerExtension"):
        workbench.verify(url, demo_bf16)
    assert called == ["__getattribute__"]


def test_a_server_outside_dev_mode_gets_one_message(demo_bf16):
    with serving(Bare(None), dev_mode=False) as (url, _), pytest.raises(WorkbenchError, match="VLLM_SERVER_DEV_MODE=1"):
        workbench.verify(url, demo_bf16)


def test_a_model_that_is_elsewhere_on_this_machine_can_be_named(demo_bf16, dense, tmp_path):
    stale = dense | {EMBEDDING: dense[EMBEDDING].flip(0)}
    with serving(Extended(module_of(stale), tmp_path / "absent")) as (url, _):
        with pytest.raises(WorkbenchError, match="give a copy of it as `model`"):
            workbench.verify(url, dense)
        assert [one.modules for one in workbench.verify(url, dense, model=demo_bf16).errors] == [["model.embed_tokens"]]


def test_replicas_that_a_server_does_not_pass_on_are_an_open_gap(demo_bf16, dense):
    with serving(Extended(module_of(dense), demo_bf16), ranks=4) as (url, _):
        assert "3 other ranks" in [gap.what for gap in workbench.verify(url, dense).coverage.open_gaps]


def test_a_rank_that_is_launched_apart_is_held_only_to_its_stage_of_a_pipeline(demo_bf16, dense):
    stage = module_of({name: tensor for name, tensor in dense.items() if "layers.1." in name})
    with llm_holding(stage, demo_bf16, ranks=3, backend="external_launcher") as llm:
        (gap,) = workbench.verify(llm, demo_bf16).coverage.open_gaps
    assert gap.what == "24 weights" and "layers.1.mlp.experts" in gap.why  # which this module lacks


def test_a_digest_is_of_what_was_sent_though_the_sender_reuses_its_buffers(demo_bf16, dense):
    def reusing():
        for name, tensor in dense.items():
            yield name, (buffer := tensor.clone())
            buffer.zero_()

    engine = module_of({name: torch.ones_like(tensor) for name, tensor in dense.items()})
    with llm_holding(engine, demo_bf16) as llm:
        for name, tensor in (sent := workbench.digest(llm, reusing())):
            if name != EMBEDDING:
                engine.get_parameter(name).copy_(tensor)
        assert [one.modules for one in workbench.verify(llm, sent).errors] == [["model.embed_tokens"]]


@pytest.mark.parametrize("how", ["folder", "stream", "digest"])
def test_rotating_through_layers_finds_a_fault_in_its_turn_and_claims_no_other_layer(demo_bf16, dense, tmp_path, how):
    def drop_experts(tensors, _):
        for name in tensors.keys() - dense.keys():
            del tensors[name]

    served, name = edited(demo_bf16, tmp_path / "dense", drop_experts), "model.layers.1.self_attn.o_proj.weight"
    results = []
    with llm_holding(module_of(dense | {name: dense[name].flip(0)}), served) as llm:
        for layers in (slice(step % 2, None, 2) for step in range(2)):
            if how == "digest":
                assert dict(iter(sent := workbench.digest(llm, dense, layers=layers))).keys() == dense.keys()
                results.append(workbench.verify(llm, sent))
            else:
                results.append(workbench.verify(llm, served if how == "folder" else iter(dense.items()), layers=layers))
    assert results[0].ok and "2 of its 3 layers" in results[0].verdict
    assert "Layers 1: not asked for (`layers`)." in results[0].not_checked
    assert [one.modules for one in results[1].findings] == [[name.removesuffix(".weight")]]


@pytest.mark.parametrize("layers", [slice(-1, None), slice(0, 3, 0), [0], slice(3, None), slice(0, 0)])
def test_layers_that_select_nothing_are_refused(demo_bf16, dense, layers):
    with llm_holding(module_of(dense), demo_bf16) as llm, pytest.raises(WorkbenchError, match="^`layers`"):
        workbench.verify(llm, dense, layers=layers)


def test_a_digest_that_is_misused_gets_one_message(demo_bf16, dense):
    with llm_holding(module_of(dense), demo_bf16) as llm:
        next(iter(sent := workbench.digest(llm, dense)))
        with pytest.raises(WorkbenchError, match="have not all been sent"):
            workbench.verify(llm, sent)
        with pytest.raises(WorkbenchError, match="sent already"):
            list(sent)
        with pytest.raises(WorkbenchError, match="takes a state dict"):
            workbench.digest(llm, str(demo_bf16))
        llm.llm_engine.model_executor.sleeping_tags.add("weights")
        with pytest.raises(WorkbenchError, match="asleep"):
            workbench.digest(llm, dense)


def test_a_large_layer_of_a_stream_is_held_an_expert_at_a_time(demo_fp8, monkeypatch):
    monkeypatch.setattr("workbench.weight_sync.given._MOST_BYTES", 1)
    served = open_checkpoint(demo_fp8)
    parts = [part.slots for part in in_parts(iter(sorted(tensors_of(demo_fp8).items())), served)]
    assert all(len({key.expert for key in part}) <= 1 for part in parts)
    assert sum(map(len, parts)) == len(next(in_parts(demo_fp8, served)).slots)


@pytest.mark.parametrize("seed", range(8))
def test_a_sketch_is_the_same_by_either_path_and_in_any_tiles(seed, monkeypatch):
    draw = random.Random(seed)
    shape = draw.choice([1, 5, 8, 300]), draw.randrange(2, 200)
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    rows, columns = (
        2.0 * torch.randint(2, (count,), generator=torch.Generator().manual_seed(side)) - 1
        for side, count in enumerate(shape)
    )
    signed = matrix.double() * rows[:, None] * columns
    expected = torch.stack([signed[a::SIDE, b::SIDE].sum() for a in range(SIDE) for b in range(SIDE)]).float()
    monkeypatch.setattr("workbench.engines.worker.sketches._VALUES_AT_ONCE", {True: draw.choice([1, 5000])})
    for layout in (matrix, matrix.T.contiguous().T):
        torch.testing.assert_close(sketch(layout), expected, atol=1e-4, rtol=0)


def test_a_head_that_the_engine_ties_and_the_trainer_does_not_is_not_passed(tmp_path):
    tiny_model("llama", tmp_path, tie_word_embeddings=True)
    held = tensors_of(tmp_path)
    given = held | {"lm_head.weight": held[EMBEDDING], "model.layers.2.input_layernorm.weight": torch.ones(256)}
    with llm_holding(module_of(held), tmp_path) as llm:
        tied, untied = (workbench.verify(llm, one) for one in (given, given | {"lm_head.weight": -held[EMBEDDING]}))
    assert (tied.status, untied.status) == ("sound", "undecided") and "The head" in untied.not_checked[0]
    assert "past the model's last layer" in " ".join(tied.not_checked)
