"""What SGLang's modules took and gave in one pass on one rank, under the names of `tracing/trace.py`.

The dumper writes a module's inputs before it runs, so what a module overwrites is kept. Letters: T rows, W a width.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import FUSED_PARTS
from workbench.engines.sglang.dump_files import File, read_tensor
from workbench.engines.worker.recorder import (
    KEY,
    LAYER_INPUT,
    NORM_OUTPUT,
    POSITIONAL_KEY,
    QUERY,
    TOPK_IDS,
    TOPK_WEIGHTS,
)

FIRST_NORM = "input_layernorm"
_LAYER_PATH = re.compile(r"^(?:.*\.)?layers\.\d+\.")
_END = re.compile(r"(.+?)\.(?:inputs|output)(?:\.|$)")
_NO_WEIGHTS = re.compile(r"\.(?:attn(?:_mha|_mqa)?|rotary_emb|act_fn|topk)$")
_LINEAR = re.compile(r"proj|\.(?:fc|w)\d$")
_FUSED = FUSED_PARTS | {"fused_qkv_a_proj_with_mqa": FUSED_PARTS["fused_qkv_a_proj"]}

Named = Iterator[tuple[str, Tensor | None]]


class Calls:
    """The files of one layer, or of what follows the layers. A module that ran twice counts for neither call."""

    def __init__(self, files: Sequence[File], rows: int) -> None:
        self.files, self.rows = files, rows
        # One rotary embedding serves all layers, under the first one's name.
        names = [_LAYER_PATH.sub("", file.name) for file in files]
        counts = Counter(names)
        self.by_name = {name: file for name, file in zip(names, files, strict=True) if counts[name] == 1}
        self.modules = list(dict.fromkeys(match[1] for name in names if (match := _END.match(name))))

    def get(self, *names: str) -> Tensor | None:
        """[T, W], the first of these that is there. One that a kernel has already quantized is of no use."""
        file = next((self.by_name[name] for name in names if name in self.by_name), None)
        tensor = read_tensor(file) if file else None
        if tensor is None or tensor.element_size() < 2 or len(tensor) % self.rows:
            return None
        return tensor.reshape(self.rows, -1)

    def input(self, module: str) -> Tensor | None:
        return self.get(*(f"{module}.inputs.{name}" for name in ("0", "hidden_states", "x")))

    def named(self, leaf: str) -> str:
        """The module whose name ends so. Empty if none ran."""
        return next((module for module in self.modules if module.endswith(f".{leaf}")), "")

    def norm(self, module: str) -> tuple[Tensor | None, Tensor | None]:
        """Its input and output. One that is given the residual adds it first, and gives the sum as well."""
        if not any(f"{module}.{name}" in self.by_name for name in ("inputs.1", "inputs.residual", "output.1")):
            return self.input(module), self.get(f"{module}.output")
        total, given = self.get(f"{module}.output.1"), self.input(module)
        is_sum = total is not None and (given is None or given.shape == total.shape)
        return total if is_sum else None, self.get(f"{module}.output.0")

    def routing(self, part: int) -> Tensor | None:
        """The weights (0) or the ids (1) that the experts were given. A kernel that routes by itself gets neither."""
        return self.get(*(f"{self.named('experts')}.inputs.{name}.{part}" for name in ("1", "topk_output")))


def layer_tensors(calls: Calls, model: Checkpoint, ranks: int) -> dict[str, Tensor]:
    tensors = _present(_modules(calls, model, ranks))
    if f"{FIRST_NORM}.input" in tensors:
        tensors[LAYER_INPUT] = tensors[f"{FIRST_NORM}.input"]
    attention = _latent_attention(calls, tensors, model) if model.size("kv_lora_rank") else _attention(calls)
    tensors = _present(attention) | tensors
    weights, ids = calls.routing(0), calls.routing(1)
    if weights is not None and ids is not None and not ids.is_floating_point():
        tensors |= {TOPK_IDS: ids.long(), TOPK_WEIGHTS: weights.float()}
    return tensors


def final_tensors(calls: Calls) -> dict[str, Tensor]:
    norms = [module for module in calls.modules if "norm" in module.rpartition(".")[2]]
    return _present(zip((LAYER_INPUT, NORM_OUTPUT), calls.norm(norms[-1]), strict=True)) if norms else {}


def _present(named: Named) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in named if tensor is not None}


def _modules(calls: Calls, model: Checkpoint, ranks: int) -> Named:
    for module in calls.modules:
        parent, _, leaf = module.rpartition(".")
        # Prefill calls `kv_b_proj`, also on cached tokens, and decoding does not.
        if _NO_WEIGHTS.search(module) or leaf == "kv_b_proj":
            continue
        if "norm" in leaf:
            yield from zip((f"{module}.input", f"{module}.output"), calls.norm(module), strict=True)
            continue
        given = calls.input(module) if _LINEAR.search(module) or leaf == "experts" else None
        made = calls.get(f"{module}.output")
        if leaf not in _FUSED:
            yield from ((f"{module}.input", given), (f"{module}.output", made))
        elif made is not None and (widths := _widths(leaf, made.shape[1], model, ranks)):
            for part, columns in zip(_FUSED[leaf], made.split(widths, 1), strict=True):
                yield from ((f"{parent}.{part}.input", given), (f"{parent}.{part}.output", columns))


def _widths(fused: str, width: int, model: Checkpoint, ranks: int) -> list[int]:
    """Of a fused module's parts on one rank. Empty if the config does not give them."""
    if fused == "gate_up_proj":
        return [] if width % 2 else [width // 2] * 2
    if fused.startswith("fused_qkv_a_proj"):
        widths = [model.size("q_lora_rank"), model.size("kv_lora_rank") + model.size("qk_rope_head_dim")]
        return widths if sum(widths) == width else []
    if fused != "qkv_proj" or not (heads := model.size("num_attention_heads")):
        return []
    head = model.size("head_dim") or model.size("hidden_size") // heads
    kv_heads = max((model.size("num_key_value_heads") or heads) // ranks, 1)
    query, key, value = heads // ranks * head, kv_heads * head, kv_heads * (model.size("v_head_dim") or head)
    rest = width - key - value
    return [rest, key, value] if rest in (query, 2 * query) else []  # some families have a gate beside each query


def _attention(calls: Calls) -> Named:
    """If attention is given the positions, it applies RoPE itself."""
    attention, rope = calls.named("attn"), calls.named("rotary_emb")
    given, made = (calls.by_name.get(f"{attention}.{end}") for end in ("inputs.0", "output"))
    if not given or not made:
        return
    inside = {file.name for file in calls.files if given.order < file.order < made.order}
    rotates = "positions" in inside or any(".rotary_emb." in name for name in inside)
    for at, (name, norm) in enumerate(((QUERY, "q_norm"), (KEY, "k_norm"))):
        yield name, calls.get(f"{rope}.output.{at}" if rotates else f"{attention}.inputs.{at}")
        # On a GPU one kernel does both norms without calling the modules, and RoPE is given their outputs.
        if not calls.named(norm):
            yield f"{attention.rpartition('.')[0]}.{norm}.output", calls.get(f"{rope}.inputs.{at + 1}")


def _latent_attention(calls: Calls, tensors: dict[str, Tensor], model: Checkpoint) -> Named:
    """In decoding attention gets an absorbed query, so the plain one is put together from its two parts."""
    rope, owner = calls.named("rotary_emb"), calls.named("kv_a_layernorm").rpartition(".")[0]
    plain, turned = model.size("qk_nope_head_dim"), model.size("qk_rope_head_dim")
    yield POSITIONAL_KEY, calls.get(f"{rope}.output.1")
    query = tensors.get(f"{owner}.q_b_proj.output", tensors.get(f"{owner}.q_proj.output"))
    if query is not None and (rotated := calls.get(f"{rope}.output.0")) is not None:
        with suppress(RuntimeError):  # another model's widths
            parts = query.unflatten(1, (-1, plain + turned))[..., :plain], rotated.unflatten(1, (-1, turned))
            yield QUERY, torch.cat(parts, 2).flatten(1)
    # For a few tokens one kernel stands in for the first projections, and the modules after them show its outputs.
    yield f"{owner}.q_a_proj.output", tensors.get(f"{owner}.q_a_layernorm.input")
    latent, positional = tensors.get(f"{owner}.kv_a_layernorm.input"), calls.get(f"{rope}.inputs.2")
    if latent is not None and positional is not None:
        yield f"{owner}.kv_a_proj_with_mqa.output", torch.cat([latent, positional], 1)
