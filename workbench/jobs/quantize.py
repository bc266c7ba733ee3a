"""`quantize`: writes a BF16 model quantized, and audits what it wrote."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.writer import check_destination, write_checkpoint
from workbench.diagnosis.coverage import LOADING, VALUES, Check, not_asked, ran
from workbench.diagnosis.finding import Finding, about, finding
from workbench.diagnosis.module_table import ModuleTable
from workbench.diagnosis.values import ValueScan
from workbench.engines import ENGINES
from workbench.fixes.quantizing import ignored_with, quantized
from workbench.formats import format_of
from workbench.formats.weight import Weight
from workbench.jobs.audit import Audit
from workbench.options import Options
from workbench.progress import Progress
from workbench.result import JobResult
from workbench.runners.devices import make_runtime
from workbench.runners.runtime import MOST_WORKERS


def quantize_checkpoint(
    source: Checkpoint,
    out: Path,
    scheme: str,
    ignore: Sequence[str],
    pow2_scales: bool | None,
    options: Options,
    progress: Progress,
) -> JobResult:
    """With `pow2_scales` None, block scales are powers of two if the deployment would otherwise round them again."""
    check_destination(out, source)
    source = replace(source, stored_names=True)  # importing transformers would take a fifth of the time
    table, finite = ModuleTable.load(source, options.engines[0], progress), True

    def check(matrix: Weight) -> None:
        """Here, since rounding may hide an infinity."""
        nonlocal finite
        if not all(math.isfinite(bound.item()) for bound in matrix.data.aminmax()):
            finite = False

    make = partial(quantized, source, table.engine, table.report.version, scheme, ignore, on_read=check)
    made, notes = make(pow2_scales=bool(pow2_scales)), []
    if pow2_scales is None and scheme == "block" and _rounds_again(ModuleTable.load(made, table.engine, progress)):
        made = make(pow2_scales=True)
        notes.append(
            f"The scales are powers of two, since {table.release} on `{table.engine.deployment.gpu.name}` would round "
            "others a second time. `--no-pow2-scales` writes those."
        )
    notes += write_checkpoint(made, out, {}, progress, map_work=partial(make_runtime("cpu").map, most=MOST_WORKERS))
    written = open_checkpoint(out)
    # The source is read again only to name what is wrong in it.
    values = _values(written if finite else source, progress)
    audit = Audit.of(written, options, progress)
    audit = replace(audit, findings=[*audit.findings, *_also_kept(ignored_with(source, made, ignore))])
    asked = " and ".join(table.release for table in audit.tables)
    scope = f"the config, headers and values, for {asked}"
    result = audit.result("quantize", values, *_other_engines(audit), needs=[VALUES], scope=scope)
    return replace(result, reference=source.name, out=str(out), notes=[*result.notes, *notes])


def _rounds_again(table: ModuleTable) -> bool:
    held = table.loader()
    return any(held.kernel_scheme(key, held.scheme(key)).requantized for key in held.slots)


def _values(checkpoint: Checkpoint, progress: Progress) -> Check:
    """What was quantized has been checked on its way."""
    coded = (module for module in checkpoint.modules.values() if format_of(module).quantized)
    checked = {name for module in coded for name in module.tensor_names}
    rest = [name for name in checkpoint.tensors if name not in checked]
    scan = ValueScan(checkpoint, progress, rest)
    scan.tensors(rest)
    return ran(
        VALUES, "Every weight of the source, for NaN and infinity, and norms or a head of zeros.", scan.findings()
    )


def _also_kept(names: list[str]) -> Iterator[Finding]:
    if names:
        kept = about(names, "stays", "stay", "in BF16 too, beside what `--ignore` matches")
        why = "Engines hold a layer's experts, q/k/v, and gate/up in one precision each, so one part decides for all."
        yield finding("ignore-widened", "warning", names, kept, why)


def _other_engines(audit: Audit) -> Iterator[Check]:
    for name, engine in ENGINES.items():
        if all(table.engine.name != name for table in audit.tables):
            yield not_asked(LOADING, f"not asked for (`--engine {name}`)", f"whether {engine.package.title} loads it")
