"""The tables of an outline. One that is added to `summary_tables` appears in every view."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from workbench.engines import title_of
from workbench.engines.serving import DECODING, LOAD, LONG, PREFILL, PREFIX
from workbench.result import JobResult, MatrixCell, ServerFigures, TradeOff
from workbench.views import mismatch_outline
from workbench.views.task_outline import HEADINGS, shown_tasks, task_cells
from workbench.views.words import isolated_sample, number, percent, small_share
from workbench.weight_sync.code_checks import TIES

WORST_PROMPTS = 5
_MOST_AGREEING_RATIO = 50  # times the noise. Only the limit of a handful of tokens lets more pass
STATUS_TONES = {"broken": "error", "undecided": "warning", "sound": "ok"}
_SERVER_ANSWERS = {
    True: ("computes this checkpoint: look there for any fault", "ok"),
    False: ("does not compute this checkpoint: look in the engine", "error"),
    None: ("not checked", "warning"),
}
_REQUESTS = {
    PREFILL: "prefill, alone",
    DECODING: "decoding, alone",
    LOAD: "many at once",
    PREFIX: "repeated prefix",
    LONG: "long prompts",
}


class Column(NamedTuple):
    heading: str
    kind: str = "text"  # text, code, number, or status, which is marked with its row's tone


class Row(NamedTuple):
    cells: tuple[str, ...]
    tone: str = ""  # error, warning or ok


class Table(NamedTuple):
    name: str
    title: str
    columns: tuple[Column, ...]
    rows: list[Row]
    ok_title: str = ""  # where there is one, a view may fold the rows that are ok under it, or leave them out


def summary_tables(result: JobResult) -> list[Table]:
    makers = server_table, _tasks, _matrix, _working, _kernels, _sync, _codes, _engines, _disagreements, _trade_offs
    return [table for table in (*_mismatch(result), *(make(result) for make in makers)) if table.rows]


def overview_table(result: JobResult) -> Table | None:
    """Every layer or kind of module. HTML draws these as plots and a map, and Markdown has no room for them."""
    if result.mismatch or (result.server and not result.outputs_compared):
        return None
    if result.layers:
        return _layers(result)
    return None if result.sync or result.matrix or result.output or not result.modules else _modules(result)


def _kernel(name: str) -> str:
    """Without the endings that all kernels' classes share."""
    return re.sub(r"(?:ScaledMM|Scaled|Linear|Kernel)+\b", "", name)


def server_table(result: JobResult) -> Table:
    columns = Column("requests"), Column("answer", "status")
    figures = (Column(heading, "number") for heading in ("tokens", "KL", "times the noise"))
    rows = []
    if server := result.server:
        words, tone = _SERVER_ANSWERS[server.agrees]
        rows.append(Row(("all", words, "", "", ""), tone))
        # Release 2 kept these figures for prefill alone.
        saved = ServerFigures(PREFILL, bool(server.agrees), server.tokens, server.kl, server.ratio, server.limit)
        for one in server.requests or ([saved] if server.tokens else []):
            noise = f"{number(one.ratio)} (limit {number(one.limit)})"
            answer, tone = ("agrees", "ok") if one.agrees else ("WRONG", "error")
            if one.agrees and (one.ratio or 0) > _MOST_AGREEING_RATIO:
                answer, tone = "too few tokens to tell", "warning"
            cells = _REQUESTS.get(one.kind, one.kind), answer, f"{one.tokens:,}"
            rows.append(Row((*cells, number(one.kl), noise), tone))
    return Table("server", "Server", (*columns, *figures), rows)


def _mismatch(result: JobResult) -> Iterator[Table]:
    def table(name: str, title: str, headings: Iterable[str], cells: Iterable[tuple[str, ...]]) -> Table:
        first, *others = headings
        return Table(name, title, (Column(first), *(Column(one, "number") for one in others)), list(map(Row, cells)))

    if gap := result.mismatch:
        interval, words = mismatch_outline.INTERVAL, mismatch_outline
        first = f"trainer ({gap.trainer_basis}) over rollout"
        yield table("gap", "The gap", (first, *words.gap_columns(gap)), words.gap_cells(gap))
        yield table("gap_parts", "What it is made of", ("part", "adds to k3", interval, "share"), words.part_cells(gap))
        headings = "remedy", "saves", interval, "share", "basis"
        yield table("gap_remedies", "What a remedy would buy", headings, words.remedy_cells(gap))
        headings = "position in the response", "tokens", "k1", "k3", "k3 of rounding alone"
        yield table("gap_drift", "Along the response", headings, words.drift_cells(gap))


