"""Whether one step's output is further from the emulation's than honest rounding would put it.

An honest kernel may round its inputs as we do, in another way, or not at all. So the step is emulated with and without
rounding, the nearer one counts, and the distance between them is the noise. Letters: T tokens, W width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.thresholds import (
    BF16_STEP,
    CHANNEL_GROUP,
    CHANNEL_MARGIN,
    FEWEST_FOR_MEDIAN,
    GAIN_DEVIATIONS,
    MEDIAN_MARGIN,
    NEGLIGIBLE_SHARE,
    STEP_GAIN_LIMIT,
    TOKEN_MARGIN,
)


@dataclass(frozen=True)
class Statistic:
    name: str  # median (in prefill), decoded (the median there), token, channels, gain or expert
    error: float
    limit: float

    @property
    def ratio(self) -> float:
        return self.error / self.limit


@dataclass(frozen=True)
class StepError:
    worst: Statistic  # over its limit, or the nearest to it
    errors: Tensor  # [T], relative; infinite where the engine's values are not finite
    limits: Tensor  # [T]
    noise: Tensor  # [T]
    sizes: Tensor  # [T], what the errors are relative to
    failing: Tensor  # [T]
    by_channels: Tensor  # for each group of channels, its error over its limit

    @property
    def holds(self) -> bool:
        return self.worst.ratio <= 1


def judge_step(
    theirs: Tensor, expected: Sequence[Tensor], jittered: Tensor, decoded: Tensor, least_noise: float = 0
) -> StepError:
    """All are [T, W] but `decoded`, which is [T]. The last `expected` is the one that was also run `jittered`."""
    ours = expected[0].double()
    sizes = ours.norm(dim=1)
    # An output of a few numbers, such as a gate's, passes through zero by chance.
    least = max(min(2 / ours.shape[1], 1), NEGLIGIBLE_SHARE) * sizes.median().item()
    sizes = sizes.clamp(min=max(least, 1e-30))

    def squares(first: Tensor, second: Tensor) -> Tensor:
        """[T, groups of channels]"""
        relative = ((first.double() - second.double()) / sizes[:, None]).square().nan_to_num(math.inf, math.inf)
        return F.pad(relative, (0, -relative.shape[1] % CHANNEL_GROUP)).unflatten(1, (-1, CHANNEL_GROUP)).sum(2)

    gaps = torch.stack([squares(theirs, one) for one in expected])
    noises = torch.stack([squares(one, ours).nan_to_num(0, 0) for one in (*expected[1:], jittered)])
    errors, noise = gaps.sum(2).amin(0).sqrt(), noises.sum(2).amax(0).sqrt()
    typical = max(noise.median().item(), least_noise, BF16_STEP)
    noise = noise.clamp(min=typical)
    limits = TOKEN_MARGIN * noise
    failing, at = errors > limits, (errors / limits).argmax()
    by_token = Statistic("token", errors[at].item(), limits[at].item())

    medians = []
    for name, phase in (("median", ~decoded), ("decoded", decoded)):
        if phase.sum() >= FEWEST_FOR_MEDIAN:
            limit = median_limit(noise[phase])
            medians.append(Statistic(name, errors[phase].median().item(), limit))
            failing |= phase & (errors > limit) & (medians[-1].ratio > 1)

    # Rounding one channel's inputs moves all the others, so no group's noise is taken for less than the usual.
    own, spread = squares(ours, torch.zeros_like(ours)).mean(0).sqrt(), noises.mean(1).amax(0).sqrt()
    floor = torch.maximum(typical * own, spread.median().clamp(min=typical / math.sqrt(len(own))))
    channels = gaps.mean(1).amin(0).sqrt() / (CHANNEL_MARGIN * torch.maximum(spread, floor))
    pooled = [Statistic("channels", channels.max().item() * CHANNEL_MARGIN * typical, CHANNEL_MARGIN * typical)]
    gain = min(abs(fitted_gain(theirs, one, sizes) - 1) for one in expected)
    pooled.append(Statistic("gain", gain, gain_limit(typical, len(ours))))

    # Of those that fail, the plainest is shown.
    statistics = [*medians[:1], by_token, *medians[1:], *pooled[::-1]]
    worst = next((one for one in statistics if one.ratio > 1), max(statistics, key=lambda one: one.ratio))
    if worst.ratio > 1 and not failing.any():
        failing = errors >= errors.median()
    return StepError(worst, errors, limits, noise, sizes, failing, channels)


def median_limit(noise: Tensor) -> float:
    return MEDIAN_MARGIN * noise.median().item() * (1 + 1 / math.sqrt(len(noise)))


def gain_limit(noise: float, tokens: int) -> float:
    return STEP_GAIN_LIMIT + GAIN_DEVIATIONS * noise / math.sqrt(tokens)


def fitted_gain(theirs: Tensor, ours: Tensor, sizes: Tensor) -> float:
    """By least squares, with each token counting the same. It is 1 where there is nothing to fit."""
    theirs, ours = (tensor.double() / sizes[:, None] for tensor in (theirs, ours))
    return ((theirs * ours).sum() / ours.square().sum()).nan_to_num(1, 1, 1).item()
