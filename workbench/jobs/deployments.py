"""How a checkpoint starts in other deployments. Layers that are alike start alike, so only the first few are built."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import locate
from workbench.diagnosis.finding import Finding, extended, with_fix
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import LoadReport
from workbench.errors import WorkbenchError
from workbench.progress import Progress


class Start(NamedTuple):
    report: LoadReport  # of the first layers
    refusals: list[str]  # those that the deployment causes
    risks: list[str]


class Starter:
    def __init__(self, table: ModuleTable) -> None:
        self._table = table
        self._known = {refusal.message for refusal in table.report.refusals if not refusal.of_deployment}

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
        if deployment != engine.deployment:
            report = type(engine)(deployment).load(self.first_layers, progress, self._layer_count)
        refusals = [refusal.message for refusal in report.refusals if refusal.message not in self._known]
        refusals += [found.detail for found in report.misalignments if found.refused]
        return Start(report, refusals, [found.detail for found in report.misalignments if not found.refused])


def with_launch_lines(table: ModuleTable, findings: list[Finding], progress: Progress) -> list[Finding]:
    """Adds a corrected line to each finding that one clears. The engine is asked about it first."""
    engine = table.engine

    def corrected(found: Finding, deployment: Deployment) -> Finding:
        line = engine.launch_line(deployment, table.checkpoint.name)
        if not found.fix:
            return with_fix(found, f"serve it with `{line}`.", launch=line)
        return extended(found, f"To serve it as it is: `{line}`.", launch=line)

    working = None
    if any(found.details.get("of_deployment") for found in findings):
        starter = Starter(table)
        working = next((d for d in engine.other_deployments() if _starts(starter, d, progress)), None)
    answered = []
    for found in findings:
        if found.details.get("of_deployment") and working:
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


def _starts(starter: Starter, deployment: Deployment, progress: Progress) -> bool:
    try:
        start = starter.start(deployment, progress)
    except WorkbenchError:  # the probe cannot follow this one, so it is not offered
        return False
    followed = start.report.knows_architecture and not start.report.failed
    return followed and not start.refusals and not start.risks
