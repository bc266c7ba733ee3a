"""The arithmetic of the kernel that vLLM gives each matrix."""

from functools import cached_property

from workbench.checkpoint.catalog import Key
from workbench.engines.loader import FusedLoader
from workbench.engines.vllm.kernels import KernelRules, arithmetic
from workbench.formats.scheme import Scheme

_NEVER_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")


class VllmLoader(FusedLoader):
    @cached_property
    def _rules(self) -> KernelRules:
        return KernelRules(self.checkpoint, self.intent.dialect, self.deployment)

    def _auto_dtype(self, stated: str) -> str:
        return "bfloat16" if self.checkpoint.model_type in _NEVER_FLOAT16 else super()._auto_dtype(stated)

    @property
    def residual_divisor(self) -> float:
        scales = self.checkpoint.architecture.startswith("Deepseek") and self.checkpoint.size("kv_lora_rank")
        return (self.checkpoint.text_config.get("routed_scaling_factor") or 1) if scales else 1

    def _kernel_scheme(self, key: Key, scheme: Scheme) -> Scheme:
        """Where the kernel is not known, as for a module that was refused, the rules say which it would be."""
        if not scheme.format.quantized:
            return scheme
        kernel, shape, experts = self._built(key).kernel, self.slots[key].shape, key.expert is not None
        if not kernel:
            kernel = (self._rules.experts(scheme) if experts else self._rules.linear(scheme, *shape)).name
        return arithmetic(kernel, scheme, self.deployment, experts)
