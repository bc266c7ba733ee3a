"""`sync`: checks one weight update from a trainer, and runs the model that it leaves."""

from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.coverage import CONFIG, NOT_RUN, SENDER, TOKENIZER, not_asked, ran
from workbench.diagnosis.finding import counted
from workbench.diagnosis.module_table import ModuleTable
from workbench.diagnosis.settings import check_config
from workbench.diagnosis.tokenizer import check_tokenizer
from workbench.errors import WorkbenchError
from workbench.jobs.audit import Audit
from workbench.jobs.compare import compare_checkpoint
from workbench.jobs.compare_coverage import is_quantized
from workbench.options import Options
from workbench.progress import Progress
from workbench.result import JobResult
from workbench.weight_sync.checks import sync_findings, sync_rows, unplaced_finding
from workbench.weight_sync.senders import CRASHES, Sender, choose_sender
from workbench.weight_sync.update import OwnSender, Update


def check_sync(
    served: Checkpoint,
    trainer: Checkpoint,
    sender: str | OwnSender,
    options: Options,
    measure: bool,
    progress: Progress,
) -> JobResult:
    if is_quantized(trainer):
        raise WorkbenchError(
            f"The trainer's checkpoint {trainer.name} is quantized. Give the BF16 weights that it trains."
        )
    title, chosen = (sender, choose_sender(sender)) if isinstance(sender, str) else ("your own", sender)
    audit = Audit.of(served, options, progress)
    update = Update(audit.table, trainer, chosen)
    format_name = update.served.format_name

    faults = list(sync_findings(title, update.sent, update.held, format_name))
    findings = [*faults, *([unplaced_finding(update.unplaced)] if update.unplaced else [])]
    emulated = isinstance(chosen, Sender) and chosen.emulated
    basis = "as that release's code is known to act" if emulated else "as it chooses"
    sends = ran(SENDER, f"What `{title}` sends for {counted(len(update.sent), 'tensor')}, {basis}.", findings)
    crashes = CRASHES in update.sent.values()
    if measure and not crashes:
        # Known to the comparison, so that the damage is not blamed a second time.
        known = [replace(found, modules=update.damaged_modules()) for found in faults[:1]]
        table = ModuleTable(update.received(), audit.table.engine, audit.table.report)
        compared = compare_checkpoint(Audit([table], [*audit.findings, *known], []), trainer, options, progress)
        synced, checks, needs = compared.result, compared.checks, compared.result.coverage.needs
    else:
        synced = audit.result("sync")
        checks, needs = [check_config(served, trainer), *check_tokenizer(served, trainer)], [CONFIG, TOKENIZER]
    # An update sends no tokenizer, and trainers often save none.
    checks = [not_asked(c.name, c.why, c.what) if (c.name, c.outcome) == (TOKENIZER, NOT_RUN) else c for c in checks]
    crashed = ["The sender crashes, so there is no synced model to measure."] if measure and crashes else []
    scope = f"what the sender `{title}` sends, and {synced.coverage.scope}"
    return replace(
        audit.result("sync", sends, *checks, needs=[SENDER, *needs], scope=scope),
        layers=synced.layers,
        output=synced.output,
        notes=[*synced.notes, *crashed],
        reference=trainer.name,
        sync=sync_rows(update.trained.catalog, update.sent, update.held, format_name),
    )
