"""BF16 to FP8, as a lazy checkpoint that vLLM loads."""

from collections.abc import Sequence
from functools import partial

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.engines.vllm.engine_names import expert_layout
from workbench.engines.vllm.families import VERSION, family_of
from workbench.engines.vllm.rules import Rules
from workbench.errors import WorkbenchError
from workbench.fixes.config_edits import SCHEMES, with_scheme, with_true_ignore_list
from workbench.fixes.layout import relayout
from workbench.fixes.packing import rewrite
from workbench.intent import read_intent
from workbench.intent.matching import NameList
from workbench.intent.weights import Weights

_QUANTIZED_ROLES = ("expert", "attention", "shared_expert", "mlp")
_GATES = ("in_proj_a", "in_proj_b", "in_proj_ba", "weights_proj")  # a few rows that steer much, like a router


def quantized(
    source: Checkpoint, scheme: str = "block", ignore: Sequence[str] = (), version: str = VERSION
) -> Checkpoint:
    if scheme not in SCHEMES:
        raise WorkbenchError(f"--scheme {scheme!r} is not known. Choose from {', '.join(SCHEMES)}.")
    if read_intent(source).dialect != "none" or any(module.kind != "plain" for module in source.modules.values()):
        raise WorkbenchError(f"{source.name} is quantized already. Give the BF16 model, or use `fix`.")
    if source.absent:
        raise WorkbenchError(f"{source.name} is incomplete: {min(source.absent.values())} or part of it is missing.")
    unwanted = NameList("--ignore", tuple(ignore), origin="The command")
    # A tensor's own name, and its name once experts are laid out for the engine, both count.
    laid_out = relayout(source, expert_layout(source, version)) if family_of(source) else source
    every = [*source.modules.values(), *laid_out.modules.values()]
    if dead := unwanted.unused(name for module in every for name in (module.name, module.place.group)):
        raise WorkbenchError(f"--ignore {dead[0]!r} matches no module of {source.name}.")

    declared = with_scheme(laid_out, SCHEMES[scheme])
    report = Rules().load(declared)
    refused = {name for slicing in report.slicing if slicing.refused for name in slicing.modules}
    left_out = {module.place.group for module in every if unwanted.match(module) or module.name in refused}
    left_out |= {m.place.group for m in declared.modules.values() if report.built[m.name].kind == "plain"}
    weights = Weights(declared)
    keys = [
        key
        for key, slot in weights.slots.items()
        if len(slot.shape) == 2 and _worth_quantizing(slot.module) and slot.module.place.group not in left_out
        if slot.module.name in declared.modules
    ]
    if not keys:
        raise WorkbenchError(f"{source.name} has no attention, MLP or expert weights left to quantize.")
    return with_true_ignore_list(rewrite(weights, {key: partial(weights.stored, key) for key in keys}, "fp8"), version)


def _worth_quantizing(module: Module) -> bool:
    place = module.place
    return place.role in _QUANTIZED_ROLES and place.tower != "vision" and not module.name.endswith(_GATES)
