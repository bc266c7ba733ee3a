"""Turns what the probe saw of `from_pretrained` into a report."""

from collections import defaultdict
from collections.abc import Iterator

from workbench.checkpoint.catalog import weight_shape
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.parsing import Json
from workbench.checkpoint.tensors import dtype_name
from workbench.engines.load_report import (
    DEQUANTIZED,
    DRAFT_SKIPPED,
    OBSERVED,
    EngineModule,
    LoadReport,
    Unloaded,
    is_cast,
)
from workbench.engines.observed import DEQUANTIZES, NOT_QUANTIZED, NOT_REACHED, is_harmless_drop, merged_refusals
from workbench.engines.reasons import Matching
from workbench.formats import format_of, format_of_dtype
from workbench.formats.format import UNKNOWN
from workbench.intent import read_intent

_NO_QUANTIZER = "it has no loader for this `quant_method`, so it quantizes nothing"
_ALL_PLAIN = "it dequantizes while loading, so it builds every module unquantized"
_UNSCALED = "it dequantizes while loading, and finds no scale by the name that it looks for"


class Observation:
    def __init__(self, checkpoint: Checkpoint, answer: Json) -> None:
        self.checkpoint, self.answer, self.intent = checkpoint, answer, read_intent(checkpoint)
        self.went_to = {source: name for name, (*_, sources) in answer["parameters"].items() for source in sources}
        self.matching = Matching(answer)
        self.leaves: dict[str, set[str]] = defaultdict(set)
        for name in answer["parameters"]:
            self.leaves[name.rpartition(".")[0]].add(name.rpartition(".")[2])

    def report(self) -> LoadReport:
        checkpoint, answer = self.checkpoint, self.answer
        built = {name: self._built(module) for name, module in checkpoint.modules.items()}
        needless = {m.input_scale for m in checkpoint.modules.values() if built[m.name].kernel == DEQUANTIZED}
        unused = (name for name in checkpoint.tensors if name not in self.went_to and name not in needless)
        refused = ((message, answer["parameters"][name][2]) for name, message in sorted(answer["refused"].items()))
        return LoadReport(
            answer["version"],
            OBSERVED,
            built,
            cast=tuple(m.weight for m in checkpoint.modules.values() if is_cast(format_of(m), built[m.name].format)),
            dropped=tuple(name for name in unused if not is_harmless_drop(checkpoint, name)),
            unloaded=tuple(self._unloaded()),
            refusals=tuple(refusal._replace(jointly=True) for refusal in merged_refusals(refused)),
            misread=frozenset(m.name for m in checkpoint.modules.values() if self._is_misread(m, built[m.name])),
            ignore_key=self.matching.ignore_key(self.intent.ignore_lists),
            unread_lists=self.matching.unread_lists(self.intent.ignore_lists),
        )

    def _built(self, module: Module) -> EngineModule:
        if (name := self.went_to.get(module.weight)) is None:
            return DRAFT_SKIPPED._replace(basis=OBSERVED) if module.place.tower == "draft" else NOT_REACHED
        dtype, method, _ = self.answer["parameters"][name]
        path, stored = name.rpartition(".")[0], self.intent.stored_format(module)
        seen = EngineModule(format_of_dtype(dtype_name(dtype)), path, method, basis=OBSERVED)
        if name in self.answer["unseen"] and (module.zero_point or module.global_scale):
            return seen._replace(format=UNKNOWN, reason="its use of the zero points or global scale cannot be seen")
        if module.scale and self.went_to.get(module.scale) == name:
            return seen._replace(format=stored, kernel=DEQUANTIZED, reason=DEQUANTIZES)
        why = self.matching.why(path, not seen.format.plain, method)
        if module.packing and not seen.format.plain:
            return seen._replace(format=stored).explained(why)
        if seen.format.quantized:
            leaves = (leaf for leaf in ("weight_scale_inv", "weight_scale") if leaf in self.leaves[path])
            return seen._replace(scale_leaf=next(leaves, "")).explained(why)
        if self.answer["dequantizes"]:
            return seen._replace(reason=_UNSCALED if stored.quantized else _ALL_PLAIN)
        if not self.answer["quantized"]:
            return seen._replace(reason=NOT_QUANTIZED if self.intent.dialect == "none" else _NO_QUANTIZER)
        return seen.explained(why)

    def _unloaded(self) -> Iterator[Unloaded]:
        for parameter, tensors in sorted(self.answer["missing"].items()):
            if not all(is_harmless_drop(self.checkpoint, name) for name in tensors):
                yield Unloaded(parameter, tuple(tensors))

    def _is_misread(self, module: Module, built: EngineModule) -> bool:
        """While dequantizing, it takes a block's side to be the weight's side over the number of scales."""
        if built.kernel != DEQUANTIZED or self.intent.dialect != "fp8":
            return False
        sides = zip(weight_shape(self.checkpoint, module)[-2:], self.intent.quantized_scheme(module).block, strict=True)
        return any(0 < block < size and size % block and size % -(-size // block) == 0 for size, block in sides)
