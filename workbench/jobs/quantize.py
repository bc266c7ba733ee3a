"""`quantize`: writes a BF16 model quantized, and audits what it wrote."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.writer import check_destination, write_checkpoint
from workbench.diagnosis.module_table import ModuleTable
from workbench.fixes.quantizing import quantized
from workbench.jobs.audit import audit_checkpoint
from workbench.jobs.options import Options
from workbench.numerics.runtime import MOST_WORKERS, make_runtime
from workbench.progress import Progress
from workbench.result import JobResult


def quantize_checkpoint(
    source: Checkpoint,
    out: Path,
    scheme: str,
    ignore: Sequence[str],
    pow2_scales: bool,
    options: Options,
    progress: Progress,
) -> JobResult:
    check_destination(out, source)
    table = ModuleTable.load(source, options.engines[0], progress)
    made = quantized(source, table.engine, table.report.version, scheme, ignore, pow2_scales)
    write_checkpoint(made, out, {}, progress, map_work=partial(make_runtime("cpu").map, most=MOST_WORKERS))
    result = audit_checkpoint(open_checkpoint(out), options, False, progress)
    return replace(result, command="quantize", reference=source.name, out=str(out))
