"""Module rows laid out as layers against roles.

The map is HTML, not a plot: every cell is a button with a sign in it, and a click needs no round trip to Python.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from workbench.checkpoint.names import EXPERT_NAMES, PROJECTIONS, Place, abbreviate, locate, natural_key, split_label
from workbench.diagnosis.finding import Finding
from workbench.diagnosis.module_table import ModuleRow
from workbench.formats import bits_of
from workbench.result import DIFFERENCES, JobResult

MOST_LINKS = 6
MOST_COLUMNS = 48  # more layers than this go on in a second grid, so that a cell stays legible on a laptop
_TROUBLES = ("error", "refused", "warning", "changed")
STATUSES = (*_TROUBLES, "disputed", "differs", "unchecked", "ok")  # worst first
_ROLES = ("embedding", "attention", "router", "expert", "shared_expert", "mlp", "other", "head")


@dataclass(frozen=True)
class Cell:
    rows: list[ModuleRow]  # worst first; more than one where a layer's experts disagree
    number: int  # of its first row among the result's modules
    refused: bool  # by a finding that names it

    @property
    def status(self) -> str:
        return self.rows[0].status

    def sign(self, column: str) -> str:
        """The bits of a value, by `intent`, `stored` or `engine`."""
        return _sign(getattr(row, column) for row in self.rows if getattr(row, column))

    def sign_under(self, engine: int) -> str:
        return _sign(label for row in self.rows for label in row.held_by[engine : engine + 1])

    @property
    def disputed(self) -> bool:
        return any(map(_is_disputed, self.rows))

    @property
    def searched(self) -> dict[str, str]:
        """What the filter reads, beside its names."""
        first, place = self.rows[0], self._place
        words = {
            "layer": ["" if first.layer is None else str(first.layer)],
            "expert": [_experts_of(row.name) for row in self.rows if row.role == "expert"],
            "words": [first.role.replace("_", " "), place.projection, "refused" if self.refused else ""],
            "intent-words": [row.intent for row in self.rows],
            "stored-words": [row.stored for row in self.rows],
            "engine-words": [label for row in self.rows for label in (row.engine, *row.held_by)],
        }
        return {name: text for name, own in words.items() if (text := " ".join(filter(None, dict.fromkeys(own))))}

    @property
    def _place(self) -> Place:
        return locate(re.sub(r"\{(\d+)[\d,-]*\}", r"\1", self.rows[0].name), 0)[0]

    @property
    def names(self) -> str:
        """All that it is called, by the checkpoint and by engines, which join gate and up as `w13`."""
        names = [name for row in self.rows for name in (row.name, row.engine_module)]
        place = self._place
        if place.projection:
            fused = ("w2", "down_proj") if place.projection == "down" else ("w13", "gate_up_proj")
            parts = [f"*.{EXPERT_NAMES['gate_proj'][PROJECTIONS.index(one)]}" for one in place.projection.split("_")]
            names += [f"{place.group}.{leaf}" for leaf in (*fused, *parts)]
        return " ".join(filter(None, dict.fromkeys([*names, place.group])))


def _experts_of(name: str) -> str:
    """Their numbers, or `*` for a fused tensor, which holds them all."""
    numbers = re.search(r"(?:\.experts\.|\[)\{?(\d[\d,-]*)", name)
    return numbers[1] if numbers else "*"


def _is_disputed(row: ModuleRow) -> bool:
    return len(set(row.held_by) - {"unknown"}) > 1


def _by_every_engine(row: ModuleRow) -> ModuleRow:
    """Where no finding names it, a row's own status is by the first engine alone."""
    if row.status not in _TROUBLES and any("refused" in held for held in row.held_by):
        return replace(row, status="refused")
    return replace(row, status="disputed") if row.status not in _TROUBLES and _is_disputed(row) else row


def _sign(labels: Iterable[str]) -> str:
    signs = set(map(_sign_of, labels))
    return "±" if len(signs) > 1 else next(iter(signs), "?")


def _sign_of(label: str) -> str:
    if " or " in label:
        return "±"
    return "⊘" if label == "refused" else "–" if label.startswith(("not ", "dropped")) else str(bits_of(label) or "?")


@dataclass(frozen=True)
class Line:
    role: str  # empty where it repeats the line above
    part: str
    cells: list[Cell | None]

    @property
    def disputed(self) -> bool:
        return any(cell and cell.disputed for cell in self.cells)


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
    def __init__(self, result: JobResult) -> None:
        modules = [*map(_by_every_engine, result.modules), *_other_rows(result)]
        together: dict[tuple[str, int | None, str], list[tuple[int, ModuleRow]]] = defaultdict(list)
        for number, row in sorted(enumerate(modules), key=lambda pair: _rank(STATUSES, pair[1].status)):
            together[row.tower, row.layer, row.part].append((number, row))
        refusals = {
            found.code for found in result.findings if found.details.get("refusal") or found.details.get("refused")
        }
        self._cells = {
            key: Cell([row for _, row in pairs], pairs[0][0], any(refusals & set(row.codes) for _, row in pairs))
            for key, pairs in together.items()
        }
        self.cells = list(self._cells.values())

    @property
    def towers(self) -> list[Tower]:
        names = sorted({tower for tower, _, _ in self._cells}, key=lambda name: (name != "text", name))
        return [self._tower(name) for name in names]

    def cell_of(self, label: str) -> Cell | None:
        """Where a finding's name for a module leads."""
        place = locate_label(label)[0]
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
        return Tower(name, grids, loose, any(cell.status in _TROUBLES for cell in cells.values()))


def _other_rows(result: JobResult) -> Iterator[ModuleRow]:
    """For what findings name and no row is marked for: norms, absent tensors, and what a diff found changed."""
    rows = {(row.layer, row.part): row for row in result.modules}
    marked = {(row.layer, row.part, code) for row in result.modules for code in row.codes}
    for found in result.findings if not result.sync else ():  # a sync's findings have the trainer's names
        status = "changed" if found.code in DIFFERENCES else found.severity
        if status == "info":
            continue
        named: dict[Place, list[str]] = defaultdict(list)
        for label in found.modules:
            named[locate_label(label)[0]].append(label)
        for place, labels in named.items():
            if (place.layer, place.part, found.code) not in marked:
                tower = rows[place.layer, place.part].tower if (place.layer, place.part) in rows else place.tower
                name = abbreviate(labels, 1).replace("`", "")
                yield ModuleRow(
                    name, "", "", "", status, place.role, place.layer, place.part, tower, codes=(found.code,)
                )


class Link(NamedTuple):
    label: str
    words: str


def links_of(found: Finding) -> list[Link]:
    """To the first modules that it names, with the one that has the worst block in front."""
    block, links = found.details.get("worst_block") or {}, []
    for label in sorted(found.modules, key=lambda label: label != block.get("module"))[:MOST_LINKS]:
        place, expert = locate_label(label)
        words = [
            "" if place.layer is None else f"layer {place.layer}",
            "" if expert is None else f"expert {expert}",
            place.projection or place.part,
            f"block {block.get('row')}, {block.get('column')}" if label == block.get("module") else "",
        ]
        links.append(Link(label, " · ".join(filter(None, words))))
    return links


def locate_label(label: str) -> tuple[Place, int | None]:
    """With the expert that it names, whether experts are stored one by one or fused."""
    name, fused = split_label(label)
    place, single = locate(name, 0)
    return place, fused if single is None else single


def _rank(order: tuple[str, ...], name: str) -> int:
    return order.index(name) if name in order else len(order)
