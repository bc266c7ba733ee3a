"""The trainer's own codes against the rollout's: the records, and the findings that they give."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workbench.checkpoint.catalog import Catalog, Key
from workbench.diagnosis.finding import Finding, about, finding
from workbench.measure.records import Metric

ROLLOUT, TRAINER = "rollout", "trainer"
SOURCE_PRECISION, FORMAT, BLOCK_SHAPE, POWER_OF_TWO = "source-precision", "format", "block-shape", "power-of-two"
SCALE_DTYPE, SCALE_RULE, ARITHMETIC, ROUNDING_MODE = "scale-dtype", "scale-rule", "arithmetic", "rounding-mode"
OTHER_STEP, TIES, NEITHER, UNKNOWN, ONE_SIDE = "other-step", "ties", "other-master", "unknown", "one-side"

_ONE_QUANTIZER = "use one quantizer on both sides, or send the trainer's own codes."
_SCHEMES = "the trainer has {trainer} and the rollout {rollout}"
# What differs, the evidence, and the fix.
_WORDS = {
    SOURCE_PRECISION: (
        "the trainer rounds from {trainer} and the rollout from {rollout}",
        "Under its own scales, each side's codes are exactly those of the trainer's weights in that dtype.",
        "round both from one dtype. Cast to BF16 before the trainer quantizes, or send the trainer's own codes.",
    ),
    FORMAT: (_SCHEMES, "", "train and serve in one format."),
    BLOCK_SHAPE: (_SCHEMES, "", "give both sides one block shape."),
    POWER_OF_TWO: ("only {whose} scales are powers of two", "", "use such scales on both sides or on neither."),
    SCALE_DTYPE: ("{whose} scales are rounded to 16 bits", "", "keep the scales in FP32 on both sides."),
    SCALE_RULE: (
        "the sides choose different scales for the same weights",
        "Delayed scaling does that, and so do a margin, another largest code, and one scale for a fused module.",
        _ONE_QUANTIZER,
    ),
    ARITHMETIC: (
        "{whose} quantizer loses digits",
        "Its codes miss the nearest only very near to a tie, as when it divides in BF16.",
        "quantize in FP32 on both sides.",
    ),
    ROUNDING_MODE: (
        "{whose} codes are not rounded to nearest",
        "Each is next to its weight, but many are on the far side, as with stochastic rounding or truncation.",
        _ONE_QUANTIZER,
    ),
    OTHER_STEP: (
        "{whose} codes fit another step's weights",
        "They are near the trainer's weights and of their size, but are no rounding of them. A quantizer that moves "
        "weights on purpose, such as GPTQ, looks the same.",
        "save both sides at one step. If they were, look for an update that was skipped or a cache that is stale.",
    ),
    TIES: (
        "ties fall differently",
        "Weights and scales are the same. One side may multiply by a reciprocal where the other divides.",
        _ONE_QUANTIZER,
    ),
    NEITHER: (
        "the cause cannot be told",
        "Neither side is an exact rounding of the trainer's weights.",
        "give the weights of the same step as `--trainer`, in FP32 if the trainer keeps those.",
    ),
    UNKNOWN: (
        "no known cause fits",
        "{Whose} values are no rounding of the trainer's weights, or of weights near those.",
        "`compare` that side with the trainer's weights, which names faults of scales and layout.",
    ),
}
_INFERRED = (
    "The FP32 weights were not given. Their side's codes and scales are those of weights with more digits, which "
    "round to the given ones."
)


class Cause(NamedTuple):
    name: str
    side: str = ""  # that has it, where one does
    dtypes: tuple[str, ...] = ()  # that the rollout and the trainer round from
    inferred: bool = False


class Compared(NamedTuple):
    """One matrix. It is equal if it has no causes."""

    key: Key
    rollout: str  # its scheme there
    trainer: str
    causes: frozenset[Cause] = frozenset()
    codes_differ: float | None = None  # their share, where both have one scheme
    error: float | None = None  # between the values, relative


@dataclass(frozen=True)
class CodesRow:
    role: str  # such as expert or attention. Its matrices that agree share a row
    rollout: str
    trainer: str
    causes: list[str]  # none if they are equal
    codes_differ: Metric  # this and the next are means over its matrices
    error: Metric
    count: int


def code_rows(served: Catalog, compared: Sequence[Compared]) -> list[CodesRow]:
    alike = defaultdict(list)
    for one in compared:
        causes = tuple(sorted({cause.name for cause in one.causes}))
        alike[served.slots[one.key].module.place.role, one.rollout, one.trainer, causes].append(one)
    return [
        CodesRow(role, rollout, trainer, list(causes), *_means(some), len(some))
        for (role, rollout, trainer, causes), some in alike.items()
    ]


def code_findings(served: Catalog, compared: Sequence[Compared]) -> Iterator[Finding]:
    by_cause = defaultdict(list)
    for one in compared:
        for cause in sorted(one.causes):
            schemes = (one.rollout, one.trainer) if cause.name in (FORMAT, BLOCK_SHAPE) else cause.dtypes
            by_cause[cause._replace(inferred=False), schemes].append(one)
    for (cause, pair), some in by_cause.items():
        names = served.labels({one.key for one in some})
        if cause.name == ONE_SIDE:
            yield _one_side(names, cause.side)
            continue
        facts = dict(zip((ROLLOUT, TRAINER), pair, strict=False))
        whose = f"the {cause.side}'s" if cause.side else "both sides'"
        what, evidence, fix = (
            text.format(whose=whose, Whose=whose.capitalize(), **facts) for text in _WORDS[cause.name]
        )
        inferred = any(cause._replace(inferred=True) in one.causes for one in some)
        share, error = _means(some)
        figures = [f"{100 * share:.3g}% of the codes differ."] if share is not None else []
        figures += [f"The values are {100 * error:,.2f}% apart."] if error is not None else []
        yield finding(
            "trainer-fp8-differs",
            "warning" if cause.name == TIES else "error",
            names,
            about(names, "differs", "differ", f"between trainer and rollout: {what}"),
            _INFERRED if inferred else evidence,
            *figures,
            "So the policy that is trained is not quite the one that samples.",
            fix=fix,
            cause=cause.name,
            side=cause.side,
            codes_differ=share,
            error=error,
            **facts,
        )


def _one_side(names: list[str], side: str) -> Finding:
    other = TRAINER if side == ROLLOUT else ROLLOUT
    fault = about(
        names, "is", "are", f"quantized by the {side} only", f", so the {other} computes without that rounding."
    )
    return finding("quantized-on-one-side", "error", names, fault, fix="leave out the same modules on both.", side=side)


def _means(some: Sequence[Compared]) -> tuple[float | None, float | None]:
    def mean(figures: list[float | None]) -> float | None:
        known = [figure for figure in figures if figure is not None]
        return sum(known) / len(known) if known else None

    return mean([one.codes_differ for one in some]), mean([one.error for one in some])
