"""vLLM as an `Engine`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import locate
from workbench.checkpoint.tensors import Shape
from workbench.engines.deployment import Deployment
from workbench.engines.engine import Engine
from workbench.engines.load_report import Advice, LoadReport
from workbench.engines.process import ProbeError
from workbench.engines.vllm import TITLE, engine_names, installs, launch, options, rules, tensor_parallel, transforms
from workbench.engines.vllm.choice import choose_python
from workbench.engines.vllm.families import VERSION, family_of
from workbench.engines.vllm.probe import Probe
from workbench.intent import read_intent, with_settings
from workbench.progress import Progress, silent

if TYPE_CHECKING:
    from workbench.engines.held import HeldWeights
    from workbench.engines.loaded_weights import LoadedWeights
    from workbench.engines.moe_kernel import MoeKernel

_WHAT_IF = "What-if: `modules_to_not_convert` was hidden from the engine, as vLLM before 0.10.1 never read it."
_FLOAT16 = "overflow under `--dtype float16`", "activations are emulated in BF16"
_AMD = "the real choice of kernels on an AMD card", "it is predicted from vLLM's source"


class Vllm(Engine):
    name = "vllm"
    title = TITLE
    rules_version = VERSION
    file_failures = {
        "stale-index": "it trusts the index, and raises FileNotFoundError",
        "stray-weights": "with no index it loads every .safetensors file in the folder",
        "shard-layout": "the safetensors library refuses such a file",
        "encoding": "it and transformers read only plain UTF-8",
    }

    install = staticmethod(installs.install_engine)
    installed = staticmethod(installs.list_engines)
    read_launch = staticmethod(launch.read_launch)
    launch_line = staticmethod(launch.launch_line)
    unloaded_scale = staticmethod(rules.unloaded_scale)
    ignore_entries = staticmethod(engine_names.ignore_entries)
    expert_layout = staticmethod(engine_names.expert_layout)

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self._python = choose_python(deployment.version)
        self._probe = Probe(self._python, deployment) if self._python else None

    def other_deployments(self) -> Iterator[Deployment]:
        return launch.other_deployments(self.deployment)

    def next_launches(self, model: str, decoding: bool) -> list[str]:
        return [launch.launch_line(safer, model) for safer in launch.safer_deployments(self.deployment, decoding)]

    @staticmethod
    def held_weights(live: Any) -> HeldWeights | None:
        from workbench.engines.vllm.live import held_weights

        return held_weights(live)

    def weight_bytes(self, checkpoint: Checkpoint, report: LoadReport) -> int:
        return tensor_parallel.weight_bytes(checkpoint, report, self.deployment)

    def load(self, checkpoint: Checkpoint, progress: Progress = silent, first_layers: int = 0) -> LoadReport:
        intent, deployment = read_intent(checkpoint), self.deployment
        hidden = deployment.hide_modules_to_not_convert and intent.dialect != "none"
        shown = with_settings(checkpoint, {"modules_to_not_convert": None}) if hidden else checkpoint
        report = transforms.with_rotations(shown, self._load(shown, progress, first_layers), deployment)
        notes = [*report.notes, *[_WHAT_IF] * hidden]
        unchecked = [*report.unchecked, *[_AMD] * deployment.gpu.amd]
        unchecked += [_FLOAT16] * (dict(deployment.flags).get("dtype") in ("half", "float16"))
        unfollowed = [*deployment.unfollowed]
        if not options.is_followed(intent, deployment):
            unfollowed.append(f"--quantization {deployment.quantization}")
        return replace(report, notes=tuple(notes), unchecked=tuple(unchecked), unfollowed=tuple(unfollowed))

    def _load(self, checkpoint: Checkpoint, progress: Progress, first_layers: int) -> LoadReport:
        if self._probe is None:
            return self.predict(checkpoint)
        try:
            return self._probe.load(checkpoint, progress, first_layers)
        except ProbeError as error:
            if self.deployment.version != "auto":
                raise
            report = self.predict(checkpoint)
            return replace(report, notes=(*report.notes, f"{error} The built-in rules answered instead."))

    def predict(self, checkpoint: Checkpoint) -> LoadReport:
        return rules.predict(checkpoint, self.deployment)

    def knows_family(self, checkpoint: Checkpoint) -> bool:
        return family_of(checkpoint) is not None

    def weights(self, checkpoint: Checkpoint, report: LoadReport) -> LoadedWeights:
        from workbench.engines.vllm.loader import VllmWeights

        return VllmWeights(checkpoint, report, self.deployment)

    def moe_kernel(self, device: str, required: bool) -> MoeKernel | None:
        from workbench.engines.vllm.fused_moe import TritonKernel

        python = self._python or (choose_python(None) if required else None)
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
            )
        return None
