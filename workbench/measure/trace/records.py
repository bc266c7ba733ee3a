"""A trace's figures, as results hold them."""

from dataclasses import dataclass, field

from workbench.measure.records import Metric


@dataclass(frozen=True)
class TraceRow:
    """One step of one module. It is wrong if `error` is over `limit`, or is None for NaN."""

    module: str
    error: Metric  # relative
    limit: float
    step: str = ""  # such as norm, projection, rope, attention, routing or experts
    layer: int | None = None
    statistic: str = ""  # what `error` is: the median token's, the worst token's, or of channels, a gain or an expert
    tokens: list[int] = field(default_factory=list, repr=False)  # in order; only the worst, where there are many
    token_errors: list[Metric] = field(default_factory=list, repr=False)
    token_limits: list[float] = field(default_factory=list, repr=False)
    by_channels: list[Metric] = field(default_factory=list, repr=False)  # if it is wrong: error over limit, in bins
    channels: int = 0  # in each of those bins

    @property
    def is_wrong(self) -> bool:
        return self.error is None or self.error > self.limit


@dataclass(frozen=True)
class TraceToken:
    text: str
    prompt: int  # from 1
    position: int
    decoded: bool


@dataclass(frozen=True)
class TraceGap:
    """A module that should have a row, or a whole layer that should have some."""

    module: str
    layer: int | None
    why: str


@dataclass(frozen=True)
class TraceInfo:
    """What was traced."""

    ranks: int
    expert_parallel: bool
    dtype: str
    kv_cache: str
    launch: str
    kernels: dict[str, str]  # by module, within a layer
    builtin_prompts: bool  # so a report may quote them
    tokens: list[TraceToken] = field(default_factory=list, repr=False)
    saved: str = ""  # the folder that has the tensors
    reproducer: str = ""  # and the one that has the reproducer
    layer_count: int = 0  # the model's, traced or not
    gaps: list[TraceGap] = field(default_factory=list, repr=False)
