"""The fewest tokens that show a step to be wrong, and the figure that shows it. Letters: T those tokens, W width."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from workbench.measure.trace.causes import WrongStep
from workbench.measure.trace.errors import gain_limit, median_limit
from workbench.measure.trace.experts import ExpertGains
from workbench.reproducer import plain
from workbench.thresholds import BF16_STEP, CHANNEL_GROUP, FEWEST_FOR_MEDIAN

_CLEARLY = 2  # times its limit


@dataclass(frozen=True, eq=False)
class Evidence:
    rows: Tensor  # [T], of the step
    measure: Callable[..., float]  # of `plain`
    limit: float
    arguments: dict[str, Tensor] = field(default_factory=dict)  # the measure's, after the output and the reference

    def error(self, output: Tensor, reference: Tensor) -> float:
        return self.measure(
            output.float().cpu(), reference.float().cpu(), *(one.cpu() for one in self.arguments.values())
        )


class Outputs:
    """The step's own, without what it only passes on."""

    def __init__(self, wrong: WrongStep) -> None:
        self.wrong, self.actual, self.expected = wrong, wrong.theirs, wrong.ours
        passed_on = torch.as_tensor(wrong.base).expand_as(wrong.ours).double().norm(dim=1)
        self.is_net = bool((passed_on.to(wrong.ours.device) > BF16_STEP * wrong.ours.double().norm(dim=1)).any())
        if self.is_net:
            self.actual, self.expected = ((one.double() - wrong.base).float() for one in (wrong.theirs, wrong.ours))
        # The judge takes no token's output for much smaller than the others'.
        self.limits = wrong.error.limits * wrong.error.sizes / self.expected.double().norm(dim=1).clamp(min=1e-30)

    def evidence(self, allowed: Tensor, earliest: bool) -> Iterator[Evidence]:
        """Among the `allowed` rows, the fewest first. The `earliest` token has the shortest context."""
        error = self.wrong.error
        ratios = error.errors / error.limits
        rows = (allowed & error.failing & self.expected.isfinite().all(1)).nonzero().flatten()
        worst = rows[ratios[rows].argsort(descending=True, stable=True)]
        singles = torch.cat([rows[ratios[rows] > _CLEARLY][: int(earliest)], worst[ratios[worst] > 1][:2]])
        alone = [Evidence(row, plain.relative_error, self.limits[row].item()) for row in singles[:, None]]
        for found in (*alone, *self._pooled(worst)):
            if not found.error(self.actual[found.rows], self.expected[found.rows]) <= found.limit:
                yield found

    def _pooled(self, worst: Tensor) -> Iterator[Evidence]:
        """A fault that is within each token's limit shows over several, by the statistic that the judge found it by."""
        step, error = self.wrong.step, self.wrong.error
        if error.worst.name == "expert" and step.shares is not None and step.ids is not None and step.replay:
            difference = self.wrong.theirs.double() - self.wrong.ours
            gains = ExpertGains.of(difference, step.shares, step.ids, error, step.replay.layer.expert_count)
            pairs = step.ids == (gains.gains.abs() / gains.limits).argmax()
            weights, part = (gains.weights * pairs).sum(1), (step.shares.float() * pairs[..., None]).sum(1)
            worst = worst[weights[worst].argsort(descending=True)][: int(pairs[worst].sum())]
            for rows in _growing(worst, 1):
                yield Evidence(rows, plain.gain_error, gains.limit_of(weights[rows].sum()).item(), {"part": part[rows]})
        elif error.worst.name == "gain":
            for rows in _growing(worst, 1):
                limit = gain_limit(error.noise[rows].median().item(), len(rows))
                yield Evidence(rows, plain.gain_error, limit, {"part": self.expected[rows].float()})
        elif error.worst.name == "channels":
            group = int(error.by_channels.argmax())
            channels = torch.arange(self.expected.shape[1])[group * CHANNEL_GROUP :][:CHANNEL_GROUP]
            whole = Evidence(worst, plain.channel_error, 0, {"channels": channels})
            limit = whole.error(self.actual, self.expected) / error.by_channels[group].item()
            for rows in _growing(worst, FEWEST_FOR_MEDIAN):
                yield Evidence(rows, plain.channel_error, limit, whole.arguments)
        else:
            for rows in _growing(worst, FEWEST_FOR_MEDIAN):
                yield Evidence(rows, plain.relative_error, median_limit(error.noise[rows]))


def _growing(rows: Tensor, count: int) -> Iterator[Tensor]:
    while count <= len(rows):
        yield rows[:count].sort().values
        count = min(2 * count, len(rows)) if count < len(rows) else count + 1
