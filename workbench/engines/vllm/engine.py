"""vLLM as an `Engine`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import locate
from workbench.checkpoint.tensors import Shape
from workbench.engines.deployment import Deployment
from workbench.engines.engine import Engine
from workbench.engines.load_report import OBSERVED, Advice, LoadReport
from workbench.engines.server import Server
from workbench.engines.serving import Serving
from workbench.engines.vllm import PACKAGE, engine_names, launch, options, rules, transforms
from workbench.engines.vllm.families import family_of
from workbench.engines.vllm.kernel_names import unknown_kernels
from workbench.engines.vllm.probe import VllmProbe
from workbench.engines.vllm.safer import safer_deployments
from workbench.engines.vllm.server import read_server
from workbench.intent import read_intent
from workbench.progress import Progress

if TYPE_CHECKING:
    from workbench.engines.held import HeldWeights
    from workbench.engines.loader import Loader
    from workbench.engines.moe_kernel import MoeKernel
    from workbench.engines.tracing.trace import LiveEngine, Request, Trace

_FLOAT16 = "rounding under `--dtype float16`", "activations are emulated in BF16; `compare` checks their range"
_AMD = "the real choice of kernels on an AMD card", "it is predicted from vLLM's source"


class Vllm(Engine):
    package = PACKAGE
    has_rules = True

    read_launch = staticmethod(launch.read_launch)
    launch_line = staticmethod(launch.launch_line)
    ignore_entries = staticmethod(engine_names.ignore_entries)
    expert_layout = staticmethod(engine_names.expert_layout)

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        choice = deployment.version
        by_rules = choice == "rules" or (choice == "auto" and not PACKAGE.installed())
        self._python = None if by_rules else PACKAGE.python_for(None if choice == "auto" else choice)
        self._probe = VllmProbe(PACKAGE, self._python, deployment) if self._python else None

    def other_deployments(self) -> Iterator[Deployment]:
        return launch.other_deployments(self.deployment)

    def read_server(self, server: Server) -> None:
        read_server(server, self.deployment)

    def safer_deployments(
        self, checkpoint: Checkpoint, report: LoadReport, serving: Serving, wrong: Collection[str]
    ) -> Iterator[Deployment]:
        return safer_deployments(self.deployment, checkpoint, report, serving, wrong)

    @staticmethod
    def held_weights(live: Any) -> HeldWeights | None:
        from workbench.engines.vllm.live import held_weights

        return held_weights(live)

    @classmethod
    def held_layers(cls, live: Any, layers: range) -> HeldWeights | None:
        from workbench.engines.vllm.live import held_weights

        return held_weights(live, layers=layers)

    @classmethod
    def held_layout(cls, live: Any) -> HeldWeights | None:
        from workbench.engines.vllm.live import held_weights

        return held_weights(live, layout_only=True)

    @staticmethod
    def awaitable(live: Any, work: Callable[[], Any]) -> Awaitable[Any] | None:
        from workbench.engines.vllm.workers import awaitable

        return awaitable(live, work)

    @staticmethod
    def knows_loader(checkpoint: Checkpoint) -> bool:
        return family_of(checkpoint) is not None or checkpoint.architecture.startswith("Llama4")

    @staticmethod
    def live_engine(live: Any) -> LiveEngine | None:
        from workbench.engines.vllm.live import live_engine

        return live_engine(live)

    @classmethod
    def started(cls, line: str, checkpoint: Checkpoint, version: str | None) -> Callable[[Request], Trace]:
        from workbench.engines.vllm.starting import started

        return started(line, checkpoint, version)

    def _load(self, checkpoint: Checkpoint, progress: Progress, first_layers: int) -> LoadReport:
        deployment = self.deployment
        report = self._probe.load(checkpoint, progress, first_layers) if self._probe else self.predict(checkpoint)
        report = transforms.with_rotations(checkpoint, report, deployment)
        unchecked = [*report.unchecked, _AMD] if deployment.gpu.amd else [*report.unchecked]
        unchecked += [_FLOAT16] if deployment.flag("dtype") in ("half", "float16") else []
        if report.basis == OBSERVED and not deployment.gpu.amd and (kernels := unknown_kernels(report)):
            names = ", ".join(f"`{kernel}`" for kernel in kernels)
            why = f"vLLM {report.version} multiplies with {names}, whose arithmetic is not known"
            report = replace(report, unknown_arithmetic=why)
            unchecked.append(("how the kernels round", why))
        followed = options.is_followed(read_intent(checkpoint), deployment)
        unfollowed = [] if followed else [f"--quantization {deployment.quantization}"]
        unfollowed += options.unfollowed_choices(report, deployment)
        return replace(report, unchecked=tuple(unchecked), unfollowed=tuple(unfollowed))

    def predict(self, checkpoint: Checkpoint) -> LoadReport:
        return rules.predict(checkpoint, self.deployment)

    def knows_family(self, checkpoint: Checkpoint) -> bool:
        return family_of(checkpoint) is not None

    def loader(self, checkpoint: Checkpoint, report: LoadReport) -> Loader:
        from workbench.engines.vllm.loader import VllmLoader

        return VllmLoader(checkpoint, report, self.deployment)

    def moe_kernel(self, device: str, required: bool) -> MoeKernel | None:
        from workbench.engines.vllm.fused_moe import TritonKernel

        python = self._python or (PACKAGE.python_for(None) if required else None)
        return TritonKernel(python, device, required) if python else None

    def finds_module(self, tensor_name: str, shape: Shape) -> bool:
        # Its experts are always under `experts`, and its vision-language models have no `model.language_model`.
        return (len(shape) == 2 or ".experts." in tensor_name) and not tensor_name.startswith("model.language_model.")

    def explain_rejection(self, checkpoint: Checkpoint, tensor_name: str) -> Advice | None:
        config = checkpoint.text_config
        renamed = checkpoint.architecture.startswith("Qwen") and "num_experts" not in config
        if renamed and "num_local_experts" in config and locate(owner_of(tensor_name), 0)[0].role == "router":
            return Advice(
                "The config counts its experts in `num_local_experts`, as transformers 5 writes it, and a vLLM built "
                "on transformers 4 reads `num_experts`.",
                "add that key to config.json.",
                {"num_experts": config["num_local_experts"]},
            )
        return None
