"""`matrix`: one checkpoint on every card and parallel size."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.coverage import DEPLOYMENTS, Check, not_run, ran
from workbench.diagnosis.finding import claim, counted, finding
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines import ENGINES, title_of
from workbench.engines.deployment import Deployment
from workbench.engines.engine import Engine
from workbench.engines.gpus import GPUS, H100, Gpu, parse_gpu
from workbench.errors import WorkbenchError
from workbench.jobs.audit import Audit
from workbench.jobs.deployments import Starter
from workbench.options import Options
from workbench.progress import Progress
from workbench.result import JobResult, MatrixCell

SIZES = (1, 2, 4, 8)
MOST_PROBES = 4  # at once; each is a gigabyte


def check_matrix(
    checkpoint: Checkpoint, gpus: Sequence[str], sizes: Sequence[int], options: Options, progress: Progress
) -> JobResult:
    """The engines that were asked for get every deployment. By default, each other installed one gets one."""
    cards = list(dict.fromkeys(map(parse_gpu, gpus or GPUS)))
    card = H100 if H100 in cards else cards[0]
    on_one_card = partial(replace, gpu=card, gpu_source="given", tp=1, pp=1, dp=1, expert_parallel=False)
    asked = [type(engine)(on_one_card(engine.deployment)) for engine in options.engines]
    others = list(_other_installed(asked[0])) if options.engine_choices == ["auto"] else []
    audits = [Audit.by(engine, checkpoint, progress) for engine in (*asked, *others)]
    # Grouped so that the cells which share a probe process are asked in turn.
    groups: dict[object, list[Deployment]] = defaultdict(list)
    wanted: dict[Deployment, tuple[ModuleTable, JobResult, Starter]] = {}
    for audit in audits:
        engine = audit.table.engine
        shared = audit.table, _without_deployment(audit).result("matrix"), Starter(audit.table)
        for deployment in _grid(engine, checkpoint, cards, sizes) if engine in asked else [engine.deployment]:
            wanted[deployment] = shared
            groups[deployment.engine, deployment.version, deployment.gpu.capability].append(deployment)
    cells: dict[Deployment, MatrixCell] = {}

    def tick(task: str, done: int, total: int) -> None:
        progress("Starting each deployment", len(cells), len(wanted))

    def fill(deployments: list[Deployment]) -> None:
        for deployment in deployments:
            cells[deployment] = cell = _cell(*wanted[deployment], deployment, tick)
            if cell.status == "broken":
                cells[deployment] = _with_nearest(cell, *wanted[deployment], deployment, tick)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_PROBES)) as pool:
        list(pool.map(fill, groups.values()))
    own_cells = [cell for deployment, cell in cells.items() if wanted[deployment][0].engine in asked]
    starts = any(cell.status != "broken" for cell in own_cells)
    own = Audit.joined([_without_deployment(audit) if starts else audit for audit in audits[: len(asked)]])
    sound = sum(cell.status == "sound" for cell in cells.values())
    scope = f"the config and headers; it starts in {sound} of {len(cells)} deployments"
    every = Audit.joined(audits)
    return replace(
        own.result("matrix", *_checks(own, own_cells), needs=[DEPLOYMENTS], scope=scope),
        matrix=_with_other_cards([cells[deployment] for deployment in wanted]),
        engines=every.verdicts,
        disagreements=every.disagreements,
        deployment=None,
    )


def _checks(audit: Audit, cells: list[MatrixCell]) -> Iterator[Check]:
    """The claim is that each engine which was asked for starts the model somewhere, and that every cell is known."""
    findings = []
    for table in audit.tables if all(found.severity != "error" for found in audit.findings) else ():
        own = [cell for cell in cells if (cell.engine, cell.version) == (table.engine.name, table.report.version)]
        if all(cell.status == "broken" for cell in own):
            opening = claim(f"{table.release} starts it in none of the deployments that were tried")
            fix = "try other cards or sizes, with `--gpu` and `--tp`."
            findings.append(finding("no-deployment", "error", [], opening, own[-1].reason, fix=fix))
    yield ran(DEPLOYMENTS, f"Whether it starts in each of {counted(len(cells), 'deployment')}.", findings)
    if unknown := [cell for cell in cells if cell.status == "undecided" and cell.reason]:
        yield not_run(DEPLOYMENTS, unknown[0].reason.rstrip("."), counted(len(unknown), "deployment"))


def _other_installed(first: Engine) -> Iterator[Engine]:
    for engine in ENGINES.values():
        installed = engine.package.installed()
        for found in installed[1:] if isinstance(first, engine) else installed:  # `auto` chose its first
            yield engine(Deployment(engine.package.name, str(found.python), first.deployment.gpu, "given"))


def _without_deployment(audit: Audit) -> Audit:
    return replace(audit, findings=[found for found in audit.findings if not found.details.get("of_deployment")])


def _grid(engine: Engine, checkpoint: Checkpoint, cards: list[Gpu], sizes: Sequence[int]) -> list[Deployment]:
    return [
        replace(engine.deployment, gpu=card, tp=tp, expert_parallel=spread)
        for card in cards
        for spread in (False, True)
        for tp in (sorted(set(sizes or SIZES)) if engine.is_parallel else [1])
        if not spread or (tp > 1 and checkpoint.expert_count)
    ]


def _cell(table: ModuleTable, base: JobResult, starter: Starter, deployment: Deployment, tick: Progress) -> MatrixCell:
    gpu, size = deployment.gpu, starter.weight_bytes(deployment)
    line = table.engine.launch_line(deployment, table.checkpoint.name)
    cell = MatrixCell(gpu.name, deployment.tp, deployment.expert_parallel, base.status, size)
    cell = replace(cell, engine=deployment.engine, version=table.report.version, launch=line)
    try:
        start = starter.start(deployment, tick)
    except WorkbenchError as error:
        return replace(cell, status="broken" if base.errors else "undecided", reason=str(error))
    kernels: dict[bool, set[str]] = {False: set(), True: set()}
    for place, modules in starter.first_layers.places.items():
        built = start.report.built[modules[0].name]
        if built.kernel and (built.at_load or not built.format.plain):
            kernels[place.role == "expert"].add(built.kernel)
    linears, experts = (", ".join(sorted(names)) for names in kernels.values())
    refusals = [*start.refusals, *(found.summary for found in base.errors)]
    if size > gpu.memory > 0:
        refusals.append(f"The weights do not fit in {gpu.memory >> 30} GiB.")
    basis = "predicted" if gpu.amd and table.engine.has_rules else start.report.basis
    status = "broken" if refusals else base.status if start.is_followed and not start.report.unfollowed else "undecided"
    reasons = [*refusals, *start.risks, start.report.why_unknown, *(why for _, why in start.report.failed)]
    if status == "sound" and not starter.has_room(deployment):
        reasons.append(f"Only {(gpu.memory - size) / 2**30:.0f} GiB are left, which may be too few for the KV cache.")
    reason = next(filter(None, reasons), "")
    return replace(cell, status=status, kernel=experts or linears, linear_kernel=linears, reason=reason, basis=basis)


def _with_nearest(
    cell: MatrixCell, table: ModuleTable, base: JobResult, starter: Starter, deployment: Deployment, tick: Progress
) -> MatrixCell:
    if base.errors:
        return replace(cell, why_no_launch=f"No launch line mends `{base.errors[0].code}`. Fix the checkpoint first.")
    if not base.ok:
        return replace(cell, why_no_launch="No line is known to work, since not everything could be checked.")
    if not table.engine.is_parallel or not (working := starter.nearest_working(deployment, tick)):
        return replace(cell, why_no_launch="None of the lines that were tried starts and fits.")
    line = table.engine.launch_line(working, table.checkpoint.name)
    return replace(cell, working_launch=line, working_on=_hardware(cell, working.cards))


def _with_other_cards(cells: list[MatrixCell]) -> list[MatrixCell]:
    """A broken cell with no line near it gets that of a sound one, on another card or engine."""
    sound = [cell for cell in cells if cell.status == "sound" and cell.launch and not cell.reason]

    def answered(cell: MatrixCell) -> MatrixCell:
        other = min(sound, key=lambda one: (one.gpu != cell.gpu, one.engine != cell.engine, one.tp))
        return replace(cell, working_launch=other.launch, working_on=_hardware(other, other.tp), why_no_launch="")

    return [answered(cell) if cell.why_no_launch and sound else cell for cell in cells]


def _hardware(cell: MatrixCell, cards: int) -> str:
    card = cell.gpu.upper() if cell.gpu in GPUS else f"capability {cell.gpu} (its memory is not known)"
    return f"{cards} × {card} with {title_of(cell.engine)} {cell.version}, {cell.basis}"
