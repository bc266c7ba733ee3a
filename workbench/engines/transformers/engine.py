"""transformers as an `Engine`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import Json
from workbench.engines.deployment import Deployment
from workbench.engines.engine import Engine
from workbench.engines.load_report import OBSERVED, LoadReport, unknown_report
from workbench.engines.observed import refused_whole
from workbench.engines.probe import Probe
from workbench.engines.transformers import PACKAGE
from workbench.engines.transformers.observed import Observation
from workbench.progress import Progress

if TYPE_CHECKING:
    from workbench.engines.loader import Loader
    from workbench.engines.tracing.trace import LiveEngine

_FORWARD = "what transformers does at the first forward pass", "the probe stops once `from_pretrained` returns"


class _Probe(Probe):
    def _read(self, checkpoint: Checkpoint, deployment: Deployment, answer: Json) -> LoadReport:
        if answer["refusal"]:
            return refused_whole(answer, unknown_report(checkpoint, answer["version"], OBSERVED), PACKAGE.title)
        return Observation(checkpoint, answer).report()


class Transformers(Engine):
    package = PACKAGE
    file_failures = {kind: how for kind, how in Engine.file_failures.items() if kind in ("shard-layout", "encoding")}
    is_parallel = False

    def __init__(self, deployment: Deployment) -> None:
        """It loads the model whole, whatever a server's options say."""
        names = ("gpu", "gpu_source", "overrides", "hide_modules_to_not_convert")
        kept = {name: getattr(deployment, name) for name in names}
        super().__init__(Deployment(deployment.engine, deployment.version, **kept))
        self._probe = _Probe(PACKAGE, PACKAGE.python_for(deployment.version), self.deployment)

    def _load(self, checkpoint: Checkpoint, progress: Progress, first_layers: int) -> LoadReport:
        return replace(self._probe.load(checkpoint, progress, first_layers), unchecked=(_FORWARD,))

    @staticmethod
    def knows_loader(checkpoint: Checkpoint) -> bool:
        return True  # our own names and layouts are transformers'

    @staticmethod
    def live_engine(live: Any) -> LiveEngine | None:
        from workbench.engines.transformers.live import live_engine

        return live_engine(live)

    def loader(self, checkpoint: Checkpoint, report: LoadReport) -> Loader:
        from workbench.engines.transformers.loader import TransformersLoader

        return TransformersLoader(checkpoint, report, self.deployment)
