"""Why two sides hold different codes for one matrix.

Each side is held against the trainer's unquantized weights, the master, under its own scales. So a cause is named
only where the codes are those that it gives, and several causes can be told apart in one matrix.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from workbench.formats.exact import next_power_of_two
from workbench.formats.weight import Weight, as_blocks, from_blocks
from workbench.thresholds import (
    BF16_STEP,
    FLOAT32_SLACK,
    OTHER_MODE_SHARE,
    STEP_GAIN_LIMIT,
    TRAINING_MOVE,
    UNRELATED_ERROR,
)
from workbench.weight_sync import code_checks as named
from workbench.weight_sync.code_checks import Cause


class _Side:
    """`sources` has the dtypes of the master that its codes are a rounding of. With none, `fault` says why."""

    def __init__(self, name: str, weight: Weight, master: Tensor) -> None:
        assert weight.scale is not None
        self.name, self.format, self.values, self.blocks = name, weight.scheme.format, weight.values(), weight.scale
        ones = as_blocks(torch.ones_like(master), weight.block)
        self.scales = from_blocks(ones * weight.scale[:, None, :, None], master.shape)  # one for each value
        self.exact_division = next_power_of_two(self.scales) == self.scales
        self.sources: list[str] = []
        self.inferred = False
        self.fault = self._judge(master)

    def _judge(self, master: Tensor) -> str:
        size = master.square().sum()
        gain = ((self.values * master).sum() / size).item() if size else 1.0
        if not (self.values.isfinite().all() and abs(gain - 1) < UNRELATED_ERROR):
            return named.UNKNOWN
        sources = _narrowed(master)
        self.sources = [dtype for dtype, source in sources.items() if self._is_rounding_of(source)]
        if self.sources:
            return ""
        nearest = self._nearest(master)
        moves = self._moves(master, nearest)
        if (moves <= 1.5 * BF16_STEP * master.abs()).all():  # half a step each for weight, scale and quotient
            self.inferred = "FP32" not in sources and self._shows_wider_source(master)
            self.sources = ["FP32"] if self.inferred else []
            return "" if self.inferred else named.ARITHMETIC
        between = self._nearest((nearest + self.values) / 2)
        are_neighbours = ((between == nearest) | (between == self.values)).all()
        if are_neighbours and (moves > 0).float().mean() > OTHER_MODE_SHARE:
            return named.ROUNDING_MODE
        are_small = moves.max() < TRAINING_MOVE * (size / master.numel()).sqrt()
        return named.OTHER_STEP if are_small and abs(gain - 1) < STEP_GAIN_LIMIT else named.UNKNOWN

    def _nearest(self, source: Tensor) -> Tensor:
        decoded, factor = self.format.decode(self.format.encode((source / self.scales).nan_to_num(0)))
        return decoded * factor * self.scales

    def _moves(self, source: Tensor, nearest: Tensor) -> Tensor:
        """About how far each weight would have to move for its code to be the nearest. 0 at a tie."""
        return ((self.values - source).abs() - (nearest - source).abs()) / 2

    def _is_rounding_of(self, source: Tensor) -> bool:
        """A tie may fall either way, unless dividing by the scale is exact."""
        nearest = self._nearest(source)
        at_tie = (self._moves(source, nearest) <= FLOAT32_SLACK * source.abs()) & ~self.exact_division
        return bool(((nearest == self.values) | at_tie).all())

    def _shows_wider_source(self, master: Tensor) -> bool:
        """A scale tells its block's largest weight. Here that has more digits than the master's, and rounds to it."""
        if self.exact_division.all():  # then arithmetic cannot have moved a code
            return True
        peaks = self.values.abs() == self.scales * self.format.max_value
        largest, own = self.values[peaks], master[peaks]
        wider = (largest.bfloat16() == own) & ~torch.isclose(largest, own, rtol=FLOAT32_SLACK, atol=0)
        return not _are_narrow(self.blocks) and 2 * int(wider.sum()) >= self.blocks.numel()


def _narrowed(master: Tensor) -> dict[str, Tensor]:
    """In each dtype, up to the first that holds it."""
    sources = {}
    for dtype, narrow in (("BF16", torch.bfloat16), ("FP16", torch.float16), ("FP32", torch.float32)):
        sources[dtype] = master.to(narrow).float()
        if torch.equal(sources[dtype], master):
            break
    return sources


def _are_narrow(scales: Tensor) -> bool:
    return "FP32" not in _narrowed(scales)


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Scales that were computed in another order differ in their last bits."""
    return torch.allclose(first, second, rtol=FLOAT32_SLACK, atol=0) and bool(first.isfinite().all())


def causes_of(rollout: Weight, trainer: Weight, master: Tensor, same_scheme: bool, same_codes: bool) -> set[Cause]:
    """Of weights that are not equal. Another format or block shape is for the caller to name."""
    first, second = sides = _Side(named.ROLLOUT, rollout, master), _Side(named.TRAINER, trainer, master)
    faults = {side.fault for side in sides}
    if same_codes and [cause.name for cause in _scale_causes(first, second)] == [named.SCALE_DTYPE]:
        return set(_scale_causes(first, second))
    if first.fault != second.fault:
        causes = {Cause(side.fault, side.name) for side in sides if side.fault}
    elif first.fault:  # what both sides have explains a difference only if it is random
        causes = {Cause(first.fault)} if first.fault in (named.UNKNOWN, named.ROUNDING_MODE) else set()
    elif set(first.sources).isdisjoint(second.sources):
        dtypes = first.sources[0], second.sources[0]
        causes = {Cause(named.SOURCE_PRECISION, dtypes=dtypes, inferred=first.inferred or second.inferred)}
    else:
        causes = set()
    if not same_scheme:
        return causes
    if faults.isdisjoint((named.OTHER_STEP, named.UNKNOWN)):
        causes.update(_scale_causes(first, second, sources_differ=any(cause.dtypes for cause in causes)))
    return causes or {Cause(named.NEITHER if first.fault or first.inferred else named.TIES)}


def _scale_causes(first: _Side, second: _Side, sources_differ: bool = False) -> Iterator[Cause]:
    used = (first.values != 0) | (second.values != 0)  # a block of zeros may have any scale
    gaps = (first.scales / second.scales - 1).abs().where(used, 0)
    if (gaps <= (BF16_STEP if sources_differ else FLOAT32_SLACK)).all():
        return
    near = bool((gaps <= BF16_STEP).all())
    marked = [
        side
        for side in (first, second)
        if (_are_narrow(side.blocks) and not side.exact_division.all() if near else side.exact_division[used].all())
    ]
    if len(marked) == 1:
        yield Cause(named.SCALE_DTYPE if near else named.POWER_OF_TWO, marked[0].name)
    elif not (marked and sources_differ):  # whose largest values may lie on either side of a power of two
        yield Cause(named.SCALE_RULE)
