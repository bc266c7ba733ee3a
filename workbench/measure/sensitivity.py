"""How much of a quantized model's KL each of its modules causes.

One module's share is lost in the noise of BF16. So a layer's error is magnified to a fixed size and run to the logits,
which gives the layer's sensitivity. That is shared among its modules by how far each moves the layer's output.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch

from workbench.checkpoint.catalog import Key
from workbench.measure.kl import score
from workbench.measure.weights.pair import ModelPair
from workbench.progress import Progress
from workbench.runners.emulation.runner import Emulation
from workbench.runners.emulation.streaming import State
from workbench.runners.runner import LAYERS, Runner, Tick, run_through

PROBE_SIZE = 0.03  # of the hidden state: well above BF16's noise, and still small


class _Probes(Runner[None]):
    """The model with every unit in BF16, and from each layer on, a copy that has that layer's error magnified."""

    gives = (LAYERS,)

    def __init__(self, pair: ModelPair, units: Mapping[str, set[Key]], model: Emulation) -> None:
        self._pair, self._units, self._every = pair, units, {key for keys in units.values() for key in keys}
        self.base = replace(model, weights=pair.model.keeping(self._every, pair.reference))
        self.states: dict[int, State] = {}
        self.moves: dict[str, tuple[int, float]] = {}  # each unit's layer, and its squared error there

    def step(self, index: int, tick: Tick) -> None:
        pair, base = self._pair, self.base
        clean, *moved = base.after(index, [base.state, *self.states.values()], tick)
        self.states, size = dict(zip(self.states, moved, strict=True)), clean.flat.float().norm(dim=-1)
        total = torch.zeros_like(clean.flat, dtype=torch.float32)
        for unit, keys in self._units.items():
            if next(iter(keys)).layer == index:
                alone = replace(base, weights=pair.model.keeping(self._every - keys, pair.reference))
                total += (shift := alone.after(index, [base.state], tick)[0].flat.float() - clean.flat)
                self.moves[unit] = index, (shift.norm(dim=-1) / size).square().mean().item()
        if clean.hidden is not None and (error := (total.norm(dim=-1) / size).square().mean().sqrt()) > 0:
            hidden = clean.hidden + (total * PROBE_SIZE / error).view_as(clean.hidden)
            self.states[index] = clean._replace(hidden=hidden.to(clean.hidden.dtype))
        base.state = clean


def kl_shares(pair: ModelPair, units: Mapping[str, set[Key]], model: Emulation, progress: Progress) -> dict[str, float]:
    """`model` is before its first layer. A unit's keys lie in one layer."""
    probes = _Probes(pair, units, model)
    run_through([probes], len(model.model.meta_model), progress, "Ranking", pair.checkpoints)
    ends = [replace(probes.base, state=state).logits() for state in probes.states.values()]
    scores = score(probes.base.logits(), ends, model.tokens)[1:]
    slopes = {layer: one.kl.mean().item() / PROBE_SIZE**2 for layer, one in zip(probes.states, scores, strict=True)}
    return {unit: move * slopes.get(layer, 0) for unit, (layer, move) in probes.moves.items()}
