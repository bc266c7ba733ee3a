"""`quantize`: writes a BF16 model quantized, and audits what it wrote."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.writer import check_destination, write_checkpoint
from workbench.diagnosis.module_table import ModuleTable
from workbench.fixes.quantizing import quantized
from workbench.jobs.audit import audit_checkpoint
from workbench.jobs.options import Options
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
    write_checkpoint(
        quantized(source, table.engine, table.report.version, scheme, ignore, pow2_scales), out, {}, progress
    )
    result = audit_checkpoint(open_checkpoint(out), options, False, progress)
    return replace(result, command="quantize", reference=source.name, out=str(out))
