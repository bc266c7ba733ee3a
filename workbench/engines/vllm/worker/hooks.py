"""Runs in each worker of a live engine: hooks on vLLM's modules, from `start` to `stop`."""

from __future__ import annotations

import json
import platform
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.engines.worker.exchange import summary
from workbench.engines.worker.module_tensors import token_axis
from workbench.engines.worker.recorder import (
    KEY,
    LAYER_INPUT,
    NORM_OUTPUT,
    POSITIONAL_KEY,
    QUERY,
    TOPK_IDS,
    TOPK_WEIGHTS,
    Recorder,
    first_tensor,
    is_norm,
    named_once,
)

from .kernel_choice import kernel_of

_ATTRIBUTE = "fp8_workbench_recorder"


def start(worker: Any, folder: str, layers: list[int], layer_count: int, fused: dict[str, list[str]]) -> str:
    """Gives the reason if it cannot. `fused` has the parts of each fused module."""
    stop(worker)  # after an interrupted run
    ranks = worker.parallel_config.tensor_parallel_size
    recorder = _Hooks(Path(folder), worker.rank % ranks, layers)
    recorder.parts, recorder.ranks = fused, ranks
    vars(worker)[_ATTRIBUTE] = recorder
    try:
        recorder.attach(worker.get_model(), layer_count)
    except Exception as error:  # raised here, it would end a worker in another process
        return summary(error)
    return ""


def stop(worker: Any) -> str:
    """Gives what this rank saw, as JSON."""
    recorder = vars(worker).pop(_ATTRIBUTE, None)
    if recorder is None:
        return "{}"
    recorder.detach()
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.cuda.is_initialized():
        versions |= {"cuda": str(torch.version.cuda or torch.version.hip), "gpu": torch.cuda.get_device_name()}
    names = "rank", "ranks", "positions", "failure", "kernels", "experts", "kv_cache"
    facts = {name: getattr(recorder, name) for name in names}
    return json.dumps(facts | {"fused": sorted(recorder.fused), "versions": versions})


def _is(module: nn.Module, *classes: str) -> bool:
    """By name, since these classes move between releases."""
    return any(kind.__name__ in classes for kind in type(module).__mro__)


