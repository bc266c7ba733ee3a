"""SmoothQuant and AWQ: each channel of a norm is divided by a factor, and the matrices that read it are multiplied."""

from functools import partial

import torch
from torch import Tensor

from workbench.checkpoint.catalog import HEAD, Key
from workbench.intent.reader import Rows
from workbench.measure.weights.equivalence.transform import Transform
from workbench.measure.weights.equivalence.wiring import norm_before
from workbench.thresholds import AGREEING_CHANNELS, FACTOR_AGREEMENT, LEAST_FACTOR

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
            norm = norm_before(self.source, key)
        return None if norm is None or norm not in self.slots else self._once(norm, partial(self._fit, norm))

    def _fit(self, norm: Key) -> Tensor | None:
        by_norm = [torch.full(self.slots[norm].shape, torch.nan)]
        if self._readable(norm):
            # A quantizer may take w for 1 + w, or the reverse. Its norm then still tells its factors.
            pair = self._pair(norm)
            offsets = self._norm_offset, 1 - self._norm_offset
            if all(
                torch.allclose(pair.model + one, pair.reference + one, LEAST_FACTOR, 1e-6) for one in {0, offsets[0]}
            ):
                return None
            by_norm = [(pair.reference + offset) / (pair.model + offset) for offset in offsets]
        keys = [HEAD] if norm.layer is None else self.catalog.layers[norm.layer]
        readers = [key for key in keys if key in self.slots and norm_before(self.source, key) == norm]
        if not readers:
            return None
        factors = _usable(by_norm[0])
        if readable := [key for key in sorted(readers, key=_router_first) if self._readable(key)][:_READERS]:
            read = {key: self._pair(key, _ROWS) for key in readable}
            gains = torch.stack([pair.gains(0) for pair in read.values()])
            nearest = min(by_norm, key=lambda one: _gaps(gains, one, FACTOR_AGREEMENT).sum().item())
            noise = torch.stack([self._gain_noise(key, read[key].reference, _usable(nearest)) for key in read])
            agreed = _agreed(gains, nearest, noise)
            factors = factors if agreed is None else agreed
        return factors if ((factors - 1).abs() > LEAST_FACTOR).any() else None


def _agreed(gains: Tensor, by_norm: Tensor, noise: Tensor) -> Tensor | None:
    """For each channel, the factor that most readers agree with: the norm's, none, or else their own."""
    ones, usual = torch.ones_like(by_norm), gains.nanmedian(0).values
    leeway = (noise / _usable(by_norm)).clamp(min=FACTOR_AGREEMENT)
    shared = (_gaps(gains, usual, FACTOR_AGREEMENT) < 1).sum(0) >= min(2, len(gains))
    factors = usual.where(shared, _usable(by_norm))  # where no reader can tell
    unmoved = _gaps(gains, by_norm, leeway).sum(0) >= _gaps(gains, ones, FACTOR_AGREEMENT).sum(0)
    known = torch.where(unmoved, ones, by_norm)
    factors = known.where((_gaps(gains, known, leeway) < 1).any(0), factors)
    # Readers that are damaged, or rotated too, agree on a channel here and there by chance.
    return factors if (_gaps(gains, factors, leeway) < 1).any(0).float().mean() >= AGREEING_CHANNELS else None


def _gaps(gains: Tensor, factors: Tensor, leeway: Tensor | float) -> Tensor:
    """As shares of the leeway, and at most 1."""
    return ((gains / factors - 1).abs() / leeway).nan_to_num(1).clamp(max=1)


def _usable(factors: Tensor) -> Tensor:
    return factors.where(factors.isfinite() & (factors > 0), 1)


def _router_first(key: Key) -> int:
    return -1 if key.expert is None else key.expert
