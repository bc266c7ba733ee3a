"""`sync`: checks one weight update from a trainer, and runs the model that it leaves."""

from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.coverage import CODES, CONFIG, NOT_RUN, SENDER, TOKENIZER, not_asked, not_run, ran
from workbench.diagnosis.finding import counted
from workbench.diagnosis.measured import is_quantized
from workbench.diagnosis.module_table import ModuleTable
from workbench.diagnosis.settings import check_config
from workbench.diagnosis.tokenizer import check_tokenizer
from workbench.engines import title_of
from workbench.errors import WorkbenchError
from workbench.jobs.audit import Audit
from workbench.jobs.compare import compare_checkpoint
from workbench.options import Options
from workbench.progress import Progress
from workbench.result import JobResult
from workbench.runners.devices import make_runtime
from workbench.weight_sync.checks import sync_findings, sync_rows, unplaced_finding
from workbench.weight_sync.code_checks import CodesRow
from workbench.weight_sync.codes import CodeComparison
from workbench.weight_sync.obstacles import require_no_transform
from workbench.weight_sync.senders import Sender, choose_sender
from workbench.weight_sync.update import OwnSender, Update

_ROUNDS_TO_NEAREST = (
    "An update rounds to nearest, so if GPTQ or AWQ made the served weights, the first update loses what they gained. "
    "`compare` the served checkpoint with the weights that it was made from to see how much."
)


def check_sync(
    served: Checkpoint,
    trainer: Checkpoint,
    sender: str | OwnSender,
    options: Options,
    measure: bool,
    progress: Progress,
    trainer_fp8: Checkpoint | None = None,
) -> JobResult:
    if is_quantized(trainer):
        raise WorkbenchError(
            f"The trainer's checkpoint {trainer.name} is quantized. Give the BF16 or FP32 weights that it trains, "
            "and its own codes as --trainer-fp8."
        )
    title, chosen = (sender, choose_sender(sender)) if isinstance(sender, str) else ("your own", sender)
    built_in = chosen if isinstance(chosen, Sender) else None
    audit = Audit.of(served, options, progress)
    target = next((one for one in audit.tables if built_in and one.engine.name == built_in.engine), audit.table)
    update = Update(target, trainer, chosen)
    if measure and update.stream is None:
        require_no_transform(update.served, update.trained)
    own_codes = CodeComparison(target, update, trainer_fp8) if trainer_fp8 else None

    faults = list(sync_findings(built_in, title, update.sent))
    findings = [*faults, *([unplaced_finding(update.unplaced)] if update.unplaced else [])]
    basis = "as that release's code is known to act" if built_in and built_in.emulated else "as it chooses"
    sends = [ran(SENDER, f"What `{title}` sends for {counted(len(update.sent), 'tensor')}, {basis}.", findings)]
    if built_in and built_in.engine not in ("", target.engine.name):
        why = f"`{title}` sends to it, and {target.engine.title} was asked (`--engine {built_in.engine}`)"
        sends.append(not_run(SENDER, why, f"what {title_of(built_in.engine)} holds"))
    loads = all(sent.loads for sent in update.sent.values())
    if measure and loads:
        # Known to the comparison, so that the damage is not blamed a second time.
        known = [replace(found, modules=update.damaged_modules()) for found in faults[:1]]
        table = ModuleTable(update.received(), target.engine, target.report)
        compared = compare_checkpoint(Audit([table], [*audit.findings, *known], []), trainer, options, progress)
        synced, checks, needs = compared.result, compared.checks, compared.result.coverage.needs
    else:
        synced = audit.result("sync")
        checks, needs = [check_config(served, trainer), *check_tokenizer(served, trainer)], [CONFIG, TOKENIZER]
    # An update sends no tokenizer, and trainers often save none.
    checks = [not_asked(c.name, c.why, c.what) if (c.name, c.outcome) == (TOKENIZER, NOT_RUN) else c for c in checks]
    notes = ["The update does not load, so there is no synced model to measure."] if measure and not loads else []
    if update.stream is None and loads and any(sent.held and sent.scheme.storage for sent in update.sent.values()):
        notes.append(_ROUNDS_TO_NEAREST)
    scope = f"what the sender `{title}` sends, and {synced.coverage.scope}"
    rows: list[CodesRow] = []
    if own_codes:
        of_codes, rows = own_codes.run(make_runtime(options.device, options.memory), progress)
        checks, needs, scope = [*checks, *of_codes], [*needs, CODES], f"the trainer's own codes, {scope}"
    return replace(
        audit.result("sync", *sends, *checks, needs=[SENDER, *needs], scope=scope),
        layers=synced.layers,
        output=synced.output,
        notes=[*synced.notes, *notes],
        reference=trainer.name,
        sync=sync_rows(update.trained.catalog, update.sent),
        trainer_fp8=rows,
    )
