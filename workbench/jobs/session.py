"""One model under examination, with the fixes applied so far. Nothing is written until `export`."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from workbench.checkpoint.catalog import EMBEDDING, HEAD, Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import remote_shards
from workbench.checkpoint.sources import Source
from workbench.checkpoint.writer import check_destination, write_checkpoint
from workbench.diagnosis.coverage import (
    ENGINE,
    FAILED,
    FIXES,
    NOT_ASKED,
    WRONG_REFERENCE,
    Check,
    not_asked,
    not_run,
    ran,
)
from workbench.diagnosis.finding import Finding
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.loader import Loader
from workbench.engines.server import Server
from workbench.errors import WorkbenchError
from workbench.fixes.actions import apply_fix
from workbench.fixes.changes import bound_to_tensors, describe_changes
from workbench.fixes.plan import PLAN_FILE, Fix, is_guess, plan_document
from workbench.fixes.search import Search
from workbench.inputs.prompts import read_prompts
from workbench.inputs.tokens import Tokens
from workbench.intent.weights import Weights
from workbench.jobs.command import COMMANDS
from workbench.jobs.compare import Compared
from workbench.jobs.compare_setup import naming, tokens_for
from workbench.jobs.generate import generate_text
from workbench.jobs.job import Job
from workbench.jobs.loaded.activations import Recorder
from workbench.jobs.loaded.inspecting import Inspecting, ModuleInspection, nothing_known
from workbench.jobs.loaded.module_input import Places
from workbench.jobs.loaded.names import name_of
from workbench.measure.layer_cache import LayerCache
from workbench.measure.weights.pair import ModelPair
from workbench.options import Options
from workbench.paths import real_path
from workbench.progress import Progress, silent
from workbench.result import AppliedFix, Generation, JobResult, with_checks
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.runner import runnable
from workbench.runners.recording import Recording
from workbench.thresholds import BF16_KL, KL_DEVIATIONS


@dataclass(frozen=True)
class Suggestion:
    """The fixes that the engine accepts for one finding, the preferred one first."""

    finding: Finding
    fixes: list[AppliedFix]


@dataclass(eq=False)
class Revision:
    """The model with some fixes."""

    checkpoint: Checkpoint
    applied: list[AppliedFix]  # all, from the original on
    result: JobResult | None = None  # the latest
    compared: Compared | None = None
    inspecting: Inspecting | None = None


class Session:
    def __init__(self, model: Source, reference: Source | None, options: Options) -> None:
        self.options, job = options, Job(options)
        self.original = job.open(model)
        other = None if reference is None else job.open_reference(reference, self.original)
        self.recording = other if isinstance(other, Recording) else None  # stands in for a reference in `compare`
        self.reference = other if isinstance(other, Checkpoint) else None
        self.revisions = [Revision(self.original, [])]  # the undo stack
        self._layer_cache = LayerCache()

    @property
    def checkpoint(self) -> Checkpoint:
        return self.revisions[-1].checkpoint

    @property
    def applied(self) -> list[AppliedFix]:
        return self.revisions[-1].applied

    @property
    def result(self) -> JobResult | None:
        """The latest for the checkpoint as it now stands, with the fixes and the result before them."""
        latest = self.revisions[-1].result
        if latest is None or not self.applied:
            return latest
        result = replace(latest, fixes=self.applied, before=self.revisions[0].result)
        # An error is fixed only when the check that found it has run again. A server has the old weights.
        earlier = [check for one in self.revisions[:-1] if one.result for check in one.result.coverage.checks]
        needs = [c.name for c in earlier if c.outcome == FAILED or (c.outcome != NOT_ASKED and c.name != ENGINE)]
        return with_checks(result, self._proof(latest), needs=needs)

    def _proof(self, latest: JobResult) -> Check:
        if latest.output and latest.outputs_compared:
            if self.made_worse():
                return not_run(FIXES, "KL is higher than without them", "that the fixes help")
            return ran(FIXES, "The output with the fixes, against the reference.")
        if guess := next((one.fix for one in self.applied if is_guess(one.fix)), None):
            return not_run(FIXES, f'only a comparison with `--reference` can show that "{guess.title}" is right')
        return not_asked(FIXES, "that takes `--reference`, and layers that can be run")

    def made_worse(self) -> bool:
        """Whether KL has risen with the fixes by more than its noise. Only a reference can tell."""
        before, after = (result and result.output for result in (self.revisions[at].result for at in (0, -1)))
        if (self.reference or self.recording) is None or not before or not after or before.kl is None:
            return False
        return after.kl is None or after.kl > before.kl + KL_DEVIATIONS * (before.kl_standard_error or 0) + BF16_KL

    def audit(self, values: bool = False, progress: Progress = silent) -> JobResult:
        return self._keep(Job(self.options, progress).audit(self.checkpoint, values), values=values)

    def compare(self, progress: Progress = silent, server: Server | None = None) -> JobResult:
        """Starts at the first layer that has changed since the last comparison."""
        # With no reference, a fix also changes the baseline; the cache sees that as a change of the layer.
        reference = self.reference or self.recording
        compared = Job(self.options, progress).compare(self.checkpoint, reference, server, self._layer_cache)
        self.revisions[-1].compared = compared
        return self._keep(compared.result, reference=compared.result.reference, server=server and server.url)

    def _keep(self, result: JobResult, **given: object) -> JobResult:
        line = COMMANDS[result.command].line(self.options, model=self.checkpoint, **given)
        self.revisions[-1].result = result = replace(result, reproduce=line)
        return self.result or result

    def suggestions(self, progress: Progress = silent) -> list[Suggestion]:
        """For each error and warning of the latest result. One with no fixes cannot be fixed with what is at hand."""
        search = self._search(progress)
        state = search.state(self.checkpoint)
        suggestions = []
        for found in (self.result or self.audit(progress=progress)).findings:
            if found.severity != "info":
                working = search.working_fixes(state, found)
                fixes = [AppliedFix(fix, describe_changes(self.checkpoint, after.checkpoint)) for fix, after in working]
                suggestions.append(Suggestion(found, fixes))
        return suggestions

    def choose(self, progress: Progress = silent) -> list[Fix]:
        """The fewest and least invasive fixes that clear what the latest result found."""
        search = self._search(progress)
        from_headers = {(found.code, *found.modules) for found in search.state(self.checkpoint).findings}
        latest = (self.result or self.audit(progress=progress)).findings
        return search.choose(self.checkpoint, [f for f in latest if (f.code, *f.modules) not in from_headers])[0]

    def conflicts(self, progress: Progress = silent) -> list[str]:
        """With several engines: why each error that is left has no fix that suits them all."""
        search = self._search(progress)
        state, notes = search.state(self.checkpoint), []
        for found in (found for found in state.findings if found.severity == "error"):
            engines = " and ".join(found.details["engines"])
            why = "; ".join(dict.fromkeys(search.conflicts(state, found))) or "no edit that is known clears it"
            notes.append(f"No checkpoint suits every engine. `{found.code}` is left under {engines}: {why}.")
        return notes

    def _search(self, progress: Progress) -> Search:
        findings = (found for one in self.revisions if one.result for found in one.result.findings)
        is_wrong = any(found.code == WRONG_REFERENCE for found in findings)  # then nothing may be taken from it
        return Search(self.options.engines, None if is_wrong else self.reference, progress)

    def apply(self, fixes: list[Fix], progress: Progress = silent) -> None:
        """As one step, which `undo` takes back whole. Audit or compare next."""
        checkpoint, applied = self.checkpoint, list(self.applied)
        for fix in fixes:
            checkpoint, before = apply_fix(checkpoint, fix, self.options.engines[0], self.reference), checkpoint
            if changes := describe_changes(before, checkpoint):
                applied.append(AppliedFix(bound_to_tensors(fix, before, checkpoint, progress), changes))
        self.revisions.append(Revision(checkpoint, applied))

    def undo(self) -> None:
        if len(self.revisions) > 1:
            self.revisions.pop()

    def check_export(self, out: Path) -> None:
        """Before the work, which from the hub may take hours. The writer checks the exact size again."""
        check_destination(out, self.original, self.reference)
        folder = next(one for one in real_path(out).parents if one.exists())
        if (size := sum(shard.size for shard in remote_shards(self.original))) > (
            free := shutil.disk_usage(folder).free
        ):
            raise WorkbenchError(
                f"{folder} has {free / 1e9:.2f} GB of free space, and an export of {self.original.name} takes about "
                f"{size / 1e9:.2f} GB. Write to another disk, or save only the plan."
            )

    def export(self, out: Path, progress: Progress = silent, link: bool = False) -> list[str]:
        """Gives notes on the files that were left out."""
        check_destination(out, self.original, self.reference)
        plan = {PLAN_FILE: plan_document([applied.fix for applied in self.applied])}
        folder = self.original.folder
        has_plan = PLAN_FILE in self.original.hub_files or (folder and (folder / PLAN_FILE).exists())
        already_fixed = has_plan and not self.applied
        return write_checkpoint(self.checkpoint, out, {} if already_fixed else plan, progress, link)

    def generate(
        self, prompt: str, which: str = "fixed", max_tokens: int = 32, raw: bool = False, progress: Progress = silent
    ) -> Generation:
        """`which` is reference, broken (as it was opened) or fixed (as it now stands)."""
        if which == "reference":
            weights = Weights.of(self.reference or self.original).dequantized()
        else:
            checkpoint = self.original if which == "broken" else self.checkpoint
            weights = self.loader(checkpoint, progress).weights
        lenders = filter(None, (self.original, self.reference))
        return replace(generate_text(weights, prompt, max_tokens, raw, self.options, progress, *lenders), label=which)

    def inspect(
        self,
        layer: int | None,
        part: str,
        expert: int | None = None,
        progress: Progress = silent,
        run_earlier: bool = False,
        before: bool = False,
    ) -> ModuleInspection:
        """`part` is gate, up or down with an expert; otherwise a `Key`'s, or a module's such as `mlp.gate` or `mlp`.

        Its input starts from the layer cache. Earlier layers that this lacks are run only with `run_earlier`.
        With `before` it is of the model as it was opened.
        """
        revision = self.revisions[0 if before else -1]
        inspecting, compared = self._inspecting(revision, progress), revision.compared
        comparison = compared.comparison if compared else None
        name, keys = self._named(inspecting, layer, part, expert)
        known = comparison.cached_input if comparison else nothing_known

        def tokens() -> Tokens:
            if comparison:
                return replace(comparison.tokens, notes=())  # the result has them
            recorder, prompts = inspecting.recorder(), read_prompts(self.options.prompts)
            models = self.reference or revision.checkpoint, revision.checkpoint
            return tokens_for(recorder.meta_model, prompts, self.options, recorder.runtime, *models, self.recording)

        seen = inspecting.weight(name, {name: keys}, progress)
        try:
            seen = inspecting.with_input(seen, keys, tokens, progress, known, run_earlier)
        except WorkbenchError as error:  # such as too little memory for a layer. The weight is still worth showing
            return seen.without_input(error)
        if expert is None or layer is None or not seen.weight or not compared or not comparison:
            return seen
        with comparison.runtime.computing():
            if not _routes(compared.result, layer) or known(layer)[0] < layer:
                return seen
            worst_tokens = comparison.expert_errors(layer, expert, progress)
        return replace(seen, weight=replace(seen.weight, worst_tokens=worst_tokens))

    def _named(self, inspecting: Inspecting, layer: int | None, part: str, expert: int | None) -> tuple[str, list[Key]]:
        """A module's name, and the weight that it stands for if it is a weight's."""
        catalog = inspecting.weights.catalog
        if expert is not None and not 0 <= expert < (count := self.checkpoint.expert_count):
            raise WorkbenchError(f"There is no expert {expert}. A layer's experts are 0 to {count - 1}.")
        for key in catalog.layers.get(layer, []):
            if key.expert == expert and part in (key.part, catalog.slots[key].module.place.part):
                return name_of(catalog, key), [key]
        if Key(layer, part) == HEAD and EMBEDDING in catalog.slots:
            return "lm_head", [EMBEDDING]
        if expert is None and layer is not None:
            places = Places(inspecting.recorder())
            for name, place in places.modules(layer).items():
                if places.prefix(place) == f"{part}.":
                    return name, []
        raise WorkbenchError(
            f"Layer {layer} has no {part}{'' if expert is None else f' of expert {expert}'} to inspect."
        )

    def _inspecting(self, revision: Revision, progress: Progress) -> Inspecting:
        if revision.inspecting is None:
            compared, checkpoint = revision.compared, revision.checkpoint
            pair = compared.pair if compared else ModelPair.of(self.loader(checkpoint, progress), self.reference)

            @cache
            def recorder() -> Recorder:
                runtime = make_runtime(self.options.device, self.options.memory)
                with runtime.computing(), naming(checkpoint):
                    return Recorder(pair.model, runnable(pair.model, runtime), runtime)

            revision.inspecting = Inspecting(pair.model, pair, recorder)
        return revision.inspecting

    def loader(self, checkpoint: Checkpoint, progress: Progress) -> Loader:
        return ModuleTable.load(checkpoint, self.options.engines[0], progress).loader()


def _routes(result: JobResult, layer: int) -> bool:
    return any(one.index == layer and one.experts and one.experts.routed for one in result.layers)
