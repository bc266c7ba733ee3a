"""Our own sender: quantizes a trainer's tensors as the engine holds them."""

import math
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.names import common_name, locate
from workbench.engines.load_report import LoadReport
from workbench.errors import WorkbenchError
from workbench.fixes.rewriting import repack
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.weight_sync.update import NamedTensors, require_unpacked, require_whole


class StreamQuantizer:
    def __init__(self, served: Checkpoint, report: LoadReport) -> None:
        require_unpacked(served)
        if not any(report.held_format(module).quantized for module in served.modules.values()):
            raise WorkbenchError(
                f"An engine holds nothing of {served.name} quantized. Give the FP8 checkpoint that it was started "
                "from, not the trainer's. An engine that quantizes at load takes BF16 as it is."
            )
        self._weights, self._report = Weights.of(served), report

    def __call__(self, named_tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        waiting: dict[Module, dict[Key, Tensor]] = {}  # parts of a fused tensor that arrive one by one
        for name, tensor in named_tensors:
            matrices = self._matrices(name, require_whole(name, tensor).detach())
            if not matrices:
                yield name, tensor
            for key, matrix in matrices.items():
                module = self._weights.slots[key].module
                waiting.setdefault(module, {})[key] = matrix
                if len(waiting[module]) == len(self._weights.catalog.keys_of(module.name)):
                    yield from self._quantized(module, waiting.pop(module))
        if waiting:
            raise WorkbenchError(
                f"The stream ended with only part of `{next(iter(waiting)).name}`, which is sent whole."
            )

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
        if tensor.element_size() == 1:
            raise WorkbenchError(f"`{name}` is {tensor.dtype} already. Send the trainer's unquantized weights.")
        rows, columns = slots[first].shape
        whole = rows * len(parts), columns
        # A square fused tensor is read as transformers 5 holds it: [experts, outputs, inputs].
        if fused and tensor.shape[1:] == whole[::-1] != whole:
            tensor = tensor.mT
        needed = (served.expert_count or len(tensor), *whole) if fused else whole
        if tensor.shape != needed:
            raise WorkbenchError(
                f"`{name}` is {list(tensor.shape)}, but the engine holds {list(needed)}. Gather it whole."
            )
        if not place.projection:
            return {first: tensor}
        return {
            first._replace(part=part, expert=number): matrix
            for number, stacked in (enumerate(tensor) if fused else [(expert, tensor)])
            for part, matrix in zip(parts, stacked.chunk(len(parts)), strict=True)
        }

    def _quantized(self, module: Module, matrices: dict[Key, Tensor]) -> Iterator[tuple[str, Tensor]]:
        sources = {key: partial(Weight, matrix) for key, matrix in matrices.items()}
        for name, tensor in repack(self._weights, module, sources, quantize=True).items():
            yield name, tensor.read().contiguous()
        if module.input_scale:  # calibrated, so a trainer has none to send
            device = next(iter(matrices.values())).device
            yield module.input_scale, self._weights.checkpoint.tensors[module.input_scale].read().to(device)