def _tasks(result: JobResult) -> Table:
    columns = Column(HEADINGS[0], "code"), Column(HEADINGS[1]), *(Column(name, "number") for name in HEADINGS[2:])
    rows = [Row(task_cells(row), "warning" if row.high < 0 else "") for row in shown_tasks(result)]
    return Table("tasks", "Task accuracy", columns, rows)


def _matrix(result: JobResult) -> Table:
    rows, engines = [], _engine_names(result.matrix)
    has_experts = any(cell.expert_kernel for cell in result.matrix)
    for engine, cell in zip(engines, result.matrix, strict=True):
        names = (cell.expert_kernel, cell.linear_kernel) if has_experts else (cell.linear_kernel,)
        kernels = " / ".join(_kernel(name) or "-" for name in names) if cell.status != "broken" and any(names) else ""
        cells = cell.gpu, cell.parallel, cell.status, kernels, f"{cell.weight_bytes / 2**30:,.1f}", cell.reason
        rows.append(Row((engine, *cells) if engine else cells, STATUS_TONES.get(cell.status, "")))
    kernel = Column("experts' / linears' kernel" if has_experts else "linears' kernel")
    columns = Column("GPU"), Column("parallel"), Column("status", "status"), kernel
    first, last = [Column("engine")] if any(engines) else [], (Column("GiB a card", "number"), Column("reason"))
    return Table("matrix", "Deployments", (*first, *columns, *last), rows)


def _working(result: JobResult) -> Table:
    """Each line once, with the cells that it stands in for."""
    sizes: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for (card, size), cell in zip(DeploymentGrid(result.matrix).places, result.matrix, strict=True):
        if cell.working_launch:
            sizes[card, cell.working_on, cell.working_launch].append(size)
    rows = [Row((f"{card}: {'; '.join(own)}", on, line)) for (card, on, line), own in sizes.items()]
    columns = Column("in place of"), Column("works on"), Column("launch line", "code")
    return Table("matrix_lines", "Lines that start and fit", columns, rows)


def _engine_names(cells: list[MatrixCell]) -> list[str]:
    """Empty where all cells are of one engine."""
    several = len({(cell.engine, cell.version) for cell in cells}) > 1
    return [f"{title_of(cell.engine)} {cell.version}" if several else "" for cell in cells]


class DeploymentGrid:
    """The matrix of deployments, laid out as cards against parallel sizes."""

    def __init__(self, cells: list[MatrixCell]) -> None:
        engines = [name and f"{name}, " for name in _engine_names(cells)]
        self.places = [(engine + cell.gpu.upper(), cell.parallel) for engine, cell in zip(engines, cells, strict=True)]
        self.columns = list(dict.fromkeys(column for _, column in self.places))
        numbers = {place: number for number, place in enumerate(self.places)}
        # Each line has the numbers of its cells, and None where a size was not tried.
        self.lines = {line: [numbers.get((line, column)) for column in self.columns] for line, _ in self.places}


def _kernels(result: JobResult) -> Table:
    counts: Counter[tuple[str, str]] = Counter()
    for module in result.modules if not result.matrix else ():
        if module.kernel and module.engine != "BF16":
            counts["experts" if module.role == "expert" else "linears", module.kernel] += module.count
    rows = [Row((f"{count:,}", *cells)) for cells, count in sorted(counts.items())]
    return Table("kernels", "Kernels", (Column("count", "number"), Column("modules"), Column("kernel", "code")), rows)


def _sync(result: JobResult) -> Table:
    counts: Counter[tuple[str, str, str, bool]] = Counter()
    for row in result.sync:  # layers that agree share a line
        counts[re.sub(r"\{[\d,-]+\}|(?<=\.)\d+(?=\.)", "*", row.name), row.sent, row.held, row.ok] += row.count
    rows = [
        Row((name, sent, held, "ok" if ok else "WRONG", f"{count:,}"), "ok" if ok else "error")
        for (name, sent, held, ok), count in counts.items()
    ]
    columns = Column("tensor", "code"), Column("sent"), Column("held"), Column("", "status"), Column("count", "number")
    return Table("sync", "Weight sync", columns, rows, "What arrives as the engine holds it")


def _codes(result: JobResult) -> Table:
    rows = []
    for row in result.trainer_fp8:
        figures = ("-" if figure is None else small_share(figure) for figure in (row.codes_differ, row.error))
        cells = (
            row.role.replace("_", " "),
            row.trainer,
            row.rollout,
            ", ".join(row.causes) or "equal",
            *figures,
            f"{row.count:,}",
        )
        rows.append(Row(cells, "warning" if row.causes == [TIES] else "error" if row.causes else "ok"))
    columns = Column("modules"), Column("trainer"), Column("rollout"), Column("cause", "status")
    numbers = (Column(heading, "number") for heading in ("codes differ", "error", "count"))
    return Table("trainer_fp8", "The trainer's own codes", (*columns, *numbers), rows, "What both sides hold alike")


