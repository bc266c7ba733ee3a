"""SmoothQuant and AWQ: each channel of a norm is divided by a factor, and the matrices that read it are multiplied."""

from functools import partial

import torch
from torch import Tensor

from workbench.checkpoint.catalog import HEAD, Key
from workbench.intent.weights import Rows
from workbench.numerics.equivalence.transform import AGREEMENT, LEAST_FACTOR, Transform
from workbench.numerics.equivalence.wiring import norm_before

_READERS = 7  # matrices that are asked for their factors
_ROWS = 256  # of each


class NormSmoothing(Transform):
    description = "factors moved between norms and the matrices after them (as by SmoothQuant or AWQ)"

    def changes(self, key: Key) -> bool:
        return self._factors(key) is not None

    def _changed(self, key: Key, rows: Rows) -> Tensor:
        values, factors = self._values(key, rows), self._factors(key)
        assert factors is not None
        if values.ndim == 2:
            return values * factors
        offset = self._norm_offset if key.part.endswith("weight") else 0
        return (values + offset) / factors - offset

    def _factors(self, key: Key) -> Tensor | None:
        if key.part.endswith(("norm.weight", "norm.bias")):
            norm: Key | None = key._replace(part=key.part.replace(".bias", ".weight"))
        else:
            norm = norm_before(self, key)
        return None if norm is None or norm not in self.slots else self._once(norm, partial(self._fit, norm))

    def _fit(self, norm: Key) -> Tensor | None:
        """For each channel, the factor that most readers agree with: the norm's, none, or else their own."""
        by_norm = torch.full(self.slots[norm].shape, torch.nan)
        if self._readable(norm):
            model, reference = (side + self._norm_offset for side in self._sides(norm))
            if torch.allclose(model, reference, rtol=LEAST_FACTOR):
                return None
            by_norm = reference / model
        keys = [HEAD] if norm.layer is None else self.catalog.layers[norm.layer]
        readers = [key for key in keys if key in self.slots and norm_before(self, key) == norm]
        if not readers:
            return None
        ones = torch.ones_like(by_norm)
        factors = assumed = by_norm.where(by_norm.isfinite() & (by_norm > 0), ones)  # where no reader can tell
        if readable := [key for key in sorted(readers, key=_router_first) if self._readable(key)][:_READERS]:
            gains = torch.stack([self._sides(key, _ROWS).gains(0) for key in readable])

            def gaps(candidate: Tensor) -> Tensor:
                return (gains / candidate - 1).abs().nan_to_num(AGREEMENT).clamp(max=AGREEMENT)

            usual = gains.nanmedian(0).values
            factors = usual.where((gaps(usual) < AGREEMENT).sum(0) >= min(2, len(readable)), factors)
            known = torch.where(gaps(by_norm).sum(0) < gaps(ones).sum(0), by_norm, ones)
            factors = known.where((gaps(known) < AGREEMENT).any(0), factors)
            # Readers that are damaged, or rotated too, agree on a channel here and there by chance.
            if (gaps(factors) < AGREEMENT).any(0).float().mean() < 0.9:
                factors = assumed
        return factors if ((factors - 1).abs() > LEAST_FACTOR).any() else None


def _router_first(key: Key) -> int:
    return -1 if key.expert is None else key.expert
