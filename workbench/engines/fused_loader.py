"""What an engine that fuses modules does to their scales, in `process_weights_after_loading`."""

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import LoadReport, unloaded_scale
from workbench.engines.loader import Loader
from workbench.formats.scales import as_multiplier, is_divisor, read_scale


class FusedLoader(Loader):
    def __init__(self, checkpoint: Checkpoint, report: LoadReport, deployment: Deployment) -> None:
        super().__init__(checkpoint, report, deployment)
        self._input_scales: dict[tuple[str, bool], Tensor] = {}

    def input_scale(self, key: Key) -> Tensor | None:
        """One is kept for a fused module, and for a layer's experts: the largest."""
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
        slots = [self.slots[part] for part in self.reader.fused_with(key)]
        scales = [self.reader.scaled(slot, torch.empty(0), None, self._fill(slot)).scale for slot in slots]
        return torch.stack([scale for scale in scales if scale is not None]).amax(0) if len(slots) > 1 else None

    def kept_global_scale(self, key: Key) -> Tensor | None:
        """An expert's is its gate's. A linear's is the largest as stored, be that a multiplier or a divisor."""
        slots = [self.slots[part] for part in self.reader.fused_with(key)]
        scales = [scale for slot in slots if (scale := self.reader.global_scale(slot)) is not None]
        if key.expert is not None or len(scales) < 2:
            return next(iter(scales), None)
        return (
            torch.stack(scales).min()
            if is_divisor(self.slots[key].module.global_scale or "")
            else torch.stack(scales).max()
        )
