"""Runs in vLLM's Python: a real `vllm.LLM` is updated, damaged and verified. Writes what `verify` said of each."""

import asyncio
import json
import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from real_vllm import ROOT, use_cpu_engine

folder, bf16 = map(Path, sys.argv[1:])
os.environ["OMP_NUM_THREADS"] = "1"  # the engine's process is forked, which OpenMP's threads do not survive
use_cpu_engine(folder / "block")

import torch  # noqa: E402
import vllm  # noqa: E402
from live_layouts import balanced, kernel_layout, rocm_layout, two_ranks  # noqa: E402
from recipes import block  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402

import workbench  # noqa: E402

said, gaps = {}, {}


def note(name, result):
    said[name] = [result.status, {found.code: found.modules for found in result.findings}]
    gaps[name] = " ".join(map(str, result.coverage.open_gaps))


def state(llm):
    return llm.apply_model(lambda model: {name: t.float().clone() for name, t in model.state_dict().items()})[0]


def damaged(llm, name, weights, change):
    def edit(model):
        layer = model.model.layers[1]
        change(layer, getattr(layer.mlp.experts, "routed_experts", layer.mlp.experts))

    before = llm.apply_model(lambda model: [p.data.clone() for p in model.parameters()])[0]
    llm.apply_model(edit)
    note(name, workbench.verify(llm, weights))
    llm.apply_model(lambda model: [p.data.copy_(old) for p, old in zip(model.parameters(), before, strict=True)])


