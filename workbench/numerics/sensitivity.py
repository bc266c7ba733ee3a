"""How much of a quantized model's KL each of its modules causes.

One module's share is lost in the noise of BF16. So a layer's error is magnified to a fixed size and run to the logits,
which gives the layer's sensitivity. That is shared among its modules by how far each moves the layer's output.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TypeVar

import torch

from workbench.checkpoint.catalog import Key
from workbench.formats.kv_cache import KvCache
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import Weight
from workbench.intent.rotations import Rotation
from workbench.intent.weights import Rows, Weights
from workbench.numerics.layer_comparison import run_alone
from workbench.numerics.pair import ModelPair
from workbench.numerics.scorer import score
from workbench.numerics.served import Served
from workbench.numerics.streaming import State
from workbench.numerics.text import Tokens

PROBE_SIZE = 0.03  # of the hidden state: well above BF16's noise, and still small
Unit = TypeVar("Unit", bound=Hashable)


class KeptWeights(Weights):
    """The model, with these matrices taken from the reference in BF16."""

    def __init__(self, pair: ModelPair, kept: Collection[Key]) -> None:
        vars(self).update(vars(pair.model))  # shares the catalog, which takes seconds to build for a large model
        self._pair, self._kept = pair, kept

    def read(self, key: Key, rows: Rows = None) -> Weight:
        if key in self._kept:
            return self._pair.reference.read(key, rows).dequantized()
        return self._pair.model.read(key, rows)

    def scheme(self, key: Key) -> Scheme:
        return PLAIN if key in self._kept else self._pair.model.scheme(key)

    def rotations(self, key: Key) -> list[Rotation]:
        return self._pair.model.rotations(key)

    def kv_cache(self, layer: int) -> KvCache | None:
        return self._pair.model.kv_cache(layer)


def kl_shares(
    pair: ModelPair, base: Served, tokens: Tokens, units: Mapping[Unit, set[Key]], tick: Callable[[int], None]
) -> dict[Unit, float]:
    """`base` has every unit in BF16, and is before its first layer. A unit's keys lie in one layer."""
    every = {key for keys in units.values() for key in keys}
    moves: dict[Unit, float] = {}
    probes: dict[int, State] = {}

    def run(weights: Weights, layer: int, states: list[State]) -> list[State]:
        return run_alone(weights, base.side, layer, states, base.runtime, lambda: tick(layer))[0]

    for layer in range(len(base.side.meta_model)):
        clean, *moved = run(base.weights, layer, [base.state, *probes.values()])
        probes, size = dict(zip(probes, moved, strict=True)), clean.flat.float().norm(dim=-1)
        total = torch.zeros_like(clean.flat, dtype=torch.float32)
        for unit in (unit for unit, keys in units.items() if next(iter(keys)).layer == layer):
            (quantized,) = run(KeptWeights(pair, every - units[unit]), layer, [base.state])
            total += (shift := quantized.flat.float() - clean.flat)
            moves[unit] = (shift.norm(dim=-1) / size).square().mean().item()
        if clean.hidden is not None and (error := (total.norm(dim=-1) / size).square().mean().sqrt()) > 0:
            hidden = clean.hidden + (total * PROBE_SIZE / error).view_as(clean.hidden)
            probes[layer] = clean._replace(hidden=hidden.to(clean.hidden.dtype))
        base = base._replace(state=clean)
    sources = [base._replace(state=state).logits() for state in probes.values()]
    scores = score(base.logits(), sources, tokens, base.vocabulary, base.runtime.device)[1:]
    slopes = {layer: one.kl.mean().item() / PROBE_SIZE**2 for layer, one in zip(probes, scores, strict=True)}
    return {unit: move * slopes.get(next(iter(units[unit])).layer or 0, 0) for unit, move in moves.items()}
