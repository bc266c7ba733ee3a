"""Goes through a trace layer by layer, and keeps what a result needs of each step."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.ranges import layer_of, prefetched
from workbench.engines.tracing.trace import Trace
from workbench.engines.worker.recorder import LAYER_INPUT
from workbench.errors import NotRunnable
from workbench.formats import DEFAULT_SCHEME
from workbench.measure.known_faults import KnownFault, known_faults, wrong_settings
from workbench.measure.trace.causes import Cause, CauseSearch, WrongStep, plain_cause
from workbench.measure.trace.errors import StepError, judge_step
from workbench.measure.trace.experts import ExpertGains
from workbench.measure.trace.ranks import is_unreduced, rank_at_fault
from workbench.measure.trace.rounding import Roundings
from workbench.measure.trace.steps import Step, Stepper
from workbench.progress import Progress
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.emulation.points import ATTENTION, SAMPLING, Point
from workbench.runners.traced import tensor_name
from workbench.thresholds import MOST_STEP_NOISE

UNRECORDED = "they were not recorded"
_SPOILED = "their input is NaN, or differs between the ranks"
_SPARSE = "past `index_topk` tokens, attention picks its keys, and its choice is not in the trace. Lower `--tokens`"
_NOISY = "rounding alone moves them so far that a fault could hide in it. Run `compare`, which checks static scales"
NON_FINITE_CHECKPOINT = Cause("checkpoint", "the checkpoint's own arithmetic, which gives NaN or infinity")
_UNREDUCED = Cause("partial-sum", "each rank going on with its own partial sum, which is never reduced")


class Judged(NamedTuple):
    layer: int | None
    point: Point
    tokens: Tensor
    error: StepError
    experts: list[int] = []
    rank: int | None = None
    cause: Cause | None = None


@dataclass
class Judgement:
    steps: list[Judged] = field(default_factory=list)
    unchecked: dict[str, list[tuple[int | None, str]]] = field(default_factory=dict)  # by why: layers and modules
    experts: int = 0
    unused_experts: int = 0
    tied_tokens: int = 0  # over all layers

    def leave(self, why: str, layer: int | None, module: str = "") -> None:
        if (layer, module) not in self.unchecked.setdefault(why, []):
            self.unchecked[why].append((layer, module))


class Judge:
    def __init__(
        self, trace: Trace, weights: Roundings, meta_model: MetaModel, on_wrong: Callable[[WrongStep], None]
    ) -> None:
        """`on_wrong` is shown each wrong step while its tensors are at hand."""
        self.trace, self.stepper, self.on_wrong = trace, Stepper(trace, weights, meta_model), on_wrong
        self.known = list(known_faults(weights.rounded, meta_model))
        self.settings, self.likely = list(wrong_settings(meta_model)), list[KnownFault]()
        self.judgement = Judgement()
        decoded = [at >= one.prefilled for one in trace.sequences for at in range(len(one.ids))]
        self.decoded = torch.tensor(decoded, device=meta_model.device)
        positions = torch.cat([torch.arange(len(one.ids)) for one in trace.sequences]).to(meta_model.device)
        self._sparse = positions >= (getattr(meta_model.config, "index_topk", None) or math.inf)
        self._fused = set(map(tensor_name, trace.engine.fused))

    def run(self, progress: Progress) -> Judgement:
        stepper, checkpoint = self.stepper, self.stepper.weights.rounded.checkpoint
        layers: list[int | None] = [*self.trace.layers, None]
        for done, index in enumerate(layers):
            (tick := partial(progress, "Replaying the layers", done, len(layers)))()
            with prefetched(layer_of(index, checkpoint), progress, f"Downloading layer {index}"):
                try:
                    self._judge_layer(stepper.last_steps() if index is None else stepper.steps(index, tick))
                except NotRunnable as error:
                    self.judgement.leave(str(error), index)
        return self.judgement

    def _judge_layer(self, steps: Iterable[Step]) -> None:
        usable, summed = torch.ones_like(self.decoded), None  # tokens whose values so far are finite
        for step in steps:
            point = step.point
            if not step.copies:
                if point.required and point.tensor not in self._fused:
                    self.judgement.leave(UNRECORDED, step.layer, point.module)
                continue
            judged, wrong = step.of_rows(usable[step.tokens]), None
            if point.step == ATTENTION and (sparse := self._sparse[judged.tokens]).any():
                self.judgement.leave(_SPARSE, step.layer, point.module)
                judged = judged.of_rows(~sparse)
            if point.tensor == LAYER_INPUT and step.layer != 0:  # the layer before has answered for it
                usable &= len(step.copies) == 1
            elif len(judged.tokens):
                wrong = self._judge_step(judged, summed)
            elif point.required:
                self.judgement.leave(_SPOILED, step.layer, point.module)
            if step.partial_sums and not (summed and torch.equal(summed.partial_sums[0], judged.partial_sums[0])):
                summed = judged
            if wrong and len(step.copies) > 1:  # each rank goes on with its own, and we can follow only one
                usable[:] = False
            spoiled = step.tokens[~torch.stack([one.isfinite().all(1) for one in step.copies]).all(0)]
            for span in self.stepper.spans:  # attention spreads NaN over a sequence, in ways that differ
                usable[span] &= not ((spoiled >= span.start) & (spoiled < span.stop)).any()

    def _judge_step(self, step: Step, summed: Step | None) -> WrongStep | None:
        """`summed` is the last step whose output the ranks had to add up."""
        ours = step.expected[0]
        base = torch.zeros_like(ours).double() if step.shares is None else ours.double() - step.shares.double().sum(1)
        net = [one.double() - base for one in (step.jittered, *step.expected)]
        # Where one huge input rules a product, our own rounding may by chance have cost nothing.
        least, decoded = DEFAULT_SCHEME.rounding_error * math.sqrt(step.roundings), self.decoded[step.tokens]
        errors = [judge_step(one.double() - base, net[1:], net[0], decoded, least) for one in step.copies]
        copy = max(range(len(errors)), key=lambda at: errors[at].worst.ratio)
        error, theirs, gains = errors[copy], step.copies[copy], None
        if step.shares is not None and step.ids is not None and step.replay and ours.isfinite().all():
            count = step.replay.layer.expert_count
            gains = ExpertGains.of(theirs.double() - ours, step.shares, step.ids, error, count)
            self.judgement.experts += count
            self.judgement.unused_experts += count - len(step.ids.unique())
            self.judgement.tied_tokens += sum(int(run.tied.sum()) for run in step.runs if run.tied is not None)
            if error.holds and gains.worst.ratio > error.worst.ratio:
                error = replace(error, worst=gains.worst, failing=gains.flagged[step.ids].any(1))
        if error.holds:
            if error.noise.median() > MOST_STEP_NOISE:
                self.judgement.leave(_NOISY, step.layer, step.point.module)
            else:
                self.judgement.steps.append(Judged(step.layer, step.point, step.tokens, error))
            return None
        wrong, point = WrongStep(step, theirs, error, base), step.point
        if not ours.isfinite().all():
            wrong.cause = NON_FINITE_CHECKPOINT
        elif summed and is_unreduced(wrong, summed):
            wrong.cause, point = _UNREDUCED, summed.point
        elif point.step != SAMPLING:
            self._explain(wrong, gains)
            if [one.holds for one in errors].count(False) == 1 < len(errors) == self.trace.engine.ranks:
                wrong.rank = copy
        self.judgement.steps.append(
            Judged(step.layer, point, step.tokens, error, wrong.experts, wrong.rank, wrong.cause)
        )
        self.on_wrong(wrong)
        return wrong

    def _explain(self, wrong: WrongStep, gains: ExpertGains | None) -> None:
        engine, spans = self.trace.engine, self.stepper.spans
        wrong.cause = plain_cause(wrong, engine)
        if wrong.cause is None:
            wrong.experts = gains.at_fault(wrong.error.failing, engine.expert_ranks) if gains else []
            search = CauseSearch(wrong, spans)
            wrong.cause = cause = search.best(self.known, self.settings, self.likely)
            if cause and cause.known:
                self.likely += [] if cause.known in self.likely else [cause.known]
                if cause.spares_others and not cause.known.read:  # all the experts have it, and only these show it
                    wrong.experts = []
            wrong.rank = rank_at_fault(wrong, engine, search.failing)
