"""The findings of `mismatch`."""

from collections.abc import Sequence
from typing import NamedTuple

from workbench.diagnosis.finding import Finding, claim, counted, finding
from workbench.inputs.rollouts.sample import Sample
from workbench.measure.records import as_metric
from workbench.measure.rollouts.judging import Verdict
from workbench.runners.sampling import Sampling
from workbench.thresholds import KL_CEILING

CODE = "rollout-mismatch"
ROLLOUT, TRAINER = "rollout", "trainer"
STALE, EXPERTS_SILENT, EXPERTS_STALE, SHIFTED = "stale", "experts-silent", "experts-stale", "shifted"
OWN_ROUNDING, ARITHMETIC, UNQUANTIZED = "own-rounding", "arithmetic", "unquantized"
OWN_OR_STALE, QUANTIZED, REPLAYS = "own-or-stale", "quantized", "replays"
OTHER_SCALES = "other-scales"
HONEST = ("", OTHER_SCALES, OWN_ROUNDING, OWN_OR_STALE, ARITHMETIC, UNQUANTIZED, QUANTIZED, REPLAYS)
MAY_ROUND_LESS = (ARITHMETIC, UNQUANTIZED)

_WHOSE = {ROLLOUT: "The rollouts' log-probabilities", TRAINER: "The trainer's log-probabilities"}
# Each completes "they are those of", and takes the candidate's source.
WORDS = {
    STALE: "stale weights: {}",
    EXPERTS_SILENT: "a model whose routed experts give nothing, as when an update skips their quantizing",
    EXPERTS_STALE: "a model whose routed experts were skipped by the update, and are still those of {}",
    SHIFTED: "the token {}",
    OWN_ROUNDING: "{}, which another quantizer made of the same weights",
    OWN_OR_STALE: "{}",
    OTHER_SCALES: "weights that were sent with {}, unlike the served checkpoint's",
    ARITHMETIC: "{}",
    UNQUANTIZED: "unquantized weights",
    QUANTIZED: "the quantized model",
    REPLAYS: "the rollouts' own routing, replayed",
}
_VERIFY = "`workbench.verify` after each update names the matrices."
_CAUSES = {
    STALE: ("stale-weights", f"see that the update reaches every engine, and reset its prefix cache. {_VERIFY}"),
    EXPERTS_SILENT: ("experts-skipped", "send the experts quantized, with their scales. `sync` checks a sender."),
    EXPERTS_STALE: ("experts-skipped", f"see that the sender sends the experts. {_VERIFY}"),
    SHIFTED: ("shifted", "log each value at the token that it is the probability of."),
}


class Cause(NamedTuple):
    kind: str
    source: str
    layer: int | None
    modules: Sequence[str]
    rows: int  # where it fits only so many


def wrong_side(side: str, verdict: Verdict, cause: Cause | None, sample: Sample, untried: Sequence[str]) -> Finding:
    """`untried` has sentences on causes that were not tried."""
    rows = [row.number for row in sample.rows]
    wrong = sorted(rows[at] for at in verdict.rows)
    details = {"side": side, "ratio": as_metric(verdict.ratio), "limit": as_metric(verdict.limit), "rows": wrong}
    if cause is not None:
        name, fix = _CAUSES[cause.kind]
        where = "" if cause.layer is None else f", in layer {cause.layer}"
        lead = f"In {cause.rows:,} of the {len(rows):,} rows, {_WHOSE[side].lower()}" if cause.rows else _WHOSE[side]
        opening = claim(f"{lead} are those of {WORDS[cause.kind].format(cause.source)}{where}")
        if side == TRAINER and cause.kind == STALE:
            fix = "give as --trainer the weights that computed them: those from before that step's update."
        return finding(
            CODE, "error", cause.modules, opening, _evidence(verdict, wrong, sample), fix=fix, cause=name, **details
        )
    opening = claim(f"{_WHOSE[side]} are further from the emulation's than rounding allows")
    fix = (
        "`workbench.verify` checks the engine's weights, and `trace` its arithmetic."
        if side == ROLLOUT
        else "see that --trainer is the step that computed them, and check the trainer's packing, masks and positions."
    )
    sentences = _evidence(verdict, wrong, sample), "No known cause fits.", *untried
    return finding(CODE, "error", [], opening, *sentences, fix=fix, cause=None, **details)


