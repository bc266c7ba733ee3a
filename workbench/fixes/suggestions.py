"""The fixes that might repair each finding, the least invasive first. Measuring decides which one does."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.names import REPEATED_PREFIX, TRAINING_WRAPPERS, split_label
from workbench.diagnosis.finding import Finding, counted
from workbench.diagnosis.module_table import ModuleTable
from workbench.diagnosis.settings import TIED
from workbench.fixes.layout import LAYOUTS
from workbench.fixes.plan import Fix
from workbench.formats import SCHEMES, format_of
from workbench.intent.writing import settings_for

_BLOCK_SIDES = (128, 64, 32, 256, 16)
_VISION_TOWER = re.compile(r"(?:\w+\.)*?((?:visual|vision_\w+)\.)")


@dataclass(frozen=True)
class Case:
    table: ModuleTable
    finding: Finding
    has_reference: bool
    readers: list[list[str]]  # the name and version of each engine that must load the result

    @property
    def checkpoint(self) -> Checkpoint:
        return self.table.checkpoint

    @property
    def modules(self) -> list[Module]:
        names = dict.fromkeys(split_label(label)[0] for label in self.finding.modules)
        return [self.checkpoint.modules[name] for name in names if name in self.checkpoint.modules]

    def fix(self, action: str, title: str, modules: list[str] | None = None, **options: Any) -> Fix:
        modules = self.finding.modules if modules is None else modules
        return Fix(action, title.format(counted(len(modules), "module")), modules, options, self.finding.code)

    def listing(self, action: str, title: str, modules: list[str] | None = None, **options: Any) -> Iterator[Fix]:
        """A fix that also rewrites the ignore list: under the keys in use, or else under every key."""
        options |= {"version": self.table.report.version, "engines": self.readers}
        yield self.fix(action, title, modules, **options)
        if self.table.intent.dialect == "fp8":
            yield self.fix(action, title, modules, every_key=True, **options)


def _relist(case: Case) -> Iterator[Fix]:
    readers = "every engine" if case.readers[1:] else case.table.engine.title
    title = f"Rewrite the ignore list with the names that {readers} reads"
    yield from case.listing("rewrite-ignore-list", title, [])
    # An entry that is harmless as its producer meant it may be a pattern to an engine.
    yield from case.listing("rewrite-ignore-list", f"{title}, and no others", [], only_needed=True)


def _quantize(case: Case, modules: list[Module]) -> Iterator[Fix]:
    intent = case.table.intent
    if modules and all(intent.quantized_scheme(m).activations != "static" or m.input_scale for m in modules):
        names = [module.name for module in modules]
        title = f"Quantize {{}} to {intent.quantized_scheme(modules[0]).format_name}"
        yield from case.listing("quantize", title, names)
        if any(module.fused_experts for module in modules):
            layout = case.table.expert_layout
            yield from case.listing("quantize", f"{title}, one expert at a time", names, layout=layout)


def _unquantize(case: Case, modules: list[Module]) -> Iterator[Fix]:
    names = [module.name for module in modules]
    source = "from the reference" if case.has_reference else "by dequantizing"
    yield from case.listing("unquantize", f"Return {{}} to BF16, {source}", names, from_reference=case.has_reference)


def _unlisted(case: Case) -> Iterator[Fix]:
    if any(module.scale for module in case.modules):  # stale scales would be left with nowhere to go
        yield from case.listing("unquantize", "Store {} as plain BF16 and list them")
    else:
        yield from _relist(case)
    yield from _quantize(case, case.modules)


def _overlisted(case: Case) -> Iterator[Fix]:
    cause, dialect = case.finding.details["cause"], case.table.intent.dialect
    if cause == "no-quant-method":
        yield from case.listing(
            "set-config", "Add `quant_method` to the config", [], settings={"quant_method": dialect}
        )
    elif cause == "no-config":
        for scheme in SCHEMES.values():
            if any(format_of(module) is scheme.format for module in case.modules):
                title = f"Declare {scheme if scheme.storage else f'{scheme.format} with {scheme.granularity} scales'}"
                yield from case.listing("set-config", title, [], settings=settings_for(scheme))
    else:
        yield from _relist(case)
        yield from _unquantize(case, case.modules)


def _make_uniform(case: Case) -> Iterator[Fix]:
    groups = dict.fromkeys(module.place.group for module in case.modules)
    members = [module for group in groups for module in case.checkpoint.groups[group]]
    yield from _relist(case)
    yield from _quantize(case, [module for module in members if format_of(module).plain])
    yield from _unquantize(case, [module for module in members if format_of(module).quantized])


def _requantize(case: Case) -> Iterator[Fix]:
    if case.has_reference:
        matrices = {"matrices": case.finding.details["matrices"]} if "matrices" in case.finding.details else {}
        yield case.fix("requantize", "Take {} from the reference again", **matrices)


def _unrotate(case: Case) -> Iterator[Fix]:
    if case.has_reference:
        yield case.fix("unrotate", "Take {} from the reference again, with no rotation")


def _dynamic(case: Case) -> Iterator[Fix]:
    if any(module.global_scale for module in case.modules):
        yield case.fix("weights-only", "Leave the activations of 4-bit modules in BF16", [])
    else:
        yield from case.listing("dynamic-activations", "Switch to dynamic activation scales", [])


def _unquantize_cache(case: Case) -> Iterator[Fix]:
    if case.table.engine.deployment.kv_cache_dtype == "auto":
        yield case.fix("unquantize-cache", "Keep the KV cache in BF16, and remove its scales", [])


def _repair_scales(case: Case) -> Iterator[Fix]:
    fault = case.finding.details["fault"]
    if fault in ("input", "uncalibrated"):
        if all(module.global_scale and module.place.projection for module in case.modules):
            yield case.fix("fill-input-scales", "Give {} the largest input scale of the layer's other experts")
        yield from _dynamic(case)
    elif fault == "misread":
        yield from _unquantize(case, case.modules)
    elif fault == "cache":
        yield from _unquantize_cache(case)
    elif fault == "spelling":
        leaf = case.table.report.built[case.modules[0].name].scale_leaf
        yield case.fix("rename-scales", f"Rename the scales of {{}} to `{leaf}`", leaf=leaf)
    else:
        if fault == "shape":
            for side in _BLOCK_SIDES if case.table.intent.dialect == "fp8" else ():
                settings = {"weight_block_size": [side, side]}
                yield from case.listing("set-config", f"Declare blocks of {side}x{side}", [], settings=settings)
            yield case.fix("turn-grids", "Transpose the scale grids of {}")
        yield from _requantize(case)


def _repair_names(case: Case) -> Iterator[Fix]:
    tensors, modules = case.finding.details.get("tensors", []), case.modules
    intent = case.table.intent
    if case.finding.details.get("of_deployment"):
        static_inputs = modules and intent.quantized_scheme(modules[0]).activations == "static"
        if static_inputs and intent.default.granularity != "tensor":
            yield from _dynamic(case)
        return
    if intent.dialect == "fp8" and not {"activation_scheme", "quant_method"} <= intent.settings.keys():
        static = any(module.input_scale for module in case.checkpoint.modules.values())
        settings = {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
        title = f"Add the config keys that {case.table.engine.title} requires"
        yield from case.listing("set-config", title, [], settings=settings)
    if fields := case.finding.details.get("config"):
        yield case.fix("set-model-config", f"Add `{'`, `'.join(fields)}` to the config", [], fields=fields)
    if any(map(REPEATED_PREFIX.search, tensors)):
        yield case.fix("drop-repeated-prefix", "Write the repeated prefix of the tensor names once", [])
    if any(map(TRAINING_WRAPPERS.search, tensors)):
        yield case.fix("strip-wrappers", "Strip the training wrapper's prefix from the tensor names", [])
    if tensors and (tower := _VISION_TOWER.match(tensors[0])):
        for prefix in (f"model.{tower[1]}", tower[1]):
            yield case.fix("rename-prefix", f"Rename the vision tower to `{prefix}`", [], old=tower[0], new=prefix)
    needed = {name for m in modules for name in (m.weight, m.scale if format_of(m).quantized else None)}
    needed.update(name for module in modules if module.packing for name in module.tensor_names)
    if tensors and all(name.endswith(("scale", "scale_inv", "zero_point")) and name not in needed for name in tensors):
        yield case.fix("remove-tensors", "Remove the unused scales of {}", tensors=tensors)
    if groups := sorted({module.place.group for module in modules if module.place.role == "expert"}):
        for layout in dict.fromkeys([case.table.expert_layout, *LAYOUTS]):
            title = f"Convert the experts of {counted(len(groups), 'layer')} to the `{layout}` layout"
            yield case.fix("convert-experts", title, [], layout=layout, groups=groups)


def _restore(case: Case) -> Iterator[Fix]:
    if case.has_reference and case.finding.modules:
        yield case.fix("restore", "Restore {} from the reference", tensors=case.finding.details["tensors"])


def _rename(case: Case) -> Iterator[Fix]:
    if renames := case.finding.details["renames"]:
        yield case.fix("rename-tensors", "Give {} the names that the model looks for", renames=renames)


def _widen(case: Case) -> Iterator[Fix]:
    if not case.finding.details["launched"]:  # `--dtype` overrides the config
        yield case.fix("set-dtype", "Serve in bfloat16", [], dtype="bfloat16")


def _repair_sizes(case: Case) -> Iterator[Fix]:
    fields = case.finding.details["fields"]
    names = ", ".join(f"`{name}`" for name in fields)
    if fields and None not in fields.values():
        yield case.fix("set-model-config", f"Set {names} to what the tensors have", fields=fields)
    elif fields and case.has_reference:
        yield case.fix("restore-config", f"Take {names} from the reference's config", keys=list(fields))


def _repair_config(case: Case) -> Iterator[Fix]:
    details = case.finding.details
    if details["keys"] == [TIED]:  # a rotated model is untied though its reference is not
        yield case.fix("set-model-config", "Untie the head from the embedding", fields={TIED: False})
    else:
        names = ", ".join(f"`{name}`" for name in details["fields"])
        yield case.fix("restore-config", f"Take {names} from the reference's config", keys=details["keys"])


def _repair_tokenizer(case: Case) -> Iterator[Fix]:
    if case.finding.severity != "error":  # the publisher may have meant it
        return
    if case.finding.details["fault"] == "stop-tokens":
        yield case.fix("restore-stop-tokens", "Take the stop tokens from the reference")
    else:
        yield case.fix("restore-tokenizer", "Take the tokenizer and chat template from the reference")


def _lower_kl(case: Case) -> Iterator[Fix]:
    if case.finding.details["input_scales"]:
        yield from _dynamic(case)
    elif case.finding.modules:
        yield from _requantize(case)


def _undo(action: str, title: str) -> Callable[[Case], Iterator[Fix]]:
    def suggest(case: Case) -> Iterator[Fix]:
        yield case.fix(action, title, matrices=case.finding.details["matrices"])
        yield from _requantize(case)

    return suggest


_SUGGESTIONS: dict[str, Callable[[Case], Iterable[Fix]]] = {
    "unquantized-in-fp8-module": _unlisted,
    "fp8-in-unquantized-module": _overlisted,
    "mixed-fused-module": _make_uniform,
    "shadowed-ignore-list": _relist,
    "missing-scale": _repair_scales,
    "scale-shape": _repair_scales,
    "bad-scale": _repair_scales,
    "missing-tensor": _restore,
    "misnamed-tensor": _rename,
    "float16-overflow": _widen,
    "norm-offset": _requantize,
    "tensor-not-loaded": _repair_names,
    "engine-refuses": _repair_names,
    "unloadable-file": lambda case: [case.fix("rewrite-files", "Write the files anew")],
    "size-mismatch": _repair_sizes,
    "config-mismatch": _repair_config,
    "tokenizer-mismatch": _repair_tokenizer,
    "kl-out-of-range": _lower_kl,
    "rotation-not-undone": _unrotate,
    "zero-weight": _requantize,
    "nan-weight": _requantize,
    "tiny-scale": lambda case: [case.fix("floor-scales", "Raise the tiny scales of {} to a safe floor")],
    "scale-gain": _requantize,
    "unexplained-error": _requantize,
    "scale-inverted": _undo("invert-scales", "Invert the scales of {}"),
    "scale-transposed": _undo("transpose-scales", "Turn the scale grids of {} back"),
    "global-scale-inverted": _undo("invert-global-scales", "Invert the global scales of {}"),
    "global-scale-mismatch": lambda case: [
        case.fix("share-global-scales", "Give {} their fused module's global scale")
    ],
    "nibbles-swapped": _undo("swap-nibbles", "Swap the two codes of each byte in {}"),
    "gate-up-swapped": _undo("swap-gate-up", "Swap gate and up back in {}"),
    "experts-permuted": _undo("reorder-experts", "Put {} back in their experts' places"),
    "activation-clipping": _dynamic,
    "kv-cache-clipping": _unquantize_cache,
}


def candidates(case: Case) -> Iterable[Fix]:
    suggest = _SUGGESTIONS.get(case.finding.code)
    return suggest(case) if suggest else ()
