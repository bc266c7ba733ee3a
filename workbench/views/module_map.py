"""Module rows laid out as layers against roles.

The map is HTML, not a plot: every cell is a button with a sign in it, and a click needs no round trip to Python.
"""

from collections import defaultdict
from dataclasses import dataclass

from workbench.checkpoint.names import locate, natural_key, split_label
from workbench.diagnosis.finding import Finding
from workbench.diagnosis.module_table import ModuleRow
from workbench.formats import bits_of

MOST_COLUMNS = 48  # more layers than this go on in a second grid, so that a cell stays legible on a laptop
STATUSES = ("error", "warning", "differs", "unchecked", "ok")  # worst first
_ROLES = ("embedding", "attention", "router", "expert", "shared_expert", "mlp", "other", "head")


@dataclass(frozen=True)
class Cell:
    rows: list[ModuleRow]  # worst first; more than one where a layer's experts disagree
    number: int  # of its first row among the result's modules

    @property
    def status(self) -> str:
        return self.rows[0].status

    def sign(self, column: str) -> str:
        """The bits of a value, by `intent`, `stored` or `engine`."""
        labels = (getattr(row, column) for row in self.rows)
        signs = {"–" if label.startswith("not ") else str(bits_of(label) or "?") for label in labels}
        return signs.pop() if len(signs) == 1 else "±"


@dataclass(frozen=True)
class Line:
    role: str  # empty where it repeats the line above
    part: str
    cells: list[Cell | None]


@dataclass(frozen=True)
class Grid:
    layers: list[int]
    lines: list[Line]


@dataclass(frozen=True)
class Tower:
    name: str
    grids: list[Grid]
    loose: list[Cell]  # outside the layers
    troubled: bool


class ModuleMap:
    def __init__(self, modules: list[ModuleRow]) -> None:
        together: dict[tuple[str, int | None, str], list[tuple[int, ModuleRow]]] = defaultdict(list)
        for number, row in sorted(enumerate(modules), key=lambda pair: _rank(STATUSES, pair[1].status)):
            together[row.tower, row.layer, row.part].append((number, row))
        self._cells = {key: Cell([row for _, row in pairs], pairs[0][0]) for key, pairs in together.items()}

    @property
    def cells(self) -> list[Cell]:
        return list(self._cells.values())

    @property
    def towers(self) -> list[Tower]:
        names = sorted({tower for tower, _, _ in self._cells}, key=lambda name: (name != "text", name))
        return [self._tower(name) for name in names]

    def cell_of(self, found: Finding) -> Cell | None:
        """Where a click on this finding leads."""
        if not found.modules:
            return None
        place = locate(split_label(found.modules[0])[0], 0)[0]
        in_layer = [cell for cell in self.cells if cell.rows[0].layer == place.layer]
        # A sync finding uses the trainer's names, which may match by role alone.
        tests = (
            lambda row: (row.tower, row.part) == (place.tower, place.part),
            lambda row: row.part == place.part,
            lambda row: row.role == place.role != "other",
        )
        return next((cell for test in tests for cell in in_layer if test(cell.rows[0])), None)

    def _tower(self, name: str) -> Tower:
        cells = {(layer, part): cell for (tower, layer, part), cell in self._cells.items() if tower == name}
        roles = {part: cell.rows[0].role for (_, part), cell in cells.items()}
        parts = sorted(roles, key=lambda part: (_rank(_ROLES, roles[part]), natural_key(part)))
        layers = sorted({layer for layer, _ in cells if layer is not None})
        grid_count = -(-len(layers) // MOST_COLUMNS)
        width = -(-len(layers) // grid_count) if layers else 1
        grids = []
        for start in range(0, len(layers), width):
            shown, lines, last = layers[start : start + width], [], ""
            for part in parts:
                if any(line := [cells.get((layer, part)) for layer in shown]):
                    lines.append(Line("" if roles[part] == last else roles[part].replace("_", " "), part, line))
                    last = roles[part]
            grids.append(Grid(shown, lines))
        loose = [cells[None, part] for part in parts if (None, part) in cells]
        return Tower(name, grids, loose, any(cell.status in ("error", "warning") for cell in cells.values()))


def _rank(order: tuple[str, ...], name: str) -> int:
    return order.index(name) if name in order else len(order)
