"""SGLang: its real model classes and loader in a probe."""

from workbench.engines.installs import Package

_KERNELS = r"sgl-|sglang-kernel|cuda-|nvidia-(cutlass|mathdx)|nvshmem|flash|humming|quack|tilelang|tml-|torch.memory"
PACKAGE = Package("sglang", "SGLang", "1.0.1", left_out=_KERNELS)
