"""vLLM's own Triton fused-MoE kernel, run in the engine's Python."""

import json
from pathlib import Path

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.names import PROJECTIONS
from workbench.engines.moe_kernel import ExpertWeights
from workbench.engines.process import ProbeError, process_for
from workbench.engines.vllm import PACKAGE
from workbench.intent.weights import Weights
from workbench.progress import silent

_WEIGHT_DTYPE = "F8_E4M3"  # the worker calls it with `use_fp8_w8a8`
# The activation schemes that it takes with each granularity of weight scales.
_INPUT_SCALES = {"block": ("group",), "channel": ("token",), "tensor": ("tensor", "static")}


class TritonKernel:
    title = PACKAGE.title

    def __init__(self, python: Path, device: str, required: bool) -> None:
        self.notes: list[str] = []
        self.process = process_for(PACKAGE, python, "kernel", device)
        self._where = "on a CPU, under Triton's interpreter" if device == "cpu" else f"on {device}"
        self._required, self._given_up = required, False

    def supports(self, weights: Weights, layer: int, expert_count: int) -> bool:
        if obstacle := _obstacle(weights, layer, expert_count):
            self._note(f"vLLM's fused-MoE kernel was not run on experts {obstacle}: those are emulated.")
        return not obstacle and not self._given_up

    def run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: ExpertWeights) -> Tensor | None:
        scheme = experts.gate.scheme
        options = {
            "block_shape": scheme.block if scheme.granularity == "block" else None,
            "per_channel_quant": scheme.granularity == "channel",
        }
        tensors = {"x": x, "topk_ids": topk_ids.int(), "topk_weights": topk_weights.float(), **_arguments(experts)}
        try:
            answer = self.process.ask({"options.json": json.dumps(options).encode()}, silent, tensors)
        except BaseException as error:
            self.process.close()  # a running kernel cannot be cancelled, and a CUDA error spoils the context
            if self._required or not isinstance(error, ProbeError):
                raise
            self._given_up = True
            self._note(f"{error} The emulation answered from there on.")
            return None
        self._note(f"The Triton fused-MoE kernel of vLLM {answer['version']} ran {self._where}.")
        return answer["received"]["output"]

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _obstacle(weights: Weights, layer: int, count: int) -> str:
    first = Key(layer, "gate", 0)
    scheme, shape = weights.scheme(first), weights.slots[first].shape
    if _WEIGHT_DTYPE not in scheme.format.dtypes:
        return f"in {scheme.format_name}"
    if any(weights.scheme(Key(layer, part, expert)) != scheme for part in PROJECTIONS for expert in range(count)):
        return "that differ in scheme within a layer"
    if scheme.granularity == "block" and any(size % side for size in shape for side in scheme.block):
        return "that are not whole blocks"
    run = weights.read(first).scheme
    if run.activations not in _INPUT_SCALES[run.granularity] or run.power_of_two or run.activation_limit:
        return "whose inputs are rounded in a way that it does not offer"
    return ""


def _arguments(experts: ExpertWeights) -> dict[str, Tensor]:
    """Named as `fused_experts_impl` takes them."""
    gate, up, down = experts.gate.served(), experts.up.served(), experts.down
    assert gate.scale is not None and up.scale is not None and down.scale is not None
    scales = {"w1_scale": torch.cat([gate.scale, up.scale], 1), "w2_scale": down.scale}
    if gate.scheme.granularity == "tensor":
        scales = {name: scale[:, 0, 0] for name, scale in scales.items()}
    inputs = {"a1_scale": gate.input_scale, "a2_scale": down.input_scale}
    static = {name: scale.reshape(1) for name, scale in inputs.items() if scale is not None}
    return {"w1": torch.cat([gate.data, up.data], 1), "w2": down.data, **scales, **static}
