"""What rounding does to the reference's activations where they enter quantized modules."""

from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.formats.kv_cache import KvCache
from workbench.formats.quantize import largest_value, quantize_activations
from workbench.formats.scheme import Scheme
from workbench.measure.metrics import relative_error
from workbench.thresholds import (
    HARMED_TOKENS,
    HARMFUL_LOSS,
    HARMFUL_OVERSHOOT,
    LEAST_INTEGER_RANGE_USED,
    LEAST_RANGE_USED,
)

SAMPLE_ROWS = 128


class Clipping(NamedTuple):
    overshoot: float  # the largest activation over the largest that the scale can hold
    tokens_harmed: float  # the share that lose more than HARMFUL_LOSS
    floats: bool = True  # whether the scale is for a format of floats

    @property
    def harmful(self) -> bool:
        """Calibration on other text clips a little, and rarely. This is beyond that."""
        return self.tokens_harmed > HARMED_TOKENS or (self.overshoot > HARMFUL_OVERSHOOT and self.tokens_harmed > 0)

    @property
    def suspect(self) -> bool:
        """Also a scale so large that small activations may be flushed to zero."""
        return self.harmful or not self.overshoot >= (LEAST_RANGE_USED if self.floats else LEAST_INTEGER_RANGE_USED)


class ActivationMeter:
    def __init__(self) -> None:
        self._counts: list[Tensor] = []  # values seen, clipped, flushed to zero
        self._static: list[tuple[list[Key], Tensor]] = []  # overshoot, tokens harmed, tokens
        self._floats: dict[Key, bool] = {}

    def add(self, keys: list[Key], x: Tensor, scheme: Scheme, input_scale: Tensor | None) -> None:
        if scheme.activations == "none":
            return
        x = x.flatten(0, -2)
        input_scale = None if input_scale is None else input_scale.to(x.device)
        sample = x[:: max(len(x) // SAMPLE_ROWS, 1)]
        flushed = ((quantize_activations(sample, scheme, input_scale) == 0) & (sample != 0)).float().mean()
        clipped = torch.zeros_like(flushed)
        if input_scale is not None:
            limit, values = input_scale.abs() * largest_value(scheme), x.float()
            clipped = (values.abs() > limit).float().mean()
            harmed = (relative_error(values.clamp(-limit, limit), values) > HARMFUL_LOSS).sum()
            self._floats |= dict.fromkeys(keys, scheme.format.floats)
            self._static.append((keys, torch.stack([values.abs().max() / limit, harmed, limit.new_tensor(len(x))])))
        self._counts.append(torch.stack([torch.ones_like(flushed), clipped, flushed]) * x.numel())

    def shares(self) -> tuple[float, float]:
        """Clipped, and flushed to zero."""
        seen, clipped, flushed = torch.stack(self._counts).sum(0).tolist() if self._counts else (1, 0, 0)
        return clipped / seen, flushed / seen

    def clipping(self) -> dict[Key, Clipping]:
        sums: dict[Key, tuple[float, float, float]] = {}
        for keys, row in self._static:
            overshoot, harmed, tokens = row.tolist()
            for key in keys:
                before = sums.get(key, (0, 0, 0))
                sums[key] = max(before[0], overshoot), before[1] + harmed, before[2] + tokens
        return {
            key: Clipping(overshoot, harmed / tokens, self._floats[key])
            for key, (overshoot, harmed, tokens) in sums.items()
        }


class CacheMeter:
    """What one layer's cache would clip of the reference's keys and values."""

    def __init__(self) -> None:
        self._rows: dict[str, list[Tensor]] = {}

    def add(self, cache: KvCache, x: Tensor, kind: str) -> Tensor:
        values, limit = x.float(), cache.limit(x, kind)
        harmed = relative_error(values.clamp(-limit, limit), values) > HARMFUL_LOSS
        self._rows.setdefault(kind, []).append(torch.stack([(values.abs() / limit).max(), harmed.float().mean()]))
        return x

    def clipping(self) -> dict[str, Clipping]:
        rows = {kind: torch.stack(some) for kind, some in self._rows.items()}
        return {kind: Clipping(some[:, 0].max().item(), some[:, 1].mean().item()) for kind, some in rows.items()}