def _evidence(verdict: Verdict, rows: Sequence[int], sample: Sample) -> str:
    typical = f"A typical token is off by {verdict.ratio:.2g} times the rounding noise"
    if not verdict.ratio <= verdict.limit:
        return f"{typical}, and the limit is {verdict.limit:.2g}."
    if verdict.holds:
        return f"{typical}, which alone would pass; but token by token they are clearly closer to those."
    listed = ", ".join(map(str, rows[:8])) + (", …" if rows[8:] else "")
    parts = [
        f"{counted(len(rows), 'row is', 'rows are')} wrong ({listed})" if rows else "",
        f"responses are wrong from about token {verdict.spans[0]:,} on" if verdict.spans else "",
        f"{counted(len(verdict.outliers), 'token is', 'tokens are')} far beyond it ({sample.places(verdict.outliers)})"
        if verdict.outliers
        else "",
    ]
    return f"{typical}, which passes, but {' and '.join(filter(None, parts))}."


def sampling_words(sampling: Sampling, stated: str) -> str:
    """`stated` is for a temperature that was not fitted."""
    top_p, top_k = f"top-p {sampling.top_p:g}", f"top-k {sampling.top_k}"
    cuts = " and ".join([*([top_k] if sampling.top_k else []), *([top_p] if sampling.top_p < 1 else [])])
    temperature = stated if sampling.temperature is None else f"temperature {sampling.temperature:g}"
    return f"{temperature}, after {cuts}" if cuts else temperature


def other_sampling(rollout: Sampling, trainer: Sampling, stated: str, trainer_observed: bool) -> Finding:
    theirs = "the trainer's are" if trainer_observed else "the trainer's are taken to be"
    opening = claim(
        f"{_WHOSE[ROLLOUT]} are at {sampling_words(rollout, stated)}, and {theirs} at {sampling_words(trainer, stated)}"
    )
    is_cut = rollout[1:] != trainer[1:]
    if is_cut:
        fix = "sample with no top-p or top-k, or apply the same in the trainer."
    elif rollout.temperature == 1 or (rollout.temperature is None and stated == "temperature 1"):
        fix = "have the engine give log-probabilities after the temperature, and not of the raw logits."
    else:
        fix = "use one temperature on both sides."
    if not trainer_observed:
        fix += " If the trainer's is another, give it with --temperature or in the rows."
    details = {"rollout_sampling": rollout._asdict(), "trainer_sampling": trainer._asdict()}
    biased = "That biases every importance ratio."
    return finding(
        CODE, "error", [], opening, biased, fix=fix, cause="truncation" if is_cut else "temperature", **details
    )


def unquantized_rollouts() -> Finding:
    opening = claim(f"{_WHOSE[ROLLOUT]} are those of unquantized weights, and not of the model's format")
    return finding("rollout-unquantized", "warning", [], opening, fix="check which model the engine serves.")


def wrong_routing(changed: float, limit: float, is_followed: bool) -> Finding:
    opening = claim(f"Of the experts that the rollouts recorded, {changed:.0%} are not those that the model chooses")
    cause, why, fix = (
        ("routing", "The engine did choose them.", "`workbench.verify` checks its routers, and `trace` their choice.")
        if is_followed
        else (
            "recorded-routing",
            "The engine did not use them, so replaying them would harm.",
            "check that each row of `routed_experts` is its token's, from the prompt's first token on.",
        )
    )
    allowed = f"Rounding explains up to {limit:.0%}."
    return finding(CODE, "error", [], opening, allowed, why, fix=fix, cause=cause, changed=as_metric(changed))


def beyond_rounding(unexplained: float, allowed: float, places: str) -> Finding:
    opening = claim(f"Of k3, {unexplained:.3g} is unexplained, and rounding allows {allowed:.3g}")
    fix = "`workbench.verify` checks the engine's weights, and `trace` its arithmetic."
    return finding(CODE, "error", [], opening, f"Typical tokens agree, and most is at {places}.", fix=fix, cause=None)


def large_gap(k3: float, least: float) -> Finding:
    """`least` is the low end of its interval."""
    opening = claim(f"Quantizing alone gives a k3 of {k3:.2g}, so these rollouts are far off the trainer's policy")
    fix = "`compare` with the trainer as the reference shows which module costs that."
    return finding("large-gap", "error" if least > KL_CEILING else "warning", [], opening, fix=fix, k3=as_metric(k3))
