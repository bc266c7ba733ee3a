"""Seeded experts and tokens, run through the plain MoE or the fast path."""

from dataclasses import replace
from typing import NamedTuple

import torch

from workbench.engines.moe_kernel import ExpertWeights
from workbench.formats.fp8 import BLOCK, CHANNEL, MXFP8, STATIC, TENSOR
from workbench.formats.quantize import quantize
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import Weight
from workbench.runners.emulation.experts import ExpertBatch, ExpertGroup, TokenExpertPairs, project
from workbench.runners.emulation.moe import ExpertFunction, moe_forward

SWIGLU = ExpertFunction()
SCHEMES = {
    "block": BLOCK,
    "channel": CHANNEL,
    "tensor": TENSOR,
    "static": STATIC,
    "ue8m0": replace(BLOCK, power_of_two=True),
    "mxfp8": MXFP8,
    "capped": replace(CHANNEL, activation_limit=1.0),
    "weights-only": replace(CHANNEL, activations="none"),
    "bf16": PLAIN,
}


def some(weight, index):
    return replace(weight, **{name: t[index] for name, t in weight.tensors().items() if name != "input_scale"})


class Case(NamedTuple):
    x: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    experts: ExpertWeights

    def plain(self, function=SWIGLU):
        return moe_forward(*self[:3], lambda part, expert: some(getattr(self.experts, part), expert), function)

    def fast(self, function=SWIGLU, round_inputs=True, at_once=4, at_least=0, map=map):
        count = len(self.experts.gate.data)
        pairs = TokenExpertPairs.routed(self.topk_ids, self.topk_weights, count, at_least)
        batch = ExpertBatch(self.x, pairs, function, round_inputs)

        def apply(group):
            weight = getattr(self.experts, group.projection)
            project([batch], group, some(weight, slice(group.experts.start, group.experts.stop)))

        for part in function.projections:
            list(map(apply, [ExpertGroup(part, range(count)[at : at + at_once]) for at in range(0, count, at_once)]))
        return batch.output()


def uneven(*shape):
    """Sizes that differ between rows, and between blocks, so that a scale in the wrong place shows."""
    blocks = torch.rand(*shape[:-1], -(-shape[-1] // 128)).add(0.25).repeat_interleave(128, -1)[..., : shape[-1]]
    return (torch.randn(shape) * blocks * torch.rand(*shape[:-1], 1).add(0.25)).bfloat16()


def random_case(scheme, seed=0, tokens=24, experts=4, top_k=2, hidden=256, intermediate=256):
    torch.manual_seed(seed)
    x = uneven(tokens, hidden)
    topk_weights, topk_ids = torch.randn(tokens, experts).softmax(-1).topk(top_k)
    shapes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    matrices = (uneven(experts, *shape) / 8 for shape in shapes)
    gate, up, down = (quantize(matrix, scheme) if scheme.format.quantized else Weight(matrix) for matrix in matrices)
    if scheme.format.quantized and scheme.granularity == "tensor":
        gate, up = (replace(part, shared_scale=torch.maximum(gate.scale, up.scale)) for part in (gate, up))
    if scheme.activations == "static":  # small enough to clip a few inputs
        gate, up, down = (replace(part, input_scale=torch.tensor(0.01)) for part in (gate, up, down))
    return Case(x, topk_ids, topk_weights, ExpertWeights(gate, up, down))
