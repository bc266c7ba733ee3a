"""`fix`: choose repairs, prove them with the same checks, and write the result."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.tensors import total_bytes
from workbench.diagnosis.coverage import LOADING, ran
from workbench.errors import FetchFailed, WorkbenchError
from workbench.fixes.plan import Fix, read_plan
from workbench.intent import read_intent
from workbench.jobs.audit import Audit
from workbench.jobs.plan import costliest_layers, engines_of, keeping_in_bf16
from workbench.jobs.session import Session
from workbench.paths import real_path
from workbench.progress import Progress
from workbench.result import JobResult, TradeOff, with_checks
from workbench.runners.emulation.meta_model import why_not_runnable

QUICK_BYTES = 8 * 10**9  # up to this size, values are read unasked
ROUNDS = 4  # fixing one fault can uncover another


def fix_checkpoint(
    session: Session,
    out: Path | None,
    plan: Path | None,
    values: bool | None,
    keep_bf16: int,
    link: bool,
    progress: Progress,
) -> JobResult:
    """Writes nothing when `out` is None."""
    if out is not None:
        session.check_export(out)
    if keep_bf16 < 0 or (keep_bf16 and session.reference is None):
        raise WorkbenchError("--keep-bf16 takes a number of layers, and needs the BF16 original as --reference.")
    replayed = None if plan is None else read_plan(plan)
    is_small = total_bytes(session.original.tensors) <= QUICK_BYTES
    read_values = is_small if values is None else values
    # Only running the layers shows that static scales or float16 are too narrow.
    dtype = session.loader(session.original, progress).dtype if read_values else ""
    narrow = read_intent(session.original).default.activations == "static" or dtype == "float16"

    def check() -> JobResult:
        if session.reference is not None or (read_values and narrow and "auto_map" not in session.original.config):
            return session.compare(progress)
        return session.audit(read_values, progress)

    result = before = check()
    for _ in range(ROUNDS if replayed is None else 1):
        if not (fixes := session.choose(progress) if replayed is None else replayed):
            break
        session.apply(fixes, progress)
        result = check()
    if session.applied and not result.layers and read_values and is_small and not why_not_runnable(session.checkpoint):
        result = session.compare(progress)  # NaN and scales that stand out show with no reference
    harmful: list[Fix] = []
    if session.made_worse():
        harmful = _drop_harmful(session, check)
        result = session.result or result
    if keep_bf16:
        result = _keep_costliest(session, result, keep_bf16, progress)

    notes = list(result.notes)
    notes += [f'"{fix.title}" was tried and left out, since it did not lower KL.' for fix in harmful]
    if result.errors and result.engines:
        notes += session.conflicts(progress)
    if result.errors and session.reference is None:
        notes.append("Lost or damaged values can only be mended from the BF16 original: give it with --reference.")
    if out is not None and (session.applied or not result.errors):
        notes += session.export(out, progress, link)
        written = Audit.of(open_checkpoint(real_path(out)), session.options, progress)
        known = {found.code for found in result.errors}
        new = [found for found in written.findings if found.severity == "error" and found.code not in known]
        result = with_checks(result, ran(LOADING, "The written files, read back.", new))
    else:
        notes.append("Nothing was written" + (": this was a dry run." if out is None else ", since no fix applies."))
        out = None
    before_fixes = before if session.applied else None
    return replace(result, command="fix", before=before_fixes, out=str(out) if out else None, notes=notes)


def _drop_harmful(session: Session, check: Callable[[], JobResult]) -> list[Fix]:
    """Starts again, and keeps each fix that leaves KL no higher than it was at first. Gives the others."""
    fixes, dropped = [replace(applied.fix, made_for="") for applied in session.applied], []
    del session.revisions[1:]
    for fix in fixes:
        try:
            session.apply([fix])
        except FetchFailed:
            raise
        except WorkbenchError:  # it built on one that was dropped
            dropped.append(fix)
            continue
        check()
        if session.made_worse():
            session.undo()
            dropped.append(fix)
    return dropped


def _keep_costliest(session: Session, start: JobResult, count: int, progress: Progress) -> JobResult:
    """Measures 1, 2, 4… of the costliest layers in BF16, and leaves `count` of them so."""
    base, compared = session.checkpoint, session.revisions[-1].compared
    if start.output is None or compared is None or compared.comparison is None:
        raise WorkbenchError("--keep-bf16 ranks layers by running them, and this model's layers could not be run.")
    ranked = costliest_layers(compared.comparison, progress)
    count = min(count, len(ranked))
    result, points = start, [TradeOff([], 0, start.output.kl)]
    for size in sorted({min(2**power, count) for power in range(count.bit_length() + 1)} - {0}):
        if len(points) > 1:
            session.undo()
        layers = sorted(list(ranked)[:size])
        fix = keeping_in_bf16(base, [unit for layer in layers for unit in ranked[layer]], engines_of(start))
        title = f"Keep {'layer' if size == 1 else 'layers'} {', '.join(map(str, layers))} in BF16"
        session.apply([replace(fix, title=title)], progress)
        result = session.compare(progress)
        added = total_bytes(session.checkpoint.tensors) - total_bytes(base.tensors)
        points.append(TradeOff(layers, added, result.output.kl if result.output else None))
    return replace(result, trade_offs=points)
