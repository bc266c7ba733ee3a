"""What `mismatch` measures. A ratio is the trainer's probability over the rollout's, and KL is in nats per token."""

from dataclasses import dataclass, field

from workbench.measure.records import Metric

WEIGHTS, INPUTS, KV_CACHE, ROUTING, UNEXPLAINED = "weights", "inputs", "kv_cache", "routing", "unexplained"
REPLAY, BF16_CACHE, WEIGHTS_ONLY, BF16_LAYERS = "routing-replay", "bf16-cache", "weights-only", "bf16-layers"


@dataclass(frozen=True)
class Ratios:
    mean: Metric
    low: Metric
    high: Metric
    clipped: Metric  # the share above the cap
    below: Metric  # and below its reciprocal


@dataclass(frozen=True)
class Drift:
    start: int  # in the response
    stop: int
    tokens: int
    k1: Metric
    k3: Metric


@dataclass(frozen=True)
class RolloutGap:
    """The figures that trainers log."""

    rows: int
    tokens: int  # that are scored
    k1: Metric
    k3: Metric
    absolute_difference: Metric  # of the log-probabilities, on average
    token_ratios: Ratios
    sequence_ratios: Ratios
    drift: list[Drift]


@dataclass(frozen=True)
class Remedy:
    name: str
    saves: Metric  # of k3
    low: Metric
    high: Metric
    basis: str  # emulated; or observed, where the rollouts' own routing was replayed
    layers: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Mismatch(RolloutGap):
    """Of the rows that were run."""

    rows_given: int
    cap: float
    trainer_basis: str  # observed, or emulated where the rows have no log-probabilities of the trainer's
    all_rows: RolloutGap | None = None  # where they have, and not all were run
    parts: dict[str, Metric] = field(default_factory=dict)  # they add up to k3
    intervals: dict[str, tuple[Metric, Metric]] = field(default_factory=dict)  # of the parts
    allowed: Metric = None  # how far from 0 rounding may put the unexplained part
    rounding_drift: dict[int, Metric] = field(default_factory=dict)  # the k3 of rounding alone, by each span's start
    routing_changed: Metric = None  # the share of the rollout's experts that the trainer does not choose
    remedies: list[Remedy] = field(default_factory=list)
