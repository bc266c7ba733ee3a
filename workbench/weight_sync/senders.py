"""Weight-sync senders: what each does with a trainer's tensor that the engine holds in FP8."""

from collections.abc import Callable

from workbench.checkpoint.tensors import Shape
from workbench.errors import WorkbenchError

QUANTIZES, PASSES, CRASHES = "FP8 with scales", "BF16", "crashes"

# From a tensor's name, its shape, and whether the engine holds it in FP8, to one of the three above.
Sender = Callable[[str, Shape, bool], str]


def _verl(is_candidate: Callable[[str], bool]) -> Sender:
    def send(name: str, shape: Shape, held_in_fp8: bool) -> str:
        # It finds the engine's module by walking the name as it is. Experts must be named `experts`, and vLLM's
        # vision-language models have no `model.language_model`.
        found = (len(shape) == 2 or ".experts." in name) and not name.startswith("model.language_model.")
        if not (is_candidate(name) and held_in_fp8 and found):
            return PASSES
        return QUANTIZES if len(shape) == 2 else CRASHES

    return send


SENDERS: dict[str, Sender] = {
    "verl-0.9.0": _verl(lambda name: name.endswith("weight")),
    "verl-0.9.1": _verl(lambda name: name.rpartition(".")[2] in ("weight", "gate_up_proj", "down_proj")),
    "workbench": lambda name, shape, held_in_fp8: QUANTIZES if held_in_fp8 else PASSES,
}


def choose_sender(name: str) -> Sender:
    if name not in SENDERS:
        raise WorkbenchError(f"--sender {name!r} is not known. Choose from {', '.join(SENDERS)}.")
    return SENDERS[name]
