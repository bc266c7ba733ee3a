"""A BF16 model quantized, as a lazy checkpoint that the engine loads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.packing import Packing
from workbench.engines.engine import Engine
from workbench.errors import WorkbenchError
from workbench.fixes.config_edits import with_true_ignore_list
from workbench.fixes.layout import relayout
from workbench.fixes.rewriting import rewrite
from workbench.formats import SCHEMES, format_of
from workbench.formats.weight import Weight
from workbench.intent import read_intent
from workbench.intent.matching import NameList
from workbench.intent.weights import Weights
from workbench.intent.writing import for_family, with_scheme

_QUANTIZED_ROLES = ("expert", "attention", "shared_expert", "mlp")
_GATES = ("in_proj_a", "in_proj_b", "in_proj_ba", "weights_proj")  # a few rows that steer much, like a router


def quantized(
    source: Checkpoint,
    engine: Engine,
    version: str,
    scheme: str = "block",
    ignore: Sequence[str] = (),
    pow2_scales: bool = False,
    on_read: Callable[[Weight], None] = lambda matrix: None,
) -> Checkpoint:
    """`on_read` is shown each of the source's matrices as it is read to be quantized."""
    if scheme not in SCHEMES:
        raise WorkbenchError(f"--scheme {scheme!r} is not known. Choose from {', '.join(SCHEMES)}.")
    if pow2_scales and scheme != "block":
        raise WorkbenchError("--pow2-scales is for --scheme block: only block scales are rounded again by a kernel.")
    if read_intent(source).dialect != "none" or any(not format_of(module).plain for module in source.modules.values()):
        raise WorkbenchError(f"{source.name} is quantized already. Give the BF16 model, or use `fix`.")
    if source.absent:
        raise WorkbenchError(f"{source.name} is incomplete: {min(source.absent.values())} or part of it is missing.")
    unwanted = _unwanted(ignore)
    # A tensor's own name, and its name once experts are laid out for the engine, both count.
    chosen = for_family(replace(SCHEMES[scheme], power_of_two=True) if pow2_scales else SCHEMES[scheme], source)
    # In a family that the rules do not know, names are kept, but producers always pack experts one by one.
    packs_singly = chosen.storage and chosen.storage.packing is not Packing.BLOCKS
    fused = {module.place.group for module in source.modules.values() if module.fused_experts and packs_singly}
    laid_out = relayout(source, engine.expert_layout(source, version), None if engine.knows_family(source) else fused)
    every = [*source.modules.values(), *laid_out.modules.values()]
    if dead := unwanted.unused(name for module in every for name in (module.name, module.place.group)):
        raise WorkbenchError(f"--ignore {dead[0]!r} matches no module of {source.name}.")

    declared = with_scheme(laid_out, chosen)
    report = engine.predict(declared)
    refused = {name for found in report.misalignments if found.refused for name in found.modules}
    left_out = {module.place.group for module in every if unwanted.match(module) or module.name in refused}
    left_out |= {m.place.group for m in declared.modules.values() if report.built[m.name].format.plain}
    weights = Weights.of(declared)
    for slot in weights.slots.values() if chosen.storage else ():  # kernels take whole groups only
        whole = len(slot.shape) == 2 and slot.shape[1] % chosen.block[1] == 0
        if not whole or weights.intent.decide(slot.module).scheme.format.plain:
            left_out.add(slot.module.place.group)
    keys = [
        key
        for key, slot in weights.slots.items()
        if len(slot.shape) == 2 and worth_quantizing(slot.module) and slot.module.place.group not in left_out
        if slot.module.name in declared.modules
    ]
    if not keys:
        raise WorkbenchError(f"{source.name} has no attention, MLP or expert weights left to quantize.")

    def read(key: Key) -> Weight:
        on_read(matrix := weights.stored(key))
        return matrix

    rewritten = rewrite(weights, {key: partial(read, key) for key in keys}, quantize=True)
    return with_true_ignore_list(rewritten, [(type(engine), version)])


def ignored_with(source: Checkpoint, made: Checkpoint, ignore: Sequence[str]) -> list[str]:
    """The modules that no pattern matches, left in BF16 because they are fused with one that is matched."""
    unwanted, rest = _unwanted(ignore), {}
    for checkpoint in (source, made) if ignore else ():  # experts may be matched by their names in either
        for group, modules in checkpoint.groups.items():
            others = [module.name for module in modules if not unwanted.match(module)]
            if len(others) < len(modules) and worth_quantizing(modules[0]):
                rest[group] = others
    return [name for names in rest.values() for name in names]


def _unwanted(ignore: Sequence[str]) -> NameList:
    return NameList("--ignore", tuple(ignore), origin="The command")


def worth_quantizing(module: Module) -> bool:
    place = module.place
    return place.role in _QUANTIZED_ROLES and place.tower != "vision" and not module.name.endswith(_GATES)
