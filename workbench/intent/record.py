"""What a quantization config declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.checkpoint.modules import Module
from workbench.checkpoint.parsing import Json
from workbench.errors import WorkbenchError
from workbench.formats import format_of
from workbench.formats.format import UNSUPPORTED, Format
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.intent.matching import NameList


class Decision(NamedTuple):
    scheme: Scheme
    reason: str  # the config entry that decided it, in words
    ignore_entry: tuple[str, str] | None = None  # the list's key and the entry, where an ignore list decided it


_NOT_LINEAR = Decision(PLAIN, "not a linear layer")


@dataclass(frozen=True)
class Intent:
    dialect: str  # none, fp8, mxfp8, fbgemm_fp8, compressed-tensors, modelopt, or another method's own name
    settings: Json  # the quantization config itself
    default: Scheme  # the scheme of most quantized modules
    target: Callable[[Module], Decision]  # for a module that no ignore list covers
    ignore_lists: tuple[NameList, ...] = ()
    scale_leaf: str = "weight_scale"
    targets_single_experts: bool = False
    others: tuple[Scheme, ...] = ()  # the rest of a mixed model's schemes

    @property
    def tells_experts_apart(self) -> bool:
        """If not, all of a layer's experts that are stored alike get one decision."""
        return self.targets_single_experts or any(names.names_single_experts for names in self.ignore_lists)

    def decide(self, module: Module) -> Decision:
        for names in self.ignore_lists:
            if (entry := names.match(module)) is not None:
                return Decision(PLAIN, f"`{entry}` in `{names.key}`", (names.key, entry))
        if not module.place.is_linear and format_of(module).plain:
            return _NOT_LINEAR
        return self.target(module)

    def quantized_scheme(self, module: Module) -> Scheme:
        """The scheme that this module has if it is quantized, whatever the ignore lists say."""
        scheme = self.target(module).scheme
        if not scheme.format.plain:
            return scheme
        # A config may name the module as only an engine does.
        stored = format_of(module)
        return next((scheme for scheme in (self.default, *self.others) if scheme.format is stored), self.default)

    def stored_format(self, module: Module) -> Format:
        """Unsupported where the config declares another format than the tensors look like."""
        stored = format_of(module)
        if not stored.quantized:
            return stored
        declared = self.quantized_scheme(module).format
        return stored if declared is stored or (declared.plain and not module.packing) else UNSUPPORTED


@dataclass(frozen=True)
class Settings:
    """A config object whose fields are checked as they are read."""

    values: Json
    origin: str

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is None:
            return default
        if not isinstance(value, kind):
            raise self.error(key, f"cannot be {type(value).__name__} ({str(value)[:60]})")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), self.origin)

    def names(self, key: str, style: str = "loose") -> NameList:
        entries = self.get(key, list, [])
        if not all(isinstance(entry, str) for entry in entries):
            raise self.error(key, "must be a list of names")
        return NameList(key, tuple(entries), style, self.origin)

    def ignore_lists(self, *keys: str, style: str = "loose") -> tuple[NameList, ...]:
        return tuple(names for key in keys if (names := self.names(key, style)).entries)

    def block(self, key: str) -> tuple[int, int] | None:
        sides = self.get(key, list)
        if sides is None:
            return None
        if len(sides) != 2 or not all(type(side) is int and 0 < side <= 1 << 20 for side in sides):
            raise self.error(key, "must be two positive sizes, such as [128, 128]")
        return sides[0], sides[1]

    def error(self, key: str, problem: str) -> WorkbenchError:
        return WorkbenchError(f"{self.origin}: `{key}` {problem}.")
