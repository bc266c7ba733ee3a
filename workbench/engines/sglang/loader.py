"""SGLang's kernels are not observed, so inputs are rounded wherever the card can multiply in that format."""

from dataclasses import replace

from workbench.checkpoint.catalog import Key
from workbench.engines.loader import FusedLoader
from workbench.formats.scheme import Scheme


class SglangLoader(FusedLoader):
    def _auto_dtype(self, stated: str) -> str:
        narrowed = "bfloat16" if self.checkpoint.model_type.startswith("gemma") else "float16"
        return stated if stated in ("float16", "bfloat16") else narrowed

    def _kernel_scheme(self, key: Key, scheme: Scheme) -> Scheme:
        if scheme.block == (128, 128) and key.expert is None and self.deployment.gpu.capability[0] == 10:
            return replace(scheme, power_of_two=True, requantized=True)  # for DeepGEMM, its first choice there
        least = scheme.format.least_capability
        return scheme if self.deployment.gpu.capability >= least else replace(scheme, activations="none")
