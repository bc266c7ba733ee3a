"""compressed-tensors, as llm-compressor writes it: groups of targets, and one ignore list."""

from dataclasses import replace

from workbench.checkpoint.modules import Module
from workbench.checkpoint.packing import Packing
from workbench.formats.fp4 import MXFP4, NVFP4
from workbench.formats.fp8 import FP8, MXFP8
from workbench.formats.int4 import GROUPED, REORDERED_GROUPS
from workbench.formats.int8 import W8A8, W8A16
from workbench.formats.scheme import Scheme, Storage, unchecked
from workbench.formats.unquantized import PLAIN
from workbench.intent.matching import NameList
from workbench.intent.record import Decision, Intent, Settings

_UNTARGETED = Decision(PLAIN, "no group in `config_groups` targets it")
_WITH_ZERO_POINTS = Storage(Packing.WORDS, "weight_packed", zero_point="weight_zero_point", shape="weight_shape")
_CLASSES = {"expert": "RoutedExperts", "embedding": "Embedding"}


def read(settings: Settings, config: Settings) -> Intent:
    groups = [(targets, Decision(scheme, f"`{key}`")) for key, targets, scheme in read_groups(settings)]
    # The library prefers a name to a pattern, and a pattern to a class.
    by_name = {entry: decision for targets, decision in groups for entry in targets.entries}
    by_class = by_name.get("Linear", _UNTARGETED)
    only_classes = set(by_name) <= {"Linear"}

    def target(module: Module) -> Decision:
        if only_classes:
            return by_class
        for name in _names_of(module):
            if found := [entry for targets, _ in groups for entry in targets.entries_for(name)]:
                return by_name[min(found, key=lambda entry: (entry.startswith("re:"), entry))]
        return by_name.get(_CLASSES.get(module.place.role, "Linear"), by_class)

    schemes = [decision.scheme for _, decision in groups]
    default = next((scheme for scheme in schemes if scheme.format.quantized), schemes[0] if schemes else PLAIN)
    lists = settings.ignore_lists("ignore", "ignored_layers", style="exact")
    singly, others = not only_classes, tuple(schemes)
    return Intent(
        "compressed-tensors", settings.values, default, target, lists, targets_single_experts=singly, others=others
    )


def _names_of(module: Module) -> list[str]:
    """Its own name, then the names under which configs written for an engine target it."""
    place = module.place
    if place.role == "expert" and place.projection:
        return [module.name, f"{place.group}.{module.expert or 0}.{place.projection.split('_')[0]}_proj"]
    return [module.name, place.group]


def read_groups(settings: Settings) -> list[tuple[str, NameList, Scheme]]:
    """Each group's key, targets and scheme."""
    sections = settings.section("config_groups")
    groups = {key: sections.section(key) for key in sections.values}
    return [(key, group.names("targets", "exact"), _scheme(group, settings)) for key, group in groups.items()]


def _scheme(group: Settings, settings: Settings) -> Scheme:
    weights = group.section("weights")
    if not weights.values:
        return PLAIN
    bits, size = weights.get("num_bits", int, 8), weights.get("group_size", int, 0)
    inputs, floats = group.section("input_activations"), weights.get("type", str, "int") == "float"
    name = f"{'FP' if floats else 'INT'}{bits}"
    if bits == 4:
        return _fp4(size, inputs) if floats else _int4(size, weights, inputs)
    if name == "INT8":
        return _int8(size, group, group.get("format", str) or settings.get("format", str, "dense"))
    if name != "FP8":
        return unchecked(name)

    strategy = weights.get("strategy", str) or ("group" if size > 0 else "channel" if size else "tensor")
    blocks = {"tensor": (0, 0), "channel": (1, 0), "group": (1, size) if size > 0 else None}
    block = weights.block("block_structure") if strategy == "block" else blocks.get(strategy)
    if block is None:
        raise weights.error("strategy", f"is {strategy!r}, which is unknown or lacks its block or group size")

    if not inputs.values:
        activations = "none"
    elif not inputs.get("dynamic", bool | str, False):
        activations = "static"
    else:
        activations = "group" if block[1] else "tensor" if inputs.get("strategy", str) == "tensor" else "token"
    if block == MXFP8.block and "uint8" in weights.get("scale_dtype", str, ""):
        return replace(MXFP8, activations=activations)
    return Scheme(FP8, block, activations)


def _fp4(size: int, inputs: Settings) -> Scheme:
    scheme = {16: NVFP4, 32: MXFP4}.get(size)
    if scheme is None or inputs.get("num_bits", int, 4) != 4:
        return unchecked(f"{scheme.name} with 8-bit inputs" if scheme else "FP4")
    return replace(scheme, activations="static" if scheme is NVFP4 else "group") if inputs.values else scheme


def _int4(size: int, weights: Settings, inputs: Settings) -> Scheme:
    if inputs.values:
        return unchecked("INT4 with quantized inputs")
    if weights.get("actorder", str | bool) in ("group", "dynamic", True):
        return unchecked(REORDERED_GROUPS)
    scheme = replace(GROUPED, block=(1, max(size, 0)))
    if weights.get("symmetric", bool, True):
        return scheme
    return replace(scheme, symmetric=False, storage=_WITH_ZERO_POINTS)


def _int8(size: int, group: Settings, layout: str) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    strategy = weights.get("strategy", str) or ("group" if size > 0 else "channel" if size else "tensor")
    grouped = strategy == "group" and size > 0 and not inputs.values
    dynamic = inputs.get("dynamic", bool | str, False)
    rounding = inputs.get("type", str, "int"), inputs.get("num_bits", int, 8), inputs.get("strategy", str, "tensor")
    layouts = ("int-quantized", "naive-quantized") if inputs.values else ("pack-quantized",)
    unsupported = {
        f"{strategy} scales": strategy != "channel" and not grouped,
        "zero points": not weights.get("symmetric", bool, True),
        "reordered groups": grouped and weights.get("actorder", str | bool) in ("group", "dynamic", True),
        "asymmetric inputs": not inputs.get("symmetric", bool, True),
        "inputs other than INT8 per token or static": rounding != ("int", 8, "token" if dynamic else "tensor"),
        "quantized outputs": group.section("output_activations").values,
        f"the {layout} layout": layout not in layouts,
    }
    if what := next(filter(unsupported.get, unsupported), None):
        return unchecked(f"INT8 with {what}")
    if inputs.values:
        return replace(W8A8, activations="token" if dynamic else "static")
    return replace(W8A16, block=(1, size if grouped else 0))
