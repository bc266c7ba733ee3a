"""`sync`: checks one weight update from a trainer, and runs the model that it leaves."""

from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.finding import counted
from workbench.diagnosis.module_table import ModuleTable
from workbench.errors import WorkbenchError
from workbench.formats import format_of
from workbench.jobs.audit import Audit
from workbench.jobs.compare import compare_checkpoint
from workbench.jobs.options import Options
from workbench.progress import Progress
from workbench.result import JobResult, covering
from workbench.weight_sync.checks import sync_findings, sync_rows, unplaced_finding
from workbench.weight_sync.senders import CRASHES, Sender, choose_sender
from workbench.weight_sync.update import OwnSender, Update

# A built-in sender's name, a predicate on tensor names, a function from named tensors to those sent, or what is sent.
SenderChoice = str | OwnSender


def check_sync(
    served: Checkpoint, trainer: Checkpoint, sender: SenderChoice, options: Options, measure: bool, progress: Progress
) -> JobResult:
    if not all(format_of(module).plain for module in trainer.modules.values()):
        raise WorkbenchError(
            f"The trainer's checkpoint {trainer.name} is quantized. Give the BF16 weights that it trains."
        )
    title, chosen = (sender, choose_sender(sender)) if isinstance(sender, str) else ("your own", sender)
    audit = Audit.of(served, options, progress)
    update = Update(audit.table, trainer, chosen)
    format_name = update.served.format_name

    faults = list(sync_findings(title, update.sent, update.held, format_name))
    findings = [*faults, *([unplaced_finding(update.unplaced)] if update.unplaced else [])]
    result = audit.result("sync", findings)
    if measure and CRASHES not in update.sent.values():
        # Known to the comparison, so that the damage is not blamed a second time.
        known = [replace(found, modules=update.damaged_modules()) for found in faults[:1]]
        table = ModuleTable(update.received(), audit.table.engine, audit.table.report)
        after = Audit([table], [*audit.findings, *known], [])
        compared = compare_checkpoint(after, trainer, options, progress).result
        measured = [found for found in compared.findings if found not in after.findings]
        figures = {name: getattr(compared, name) for name in ("layers", "output", "coverage", "notes")}
        result = replace(audit.result("sync", [*findings, *measured]), **figures)
    elif measure:
        result = replace(result, notes=[*result.notes, "The sender crashes, so there is no synced model to measure."])
    basis = (
        "as that release's code is known to act" if isinstance(chosen, Sender) and chosen.emulated else "as it chooses"
    )
    sends = f"What `{title}` sends for {counted(len(update.sent), 'tensor')}, {basis}."
    return replace(
        covering(result, [sends], scope=f"what the sender `{title}` sends, and {result.coverage.scope}"),
        reference=trainer.name,
        sync=sync_rows(update.trained.catalog, update.sent, update.held, format_name),
        reproduce=options.command_line("sync", served, trainer=trainer, sender=sender),
    )
