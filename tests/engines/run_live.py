"""Runs in vLLM's Python: a real `vllm.LLM` is updated, damaged and verified. Writes what `verify` said of each."""

import json
import os
import re
import sys
from pathlib import Path

from real_vllm import ROOT, use_cpu_engine

folder, bf16 = map(Path, sys.argv[1:])
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
use_cpu_engine(folder / "block")

import torch  # noqa: E402
import vllm  # noqa: E402
from live_layouts import kernel_layout, two_ranks  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402

import workbench  # noqa: E402

said = {}


def note(name, result):
    said[name] = [result.status, {found.code: found.modules for found in result.findings}]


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

    recipe = {"served": served}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/sync.md").read_text(), re.DOTALL)[1], recipe)
    for number in (1, 2):
        with torch.no_grad():
            for parameter in policy.parameters():
                parameter *= 1 + 0.02 * torch.randn_like(parameter)
        recipe["update"](llm, policy)
        note(f"{scheme}, update {number}", workbench.verify(llm, policy.state_dict()))
    (answer,) = llm.generate("The harbour was", vllm.SamplingParams(max_tokens=1, logprobs=1))
    (token,), (logprobs,) = answer.outputs[0].token_ids, answer.outputs[0].logprobs
    expected = policy(torch.tensor([answer.prompt_token_ids])).logits[0, -1].float().log_softmax(-1)[token]
    said[f"{scheme}, log-probabilities"] = logprobs[token].logprob, expected.item()
    with torch.no_grad():
        weight = policy.model.layers[2].self_attn.o_proj.weight
        weight *= 1 + 0.003 * torch.randn_like(weight)
    note(f"{scheme}, stale", workbench.verify(llm, policy.state_dict()))
    note(
        f"{scheme}, partial",
        workbench.verify(llm, {k: v for k, v in policy.state_dict().items() if "layers.2" not in k}),
    )


torch.manual_seed(0)
for scheme in ("block", "channel", "tensor"):
    check(scheme)
notebook = {}
for cell in json.loads((ROOT / "notebooks/5-rl-verify.ipynb").read_text())["cells"]:
    if cell["cell_type"] == "code":
        exec("".join(cell["source"]), notebook)
note("notebook, step 1", notebook["skipped"])
note("notebook, last step", notebook["results"][-1])
said["page"] = "weight-stale" in notebook["skipped"].to_markdown()
(folder / "said.json").write_text(json.dumps(said))
