"""Opens both sides, has each explained, and splits their gap."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import layer_of, prefetched
from workbench.diagnosis.coverage import CONFIG, GAP, ROLLOUTS, Check, not_run
from workbench.diagnosis.finding import counted
from workbench.diagnosis.measured import is_quantized
from workbench.diagnosis.mismatch import QUANTIZED, REPLAYS, STALE
from workbench.diagnosis.settings import check_config
from workbench.errors import NotRunnable, WorkbenchError
from workbench.formats.kv_cache import KvCache
from workbench.inputs.rollouts.sample import Sample
from workbench.intent.weights import Weights
from workbench.jobs.audit import Audit
from workbench.jobs.compare_setup import cannot_be_run, set_up
from workbench.jobs.mismatch.candidates import RolloutCandidates, synced
from workbench.jobs.mismatch.checks import Judged, RecordedRouting
from workbench.jobs.mismatch.emulating import Candidate, Emulator, Run
from workbench.jobs.mismatch.explaining import Explainer, Explanation, Fit
from workbench.jobs.mismatch.reading import Read, read_rollouts
from workbench.jobs.mismatch.splitting import Splitter, with_bf16_cache
from workbench.measure.records import as_metric
from workbench.measure.rollouts.gap import GapMeter
from workbench.measure.rollouts.records import Mismatch
from workbench.measure.weights.pair import ModelPair
from workbench.options import Options
from workbench.progress import Progress
from workbench.result import JobResult
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.requirements import least_memory, needed_shapes
from workbench.runners.emulation.routing import changed_share
from workbench.runners.sampling import Sampling
from workbench.sizes import parse_layers


@dataclass(frozen=True)
class Asked:
    served: Checkpoint
    trainer: Checkpoint
    previous: Checkpoint | None
    rollouts: Any
    temperature: float
    cap: float
    bf16_layers: str | Collection[int] | None

    def __post_init__(self) -> None:
        for checkpoint in filter(None, (self.trainer, self.previous)):
            if is_quantized(checkpoint):
                raise WorkbenchError(f"{checkpoint.name} is quantized. Give the BF16 weights that the trainer holds.")
        if self.previous:
            own, theirs = (Weights.of(one).slots for one in (self.trainer, self.previous))
            for key, slot in own.items():
                if key.tower == "text" and (key not in theirs or theirs[key].shape != slot.shape):
                    names = f"{self.previous.name} is no earlier step of {self.trainer.name}"
                    raise WorkbenchError(f"{names}: it has no `{slot.label}` of that shape.")
        if not (isinstance(self.temperature, int | float) and 0 <= self.temperature < math.inf):
            raise WorkbenchError(f"--temperature must be a number, 0 or more, not {self.temperature!r}.")
        if not (isinstance(self.cap, int | float) and 1 < self.cap < math.inf):
            raise WorkbenchError(f"--cap must be a number above 1, not {self.cap!r}.")

    @property
    def layers(self) -> set[int] | None:
        if (given := self.bf16_layers) is None:
            return None
        text = str(given) if isinstance(given, str | int) else ",".join(map(str, given))
        return parse_layers(text, self.served.layer_count, "--bf16-layers")


def explain_mismatch(asked: Asked, options: Options, progress: Progress) -> JobResult:
    layers, read = asked.layers, read_rollouts(asked.rollouts, asked.served, options.tokens, asked.cap, progress)
    audit, runtime = Audit.of(asked.served, options, progress), make_runtime(options.device, options.memory)
    table = synced(audit.table, asked.trainer)
    pair = ModelPair.plain(table.loader(), asked.trainer)
    setup = set_up(pair, audit.findings, runtime.device)
    if setup.other_model:
        raise WorkbenchError(
            f"{asked.trainer.name} is not the model that {asked.served.name} serves: {setup.other_model}."
        )
    checks, notes, obstacle = [check_config(asked.served, asked.trainer, setup.changes)], read.notes, setup.obstacle
    mismatch = None if read.sample.trainer is None else _figures(read, read.sample.trainer, asked.cap)
    if setup.meta_models:
        own, theirs = setup.meta_models
        count = 3 * read.sample.tokens.count  # a model runs beside its two jitters
        runtime.require(least_memory(own, needed_shapes(own), count), f"One layer with {count:,} tokens")
        rollout = Emulator(pair.model, own, read.sample, asked.temperature, runtime, progress, asked.trainer)
        trainer = replace(rollout, weights=pair.original.dequantized(), meta_model=theirs)
        candidates = RolloutCandidates(audit.table, table, pair.model, pair.original, asked.previous)
        try:
            with prefetched(layer_of(None, asked.trainer), progress), runtime.computing():
                mismatch, made, said = _measured(read, rollout, trainer, candidates, layers, asked.cap)
            checks, notes = checks + made, notes + said
        except NotRunnable as error:
            obstacle = cannot_be_run(asked.served.name, error)
    checks += [not_run(ROLLOUTS, obstacle), not_run(GAP, "that takes the emulation")] if obstacle else []
    if read.unjudged:
        why = "their gap stands out, and they are too long for --tokens"
        checks.append(not_run(ROLLOUTS, why, f"rows {', '.join(map(str, sorted(read.unjudged)))}"))
    if (cache := table.report.kv_cache) and not KvCache.supports(cache):
        checks.append(not_run(GAP, f"{cache} is not emulated", "the rounding of the KV cache"))
    scored, rows = counted(len(read.sample.ids), "response token"), f"{len(read.sample.rows):,} of {read.rows:,} rows"
    scope = f"loading, and the log-probabilities of {scored} from {rows}"
    result = audit.result("mismatch", *checks, needs=[CONFIG, ROLLOUTS, GAP], scope=scope)
    return replace(result, reference=asked.trainer.name, mismatch=mismatch, notes=[*result.notes, *notes])


def _measured(
    read: Read, rollout: Emulator, trainer: Emulator, candidates: RolloutCandidates, layers: set[int] | None, cap: float
) -> tuple[Mismatch, list[Check], list[str]]:
    explainer = Explainer(rollout, attrgetter("rollout"), "Emulating the rollouts", candidates.asked)
    own_routing, jitter = explainer.routing_noise
    recorded_in = partial(_recorded_routing, own_routing, rollout)
    # On the engine's own routing, near ties are no noise, so far smaller faults show. The routing is judged apart.
    following = replace(explainer, emulator=replace(rollout, recorded=recorded_in))
    follows = bool(recorded := recorded_in(read.sample)) and not explainer.is_closer(following)
    tried = candidates.in_every_layer(), candidates.in_one_layer(), candidates.rounded_anew()
    served = (following if follows else explainer).explain(*tried)
    trained, expected, replayed = _trainer_side(trainer, candidates, recorded)
    noise = trained.noise if trained else []
    split = Splitter(rollout, served, follows, expected, noise, candidates.trainer, replayed, layers).split()
    routed = RecordedRouting(changed_share(recorded, own_routing), jitter, follows) if recorded else None
    judged, routing = Judged(served, trained, routed, candidates.previous is not None), served.expected.run.routing
    mismatch = replace(
        _figures(read, expected.logprobs if read.sample.trainer is None else read.sample.trainer, cap),
        parts={name: part.mean for name, part in split.parts.items()},
        intervals={name: part.interval for name, part in split.parts.items()},
        allowed=as_metric(split.allowed),
        rounding_drift=split.drift,
        routing_changed=as_metric(changed_share(routing, expected.run.routing)) if routing else None,
        remedies=split.remedies,
    )
    return mismatch, list(judged.checks(split)), list(judged.notes())


def _recorded_routing(own: Mapping[int, Tensor], emulator: Emulator, sample: Sample) -> dict[int, Tensor]:
    experts = 1 + max(key.expert or 0 for key in emulator.weights.slots)
    k = next((ids.shape[1] for ids in own.values()), 0)
    return sample.routing(list(own), len(emulator.meta_model), (experts, k))


def _trainer_side(
    trainer: Emulator, candidates: RolloutCandidates, recorded: Mapping[int, Tensor]
) -> tuple[Explanation | None, Fit, Run | None]:
    """Also gives what it is expected to compute, and what it would with the `recorded` routing."""
    task, replays = "Emulating the trainer", [Candidate(trainer.weights, REPLAYS, routing=recorded)] if recorded else []
    if trainer.sample.trainer is None:
        own, *replayed = trainer.run([Candidate(trainer.weights), *replays], task)
        if not own.logprobs(Sampling()).isfinite().all():
            raise NotRunnable("the trainer's weights give NaN")
        return None, Fit(own), next(iter(replayed), None)
    others = [Candidate(with_bf16_cache(candidates.weights), QUANTIZED)]
    if previous := candidates.previous:
        others.append(Candidate(Weights.of(previous).dequantized(), STALE, previous.name))
    explainer = Explainer(trainer, attrgetter("trainer"), task, replays)
    explained = explainer.explain(others)
    return explained, explained.expected, next(iter(explainer.asked_runs), None)


def _figures(read: Read, trainer: Tensor, cap: float) -> Mismatch:
    sample, meter = read.sample, GapMeter(cap)
    for row, own in zip(sample.rows, trainer.split([len(row.offsets) for row in sample.rows]), strict=True):
        meter.add(own.numpy() - row.rollout, row.offsets)
    basis = "emulated" if sample.trainer is None else "observed"
    return Mismatch(**vars(meter.gap()), rows_given=read.rows, cap=cap, trainer_basis=basis, all_rows=read.all_rows)
