"""How a checkpoint starts in other deployments. Layers that are alike start alike, so only the first few are built."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import locate
from workbench.diagnosis.finding import Finding, extended, quoted, with_fix
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import OBSERVED, LoadReport, Refusal, TpMisalignment
from workbench.errors import WorkbenchError
from workbench.progress import Progress
from workbench.thresholds import MOST_WEIGHT_SHARE

_EXCEPTION = re.compile(r"^\w+(?:Error|Exception): ")


class Start(NamedTuple):
    report: LoadReport  # of the first layers
    refusals: list[str]  # those that the deployment causes, each a sentence
    risks: list[str]

    @property
    def is_followed(self) -> bool:
        return self.report.knows_architecture and not self.report.failed


class Starter:
    def __init__(self, table: ModuleTable) -> None:
        self._table = table
        self._known = {refusal.message for refusal in table.report.refusals if not refusal.of_deployment}
        self._starts: dict[Deployment, Start] = {}
        self._sizes: dict[tuple[int, int, str], int] = {}

    @cached_property
    def _layer_count(self) -> int:
        """The fewest first layers that have every kind among them."""
        kinds: dict[int, set[object]] = defaultdict(set)
        for row in self._table.rows:
            if row.place.tower == "text" and row.place.layer is not None:
                traits = row.place.part, row.dtype, row.shape, row.scale_shape, row.decision.scheme, row.built.method
                kinds[row.place.layer].add(traits)
        firsts = {frozenset(kinds[layer]): layer for layer in sorted(kinds, reverse=True)}
        return max(firsts.values(), default=0) + 1

    @cached_property
    def first_layers(self) -> Checkpoint:
        checkpoint = self._table.checkpoint
        places = {name: locate(name, checkpoint.layer_count)[0] for name in checkpoint.tensors}
        kept = (name for name, p in places.items() if p.tower == "vision" or (p.layer or 0) < self._layer_count)
        return replace(checkpoint, tensors={name: checkpoint.tensors[name] for name in kept}, absent={})

    def start(self, deployment: Deployment, progress: Progress) -> Start:
        engine, report = self._table.engine, self._table.report
        deployment = replace(deployment, pp=engine.deployment.pp)  # a pipeline's stages hold whole layers
        if deployment not in self._starts:
            if deployment != engine.deployment:
                report = type(engine)(deployment).load(self.first_layers, progress, self._layer_count)
            refusals = [self._refused(report, one) for one in report.refusals if one.message not in self._known]
            refusals += [self._cut(found, deployment) for found in report.misalignments if found.refused]
            risks = [f"Blocks are cut: {found.detail}." for found in report.misalignments if not found.refused]
            self._starts[deployment] = Start(report, refusals, risks)
        return self._starts[deployment]

    def _refused(self, report: LoadReport, refusal: Refusal) -> str:
        verb = "refuses" if report.basis == OBSERVED else "is predicted to refuse"
        verb = "is predicted to load but fail to run" if refusal.when_run else verb
        at = f" at `{refusal.tensors[0]}`" if refusal.tensors else ""
        return f"{self._table.release} {verb} it{at}: {quoted(_EXCEPTION.sub('', refusal.message))}"

    def _cut(self, found: TpMisalignment, deployment: Deployment) -> str:
        """In our words, since the engine's may be only that an index is out of range."""
        parts = dict.fromkeys(self._table.checkpoint.modules[name].place.part for name in found.modules)
        return f"At TP {deployment.tp}, `{'`, `'.join(parts)}` cannot be split into whole blocks."

    def weight_bytes(self, deployment: Deployment) -> int:
        table, key = self._table, (deployment.tp, deployment.dp, deployment.quantization)
        if key not in self._sizes:
            report = table.report
            if deployment.quantization != table.engine.deployment.quantization:  # then they stay as they are stored
                report = replace(report, built={name: one._replace(at_load=None) for name, one in report.built.items()})
            self._sizes[key] = type(table.engine)(replace(deployment, pp=1)).weight_bytes(table.checkpoint, report)
        return self._sizes[key] // deployment.pp

    def has_room(self, deployment: Deployment) -> bool:
        """For the KV cache too. A card that is known only by its capability is taken to have it."""
        return not 0 < MOST_WEIGHT_SHARE * deployment.gpu.memory < self.weight_bytes(deployment)

    def nearest_working(self, given: Deployment, progress: Progress) -> Deployment | None:
        """Another on the same kind of card, which the engine starts with no risk, and whose weights leave room."""
        checkpoint = self._table.checkpoint
        for other in self._nearby(given.within_layers(checkpoint.layer_count)):
            possible = other.pp <= (checkpoint.layer_count or 1) and (
                checkpoint.expert_count or not other.expert_parallel
            )
            if other != given and possible and self.has_room(other) and self._works(other, progress):
                return other
        return None

    def _nearby(self, given: Deployment) -> Iterator[Deployment]:
        """More cards only for those that need them, and then as few as will do."""
        engine, plain = type(self._table.engine), replace(given, flags=(), variables=())  # a flag may be a second cause
        others = list(dict.fromkeys([given, *engine(given).other_deployments(), *engine(plain).other_deployments()]))
        yield from others
        larger = (more for other in others if not self.has_room(other) for more in other.with_more_cards())
        yield from sorted(larger, key=lambda other: (other.cards, other.pp))

    def _works(self, deployment: Deployment, progress: Progress) -> bool:
        try:
            start = self.start(deployment, progress)
        except WorkbenchError:  # the probe cannot follow this one, so it is not offered
            return False
        return start.is_followed and not start.refusals and not start.risks


def with_launch_lines(table: ModuleTable, findings: list[Finding], progress: Progress) -> list[Finding]:
    """Adds a corrected line to each finding that one clears. The engine is asked about it first."""
    engine = table.engine

    def corrected(found: Finding, deployment: Deployment) -> Finding:
        line = engine.launch_line(deployment, table.checkpoint.name)
        if not found.fix:
            return with_fix(found, f"serve it with `{line}`.", launch=line)
        return extended(found, f"To serve it as it is: `{line}`.", launch=line)

    working = None
    if engine.is_parallel and any(map(_is_of_deployment, findings)):
        working = Starter(table).nearest_working(engine.deployment, progress)
    answered = []
    for found in findings:
        if _is_of_deployment(found) and working:
            found = corrected(found, working)
        elif found.details.get("fault") == "cache" and table.report.kv_cache:
            found = corrected(found, replace(engine.deployment, kv_cache_dtype="bfloat16"))
        elif found.code == "config-mismatch" and (keys := _overridden_keys(engine.deployment, found)):
            found = extended(found, f"The launch line overrides {keys}, so change it there.", overridden=True)
        elif found.code == "float16-overflow":
            flags = dict(engine.deployment.flags) | {"dtype": "bfloat16"}
            wider = replace(engine.deployment, flags=tuple(flags.items()))
            found = corrected(found, wider) if engine.launch_line(wider, table.checkpoint.name) else found
        answered.append(found)
    return answered


def _overridden_keys(deployment: Deployment, found: Finding) -> str:
    return ", ".join(f"`{key}`" for key in found.details.get("keys", ()) if f'"{key}":' in deployment.overrides)


def _is_of_deployment(found: Finding) -> bool:
    return bool(found.details.get("of_deployment")) or found.code == "out-of-memory"
