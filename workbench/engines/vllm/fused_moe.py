"""vLLM's own fused-MoE kernel, run in the engine's Python."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from workbench.engines.process import ProbeError, process_for
from workbench.engines.vllm.choice import choose_python
from workbench.progress import silent

if TYPE_CHECKING:
    from torch import Tensor


class Kernel(Protocol):
    notes: list[str]

    def run(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor | None:
        """The experts' output for the tokens `x`, on the CPU; None if the emulation must answer instead."""


class VllmKernel:
    def __init__(self, python: Path, device: str, required: bool) -> None:
        self.notes: list[str] = []
        self.process = process_for(python, "kernel", device)
        self._where = "on a CPU, under Triton's interpreter" if device == "cpu" else f"on {device}"
        self._required, self._given_up = required, False

    def run(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor | None:
        from safetensors.torch import load, save

        if self._given_up:
            return None
        # Copied, since safetensors refuses tensors that share memory.
        inputs = save({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()})
        try:
            answer = self._ask({"inputs.safetensors": inputs, "options.json": json.dumps(options).encode()})
        except ProbeError as error:
            if self._required:
                raise
            self._given_up = True
            self.notes.append(f"{error} The emulation answered from there on.")
            return None
        if (note := f"The Triton fused-MoE kernel of vLLM {answer['version']} ran {self._where}.") not in self.notes:
            self.notes.append(note)
        return load(answer["output.safetensors"])["output"]

    def _ask(self, files: dict[str, bytes]) -> dict[str, Any]:
        try:
            return self.process.ask(files, silent)
        except BaseException:
            self.process.close()  # a running kernel cannot be cancelled, and a CUDA error spoils the context
            raise


def choose_kernel(kernel: str, engine: str, device: str) -> Kernel | None:
    """For the options `--kernel` and `--engine`; None means the emulation. Starts nothing yet."""
    if kernel == "torch" or (kernel == "auto" and not device.startswith("cuda")):
        return None
    required = kernel == "vllm"
    python = choose_python("vllm" if required and engine in ("auto", "rules") else engine)
    return VllmKernel(python, device, required) if python else None
