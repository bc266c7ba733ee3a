"""What vLLM does to scales after loading, in `process_weights_after_loading`."""

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import UNKNOWN_MODULE, LoadReport
from workbench.engines.loaded_weights import LoadedWeights
from workbench.engines.vllm.kernels import KernelRules, arithmetic
from workbench.engines.vllm.rules import unloaded_scale
from workbench.formats.scales import as_multiplier, is_divisor, read_scale
from workbench.formats.scheme import Scheme


class VllmWeights(LoadedWeights):
    _unloaded_scale = staticmethod(unloaded_scale)

    def __init__(self, checkpoint: Checkpoint, report: LoadReport, deployment: Deployment) -> None:
        super().__init__(checkpoint, report, deployment)
        self._rules = KernelRules(checkpoint, self.intent.dialect, deployment)
        self._input_scales: dict[tuple[str, bool], Tensor] = {}

    def input_scale(self, key: Key) -> Tensor | None:
        """vLLM keeps one for a fused module, and for a layer's experts: the largest."""
        if self.kernel_scheme(key, self.scheme(key)).activations != "static":
            return None
        place = self.slots[key].module.place
        shared = place.group, place.projection == "down"
        if shared not in self._input_scales:
            members = [m for m in self.checkpoint.groups[place.group] if (m.place.projection == "down") == shared[1]]
            names = filter(None, (member.input_scale for member in members))
            scales = [as_multiplier(name, read_scale(self.checkpoint.tensors[name])).max() for name in names]
            self._input_scales[shared] = torch.stack(scales).max() if scales else torch.tensor(unloaded_scale(place))
        return self._input_scales[shared]

    def shared_scale(self, key: Key) -> Tensor | None:
        """Under per-tensor scales, the largest among a fused module's parts."""
        if self.scheme(key).granularity != "tensor" or key.part == "down":
            return None
        slots = [self.slots[part] for part in self.fused_with(key)]
        scales = [self._scaled(slot, torch.empty(0), None, self._fill(slot)).scale for slot in slots]
        return torch.stack([scale for scale in scales if scale is not None]).amax(0) if len(slots) > 1 else None

    def kept_global_scale(self, key: Key) -> Tensor | None:
        """An expert's is its gate's. A linear's is the largest as stored, be that a multiplier or a divisor."""
        slots = [self.slots[part] for part in self.fused_with(key)]
        scales = [scale for slot in slots if (scale := self.global_scale(slot)) is not None]
        if key.expert is not None or len(scales) < 2:
            return next(iter(scales), None)
        return (
            torch.stack(scales).min()
            if is_divisor(self.slots[key].module.global_scale or "")
            else torch.stack(scales).max()
        )

    def kernel_scheme(self, key: Key, scheme: Scheme) -> Scheme:
        """Where the kernel is not known, as for a module that was refused, the rules say which it would be."""
        if not scheme.format.quantized:
            return scheme
        slot, experts = self.slots[key], key.expert is not None
        built = self.report.built.get(slot.module.name, UNKNOWN_MODULE)
        kernel = (
            built.kernel or (self._rules.experts(scheme) if experts else self._rules.linear(scheme, *slot.shape)).name
        )
        return arithmetic(kernel, scheme, self.deployment, experts)