def _engines(result: JobResult) -> Table:
    words = {True: ("yes", "ok"), False: ("NO", "error"), None: ("unknown", "warning")}
    rows = [Row((str(v), v.basis, words[v.loads][0], ", ".join(v.codes)), words[v.loads][1]) for v in result.engines]
    columns = Column("engine"), Column("basis"), Column("loads properly", "status"), Column("errors")
    return Table("engines", "Engines", columns, rows)


def _disagreements(result: JobResult) -> Table:
    rows = [Row((f"{found.count:,}", found.modules, found.stored, *found.held)) for found in result.disagreements]
    columns = Column("count", "number"), Column("modules", "code"), Column("stored as")
    engines = (Column(str(verdict)) for verdict in result.engines)
    return Table("disagreements", "Where the engines disagree", (*columns, *engines), rows)


def _trade_offs(result: JobResult) -> Table:
    rows, points = [], (*result.trade_offs, *result.alternatives)
    paired = any(point.kl_margin is not None for point in points)
    for point in points:
        choice = point.label or ", ".join(map(str, point.layers)) or "none"
        cells = choice, f"{point.added_bytes / 1e6:,.1f} MB", number(point.kl)
        rows.append(Row((*cells, _against_plan(point, result.trade_offs[-1])) if paired else cells))
    first = Column("choice" if result.command == "plan" else "layers in BF16")
    last = [Column("against the plan (95%)", "number")] if paired else []
    columns = first, Column("added size", "number"), Column("KL", "number"), *last
    return Table("trade_offs", "Kept in BF16", columns, rows)


def _against_plan(point: TradeOff, plan: TradeOff) -> str:
    if point is plan or (point.kl == plan.kl and point.kl_margin == 0):
        return "the plan" if point is plan else "the same"
    if point.kl is None or plan.kl is None or point.kl_margin is None:
        return ""
    return f"{point.kl - plan.kl:+.2g} ± {point.kl_margin:.2g}"


def kl_tables(result: JobResult) -> list[Table]:
    """By position, and for the worst prompts. Only where there is more than one of each."""
    if result.output is None or not result.outputs_compared:
        return []
    figures = Column("tokens", "number"), Column("KL", "number")
    positions = [
        Row((f"{p.start:,} to {p.stop - 1:,}", f"{p.tokens:,}", number(p.kl))) for p in result.output.kl_by_position
    ]
    worst = result.output.kl_by_prompt[:WORST_PROMPTS]
    start = [Column("start", "code")] if any(p.text for p in worst) else []
    prompts = [Row((str(p.prompt), *([p.text] if start else []), f"{p.tokens:,}", number(p.kl))) for p in worst]
    tables = [
        Table("positions", "KL by position", (Column("position in the prompt"), *figures), positions),
        Table("prompts", "KL of the worst prompts", (Column("prompt", "number"), *start, *figures), prompts),
    ]
    return [table for table in tables if len(table.rows) > 1]


def _modules(result: JobResult) -> Table:
    counts: Counter[tuple[str, ...]] = Counter()
    marks = {"error": "error", "warning": "warning", "differs": "harmless"}
    for module in sorted(result.modules, key=lambda row: (row.tower != "text", row.tower, row.role)):
        role = module.role.replace("_", " ").replace("mlp", "dense MLP")
        kind = role if module.tower == "text" else f"{module.tower} {role}"
        counts[kind, module.intent, module.stored, module.engine, marks.get(module.status, "")] += module.count
    engine = result.engine.title if result.engine else "the engine"
    headings = "modules", "config says", "stored as", f"{engine} builds", ""
    rows = [Row((f"{count:,}", *cells)) for cells, count in counts.items()]
    return Table("modules", "Modules", (Column("count", "number"), *map(Column, headings)), rows)


def _layers(result: JobResult) -> Table:
    rows = []
    for layer in result.layers:
        cells = [percent(layer.weight_error) if result.weights_compared else "not compared", "-", "-", "-", "-"]
        if layer.experts:
            expert, error = layer.experts.worst_output
            routing = "undefined" if layer.routing_changed is None else percent(layer.routing_changed)
            cells[1:] = percent(layer.moe_error), f"{expert}: {percent(error)}", "-", routing
        cells[3] = percent(layer.hidden_error) if layer.parts else "-"
        rows.append(Row((str(layer.index), *cells, "" if layer.status == "ok" else layer.status)))
    headings = "layer", "worst weight", "MoE error", "worst expert", "hidden error", "routing changed", ""
    title = f"Layers (MoE error{sample})" if (sample := isolated_sample(result.layers)) else "Layers"
    return Table("layers", title, tuple(map(Column, headings)), rows)
