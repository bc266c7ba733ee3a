"""SGLang's kernels are not observed, so inputs are rounded wherever the card can multiply in that format."""

from dataclasses import replace

from workbench.checkpoint.catalog import Key
from workbench.engines.fused_weights import FusedWeights
from workbench.formats.scheme import Scheme


class SglangWeights(FusedWeights):
    def _kernel_scheme(self, key: Key, scheme: Scheme) -> Scheme:
        least = (10, 0) if scheme.storage else (8, 9)
        return scheme if self.deployment.gpu.capability >= least else replace(scheme, activations="none")