class _Hooks(Recorder):
    def __init__(self, folder: Path, rank: int, layers: list[int]) -> None:
        super().__init__(folder, rank, layers)
        self.parts: dict[str, list[str]] = {}
        self.ranks = 1
        self.kernels: dict[str, str] = {}
        self.experts: list[int] = []  # this rank's, under expert parallelism
        self.fused: set[str] = set()
        self.kv_cache = "auto"  # a checkpoint may ask for one that the engine's config does not show
        self._has_residual = False
        self._float16_divisor = 1.0

    def attach(self, model: Any, layer_count: int) -> None:
        super().attach(model, layer_count)
        self.after_method(model, "compute_logits", self._logits)
        for module in model.modules():
            # To stay within float16, it keeps the residual stream divided by this from the first attention on.
            if _is(module, "DeepseekV2DecoderLayer") and not _is(module.self_attn, "DeepseekAttention"):
                self._float16_divisor = module.routed_scaling_factor

    def hook_layer(self, layer: nn.Module, whole: bool) -> None:
        for name, module in named_once(layer):
            if is_norm(module):
                self.after(module, partial(self._norm, name if whole else ""))
                if whole:
                    self.keep_input(name, module)
            elif not whole:
                continue
            elif _is(module, "LinearBase", "Linear"):
                self._hook_linear(name, module)
            elif _is(module, "Attention", "MLAAttention"):
                self.kernels[name] = type(getattr(module, "impl", module)).__name__
                self.kv_cache = str(module.kv_cache_dtype) if self.kv_cache == "auto" else self.kv_cache
                self.before(module, partial(self._attention, name.partition(".")[0], module))
            elif _is(module, "MoERunner", "FusedMoE") and name.endswith("experts"):
                self._hook_experts(name, module, layer.get_submodule(name.rpartition(".")[0]))
            elif getattr(module, "expert_gate", None) is not None:
                self._hook_gated(name, module)
            elif ("." not in name or "shared" in name) and not hasattr(module, "experts") and any(module.children()):
                self.keep_output(name, module)

    def positions_of(self, arguments: list[Any]) -> list[int]:
        positions = next(one for one in arguments if isinstance(one, Tensor) and not one.is_floating_point())
        return positions.reshape(-1, positions.shape[-1])[0].tolist()  # M-RoPE has three rows, alike for text

    def rows(self, name: str, tensor: Tensor) -> Tensor | None:
        count = len(self.positions[-1])
        if tensor.ndim > 2 and len(tensor) == 1 < count:  # its transformers back end runs a batch of one sequence
            tensor = tensor.movedim(token_axis(tensor, count), 0)
        return tensor.reshape(count, -1) if tensor.ndim and len(tensor) and len(tensor) % count == 0 else None

    def begin_layer(self, arguments: list[Any]) -> None:
        """Most layers are given the residual apart, and their first norm adds it."""
        hidden, *others = (one for one in arguments if isinstance(one, Tensor) and one.is_floating_point())
        residual = next((one for one in others if one.shape == hidden.shape), None)
        self._has_residual = residual is not None
        if residual is None:
            self.keep(LAYER_INPUT, hidden)
        elif self.ranks == 1:  # with several, `hidden` may still be a partial sum
            self.keep(LAYER_INPUT, self._undivided(hidden + residual))

    def keep_final_norm(self, output: Any) -> None:
        self.keep(NORM_OUTPUT, first_tensor(output))
        if isinstance(output, tuple):
            self.keep(LAYER_INPUT, self._undivided(output[1]), again=True)

    def _undivided(self, tensor: Tensor) -> Tensor:
        is_divided = tensor.dtype == torch.float16 and self._float16_divisor != 1
        return tensor.float() * self._float16_divisor if is_divided else tensor

    def _norm(self, name: str, arguments: list[Any], output: Any) -> None:
        if isinstance(output, tuple) and self._has_residual:
            self._has_residual = False
            self.keep(LAYER_INPUT, self._undivided(output[1]), again=True)
        if name:
            self.keep(f"{name}.output", first_tensor(output))
            if isinstance(output, tuple):
                self.keep(f"{name}.input", self._undivided(output[1]), again=True)

    def _hook_linear(self, name: str, module: Any) -> None:
        parent, _, leaf = name.rpartition(".")
        widths = list(getattr(module, "output_partition_sizes", ()))
        names = [f"{parent}.{part}" for part in self.parts.get(leaf, ())]
        if len(names) != len(widths) or not names:
            names, widths = [name], []
            if self.ranks > 1 and len(getattr(module, "output_partition_sizes", ())) > 1:
                return  # each rank has a slice of each of several parts
        for part in names:
            self.keep_input(part, module)
            self.kernels[part] = kernel_of(module)

        def keep(arguments: list[Any], output: Any) -> None:
            product = first_tensor(output)
            if product is not None:
                for part, columns in zip(names, product.split(widths, -1) if widths else [product]):  # noqa: B905
                    self.keep(f"{part}.output", columns)

        self.after(module, keep)

    def _hook_gated(self, name: str, module: Any) -> None:
        """Qwen's shared expert applies its gate itself, where transformers' block does."""
        gates: list[Any] = []
        self.after(module.expert_gate, lambda _, output: gates.append(first_tensor(output).float().sigmoid()))  # type: ignore[union-attr]

        def keep(arguments: list[Any], output: Tensor) -> None:
            if gates and output.dtype != torch.float16:  # which would have lost the smallest values
                self.keep(f"{name}.output", output.float() / gates[-1].clamp(min=1e-30))
            gates.clear()

        self.after(module, keep)

    def _attention(self, owner: str, module: Any, arguments: list[Any]) -> None:
        query, key, third = arguments[:3]
        self.keep(QUERY, query)
        if _is(module, "MLAAttention") or getattr(module, "use_mla", False):
            self.keep(POSITIONAL_KEY, third)
            self.fused.add(f"{owner}.kv_b_proj.output")
            for end in ("input", "output"):  # prefill calls it, also on cached tokens, and decoding does not
                self.tensors[f"{owner}.kv_b_proj.{end}"] = None
        else:
            self.keep(KEY, key)

    def _hook_experts(self, name: str, runner: Any, block: nn.Module) -> None:
        """The runner also adds the shared expert and sums over the ranks, so its output is the block's."""
        routed, router = getattr(runner, "routed_experts", runner), getattr(runner, "router", None)
        self.kernels[name] = kernel_of(routed)
        if (held := getattr(routed, "expert_map", None)) is not None:
            self.experts = (held >= 0).nonzero().flatten().tolist()
        self.keep_input(name, runner)
        self.fused.add(f"{name}.output")
        output = f"{name.rpartition('.')[0]}.output"
        self.after(block, lambda _, made: self.keep(output, self._undivided(first_tensor(made))))  # type: ignore[arg-type]
        # A monolithic kernel routes by itself, and the load balancer's ids are not the checkpoint's.
        if router is None or getattr(routed.quant_method, "is_monolithic", False) or getattr(router, "eplb_state", 0):
            self.fused.add(TOPK_IDS)
            return

        def keep(routing: tuple[Tensor, Tensor]) -> None:
            self.keep(TOPK_WEIGHTS, routing[0].float() * getattr(runner, "routed_scaling_factor", 1.0))
            self.keep(TOPK_IDS, routing[1].long())

        self.after_method(router, "select_experts", keep)

    def _logits(self, logits: Tensor | None) -> None:
        """The runner should have given the head each request's last row, so they are kept as those rows'."""
        positions = self.positions[-1]
        ends = [row for row, at in enumerate(positions) if positions[row + 1 : row + 2] != [at + 1]]
        if logits is not None and len(logits) in (len(ends), len(positions)):
            self.keep_logits(logits if len(logits) == len(ends) else logits[ends], ends)