def swap_halves(layer, experts):
    for name, tensor in experts.named_parameters():
        if name.startswith("w13_weight") and tensor.ndim == 3:
            tensor.data.copy_(tensor.data.float().roll(tensor.shape[1] // 2, 1))


def double_scale(layer, experts):
    next(tensor for name, tensor in experts.named_parameters() if name.startswith("w2_weight_scale")).data[5] *= 2


def check_update(name, llm, served, policy):
    recipe = {"served": served}
    exec(block("Updating a live vLLM"), recipe)
    for number in (1, 2):
        with torch.no_grad():
            for parameter in policy.parameters():
                parameter *= 1 + 0.02 * torch.randn_like(parameter)
        if number == 1:
            sent = workbench.digest(llm, recipe["quantize"](policy.state_dict().items()))
            list(plain := workbench.digest(llm, policy.state_dict()))
            recipe["send"](llm, sent)
            note(f"{name}, digested", workbench.verify(llm, sent))
            note(f"{name}, digested in BF16", workbench.verify(llm, plain))
        recipe["update"](llm, policy)
        note(f"{name}, update {number}", workbench.verify(llm, policy.state_dict()))
    note(f"{name}, old digest", workbench.verify(llm, sent))
    (answer,) = llm.generate("The harbour was", vllm.SamplingParams(max_tokens=1, logprobs=1))
    (token,), (logprobs,) = answer.outputs[0].token_ids, answer.outputs[0].logprobs
    expected = policy(torch.tensor([answer.prompt_token_ids])).logits[0, -1].float().log_softmax(-1)[token]
    said[f"{name}, log-probabilities"] = logprobs[token].logprob, expected.item()


def check_balancing(llm, policy):
    order, weights = [3, 0, 7, 1, 6, 2, 5, 4, 0, 5], policy.state_dict()
    for name, routed in {"moved": order, "one copy wrong": [*order[:-1], 4], "no map": None}.items():
        with balanced(llm, order, routed):
            note(f"EPLB, {name}", workbench.verify(llm, weights))
    with balanced(llm, order, None):
        note("EPLB, no map or experts", workbench.verify(llm, {k: v for k, v in weights.items() if "experts" not in k}))


@mock.patch("workbench.engines.vllm.worker.recording.DECODED_TOKENS", 0)  # this worker has no KV cache
def check_trace(llm):
    """Its FP8 kernels are vLLM's Triton ones. Layer 1's is given its scales column by column."""

    def misread(model):
        linear, undo = model.model.layers[1].self_attn.o_proj, ExitStack()

        def turn(*_):
            linear.weight_scale_inv.data.copy_(linear.weight_scale_inv.data.T.clone())

        undo.enter_context(linear.register_forward_pre_hook(turn))
        undo.enter_context(linear.register_forward_hook(turn))
        return undo

    recipe = {"llm": llm}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/trace.md").read_text(), re.DOTALL)[1], recipe)
    note("trace", recipe["result"])
    with llm.apply_model(misread)[0]:
        result = workbench.trace(llm, tokens=16)
    said["trace, misread"] = [[f.modules, f.details["cause"], f.details["weights"]] for f in result.errors]


def check_notebook():
    """Its engine is in another process, as is vLLM's default."""
    notebook = {}
    for cell in json.loads((ROOT / "notebooks/5-rl-verify.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), notebook)
    note("notebook, step 1", notebook["skipped"])
    note("notebook, last step", notebook["results"][-1])
    said["page"] = "weight-stale" in notebook["skipped"].to_markdown()
    llm = notebook["llm"]
    said["another process"] = llm.collective_rpc(lambda worker: os.getpid()) != [os.getpid()]
    check_update("another process", llm, notebook["served"], notebook["policy"])
    with mock.patch.object(llm, "apply_model", None):
        note("by the extension", workbench.verify(llm, notebook["policy"].state_dict()))
    del os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"]
    # The engine still has the variable, so from here on this process could read none of its answers.
    with mock.patch.object(llm.llm_engine, "is_sleeping", return_value=False):
        note_refusal("no extension", llm, llm.llm_engine.vllm_config)
    llm.llm_engine.engine_core.shutdown()


def note_refusal(name, llm, config):
    with mock.patch.object(config.parallel_config, "worker_extension_cls", ""):
        try:
            workbench.verify(llm, bf16)
        except workbench.WorkbenchError as error:
            said[name] = str(error)


def check_async():
    options = sys.modules["vllm_serve"].OPTIONS | {"worker_extension_cls": "workbench.WorkerExtension"}
    engine = vllm.AsyncLLMEngine.from_engine_args(vllm.AsyncEngineArgs(str(folder / "block"), **options))
    weights, name = load_file(bf16 / "model.safetensors"), "model.layers.1.self_attn.o_proj.weight"
    weights[name] = weights[name].flip(0)

    async def serve():
        note("AsyncLLM, in its loop", await workbench.verify(engine, weights))
        async for answer in engine.generate("The harbour was", vllm.SamplingParams(max_tokens=1), "1"):
            said["AsyncLLM, tokens"] = len(answer.outputs[0].token_ids)

    note("AsyncLLM, before its loop", workbench.verify(engine, weights))
    asyncio.run(serve())
    note("AsyncLLM, after its loop", workbench.verify(engine, weights))
    note_refusal("AsyncLLM, no extension", engine, engine.vllm_config)
    engine.shutdown()


def check_llama4():
    served, weights = folder / "llama4", load_file(folder / "llama4-bf16/model.safetensors")
    llm = vllm.LLM(str(served), skip_tokenizer_init=True)
    note("Llama 4", workbench.verify(llm, weights))
    name = "model.layers.1.self_attn.k_proj.weight"
    note("Llama 4, stale", workbench.verify(llm, weights | {name: weights[name].flip(0)}))
    with (
        mock.patch("workbench.engines.vllm.worker.digests.unpermuted", lambda values, *_: values),
        mock.patch("workbench.engines.vllm.engine.Vllm.knows_loader", lambda checkpoint: False),
    ):
        note("unknown loader", workbench.verify(llm, weights))
        name = "model.layers.1.self_attn.o_proj.weight"
        note("unknown loader, stale", workbench.verify(llm, weights | {name: weights[name].flip(0)}))


def check_rocm():
    llm = vllm.LLM(str(folder / "wide"), skip_tokenizer_init=True)
    with rocm_layout(llm) as said["ROCm, padded"]:
        note("ROCm", workbench.verify(llm, folder / "wide-bf16"))
        damaged(llm, "ROCm, zeroed", folder / "wide", lambda layer, _: layer.self_attn.o_proj.weight.data.zero_())


def check(scheme):
    served, policy = folder / scheme, AutoModelForCausalLM.from_pretrained(bf16)
    llm = vllm.LLM(str(served))
    before = state(llm)
    given = {"folder": served, "BF16 folder": bf16, "state dict": policy.state_dict()}
    for name, weights in (given | {"stream": iter(load_file(served / "model.safetensors").items())}).items():
        note(f"{scheme}, fresh, {name}", workbench.verify(llm, weights))
    said[f"{scheme}, unchanged"] = all(torch.equal(before[name], tensor) for name, tensor in state(llm).items())
    damaged(llm, f"{scheme}, swapped", served, swap_halves)
    damaged(llm, f"{scheme}, doubled", bf16, double_scale)
    damaged(llm, f"{scheme}, zeroed", served, lambda layer, _: layer.self_attn.o_proj.weight.data.zero_())

    for backend in ("FLASHINFER_CUTLASS", "FLASHINFER_TRTLLM", "DEEPGEMM") if scheme == "block" else ():
        with kernel_layout(llm, backend):
            note(backend, workbench.verify(llm, bf16))
            damaged(llm, f"{backend}, doubled", served, double_scale)
    for name, parallel in {"TP": False, "EP": True}.items() if scheme == "channel" else ():
        note(name, workbench.verify(two_ranks(llm, parallel), bf16))
        note(f"{name}, exchanged", workbench.verify(two_ranks(llm, parallel, order=(1, 0)), bf16))

    if scheme == "block":
        check_trace(llm)
        check_balancing(llm, policy)
    check_update(scheme, llm, served, policy)
    with torch.no_grad():
        weight = policy.model.layers[2].self_attn.o_proj.weight
        weight *= 1 + 0.003 * torch.randn_like(weight)
    note(f"{scheme}, stale", workbench.verify(llm, policy.state_dict()))
    note(
        f"{scheme}, partial",
        workbench.verify(llm, {k: v for k, v in policy.state_dict().items() if "layers.2" not in k}),
    )


torch.manual_seed(0)
check_notebook()
check_async()
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
check_llama4()
check_rocm()
for scheme in ("block", "channel", "tensor"):
    check(scheme)
(folder / "said.json").write_text(json.dumps(said | {"gaps": gaps}))
