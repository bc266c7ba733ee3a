"""Each module's three table. Experts that agree form one row, so checks run once for thousands of modules."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from workbench.checkpoint.catalog import is_transposed
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.names import Place, number_ranges
from workbench.checkpoint.tensors import Shape
from workbench.engines.load_report import UNKNOWN, EngineModule, LoadReport
from workbench.formats.grids import scale_shapes
from workbench.intent import read_intent
from workbench.intent.record import Decision

_ENGINE_WORDS = {"fp8": "FP8", "plain": "BF16", "other": "not checked", "absent": "not loaded", "unknown": "unknown"}


@dataclass(frozen=True)
class Row:
    modules: list[Module]
    decision: Decision
    built: EngineModule
    dtype: str
    shape: Shape
    scale_shape: Shape | None

    @property
    def first(self) -> Module:
        return self.modules[0]

    @property
    def place(self) -> Place:
        return self.first.place

    @property
    def kind(self) -> str:
        return self.first.kind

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


class ModuleTable:
    def __init__(self, checkpoint: Checkpoint, report: LoadReport) -> None:
        self.checkpoint, self.report = checkpoint, report
        self.intent = read_intent(checkpoint)

    @cached_property
    def rows(self) -> list[Row]:
        tensors, built_for, decide = self.checkpoint.tensors, self.report.built.get, self.intent.decide
        one_by_one = self.intent.tells_experts_apart
        rows: list[Row] = []
        for modules in self.checkpoint.places.values():
            alike: dict[tuple[Any, ...], Row] = {}
            for module in modules:
                name, weight_name, scale, input_scale, _, _, _ = module
                weight, built = tensors[weight_name], built_for(name, UNKNOWN)
                scale_shape = tensors[scale].shape if scale else None
                scheme = id(decide(module).scheme) if one_by_one else None
                spelling = scale and len(scale) - len(name)
                traits = weight.dtype, weight.shape, scale_shape, spelling, not input_scale, scheme, built
                if (row := alike.get(traits)) is None:
                    row = alike[traits] = Row([], decide(module), built, weight.dtype, weight.shape, scale_shape)
                row.modules.append(module)
            rows += alike.values()
        return rows

    def unchecked_format(self, row: Row) -> str:
        """The name of a form that is only named, not checked. Empty for FP8 and unquantized modules."""
        scheme = row.decision.scheme
        if row.kind == "fp8" and self.intent.fp8_scheme(row.first).kind == "other":
            return f"FP8 under a {self.intent.default.format} config"
        if row.kind != "other":
            return ""
        if scheme.kind == "other":
            return scheme.format
        if row.dtype.startswith("F8"):
            return row.dtype
        return self._only_packed_format or f"packed {row.dtype}"

    @cached_property
    def _only_packed_format(self) -> str:
        """For modules that the config targets by the engine's names for them."""
        formats = {row.decision.scheme.format for row in self.rows if row.decision.scheme.kind == "other"}
        return formats.pop() if len(formats) == 1 else ""

    @cached_property
    def rejected(self) -> set[str]:
        """The tensors that the engine drops or refuses."""
        return {name for refusal in self.report.refusals for name in refusal.tensors}.union(self.report.dropped)

    def sound_scale_shapes(self, row: Row) -> tuple[Shape, ...]:
        scheme, halved = self.intent.fp8_scheme(row.first), row.place.projection == "gate_up"
        return scale_shapes(scheme, row.shape, halved, is_transposed(self.checkpoint, row.first))

    def module_rows(self, blame: dict[str, list[tuple[str, str]]]) -> list[ModuleRow]:
        """`blame` gives the severity and code of each finding that names a module, worst first."""
        rows = []
        for row in self.rows:
            split: dict[tuple[tuple[str, str], ...], list[Module]] = {}
            for module in row.modules if blame else ():
                split.setdefault(tuple(blame.get(module.name, ())), []).append(module)
            rows += [self._row(row, modules, found) for found, modules in (split or {(): row.modules}).items()]
        return rows

    def _row(self, row: Row, modules: list[Module], found: tuple[tuple[str, str], ...]) -> ModuleRow:
        first, place, built, scheme = modules[0], row.place, row.built, row.decision.scheme
        experts = [module.expert for module in modules if module.expert is not None]
        unchecked = self.unchecked_format(row)
        if found:
            status = found[0][0]
        elif unchecked or built.kind in ("other", "unknown"):
            status = "unchecked"
        else:
            status = "ok" if scheme.kind == row.kind and built.kind in (row.kind, "absent") else "differs"
        if unchecked:
            stored = f"{unchecked}, not checked"
        else:
            stored = row.dtype if row.kind == "plain" else "FP8" if first.scale else "FP8, no scale"
        tensors = {name: self.checkpoint.tensors[name] for name in first[1:4] if isinstance(name, str)}
        return ModuleRow(
            name=place.pattern.replace("*", number_ranges(experts)) if len(experts) > 1 else first.name,
            intent=str(scheme),
            stored=stored,
            engine=_ENGINE_WORDS[built.kind],
            status=status,
            role=place.role,
            layer=place.layer,
            part=place.part,
            tower=place.tower,
            count=len(modules),
            decided_by=row.decision.reason,
            engine_module=built.prefix,
            engine_method=built.method,
            engine_reason=built.reason,
            tensors=tuple(f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items()),
            codes=tuple(code for _, code in found),
        )
