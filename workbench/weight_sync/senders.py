"""Weight-sync senders: what each does with a trainer's tensor."""

from collections.abc import Callable
from typing import NamedTuple

from workbench.checkpoint.names import FUSED_EXPERT_NAMES
from workbench.checkpoint.tensors import Shape
from workbench.errors import WorkbenchError

# How a tensor is sent. Results hold these words, with the served format's name filled in.
QUANTIZES, UNSCALED, PASSES, NOTHING, CRASHES = "{} with scales", "{} with no scales", "BF16", "nothing", "crashes"


class TrainerTensor(NamedTuple):
    name: str
    shape: Shape
    held_quantized: bool  # by the engine
    found_by_name: bool  # see `Engine.finds_module`


class Sender(NamedTuple):
    send: Callable[[TrainerTensor], str]
    emulated: bool = False  # a rule that stands for another project's code


def _verl(is_candidate: Callable[[str], bool]) -> Sender:
    def send(tensor: TrainerTensor) -> str:
        if not (is_candidate(tensor.name) and tensor.held_quantized and tensor.found_by_name):
            return PASSES
        return QUANTIZES if len(tensor.shape) == 2 else CRASHES

    return Sender(send, emulated=True)


SENDERS = {
    "verl-0.9.0": _verl(lambda name: name.endswith("weight")),
    "verl-0.9.1": _verl(lambda name: name.rpartition(".")[2] in ("weight", *FUSED_EXPERT_NAMES)),
    "workbench": Sender(lambda tensor: QUANTIZES if tensor.held_quantized else PASSES),
}


def choose_sender(name: str) -> Sender:
    if name not in SENDERS:
        raise WorkbenchError(f"--sender {name!r} is not known. Choose from {', '.join(SENDERS)}.")
    return SENDERS[name]


def is_sound(how: str, held_quantized: bool) -> bool:
    return how == (QUANTIZES if held_quantized else PASSES)
