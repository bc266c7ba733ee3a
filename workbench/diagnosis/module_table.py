"""Each module described three times: what the config intends, what is stored, and what the engine builds.

Experts that agree share a row, so a check runs once for thousands of modules.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.catalog import is_transposed, weight_shape
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module, all_equal, owner_of
from workbench.checkpoint.names import Place, number_ranges
from workbench.checkpoint.tensors import Shape
from workbench.engines.engine import Engine
from workbench.engines.load_report import UNKNOWN_MODULE, EngineModule, LoadReport
from workbench.formats import format_of, unsupported_name
from workbench.formats.format import Format
from workbench.formats.grids import Misfit, misfit
from workbench.intent import read_intent
from workbench.intent.record import Decision
from workbench.progress import Progress, silent

if TYPE_CHECKING:
    from workbench.engines.loader import Loader

_NAME = attrgetter("name")


@dataclass(frozen=True)
class Row:
    modules: list[Module]
    decision: Decision
    built: EngineModule
    format: Format  # as stored
    dtype: str
    shape: Shape  # unpacked
    scale_shape: Shape | None

    @property
    def first(self) -> Module:
        return self.modules[0]

    @property
    def place(self) -> Place:
        return self.first.place

    @property
    def names(self) -> list[str]:
        return [module.name for module in self.modules]


@dataclass(frozen=True)
class ModuleRow:
    name: str  # experts that agree share a row, as in `experts.{0-127}.up_proj`
    intent: str
    stored: str
    engine: str
    status: str = "ok"  # ok, differs (harmlessly), unchecked, or the severity of a finding that names it
    role: str = "other"
    layer: int | None = None
    part: str = ""  # the name inside the layer
    tower: str = "text"
    count: int = 1
    decided_by: str = ""  # the config entry behind the intent
    engine_module: str = ""
    engine_method: str = ""
    engine_reason: str = ""
    tensors: tuple[str, ...] = ()  # of the row's first module: name, dtype and shape
    codes: tuple[str, ...] = ()  # of the findings that name it
    engine_basis: str = ""  # observed or predicted; empty in results saved by release 1
    kernel: str = ""  # the engine's name for it
    held_by: tuple[str, ...] = ()  # each engine in turn, where several were asked


class ModuleTable:
    def __init__(self, checkpoint: Checkpoint, engine: Engine, report: LoadReport) -> None:
        self.checkpoint, self.engine, self.report = checkpoint, engine, report
        self.intent = read_intent(checkpoint)

    @staticmethod
    def load(checkpoint: Checkpoint, engine: Engine, progress: Progress = silent) -> ModuleTable:
        """The table's checkpoint has the config that the engine reads, with the launch line's overrides."""
        served = engine.overridden(checkpoint).checkpoint
        for names in read_intent(served).ignore_lists:  # refuses a runaway pattern before any engine meets it
            names.unused(place.pattern for place in checkpoint.places if place.role != "expert" and names.has_patterns)
        return ModuleTable(served, engine, engine.load(checkpoint, progress))

    @property
    def release(self) -> str:
        """The engine and its version, for sentences."""
        return f"{self.engine.title} {self.report.version}"

    @property
    def may_be_convention(self) -> str:
        """The advice for an oddity in a family that the rules do not know."""
        return f"That may be this family's custom. Ask the real engine: `--engine {self.engine.name}`."

    @property
    def expert_layout(self) -> str:
        return self.engine.expert_layout(self.checkpoint, self.report.version)

    def loader(self) -> Loader:
        return self.engine.loader(self.checkpoint, self.report)

    @cached_property
    def rows(self) -> list[Row]:
        return [self._row(modules) for place in self.checkpoint.places for modules in self._agreeing(place)]

    def _agreeing(self, place: Place) -> Iterable[list[Module]]:
        modules, tensors, built_for = self.checkpoint.places[place], self.checkpoint.tensors, self.report.built.get
        one_by_one = self.intent.tells_experts_apart
        if place in self.checkpoint.alike and not one_by_one and all_equal(map(built_for, map(_NAME, modules))):
            return [list(modules)]
        agreeing: dict[tuple[Any, ...], list[Module]] = defaultdict(list)
        for module in modules:
            name, weight, scale, input_scale, dtype, _, _, packing, _, _, _ = module
            traits: tuple[Any, ...] = (
                dtype,
                tensors[weight].shape,
                scale and (tensors[scale].shape, len(scale) - len(name)),
                not input_scale,
                id(self.intent.decide(module).scheme) if one_by_one else None,
                built_for(name, UNKNOWN_MODULE),
            )
            if packing:
                traits += tuple(
                    (tensors[one].dtype, tensors[one].shape, len(one) - len(name)) for one in module.tensor_names
                )
            agreeing[traits].append(module)
        return agreeing.values()

    def _row(self, modules: list[Module]) -> Row:
        first = modules[0]
        return Row(
            modules,
            self.intent.decide(first),
            self.report.built.get(first.name, UNKNOWN_MODULE),
            format=self.intent.stored_format(first),
            dtype=first.dtype,
            shape=weight_shape(self.checkpoint, first),
            scale_shape=self.checkpoint.tensors[first.scale].shape if first.scale else None,
        )

    def stored_name(self, row: Row) -> str:
        return self.intent.quantized_scheme(row.first).format_name if row.first.packing else row.format.name

    def built_name(self, row: Row) -> str:
        format, scheme = (row.built.at_load or row.built).format, self.intent.quantized_scheme(row.first)
        return scheme.format_name if scheme.storage and scheme.format is format else format.name

    def unchecked_format(self, row: Row) -> str:
        """The name of a form that is only named, not checked. Empty for the supported formats."""
        scheme, looks = row.decision.scheme, format_of(row.first)
        if row.format.supported:
            return ""
        if looks.quantized and not row.first.packing and (looks.floats or scheme.format.supported):
            return f"{looks.name} under a {self.intent.quantized_scheme(row.first).format_name} config"
        if not scheme.format.supported:
            return scheme.format_name
        return unsupported_name(row.dtype, self._only_packed_format)

    @cached_property
    def _only_packed_format(self) -> str:
        """For modules that the config targets by the engine's names for them."""
        formats = {row.decision.scheme.format_name for row in self.rows if not row.decision.scheme.format.supported}
        return formats.pop() if len(formats) == 1 else ""

    @cached_property
    def rejected(self) -> set[str]:
        """The tensors that the engine drops or refuses."""
        return {name for refusal in self.report.refusals for name in refusal.tensors}.union(self.report.dropped)

    @cached_property
    def refused_modules(self) -> set[str]:
        return {owner_of(name) for refusal in self.report.refusals for name in refusal.tensors}

    def misfit(self, row: Row) -> Misfit | None:
        scheme = self.intent.quantized_scheme(row.first)
        return misfit(self.checkpoint, row.first, scheme, is_transposed(self.checkpoint, row.first))

    def module_rows(self, blame: dict[str, list[tuple[str, str]]], held: list[dict[str, str]]) -> list[ModuleRow]:
        """`blame` gives the severity and code of each finding that names a module, worst first.

        `held` has several engines' answers for each module, or none.
        """
        rows = []
        for row in self.rows:
            split: dict[tuple[tuple[str, str], ...], list[Module]] = {}
            for module in row.modules if blame else ():
                split.setdefault(tuple(blame.get(module.name, ())), []).append(module)
            for found, modules in (split or {(): row.modules}).items():
                held_by = tuple(" or ".join(dict.fromkeys(each[module.name] for module in modules)) for each in held)
                rows.append(replace(self._module_row(row, modules, found), held_by=held_by))
        return rows

    def _module_row(self, row: Row, modules: list[Module], found: tuple[tuple[str, str], ...]) -> ModuleRow:
        first, place, built, scheme = modules[0], row.place, row.built, row.decision.scheme
        experts = [module.expert for module in modules if module.expert is not None]
        unchecked = self.unchecked_format(row)
        if found:
            status = found[0][0]
        elif unchecked or (built.served and not built.format.supported):
            status = "unchecked"
        else:
            agree = scheme.format is row.format and (built.format is row.format or not built.served)
            status = "ok" if agree else "differs"
        if unchecked:
            stored = f"{unchecked}, not checked"
        elif row.format.plain:
            stored = row.dtype
        else:
            stored = self.stored_name(row) + ("" if first.scale else ", no scale")
        tensors = {name: self.checkpoint.tensors[name] for name in first.tensor_names}
        return ModuleRow(
            name=place.pattern.replace("*", number_ranges(experts)) if len(experts) > 1 else first.name,
            intent=str(scheme),
            stored=stored,
            engine=self.built_name(row) if built.served else "not loaded",
            status=status,
            role=place.role,
            layer=place.layer,
            part=place.part,
            tower=place.tower,
            count=len(modules),
            decided_by=row.decision.reason,
            engine_module=built.prefix,
            engine_method=built.method,
            engine_reason=f"it quantizes it while loading, to {built.at_load}" if built.at_load else built.reason,
            tensors=tuple(f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items()),
            codes=tuple(code for _, code in found),
            engine_basis=built.basis,
            kernel=built.kernel,
        )
