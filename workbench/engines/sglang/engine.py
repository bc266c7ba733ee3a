"""SGLang as an `Engine`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import Json
from workbench.engines.deployment import Deployment
from workbench.engines.engine import Engine
from workbench.engines.load_report import OBSERVED, LoadReport, unknown_report
from workbench.engines.observed import Observation, refused_whole
from workbench.engines.probe import Probe
from workbench.engines.server import Server
from workbench.engines.serving import Serving
from workbench.engines.sglang import PACKAGE, launch
from workbench.engines.sglang.dump_recipe import RECIPE
from workbench.engines.sglang.safer import safer_deployments
from workbench.engines.sglang.server import read_server
from workbench.errors import WorkbenchError
from workbench.intent import read_intent
from workbench.progress import Progress

if TYPE_CHECKING:
    from workbench.engines.held import HeldWeights
    from workbench.engines.loader import Loader
    from workbench.engines.tracing.trace import Request, Trace

_KERNELS = "SGLang's choice of kernels, and its step after loading", "the probe stops once the weights are loaded"


class _Probe(Probe):
    def _arguments(self, deployment: Deployment) -> Json:
        spread = deployment.tp if deployment.expert_parallel else 1
        return {"tp_size": deployment.tp, "ep_size": spread, "quantization": deployment.quantization or None}

    def _read(self, checkpoint: Checkpoint, deployment: Deployment, answer: Json) -> LoadReport:
        unknown = unknown_report(checkpoint, answer["version"], OBSERVED)
        if answer["refusal"]:
            return refused_whole(answer, unknown, PACKAGE.title)
        return Observation(checkpoint, answer, unknown, ("qkv_proj", "gate_up_proj")).report(deployment)


class Sglang(Engine):
    package = PACKAGE
    merges_rope = True

    read_launch = staticmethod(launch.read_launch)
    launch_line = staticmethod(launch.launch_line)

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self._probe = _Probe(PACKAGE, PACKAGE.python_for(deployment.version), deployment)

    def _load(self, checkpoint: Checkpoint, progress: Progress, first_layers: int) -> LoadReport:
        given, intent = self.deployment, read_intent(checkpoint)
        unfollowed = launch.unfollowed_backends(given) + ([f"--gpu {given.gpu.name}"] if given.gpu.amd else [])
        if given.quantization and intent.dialect == "none":
            unfollowed.append(f"--quantization {given.quantization}")
        report = self._probe.load(checkpoint, progress, first_layers)
        cache = launch.cache_of(given, checkpoint)
        return replace(report, unchecked=(_KERNELS,), unfollowed=tuple(unfollowed), kv_cache=cache)

    def loader(self, checkpoint: Checkpoint, report: LoadReport) -> Loader:
        from workbench.engines.sglang.loader import SglangLoader

        return SglangLoader(checkpoint, report, self.deployment)

    @staticmethod
    def held_weights(live: Any) -> HeldWeights | None:
        from workbench.engines.sglang.live import held_weights

        return held_weights(live)

    @classmethod
    def held_layout(cls, live: Any) -> None:
        from workbench.engines.sglang.live import held_layout

        held_layout(live)

    @staticmethod
    def knows_loader(checkpoint: Checkpoint) -> bool:
        return True  # a tensor that its loader changes has no digest

    @classmethod
    def started(cls, line: str, checkpoint: Checkpoint, version: str | None) -> Callable[[Request], Trace]:
        raise WorkbenchError(f"`trace` does not start SGLang, and reads what its own dumper writes. {RECIPE}")

    @staticmethod
    def read_dump(folder: Path, checkpoint: Checkpoint, line: str | None, progress: Progress) -> Trace | None:
        from workbench.engines.sglang.dump import read_dump

        return read_dump(folder, checkpoint, line, progress)

    def other_deployments(self) -> Iterator[Deployment]:
        return launch.other_deployments(self.deployment)

    def read_server(self, server: Server) -> None:
        read_server(server, self.deployment)

    def safer_deployments(
        self, checkpoint: Checkpoint, report: LoadReport, serving: Serving, wrong: Collection[str]
    ) -> Iterator[Deployment]:
        return safer_deployments(self.deployment, checkpoint, report, serving, wrong)
