"""Our own sender: quantizes a trainer's tensors as the engine holds them."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import DERIVED_SUFFIXES, Module
from workbench.checkpoint.names import abbreviate, common_name, locate
from workbench.checkpoint.tensors import torch_dtype
from workbench.engines.load_report import LoadReport
from workbench.errors import WorkbenchError
from workbench.fixes.rewriting import GlobalScales, repack
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.weight_sync.obstacles import require_known_format, require_no_declared_transform
from workbench.weight_sync.update import NamedTensors, require_whole


class StreamQuantizer:
    def __init__(self, served: Checkpoint, report: LoadReport) -> None:
        self._weights, self._report = Weights.of(served), report
        require_known_format(self._weights, list(served.modules.values()))
        require_no_declared_transform(served)
        if not any(report.held_format(module).quantized for module in served.modules.values()):
            raise WorkbenchError(
                f"An engine holds nothing of {served.name} quantized. Give the quantized checkpoint that it was "
                "started from, not the trainer's. An engine that quantizes at load takes BF16 as it is."
            )

    def __call__(self, named_tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        waiting: dict[tuple[Module, ...], dict[Key, Tensor]] = {}  # parts that arrive one by one
        for name, tensor in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
            matrices = self._matrices(name, require_whole(name, tensor).detach())
            if not matrices:
                yield name, tensor
            for key, matrix in matrices.items():
                parts = waiting.setdefault(modules := self._quantized_together(key), {})
                parts[key] = matrix
                if len(parts) == sum(len(self._weights.catalog.keys_of(module.name)) for module in modules):
                    yield from self._quantized(modules, waiting.pop(modules))
            for parts in waiting.values():  # a trainer may reuse its buffers
                parts |= {key: matrix.clone() for key, matrix in matrices.items() if key in parts}
        if waiting:
            names = [module.name for module in next(iter(waiting))]
            why = "which share a global scale" if names[1:] else "which is sent whole"
            raise WorkbenchError(f"The stream ended with only part of {abbreviate(names)}, {why}.")

    def _quantized_together(self, key: Key) -> tuple[Module, ...]:
        """Its module, and any others that share its global scale."""
        reader, own = self._weights.reader, self._weights.slots[key].module
        if not reader.quantized_scheme(own).has_global_scale:
            return (own,)
        fused = dict.fromkeys(reader.slots[part].module for part in reader.fused_with(key))
        return tuple(module for module in fused if self._report.held_format(module).quantized)

    def _matrices(self, name: str, tensor: Tensor) -> dict[Key, Tensor]:
        """The engine's quantized matrices within this tensor; none if it holds them unquantized."""
        served, slots = self._weights.checkpoint, self._weights.slots
        place, expert = locate(name.removesuffix(".weight"), served.layer_count)
        parts = place.projection.split("_")
        first = Key(place.layer, parts[0], expert or 0, place.tower)
        if not place.projection:
            first = Key(place.layer, common_name(locate(name, served.layer_count)[0].part), None, place.tower)
        if first not in slots:
            return {}
        fused = bool(place.projection) and expert is None
        if not self._report.held_format(slots[first].module).quantized:
            experts = (served.expert_count or len(tensor)) if fused else 1
            if tensor.numel() != (size := experts * len(parts) * math.prod(slots[first].shape)):
                raise WorkbenchError(
                    f"`{name}` has {tensor.numel():,} values, but the engine holds {size:,}. Gather it whole."
                )
            return {}
        if tensor.element_size() == 1 or not tensor.is_floating_point():
            raise WorkbenchError(f"`{name}` is {tensor.dtype} already. Send the trainer's unquantized weights.")
        rows, columns = slots[first].shape
        whole = rows * len(parts), columns
        # A square fused tensor is read as transformers 5 holds it: outputs first, but for the family that interleaves.
        interleaved = served.interleaves_gate_and_up
        if fused and tensor.shape[1:] == whole[::-1] and (interleaved or whole != whole[::-1]):
            tensor = tensor.mT
        needed = (served.expert_count or len(tensor), *whole) if fused else whole
        if tensor.shape != needed:
            raise WorkbenchError(
                f"`{name}` is {list(tensor.shape)}, but the engine holds {list(needed)}. Gather it whole."
            )
        if not place.projection:
            return {first: tensor}
        return {
            first._replace(part=part, expert=number): (
                stacked[half :: len(parts)] if interleaved else stacked.chunk(len(parts))[half]
            )
            for number, stacked in (enumerate(tensor) if fused else [(expert, tensor)])
            for half, part in enumerate(parts)
        }

    def _quantized(self, modules: tuple[Module, ...], matrices: dict[Key, Tensor]) -> Iterator[tuple[str, Tensor]]:
        # Four bits have no code for NaN, so a trainer that has diverged would send a valid update.
        if modules[0].packing and not all(matrix.isfinite().all() for matrix in matrices.values()):
            raise WorkbenchError(f"The trainer's `{modules[0].name}` holds NaN or infinity.")
        sources = {key: partial(Weight, matrix) for key, matrix in matrices.items()}
        scales, served = GlobalScales(self._weights, sources), self._weights.checkpoint.tensors
        device = next(iter(matrices.values())).device
        for module in modules:
            for name, made in repack(self._weights, module, sources, quantize=True, scales=scales).items():
                if not name.endswith(DERIVED_SUFFIXES):
                    yield name, made.read().contiguous()
                elif name in served:  # producers differ on these
                    yield name, made.read().to(device, torch_dtype(served[name].dtype))
            for name in _sent_as_served(self._weights, module):
                yield name, served[name].read().to(device)


def needs_values(served: Checkpoint) -> bool:
    """Otherwise its headers are enough."""
    weights = Weights.of(served)
    return any(_sent_as_served(weights, module) for module in served.modules.values())


def _sent_as_served(served: Weights, module: Module) -> list[str]:
    """The module's tensors that do not follow from its weight: a calibrated input scale, and any that are unused."""
    names = [module.input_scale]
    if module.packing and (storage := served.reader.quantized_scheme(module).storage):
        names += [None if storage.zero_point else module.zero_point, f"{module.name}.weight_g_idx"]
    return [name for name in names if name and name in served.checkpoint.tensors]
