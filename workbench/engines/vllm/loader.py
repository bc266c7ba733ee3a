"""The arithmetic of the kernel that vLLM gives each matrix."""

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.engines.deployment import Deployment
from workbench.engines.fused_weights import FusedWeights
from workbench.engines.load_report import UNKNOWN_MODULE, LoadReport
from workbench.engines.vllm.kernels import KernelRules, arithmetic
from workbench.formats.scheme import Scheme


class VllmWeights(FusedWeights):
    def __init__(self, checkpoint: Checkpoint, report: LoadReport, deployment: Deployment) -> None:
        super().__init__(checkpoint, report, deployment)
        self._rules = KernelRules(checkpoint, self.intent.dialect, deployment)

    def _kernel_scheme(self, key: Key, scheme: Scheme) -> Scheme:
        """Where the kernel is not known, as for a module that was refused, the rules say which it would be."""
        if not scheme.format.quantized:
            return scheme
        slot, experts = self.slots[key], key.expert is not None
        built = self.report.built.get(slot.module.name, UNKNOWN_MODULE)
        kernel = (
            built.kernel or (self._rules.experts(scheme) if experts else self._rules.linear(scheme, *slot.shape)).name
        )
        return arithmetic(kernel, scheme, self.deployment, experts)
