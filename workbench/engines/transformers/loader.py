"""transformers keeps every module's own scales."""

from dataclasses import replace

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.engines.loader import Loader
from workbench.formats.scales import as_multiplier, read_scale
from workbench.formats.scheme import Scheme


class TransformersLoader(Loader):
    def input_scale(self, key: Key) -> Tensor | None:
        name = self.slots[key].module.input_scale
        if name is None or self.kernel_scheme(key, self.scheme(key)).activations != "static":
            return None
        return as_multiplier(name, read_scale(self.checkpoint.tensors[name])).max()

    def _kernel_scheme(self, key: Key, scheme: Scheme) -> Scheme:
        """Experts share one rounding of their inputs in the emulation, so a static scale of each is left out."""
        static_experts = key.expert is not None and scheme.activations == "static"
        return replace(scheme, activations="tensor") if static_experts else scheme
