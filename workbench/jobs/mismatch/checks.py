"""From the two sides' explanations to the checks of `mismatch`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from workbench.diagnosis import mismatch as words
from workbench.diagnosis.coverage import GAP, ROLLOUTS, TRAINER, Check, not_asked, not_run, ran
from workbench.diagnosis.finding import Finding, counted
from workbench.inputs.rollouts.sample import Sample
from workbench.jobs.mismatch.explaining import Explanation
from workbench.jobs.mismatch.splitting import Split
from workbench.measure.rollouts.records import UNEXPLAINED
from workbench.runners.sampling import Sampling
from workbench.thresholds import FEWEST_TELLING_TOKENS, GROSS_KL, ROUTING_FLOOR, ROUTING_MARGIN, SAME_TEMPERATURE


class RecordedRouting(NamedTuple):
    changed: float  # the share of its experts that the emulation does not choose
    jitter: float  # and that of the emulation's own that jitter changes
    is_followed: bool  # by the rollouts' log-probabilities

    def check(self) -> Check:
        limit = ROUTING_MARGIN * self.jitter + ROUTING_FLOOR
        found = [words.wrong_routing(self.changed, limit, self.is_followed)] if self.changed > limit else []
        shares = f"{self.changed:.1%} of the experts differ, where {limit:.1%} is allowed"
        return ran(ROLLOUTS, f"The recorded routing against the emulation's: {shares}.", found)


@dataclass(frozen=True)
class Judged:
    rollout: Explanation
    trainer: Explanation | None  # None where the rows have none of its log-probabilities
    recorded: RecordedRouting | None
    has_previous: bool

    def checks(self, split: Split) -> Iterator[Check]:
        rollout, trainer = self.rollout, self.trainer
        found = [*self._faults(words.ROLLOUT, rollout), *self._sampling()]
        if rollout.is_right and rollout.expected.run.candidate.kind == words.UNQUANTIZED:
            found.append(words.unquantized_rollouts())
        yield from self._side(ROLLOUTS, "The rollouts'", rollout, found)
        if rollout.expected.run.candidate.kind == words.OWN_OR_STALE:
            why = "only its quantized matrices are off the trainer's, as after GPTQ or LoRA. `--previous` decides it"
            yield not_run(ROLLOUTS, why, "whether the stored checkpoint, which the engine serves, is stale")
        if rollout.needs_wider_noise:
            why = "they are off by as much as another quantizer or kernel would leave them, and so would a small fault"
            what = "why the rollouts differ from the emulation (give --gpu, --launch and --previous, or run `verify`)"
            yield not_run(ROLLOUTS, why, what)
        if trainer is None:
            yield not_asked(TRAINER, "the rows have none, so they were emulated from its weights")
        else:
            found += (theirs := list(self._faults(words.TRAINER, trainer)))
            yield from self._side(TRAINER, "The trainer's", trainer, theirs)
        is_right = all(one.severity != "error" for one in found)
        if is_right and self.has_previous and not rollout.asked_differs:
            why = "these tokens do not tell the two steps apart (`workbench.verify` does)"
            yield not_asked(ROLLOUTS, why, "whether the engine still holds the previous step")
        if is_right and self.recorded:
            yield self.recorded.check()
        yield from _gap(split, rollout.expected.run.sample, is_right)

    def notes(self) -> Iterator[str]:
        for whose, side in (("rollouts'", self.rollout), ("trainer's", self.trainer)):
            if side and side.is_right and (one := side.expected.run.candidate).kind not in ("", words.UNQUANTIZED):
                yield f"The {whose} log-probabilities are those of {words.WORDS[one.kind].format(one.source)}."
        if self.trainer and self.rollout.sampling != Sampling() and not any(self._sampling()):
            both = words.sampling_words(self.rollout.sampling, self._stated)
            yield f"Both sides' log-probabilities are at {both}, where {self._stated} was expected."

    def _side(self, name: str, whose: str, side: Explanation, found: list[Finding]) -> Iterator[Check]:
        tokens, verdict = counted(len(side.expected.logprobs), "token"), side.verdict
        noise = f"{verdict.ratio:.2g} times the rounding noise, where {verdict.limit:.2g} is allowed"
        yield ran(name, f"{whose} log-probabilities against the emulation's, on {tokens}: {noise}.", found)
        if side.telling < FEWEST_TELLING_TOKENS:
            yield not_run(
                name, f"the model is unsure of only {side.telling} tokens, and it takes {FEWEST_TELLING_TOKENS}"
            )

    def _faults(self, name: str, side: Explanation) -> Iterator[Finding]:
        is_sampling = side.sampling != Sampling() and any(self._sampling())  # that has a finding of its own
        if side.cause is None and (side.verdict.holds or is_sampling):
            return
        run, cause = (side.cause or side.expected).run, None
        if side.cause:
            one, weights = run.candidate, run.end.weights
            in_experts = one.kind in (words.EXPERTS_SILENT, words.EXPERTS_STALE)
            keys = {key for key in weights.slots if key.expert is not None and one.layer in (None, key.layer)}
            modules = weights.catalog.labels({key for key in keys if in_experts and key.tower == "text"})
            cause = words.Cause(one.kind, one.source, one.layer, modules, side.cause_rows)
            if side.cause.shift:
                cause = words.Cause(words.SHIFTED, "after" if side.cause.shift > 0 else "before", None, [], 0)
        untried = [
            "" if self.has_previous else "With `--previous DIR`, stale weights are tried.",
            "" if side.tried_layers else "Single layers were not tried, since the rows are too long.",
        ]
        yield words.wrong_side(name, side.verdict, cause, run.sample, untried)

    @property
    def _stated(self) -> str:
        first, *others = self.rollout.expected.run.temperatures.unique().tolist()
        return "the rows' own temperatures" if others else f"temperature {first:.3g}"

    def _sampling(self) -> Iterator[Finding]:
        sides = [side for side in (self.rollout, self.trainer) if side]
        if any(not (side.cause or side.verdict.holds or side.sampling != Sampling()) for side in sides):
            return  # then its sampling is not known
        own, theirs = self.rollout.sampling, self.trainer.sampling if self.trainer else Sampling()
        same = own.temperature == theirs.temperature
        if own.temperature and theirs.temperature:
            same = abs(math.log(own.temperature / theirs.temperature)) < 2 * SAME_TEMPERATURE
        if not same or own[1:] != theirs[1:]:
            yield words.other_sampling(own, theirs, self._stated, self.trainer is not None)


def _gap(split: Split, sample: Sample, is_right: bool) -> Iterator[Check]:
    unexplained = split.parts[UNEXPLAINED].mean
    rounding = sum(part.mean for part in split.parts.values()) - unexplained
    least = rounding - sum(part.margin for name, part in split.parts.items() if name != UNEXPLAINED)
    found = [words.large_gap(rounding, least)] if is_right and least > GROSS_KL else []
    if is_right and unexplained > split.allowed:
        found.append(words.beyond_rounding(unexplained, split.allowed, sample.places(split.largest)))
    yield ran(GAP, "What each rounding adds to k3, and what each remedy saves: emulated, on the same tokens.", found)
    if is_right and unexplained < -split.allowed:
        yield not_run(
            GAP, "it is smaller than this deployment's rounding gives, so give the engine's --gpu and --launch"
        )
    if not split.holds_routing:
        yield not_asked(
            GAP, "this router cannot be held to given experts", "changed routing apart from the other parts"
        )
