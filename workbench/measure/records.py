"""Measured figures, as results hold them. None stands for a NaN or infinity, or for a part that a layer lacks."""

import math
from dataclasses import dataclass, field, replace

Metric = float | None


def as_metric(value: float) -> Metric:
    """To four digits."""
    return float(f"{value:.4g}") if math.isfinite(value) else None


@dataclass(frozen=True)
class TokenError:
    position: int  # among all the tokens measured
    text: str
    context: str  # the tokens before it
    error: Metric


@dataclass(frozen=True)
class PartMetrics:
    isolated: Metric  # given the reference's input
    cumulative: Metric  # with FP8 running from the first layer on
    nan_input: bool = False  # the reference's input had a NaN already, so that `isolated` means nothing


@dataclass(frozen=True)
class ExpertMetrics:
    """One layer's routed experts; each list has an entry per expert."""

    tokens: list[int]  # routed there by the reference; an expert with few or none is tried on others too
    output_error: list[Metric]
    routing_changed: list[Metric]  # the share of its tokens that FP8 sends elsewhere
    weight_error: dict[str, list[Metric]]  # by projection: gate, up, down
    projection_error: dict[str, list[Metric]]  # of each projection's own output, given the reference's input
    routed: bool = True  # False if the reference's router gave NaN, so that `tokens` means nothing

    @property
    def worst_output(self) -> tuple[int, Metric]:
        """The expert and its error. NaN is worst of all."""
        errors = enumerate(self.output_error)
        return max(errors, key=lambda pair: math.inf if pair[1] is None else pair[1], default=(0, None))


@dataclass(frozen=True)
class WorstWeight:
    """The one whose error a layer reports."""

    label: str
    part: str  # of its `Key`
    expert: int | None


@dataclass(frozen=True)
class LayerMetrics:
    index: int
    status: str = "ok"  # ok, faulty (a weight or input scale of its own is beyond its limit) or non-finite
    moe_error: Metric = None
    hidden_error: Metric = None
    routing_changed: Metric = None  # undefined where a router gives NaN
    moe_expected: Metric = None  # the same figures with a correct quantization in place of whatever is faulty
    hidden_expected: Metric = None
    weight_error: Metric = None  # the worst matrix
    weight_expected: Metric = None  # a correct quantization of that matrix
    weight_limit: Metric = None  # the most that rounding explains
    parts: dict[str, PartMetrics] = field(default_factory=dict)  # attention, router, experts, shared_expert, mlp
    weight_share: Metric = None  # of the experts' squared error; the rest comes from rounding activations
    clipped: Metric = None  # shares of the activations that enter FP8 modules
    underflowed: Metric = None
    cost: Metric = None  # estimated share of the output's KL
    worst_tokens: list[TokenError] = field(default_factory=list)
    experts: ExpertMetrics | None = None
    worst_weight: WorstWeight | None = None
    isolated_tokens: int | None = None  # the size of the sample that figures on the reference's input are of, if any


@dataclass(frozen=True)
class PositionKl:
    start: int  # the positions within a prompt, from 0
    stop: int
    tokens: int
    kl: Metric


@dataclass(frozen=True)
class PromptKl:
    prompt: int  # its number among those given, from 1
    text: str  # how it starts
    tokens: int
    kl: Metric


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class OutputMetrics:
    tokens: int
    kl: Metric
    top1_agreement: Metric
    kl_median: Metric = None
    kl_p99: Metric = None
    kl_standard_error: Metric = None
    kl_expected: Metric = None
    perplexity: Metric = None
    reference_perplexity: Metric = None
    first_bad_layer: int | None = None
    first_non_finite: str | None = None  # such as "layer 0, router"
    kernel_gap: Metric = None  # the engine's kernel against our emulation, in the worst layer
    worst_tokens: list[TokenError] = field(default_factory=list)
    kl_by_position: list[PositionKl] = field(default_factory=list)
    kl_by_prompt: list[PromptKl] = field(default_factory=list)  # the worst first
    token_kl: list[Metric] = field(default_factory=list, repr=False)  # so that two runs compare token by token
    builtin_prompts: bool = False  # otherwise the tokens count as the user's, and are private
    random_ids: bool = False  # they stood in for the built-in prompts
    kl_expected_standard_error: Metric = None
    perplexity_change: Interval | None = None  # as a share of the reference's, paired by token
    perplexity_change_expected: Interval | None = None  # the same for a correct quantization

    def without_control(self) -> "OutputMetrics":
        return replace(self, kl_expected=None, kl_expected_standard_error=None, perplexity_change_expected=None)
