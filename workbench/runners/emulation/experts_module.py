"""Reads what experts compute from transformers' experts module, and proves that reading against the module itself."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.names import common_name
from workbench.checkpoint.tensors import Shape
from workbench.checkpoint.transformers_private import gate_of
from workbench.errors import NotRunnable
from workbench.formats import format_of
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.runners.emulation.calls import Arguments, replaced
from workbench.runners.emulation.layer_parts import parts_of
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.emulation.moe import ExpertFunction, moe_forward
from workbench.thresholds import EXPERTS_TOLERANCE

_KNOWN = {f"{name}_proj{bias}" for name in ("gate_up", "up", "down") for bias in ("", "_bias")}


class ExpertsModule:
    def __init__(self, module: Any) -> None:
        self._module, tensors = module, module.state_dict()
        if "down_proj" not in tensors or not tensors.keys() <= _KNOWN:
            odd = min(tensors.keys() - _KNOWN, default="down_proj")
            raise NotRunnable(f"its experts are not only a gate, an up and a down projection (`{odd}`)")
        # Llama 4 alone does not use the experts interface. Every expert is given every token, times its weight.
        self.routes_densely = not hasattr(module, "has_gate")
        self._transposed = getattr(module, "is_transposed", True)
        self._interleaved = not getattr(module, "is_concatenated", True)
        self._gated = "gate_up_proj" in tensors
        self.count = len(tensors["down_proj"])

    def shapes(self) -> dict[str, Shape]:
        """Of one expert's matrices, by projection."""
        down = tuple(self._module.down_proj.shape[1:])[:: -1 if self._transposed else 1]
        return {name: down if name == "down" else down[::-1] for name in ExpertFunction(gated=self._gated).projections}

    def function(self) -> ExpertFunction:
        """The module's biases must have been loaded."""
        module = self._module
        biases: dict[str, Tensor] = {}
        for name in ("up", "down", "gate_up"):
            if (bias := getattr(module, f"{name}_proj_bias", None)) is not None:
                halves = (bias[:, ::2], bias[:, 1::2]) if self._interleaved else bias.chunk(2, -1)
                biases |= dict(zip(name.split("_"), halves if name == "gate_up" else [bias], strict=True))
        return ExpertFunction(self._activation(), self._gated, biases, self.routes_densely)

    def _activation(self) -> Callable[..., Tensor]:
        module = self._module
        if not self._gated:
            return module.act_fn
        if self.routes_densely:
            return lambda gate, up: module.act_fn(gate) * up
        apply_gate = gate_of(module)
        return lambda gate, up: apply_gate(self._joined(gate, up))

    def _joined(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.stack([gate, up], -1).flatten(-2) if self._interleaved else torch.cat([gate, up], -1)

    def gap(self, weights: Weights, layer: int, path: str, model: Any) -> float:
        """Between `moe_forward` and the module's own forward pass, on a layer's first two experts."""
        count, module = min(self.count, 2), copy.deepcopy(self._module, {id(model.config): model.config})
        ours = {(name, e): weights.stored(Key(layer, name, e)).bf16() for name in self.shapes() for e in range(count)}
        tensors = self._laid_out(ours, count) | _as_transformers_loads(weights, layer, ours, path, model)
        noise = torch.Generator().manual_seed(0)
        for name, empty in module.state_dict().items():
            tensor = tensors.get(name, torch.randn(count, empty.shape[-1], generator=noise).bfloat16())
            if tensor.shape != (count, *empty.shape[1:]):
                return float("inf")
            setattr(module, name, nn.Parameter(tensor, requires_grad=False))
        module.num_experts = count
        x = torch.randn(8, self.shapes()["up"][1], generator=noise).bfloat16()
        ids, shares = torch.arange(count).expand(len(x), -1), torch.rand(len(x), count, generator=noise).bfloat16()
        if self.routes_densely:
            wanted = module((shares.T[:, :, None] * x).flatten(0, 1)).unflatten(0, (count, -1)).sum(0)
        else:
            wanted = module(x, ids, shares)
        got = moe_forward(x, ids, shares, lambda *at: Weight(ours[at]), ExpertsModule(module).function())
        return ((got.float() - wanted).norm() / wanted.float().norm().clamp(min=1e-30)).item()

    def _laid_out(self, matrices: dict[tuple[str, int], Tensor], count: int) -> dict[str, Tensor]:
        stacks = {name: torch.stack([matrices[name, e].T for e in range(count)]) for name in self.shapes()}
        if self._gated:
            stacks["gate_up"] = self._joined(stacks.pop("gate"), stacks.pop("up"))
        return {f"{name}_proj": stack if self._transposed else stack.mT for name, stack in stacks.items()}


def _as_transformers_loads(
    weights: Weights, layer: int, matrices: dict[tuple[str, int], Tensor], path: str, model: Any
) -> dict[str, Tensor]:
    """Those of the module's tensors that transformers can make from the files, with none of our reading of them."""
    stored, count = {}, 1 + max(expert for _, expert in matrices)
    for (name, expert), matrix in matrices.items():
        slot = weights.slots[Key(layer, name, expert)]
        if slot.index is None and slot.half is None:
            stored[slot.module.matrix_name] = matrix
        elif slot.index is not None and format_of(slot.module).plain and slot.module.scale is None:
            stored[slot.module.weight] = weights.checkpoint.tensors[slot.module.weight].read(0, count).bfloat16()
    conversion, prefix = weights.catalog.conversion, common_name(f"{path}.")
    # A fused tensor's only conversion is to be turned, if its shape is not the whole parameter's.
    fused = {name: tensor for name, tensor in stored.items() if tensor.ndim == 3}
    made = conversion.convert({name: tensor for name, tensor in stored.items() if name not in fused}, model)
    for name, tensor in fused.items():
        leaf = common_name(conversion.renamed(name)).removeprefix(prefix)
        empty = getattr(model.get_submodule(path), leaf, None)
        if empty is not None and not conversion.target_of(name) and tensor.shape[1:] == empty.shape[1:]:
            made[prefix + leaf] = tensor
    return {name.removeprefix(prefix): tensor for name, tensor in made.items()}


def require_same_experts(meta_model: MetaModel, weights: Weights) -> None:
    """Tries the first layer of each class of experts. Weights that hold NaN prove nothing either way."""
    paths, tried = {module: path for path, module in meta_model.model.named_modules()}, set()
    for index, layer in enumerate(meta_model.layers):
        if (module := parts_of(layer).get("experts")) is None or type(module) in tried:
            continue
        tried.add(type(module))
        with torch.no_grad(), replaced({}):
            gap = ExpertsModule(module).gap(weights, index, paths[module], meta_model.model)
        if gap > EXPERTS_TOLERANCE:
            raise NotRunnable(f"the emulated MoE differs from transformers' own {type(module).__name__} by {gap:.1%}")


def route_sparsely(block: Any, given: Arguments) -> tuple[Tensor, Tensor]:
    """In place of a block that routes densely, whose input to the experts would take gigabytes."""
    x = given.hidden.flatten(0, -2)
    scores, logits = block.router(x)
    topk_weights, topk_ids = scores.topk(block.top_k)
    return block.shared_expert(x) + block.experts(x, topk_ids, topk_weights), logits
