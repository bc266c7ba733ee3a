"""Runs in the Python of vLLM's CPU back end: real engines, healthy and faulty, are traced. Writes what was said."""

import json
import os
import random
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
import vllm

import workbench
from benchmarks.planting_engines import KINDS, VllmSite, plant, score
from benchmarks.trace import SMALL_ENGINE
from workbench.resources import DEMO_MODEL

said, running = {}, []  # an engine that is collected takes the others' process groups with it


def start(model, **options):
    running.append(vllm.LLM(str(model), **SMALL_ENGINE | {"skip_tokenizer_init": True} | options))
    return running[-1]


def note(name, llm, **options):
    try:
        result = workbench.trace(llm, **{"tokens": 48} | options)
    except workbench.WorkbenchError as error:
        said[name] = str(error)
        return
    said[name] = {
        "status": result.status,
        "findings": [{"modules": found.modules, **found.details} for found in result.findings],
        "decoded": sum(token.decoded for token in result.traced.tokens),
        "ranks": result.traced.ranks,
    }


def seeded_prompts(seed):
    """Some are of one length, and some share a prefix that is longer than a block of the cache."""
    draw = random.Random(seed)
    lengths = [draw.randrange(1, 40) for _ in range(2)]
    prompts = [[draw.randrange(320) for _ in range(length)] for length in (*lengths, lengths[0] + 16)]
    return [[7] * 130 + prompt for prompt in prompts[:2]] if seed == 0 else prompts


def hooks(model):
    modules = list(model.modules())
    hooked = sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in modules)
    return hooked + sum("select_experts" in vars(module.router) for module in modules if hasattr(module, "router"))


def check_healthy(folder):
    engines = {"demo": start(DEMO_MODEL, max_num_batched_tokens=64)}
    engines |= {name: start(folder / name) for name in ("deepseek_v3", "qwen2_moe", "granitemoe", "glm4_moe")}
    for seed in range(20):
        name = list(engines)[seed % len(engines)]
        note(f"healthy {name} {seed}", engines[name], prompts=seeded_prompts(seed), tokens=512)
    note("FP8 linears", start(folder / "fp8"))
    note("float16", start(folder / "deepseek_v3", dtype="float16"))
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    note("overrides", start(DEMO_MODEL, hf_overrides=rope))
    note("plain RoPE in MLA", start(folder / "plain-rope"))
    return engines


def check_faults(engines):
    (layers,), scores = engines["demo"].apply_model(lambda model: model.model.layers), []
    for first in range(0, len(KINDS), 3):
        kinds = dict(enumerate(list(KINDS)[first : first + 3]))
        with ExitStack() as undo:
            modules = plant(VllmSite, layers, kinds, random.Random(first), undo)
            scored, elsewhere = score(workbench.trace(engines["demo"], tokens=48), kinds, modules)
        scores += [*scored, *([name, False, False] for name in elsewhere)]
    said["scores"] = scores
    faults = {
        "MLA's softmax scale": ("deepseek_v3", lambda site: site.softmax_scale(8)),
        "shared expert": ("qwen2_moe", lambda site: site.output("mlp.shared_expert.down_proj", lambda x: 1.2 * x)),
        "weights": ("glm4_moe", lambda site: site.set(norm := site.layer.input_layernorm.weight, data=norm.data * 2)),
    }
    for name, (family, make) in faults.items():
        with ExitStack() as undo:
            make(
                VllmSite(engines[family].apply_model(lambda model: model.model.layers[1])[0], 1, random.Random(0), undo)
            )
            note(name, engines[family])


def check_runner(llm):
    """Faults outside the model's modules."""
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    model, prompts = runner.model, [list(range(5, 25)), list(range(40, 50))]
    logits, forward, sample = model.compute_logits, model.forward, runner.sampler.__class__.__call__

    def late(*args, positions, **kwargs):
        return forward(*args, positions=positions + (len(positions) <= 2), **kwargs)

    def second_best(self, logits, *args, **kwargs):
        return sample(self, logits.scatter(1, logits.argmax(1, keepdim=True), -100), *args, **kwargs)

    faults = {
        "another request's logits": (model, {"compute_logits": lambda hidden: logits(hidden[-1:].expand_as(hidden))}),
        "the second best token": (type(runner.sampler), {"__call__": second_best}),
        "positions in decoding": (model, {"forward": late}),
    }
    for name, (owner, values) in faults.items():
        with ExitStack() as undo:
            VllmSite(model.model.layers[0], 0, random.Random(0), undo).set(owner, **values)
            note(name, llm, prompts=prompts)


def check_refusals(llm, folder):
    (model,) = llm.apply_model(lambda model: model)
    said["hooks left"] = hooks(model)
    note("too long", llm, prompts=[[7] * 510], tokens=510)
    note("another model", llm, model=folder / "deepseek_v3")
    with ExitStack() as undo:
        site = VllmSite(model.model.layers[1], 1, random.Random(0), undo)
        site.set(llm.llm_engine.vllm_config.model_config, enforce_eager=False)
        note("not eager", llm)
    model.model.layers[1].mlp.forward = lambda hidden: 1 / 0
    note("dies", llm)
    said["hooks left after a failure"] = hooks(model)


def in_ranks(llm, name, make, ranks=(0, 1)):
    def begin(worker):
        worker.undo = ExitStack()
        if worker.rank in ranks:
            make(VllmSite(worker.get_model().model.layers[1], 1, random.Random(0), worker.undo))

    llm.collective_rpc(begin)
    note(name, llm)
    if isinstance(said[name], dict):  # otherwise the engine is gone
        llm.collective_rpc(lambda worker: worker.undo.close())


def double_local_experts(site):
    routed = site.block.experts.routed_experts
    forward = routed.forward_modular
    site.set(routed, forward_modular=lambda **arguments: 2 * forward(**arguments))


def check_ranks(folder):
    llm = start(folder / "deepseek_v3", tensor_parallel_size=2)
    note("TP", llm)
    in_ranks(llm, "TP, not reduced", lambda site: site.set(site.layer.self_attn.o_proj, reduce_results=False))
    in_ranks(llm, "TP, one rank's heads", lambda site: site.softmax_scale(2), ranks=[1])
    in_ranks(llm, "TP, one rank's experts", double_local_experts, ranks=[0])
    in_ranks(llm, "TP, one rank's norm", lambda site: site.output("post_attention_layernorm", lambda x: 1.1 * x), [1])
    in_ranks(llm, "TP, a worker dies", lambda site: site.output("self_attn", lambda x: os._exit(1)), ranks=[1])
    llm = start(DEMO_MODEL, tensor_parallel_size=2, enable_expert_parallel=True)
    note("EP", llm)
    in_ranks(llm, "EP, one rank", double_local_experts, ranks=[1])
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    try:
        engines = check_healthy(folder)
        check_faults(engines)
        check_runner(engines["demo"])
        check_refusals(engines["demo"], folder)
        check_ranks(folder)
    finally:
        (folder / "said.json").write_text(json.dumps(said))
