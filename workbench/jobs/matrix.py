"""`matrix`: one checkpoint on every card and parallel size."""

import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.deployment import Deployment
from workbench.engines.gpus import GPUS, H100, parse_gpu
from workbench.errors import WorkbenchError
from workbench.jobs.audit import Audit
from workbench.jobs.deployments import Starter
from workbench.jobs.options import Options
from workbench.progress import Progress
from workbench.result import JobResult, MatrixCell, covering

SIZES = (1, 2, 4, 8)
MOST_PROBES = 4  # at once; each is a gigabyte


def check_matrix(
    checkpoint: Checkpoint, gpus: Sequence[str], sizes: Sequence[int], options: Options, progress: Progress
) -> JobResult:
    cards = list(dict.fromkeys(map(parse_gpu, gpus or GPUS)))
    first = H100 if H100 in cards else cards[0]
    given = replace(
        options.engines[0].deployment, gpu=first, gpu_source="given", tp=1, pp=1, dp=1, expert_parallel=False
    )
    # Grouped so that the cells which share a probe process are asked in turn.
    groups: dict[object, list[Deployment]] = defaultdict(list)
    wanted = [
        replace(given, gpu=card, tp=tp, expert_parallel=spread)
        for card in cards
        for spread in (False, True)
        for tp in sorted(set(sizes or SIZES))
        if not spread or (tp > 1 and checkpoint.expert_count)
    ]
    for deployment in wanted:
        groups[deployment.gpu.capability].append(deployment)

    audit = Audit.by(type(options.engines[0])(given), checkpoint, progress)
    own = [found for found in audit.findings if not found.details.get("of_deployment")]
    base, starter = replace(audit, findings=own).result("matrix", []), Starter(audit.table)
    cells: dict[Deployment, MatrixCell] = {}

    def tick(task: str, done: int, total: int) -> None:
        progress("Starting each deployment", len(cells), len(wanted))

    def fill(deployments: list[Deployment]) -> None:
        for deployment in deployments:
            cells[deployment] = _cell(audit.table, base, starter, deployment, tick)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_PROBES)) as pool:
        list(pool.map(fill, groups.values()))
    if all(cell.status == "broken" for cell in cells.values()):
        base = audit.result("matrix", [])
    sound = sum(cell.status == "sound" for cell in cells.values())
    result = covering(base, scope=f"the config and headers; it starts in {sound} of {len(cells)} deployments")
    more = [word for gpu in gpus for word in ("--gpu", gpu)] + [word for tp in sizes for word in ("--tp", str(tp))]
    reproduce = " ".join([replace(options, gpu=None).command_line("matrix", checkpoint), *more])
    return replace(result, matrix=[cells[deployment] for deployment in wanted], deployment=None, reproduce=reproduce)


def _cell(table: ModuleTable, base: JobResult, starter: Starter, deployment: Deployment, tick: Progress) -> MatrixCell:
    gpu, size = deployment.gpu, type(table.engine)(deployment).weight_bytes(table.checkpoint, table.report)
    cell = MatrixCell(gpu.name, deployment.tp, deployment.expert_parallel, base.status, size)
    try:
        start = starter.start(deployment, tick)
    except WorkbenchError as error:
        return replace(cell, status="undecided" if base.ok else "broken", reason=str(error))
    kernels: dict[bool, set[str]] = {False: set(), True: set()}
    for place, modules in starter.first_layers.places.items():
        built = start.report.built[modules[0].name]
        if built.kernel and (built.at_load or not built.format.plain):
            kernels[place.role == "expert"].add(built.kernel)
    linears, experts = (", ".join(sorted(names)) for names in kernels.values())
    refusals = [*start.refusals, *(found.summary for found in base.errors)]
    if size > gpu.memory > 0:
        refusals.append(f"The weights do not fit in {gpu.memory >> 30} GiB.")
    reason = next(iter([*refusals, *(f"Blocks are cut: {risk}." for risk in start.risks)]), "")
    basis = "predicted" if gpu.amd else start.report.basis
    status = "broken" if refusals else base.status
    return replace(cell, status=status, kernel=experts or linears, linear_kernel=linears, reason=reason, basis=basis)
