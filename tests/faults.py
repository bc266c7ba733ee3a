"""Faults planted in the demo model's block FP8 form: name, the code expected, the modules at fault, and the edit."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.models import tensors_of
from workbench.resources import DEMO_MODEL

LAYER = "model.layers.1"
ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(3)]
Q, K, V, OUT = (f"{LAYER}.self_attn.{name}_proj" for name in "qkvo")
W, S = ".weight", ".weight_scale_inv"


def expert(number, projection):
    return f"{LAYER}.mlp.experts.{number}.{projection}_proj"


class Fault(NamedTuple):
    code: str
    modules: list[str] | None  # None where the engines differ in what they name
    plant: Callable
    needs_reference: bool = False


FAULTS = {}


def fault(code, modules, needs_reference=False):
    def register(plant):
        FAULTS[plant.__name__] = Fault(code, modules, plant, needs_reference)
        return plant

    return register


def to_bf16(tensors, *modules):
    original = tensors_of(DEMO_MODEL)
    for module in modules:
        tensors[module + W] = original[module + W].clone()
        del tensors[module + S]


def swap(tensors, first, second):
    for leaf in (W, S):
        tensors[first + leaf], tensors[second + leaf] = tensors[second + leaf], tensors[first + leaf]


def make_static(tensors, config, input_scale=0.5):
    """Per-tensor weights with static activations, which the block scheme does not allow."""
    del config["weight_block_size"]
    config["activation_scheme"] = "static"
    original = tensors_of(DEMO_MODEL)
    for module in [name.removesuffix(S) for name in tensors if name.endswith(S)]:
        weight = original[module + W].float()
        scale = weight.abs().max() / 448
        tensors[module + W] = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{module}.weight_scale"], tensors[f"{module}.input_scale"] = scale, torch.tensor(input_scale)
        del tensors[module + S]


@fault("unquantized-in-fp8-module", ROUTERS)
def routers_unlisted(tensors, config):
    config["modules_to_not_convert"] = ["lm_head"]


@fault("unquantized-in-fp8-module", ROUTERS)
def list_hidden(tensors, config):
    config["ignored_layers"] = ["lm_head"]


@fault("unquantized-in-fp8-module", ROUTERS)
def routers_by_pattern(tensors, config):
    config["modules_to_not_convert"] = ["lm_head", "re:.*mlp.gate$"]


@fault("unquantized-in-fp8-module", [f"{LAYER}.mlp.experts.gate_up_proj", f"{LAYER}.mlp.experts.down_proj"])
def fused_experts_left_in_bf16(tensors, config):
    to_bf16(tensors, *(expert(e, part) for e in range(8) for part in ("gate", "up", "down")))
    gate, up, down = (torch.stack([tensors.pop(expert(e, p) + W) for e in range(8)]) for p in ("gate", "up", "down"))
    tensors[f"{LAYER}.mlp.experts.gate_up_proj"] = torch.cat([gate, up], 1)
    tensors[f"{LAYER}.mlp.experts.down_proj"] = down


@fault("fp8-in-unquantized-module", [OUT])
def list_catches_too_much(tensors, config):
    config["modules_to_not_convert"].append(OUT)


@fault("fp8-in-unquantized-module", None)
def config_lost(tensors, config):
    config.clear()


@fault("mixed-fused-module", [K])
def k_alone_in_bf16(tensors, config):
    to_bf16(tensors, K)


@fault("mixed-fused-module", [Q])
def q_alone_listed(tensors, config):
    config["modules_to_not_convert"].append(Q)


@fault("mixed-fused-module", [expert(5, "down")])
def one_expert_in_bf16(tensors, config):
    to_bf16(tensors, expert(5, "down"))


@fault("missing-scale", [expert(6, "up")], needs_reference=True)
def scale_lost(tensors, config):
    del tensors[expert(6, "up") + S]


@fault("missing-scale", [OUT])
def scale_in_another_dialect(tensors, config):
    tensors[f"{OUT}.weight_scale"] = tensors.pop(OUT + S)


@fault("scale-shape", [expert(2, "down")])
def oblong_grid_turned(tensors, config):
    tensors[expert(2, "down") + S] = tensors[expert(2, "down") + S].T


@fault("scale-shape", None)
def block_size_misdeclared(tensors, config):
    config["weight_block_size"] = [64, 64]


@fault("scale-shape", [OUT], needs_reference=True)
def grid_cut(tensors, config):
    tensors[OUT + S] = tensors[OUT + S][:1]


@fault("missing-tensor", [expert(3, "gate")], needs_reference=True)
def expert_lost(tensors, config):
    del tensors[expert(3, "gate") + W], tensors[expert(3, "gate") + S]


@fault("missing-tensor", [f"{LAYER}.input_layernorm"], needs_reference=True)
def norm_lost(tensors, config):
    del tensors[f"{LAYER}.input_layernorm.weight"]


@fault("tensor-not-loaded|engine-refuses", None)
def experts_named_as_mixtrals(tensors, config):
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")] = tensors.pop(name)


@fault("tensor-not-loaded|engine-refuses", None)
def wrapper_prefix(tensors, config):
    for name in list(tensors):
        tensors[f"_orig_mod.{name}"] = tensors.pop(name)


@fault("engine-refuses", [])
def activation_scheme_unstated(tensors, config):
    del config["activation_scheme"]


@fault("bad-scale", [expert(1, "gate")], needs_reference=True)
def nan_scale(tensors, config):
    tensors[expert(1, "gate") + S][0, 1] = torch.nan


@fault("bad-scale", [V], needs_reference=True)
def zero_scale(tensors, config):
    tensors[V + S][0, 0] = 0


@fault("nan-weight", [expert(7, "down")], needs_reference=True)
def nan_byte(tensors, config):
    tensors[expert(7, "down") + W].view(torch.uint8)[200, 3] = 0x7F


@fault("scale-gain", [expert(4, "down")], needs_reference=True)
def scales_doubled(tensors, config):
    tensors[expert(4, "down") + S] *= 2


@fault("scale-gain", [OUT], needs_reference=True)
def scales_rounded_up_to_powers_of_two(tensors, config):
    tensors[OUT + S] = tensors[OUT + S].log2().ceil().exp2()


@fault("scale-inverted", [Q, expert(0, "up")], needs_reference=True)
def scales_inverted(tensors, config):
    for module in (Q, expert(0, "up")):
        tensors[module + S] = 1 / tensors[module + S]


@fault("scale-transposed", [Q], needs_reference=True)
def square_grid_turned(tensors, config):
    tensors[Q + W][:128, 128:] = (tensors[Q + W][:128, 128:].float() / 2).to(torch.float8_e4m3fn)
    tensors[Q + S][0, 1] *= 2  # the same values on an uneven grid, so that turning it matters
    tensors[Q + S] = tensors[Q + S].T


@fault("gate-up-swapped", [expert(2, "gate"), expert(2, "up")], needs_reference=True)
def gate_and_up_swapped(tensors, config):
    swap(tensors, expert(2, "gate"), expert(2, "up"))


@fault("experts-permuted", [expert(e, part) for e in (1, 4, 6) for part in ("gate", "up", "down")], True)
def three_experts_rotated(tensors, config):
    for part in ("gate", "up", "down"):
        swap(tensors, expert(1, part), expert(4, part))
        swap(tensors, expert(1, part), expert(6, part))


@fault("activation-clipping", [OUT])
def input_scale_too_small(tensors, config):
    make_static(tensors, config)
    tensors[f"{OUT}.input_scale"] = torch.tensor(1e-4)


@fault("unexplained-error", [expert(3, "up")], needs_reference=True)
def rows_shuffled(tensors, config):
    codes = tensors[expert(3, "up") + W].view(torch.uint8)
    codes[:32] = codes[:32].flip(0)


@fault("unexplained-error", ["model.norm"], needs_reference=True)
def final_norm_scrambled(tensors, config):
    tensors["model.norm.weight"][::2] *= -1
