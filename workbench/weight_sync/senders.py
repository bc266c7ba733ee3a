"""Weight-sync senders: what each does with a trainer's tensor."""

import re
from collections.abc import Callable
from typing import NamedTuple

from workbench.checkpoint.names import FUSED_EXPERT_NAMES, locate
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


def _by_list(leaves: str) -> Sender:
    """One that quantizes a fixed list of each layer's modules, whatever the engine holds or the config ignores."""
    listed = re.compile(rf"\.(?:self_attn\.(?:[qkvo]_proj|q_[ab]_proj|kv_b_proj|kv_a_proj_with_mqa)|{leaves})\.weight$")

    def send(tensor: TrainerTensor) -> str:
        place = locate(tensor.name.removesuffix(".weight"), 0)[0]
        in_mlp = place.role in ("expert", "shared_expert", "mlp") and len(tensor.shape) > 1
        return QUANTIZES if place.tower != "vision" and (in_mlp or listed.search(tensor.name)) else PASSES

    return Sender(send, emulated=True)


SENDERS = {
    "verl-0.9.0": _verl(lambda name: name.endswith("weight")),
    "verl-0.9.1": _verl(lambda name: name.rpartition(".")[2] in ("weight", *FUSED_EXPERT_NAMES)),
    "slime": _by_list(r"indexer\.(?:wq_b|wk)|linear_attn\.(?:in_proj_qkv|in_proj_z|out_proj)"),
    "prime-rl": _by_list(r"indexer\.wq_b"),
    "workbench": Sender(lambda tensor: QUANTIZES if tensor.held_quantized else PASSES),
}


def choose_sender(name: str) -> Sender:
    if name not in SENDERS:
        raise WorkbenchError(f"--sender {name!r} is not known. Choose from {', '.join(SENDERS)}.")
    return SENDERS[name]


def is_sound(how: str, held_quantized: bool) -> bool:
    return how == (QUANTIZES if held_quantized else PASSES)
