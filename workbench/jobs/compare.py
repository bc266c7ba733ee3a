"""`compare`: the model beside its reference, layer by layer."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import layer_of, prefetched
from workbench.diagnosis.causes import UNEXPLAINED, Explainer, findings_of
from workbench.diagnosis.coverage import (
    ACTIVATIONS,
    CONFIG,
    OUTPUTS,
    TOKENIZER,
    VALUES,
    WEIGHTS,
    WRONG_REFERENCE,
    Check,
    not_asked,
    not_run,
    ran,
)
from workbench.diagnosis.divergence import kl_out_of_range
from workbench.diagnosis.finding import Finding, OnFinding, ignore_finding
from workbench.diagnosis.kv_cache import clipped_cache
from workbench.diagnosis.measured import check_kernel, check_measurement, different_model
from workbench.diagnosis.settings import check_config
from workbench.diagnosis.tokenizer import check_tokenizer
from workbench.diagnosis.values import ValueScan
from workbench.engines.engine import Engine
from workbench.engines.moe_kernel import MoeKernel
from workbench.errors import NotRunnable, WorkbenchError
from workbench.inputs.prompts import read_prompts
from workbench.jobs.audit import Audit, tensors_in
from workbench.jobs.compare_coverage import Run
from workbench.jobs.compare_setup import Setup, cannot_be_run, saved_run, set_up, size_obstacle, tokens_for
from workbench.measure.comparison import Comparison
from workbench.measure.layer_cache import LayerCache
from workbench.measure.measurement import Measurement, compare_weights
from workbench.measure.weights.expected_error import WeightCheck
from workbench.measure.weights.pair import ModelPair
from workbench.options import Options
from workbench.progress import Progress, silent
from workbench.result import Digests, JobResult
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.meta_model import needs_remote_code
from workbench.runners.recording import Recording


@dataclass(frozen=True)
class Compared:
    result: JobResult
    pair: ModelPair
    checks: list[Check]  # less the audit's, for commands that build on a comparison
    comparison: Comparison | None = None  # None where the layers could not be run


def compare_checkpoint(
    audit: Audit,
    reference: Checkpoint | Recording | None,
    options: Options,
    progress: Progress,
    layer_cache: LayerCache | None = None,
    on_finding: OnFinding = ignore_finding,
) -> Compared:
    recording, original = (reference, None) if isinstance(reference, Recording) else (None, reference)
    model, layers = audit.table.checkpoint, options.chosen_layers(audit.table.checkpoint)
    for checkpoint in filter(None, (model, original)):
        checkpoint.require_unchanged()
    pair = ModelPair.of(audit.table.loader(), original)
    scan = ValueScan(model, progress, tensors_in(model, layers))
    small = {side: _small_tensors(side, layers) for side in pair.checkpoints}
    with prefetched((side.tensors[name] for side in small for name in small[side]), progress, "Downloading scales"):
        scan.scales(small[model])
        for found in (*audit.findings, *scan.findings([])):
            on_finding(found)
        with prefetched(layer_of(None, *pair.checkpoints) if layers is None or 0 in layers else (), progress):
            return _Comparer(audit, pair, recording, options, progress, on_finding, scan).run(layers, layer_cache)


def _small_tensors(checkpoint: Checkpoint, layers: set[int] | None) -> list[str]:
    """Vectors, and scales that are a small share of their weights."""
    names = tensors_in(checkpoint, layers) or checkpoint.tensors
    sizes = {name: math.prod(checkpoint.tensors[name].shape) for name in names}
    weights = {name: module.weight for module in checkpoint.modules.values() for name in module.tensor_names}
    return [name for name, size in sizes.items() if name not in weights or 100 * size < sizes.get(weights[name], 0)]


@dataclass(frozen=True)
class _Comparer:
    audit: Audit
    pair: ModelPair
    recording: Recording | None
    options: Options
    progress: Progress
    on_finding: OnFinding
    scan: ValueScan

    def run(self, layers: set[int] | None, layer_cache: LayerCache | None) -> Compared:
        audit, pair, options, model = self.audit, self.pair, self.options, self.pair.model.checkpoint
        runtime, prompts = make_runtime(options.device, options.memory), read_prompts(options.prompts)
        setup = set_up(pair, audit.findings, runtime.device)
        if setup.other_model:
            shapes = ran(WEIGHTS, "The shapes against the reference's.", [different_model(pair, setup.other_model)])
            return Compared(self._result([shapes], [WEIGHTS], "the shapes"), pair, [shapes])
        if pair.self_referenced and needs_remote_code(model):
            raise WorkbenchError(
                f"{setup.obstacle}. `audit --values` works, and so does a comparison of weights with --reference."
            )
        comparison, saved, notes = None, None, []
        if setup.meta_models and (layers is None or 0 in layers):
            meta_model = setup.meta_models[0]
            tokens = tokens_for(meta_model, prompts, options, runtime, pair.reference.checkpoint, model, self.recording)
            runtime = replace(runtime, kernel=choose_kernel(options.kernel, audit.table.engine, str(runtime.device)))
            saved = None if layer_cache else saved_run(audit.table, pair, tokens, options, runtime)
            if saved and saved.layers:
                notes.append(f"An interrupted run was resumed at layer {len(saved.layers)}.")
            comparison = Comparison(pair, *setup.meta_models, tokens, runtime, layer_cache or saved, self.recording)

        with runtime.computing():
            try:
                measured = self._measure(comparison, layers)
            except NotRunnable as error:
                setup, comparison = replace(setup, obstacle=cannot_be_run(model.name, error)), None
                measured = self._measure(None, layers)
            if not measured.checks:
                raise WorkbenchError(
                    f"{pair.reference.checkpoint.name} has no weight that matches one of {model.name}."
                )
            if layers is None:  # the vision tower and the draft layers are not run
                self.scan.weights({slot.module.name for key, slot in pair.model.slots.items() if key.tower != "text"})
            settings, findings = self._findings(setup, measured)
        if saved:
            saved.discard()
        run = Run(pair, self.recording, setup, measured, comparison, layers, findings)
        checks = [*settings, *run.checks()]
        result = self._result(checks, run.needs, run.scope)
        notes = [*result.notes, *notes, *run.notes(result.findings)]
        result = replace(result, layers=measured.layers, output=measured.output, against=run.against, notes=notes)
        if comparison and measured.output:
            reference = self.recording.digest if self.recording else measured.digests[1]
            result = replace(result, digests=Digests(comparison.tokens.digest, reference, measured.digests[0]))
        return Compared(result, pair, checks, comparison)

    def _measure(self, comparison: Comparison | None, layers: set[int] | None) -> Measurement:
        """A layer's input comes from all those before it, so of chosen layers only the leading ones are run."""
        if comparison is None:
            return compare_weights(self.pair, self.progress, self._after_layer, layers)
        if layers is None or len(layers) == len(comparison.meta_model):
            return comparison.measure(self.progress, self._after_layer)
        leading = min(set(range(len(layers) + 1)) - layers)
        run = comparison.measure(self.progress, self._after_layer, leading)
        rest = compare_weights(self.pair, self.progress, self._after_layer, layers - set(range(leading)))
        return replace(run, checks=run.checks | rest.checks, layers=run.layers + rest.layers)

    def _after_layer(self, layer: int | None, checks: dict[Key, WeightCheck]) -> None:
        """Tells of the faults that have a known cause. Whether the others are faults depends on the whole model."""
        pair = self.pair
        self.scan.scales(pair.model.checkpoint.layer_tensors.get(layer, []))
        faulty = {
            k: c.error for k, c in checks.items() if c.faulty and math.isfinite(c.error) and pair.loader.faithful(k)
        }
        if not pair.self_referenced:
            for found in findings_of(pair, Explainer(pair).explain_all(faulty, silent)):
                if found.code != UNEXPLAINED:
                    self.on_finding(found)

    def _result(self, checks: list[Check], needs: list[str], scope: str) -> JobResult:
        pair = self.pair
        reference = self.recording or (None if pair.self_referenced else pair.reference.checkpoint)
        result = self.audit.result("compare", *checks, needs=needs, scope=scope)
        return replace(result, reference=reference.name if reference else None)

    def _findings(self, setup: Setup, measured: Measurement) -> tuple[list[Check], dict[str, list[Finding]]]:
        """The checks of the config and the tokenizer, and what each of the other checks found."""
        pair, (model, reference) = self.pair, self.pair.checkpoints
        settings: list[Check] = []
        if self.recording:
            settings = check_recorded_settings(model, self.recording)
        elif not pair.self_referenced:
            settings = [check_config(model, reference, setup.changes), *check_tokenizer(model, reference)]
        if settings and size_obstacle(model.name, self.audit.findings):  # one cause is one finding
            settings[0] = not_run(CONFIG, "it contradicts the model's own tensors")
        of_config = (found for check in settings if check.name == CONFIG for found in check.findings)
        known = [*self.audit.findings, *of_config]
        values, weights, activations = check_measurement(pair, measured, known, self.scan, self.progress)
        findings = {VALUES: values, WEIGHTS: weights, ACTIVATIONS: activations}
        known += [found for own in findings.values() for found in own]
        divergence: list[Finding] = []
        if any(found.code == WRONG_REFERENCE for found in known):
            settings = [not_asked(name, "that takes the right reference") for name in (CONFIG, TOKENIZER)]
            if measured.output and measured.output.first_non_finite and all(one.severity != "error" for one in known):
                divergence = list(kl_out_of_range(pair, replace(measured, suspects=set())))  # whatever the reference
        else:
            findings[ACTIVATIONS] += (cache := list(clipped_cache(model, measured, known)))
            known += cache
            if all(found.severity != "error" for found in known):
                divergence = list(kl_out_of_range(pair, measured))
        kernel = list(check_kernel(pair, measured, self.audit.table.engine.title, known))
        findings[OUTPUTS] = kernel if any(found.severity == "error" for found in kernel) else divergence + kernel
        return settings, findings


def check_recorded_settings(model: Checkpoint, recording: Recording) -> list[Check]:
    if recording.reference is None:
        why = "recordings of version 1 hold none, so run `record` again"
        return [not_run(CONFIG, why), not_run(TOKENIZER, why)]
    return [check_config(model, recording.reference), *check_tokenizer(model, recording.reference)]


def choose_kernel(choice: str, engine: Engine, device: str) -> MoeKernel | None:
    """For `--kernel`; None means the emulation. Starts nothing yet."""
    if choice == "torch" or (choice == "auto" and not device.startswith("cuda")):
        return None
    return engine.moe_kernel(device, required=choice != "auto")
