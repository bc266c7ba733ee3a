"""The weights that a rollout engine should hold, and those that it may hold instead."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.mismatch import (
    ARITHMETIC,
    EXPERTS_SILENT,
    EXPERTS_STALE,
    OTHER_SCALES,
    OWN_OR_STALE,
    OWN_ROUNDING,
    STALE,
    UNQUANTIZED,
)
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.loader import Loader
from workbench.formats import DEFAULT_SCHEME, format_of
from workbench.formats.quantize import quantize
from workbench.formats.scheme import Scheme
from workbench.formats.weight import Weight, as_blocks, from_blocks
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights
from workbench.jobs.mismatch.emulating import Candidate
from workbench.jobs.server_trial import other_arithmetic
from workbench.measure.weights.engine_faults import with_fault
from workbench.thresholds import GPTQ_MARGINS, GPTQ_MOST_ERROR, OTHER_ROUNDING
from workbench.weight_sync.senders import choose_sender
from workbench.weight_sync.update import Update

_SCALE_FACTORS = 1.04, 1.07  # about half of FP8's step


def synced(served: ModuleTable, trainer: Checkpoint) -> ModuleTable:
    """After a sound update from this trainer."""
    return ModuleTable(Update(served, trainer, choose_sender("workbench")).received(), served.engine, served.report)


@dataclass(frozen=True)
class RolloutCandidates:
    served: ModuleTable  # as the engine was started
    table: ModuleTable  # and after the update
    weights: Weights  # the latter's
    trainer: Weights
    previous: Checkpoint | None

    @cached_property
    def _older(self) -> dict[str, Weights]:
        """By what to call them."""
        older = {self.previous.name: synced(self.served, self.previous).loader().weights} if self.previous else {}
        return older | {f"{self.served.checkpoint.name} as it is stored": self.served.loader().weights}

    @cached_property
    def asked(self) -> list[Candidate]:
        """The previous step's if it was given, and the stored checkpoint."""
        *previous, own = (Candidate(weights, STALE, name) for name, weights in self._older.items())
        return [*previous, replace(own, kind=self._stored_kind)]

    def in_every_layer(self) -> Iterator[Candidate]:
        yield from (Candidate(weights, ARITHMETIC, words) for weights, words in other_arithmetic(self.table))
        if any(self.weights.scheme(key).format.quantized for key in self.weights.slots):
            yield Candidate(self.trainer.dequantized(), UNQUANTIZED)
        if any(_may_be_power_of_two(self.weights.scheme(key)) for key in self.weights.slots):
            how = "plain scales" if self.weights.intent.default.power_of_two else "scales that are powers of two"
            yield Candidate(
                with_fault(self.weights, partial(self._other_scales, self.table.loader())), OTHER_SCALES, how
            )
        yield from self._in_experts()

    def rounded_anew(self) -> Iterator[Candidate]:
        """As other quantizers might have, for a wider noise. Larger scales put every weight between other codes."""
        if any(self.weights.scheme(key).format.quantized for key in self.weights.slots):
            for seed, factor in enumerate(_SCALE_FACTORS, 1):
                yield Candidate(with_fault(self.weights, partial(self._rescaled, factor)), jitter_seed=seed)

    def _other_scales(self, loader: Loader, model: Weights, key: Key, rows: Rows) -> Weight:
        if not _may_be_power_of_two(own := model.scheme(key)) or key not in self.trainer.slots:
            return model.read(key, rows)
        scheme = replace(own, power_of_two=not own.power_of_two)
        weight = replace(quantize(self.trainer.read(key).values(), scheme), scheme=loader.kernel_scheme(key, scheme))
        return weight.rows(*rows) if rows else weight

    def _rescaled(self, factor: float, model: Weights, key: Key, rows: Rows) -> Weight:
        weight = model.read(key, rows).served()
        if weight.scale is None or not weight.scheme.symmetric or key not in self.trainer.slots:
            return weight
        scale, values = weight.scale * factor, self.trainer.read(key, rows).values()
        blocks = as_blocks(values, weight.block) / scale[..., :, None, :, None]
        return replace(weight, data=weight.scheme.format.encode(from_blocks(blocks, values.shape)), scale=scale)

    def in_one_layer(self) -> Iterator[Candidate]:
        layers = [key.layer for key in self.weights.slots if (key.part, key.expert, key.tower) == ("down", 0, "text")]
        return (replace(one, layer=layer) for one in self._in_experts() for layer in layers)

    def _in_experts(self) -> Iterator[Candidate]:
        if all(key.expert is None for key in self.weights.slots):
            return
        yield Candidate(with_fault(self.weights, _silent_experts), EXPERTS_SILENT)
        for name, older in list(self._older.items())[: None if self._stored_kind == STALE else -1]:
            yield Candidate(with_fault(self.weights, _experts_of(older)), EXPERTS_STALE, name)

    @cached_property
    def _stored_kind(self) -> str:
        """Whether the stored checkpoint is this very trainer's, as some quantizer rounded it."""
        own, ours, kind = Weights.of(self.served.checkpoint), Weights.of(self.table.checkpoint), OWN_ROUNDING
        keys = [key for key in own.slots if key in self.trainer.slots and key.tower == "text"]
        # Most training changes some unquantized weight, which is quick to see.
        for key in sorted(keys, key=lambda key: (format_of(own.slots[key].module).quantized, key.layer is None)):
            stored, wanted = own.stored(key), self.trainer.stored(key)
            if stored.scale is None:
                if not torch.equal(stored.bf16(), wanted.bf16()):
                    return STALE
                continue
            theirs, nearest = ((one.values() - wanted.values()).norm() for one in (stored, ours.stored(key)))
            if not theirs <= min(GPTQ_MARGINS[1] * nearest, GPTQ_MOST_ERROR * wanted.values().norm()):
                return STALE
            kind = kind if theirs <= OTHER_ROUNDING * nearest else OWN_OR_STALE
        return kind


def _may_be_power_of_two(scheme: Scheme) -> bool:
    """Senders differ on that for the scheme whose scales kernels round, and on no other."""
    return (scheme.format, scheme.block) == (DEFAULT_SCHEME.format, DEFAULT_SCHEME.block)


def _silent_experts(model: Weights, key: Key, rows: Rows) -> Weight:
    weight = model.read(key, rows)
    return weight if key.expert is None else replace(weight, data=torch.zeros_like(weight.data))


def _experts_of(other: Weights) -> Callable[[Weights, Key, Rows], Weight]:
    return lambda model, key, rows: (model if key.expert is None else other).read(key, rows)
