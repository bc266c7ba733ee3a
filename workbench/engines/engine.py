"""All that the rest of the code may ask of an engine."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.tensors import Shape
from workbench.engines import tensor_parallel
from workbench.engines.deployment import Deployment
from workbench.engines.installs import Package
from workbench.engines.load_report import OBSERVED, PREDICTED, Advice, LoadReport, unknown_report
from workbench.engines.overrides import Overridden, overridden
from workbench.engines.process import CannotDrive
from workbench.errors import WorkbenchError
from workbench.intent import read_intent, with_settings
from workbench.progress import Progress, silent

if TYPE_CHECKING:
    from workbench.engines.held import HeldWeights
    from workbench.engines.loader import Loader
    from workbench.engines.moe_kernel import MoeKernel
    from workbench.engines.server import Server
    from workbench.engines.serving import Serving
    from workbench.engines.tracing.trace import LiveEngine, Request, Trace


_WHAT_IF = "What-if: `modules_to_not_convert` was hidden from the engine, as old releases never read it."


class Engine(ABC):
    """One engine in one deployment. Keep it for a whole job, since it may remember its answers."""

    package: ClassVar[Package]
    file_failures: ClassVar[Mapping[str, str]] = {  # by a `FileDefect`'s kind: how it fails on such a file
        "stale-index": "it trusts the index, and raises",
        "stray-weights": "with no index it loads every .safetensors file in the folder",
        "shard-layout": "the safetensors library refuses such a file",
        "encoding": "it reads only plain UTF-8",
    }
    has_rules: ClassVar[bool] = False
    is_parallel: ClassVar[bool] = True  # whether tensor and expert parallelism are followed
    merges_rope: ClassVar[bool] = False  # whether an override of the RoPE settings keeps those that it leaves out

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment

    @property
    def name(self) -> str:
        return self.package.name

    @property
    def title(self) -> str:
        return self.package.title

    def load(self, checkpoint: Checkpoint, progress: Progress = silent, first_layers: int = 0) -> LoadReport:
        """Reads the config and headers only. Raises WorkbenchError if the engine cannot be asked.

        With `first_layers` the checkpoint holds only those, and only kernels, refusals and misalignments count.
        """
        checkpoint, unsure = self.overridden(checkpoint)
        hidden = self.deployment.hide_modules_to_not_convert and read_intent(checkpoint).dialect != "none"
        shown = with_settings(checkpoint, {"modules_to_not_convert": None}) if hidden else checkpoint
        try:
            report = self._load(shown, progress, first_layers)
        except CannotDrive as error:
            report = unknown_report(checkpoint, error.version, OBSERVED, error.clause)
        notes = [*report.notes, _WHAT_IF] if hidden else [*report.notes]
        if overrides := self.deployment.overrides:
            notes.append(f"The config was read with the launch line's overrides: `{overrides}`.")
        unfollowed = (*self.deployment.unfollowed, *report.unfollowed, *(f"override of {key}" for key in unsure))
        unread = {**report.unread_lists, "modules_to_not_convert": ""} if hidden else report.unread_lists
        return replace(report, notes=tuple(notes), unfollowed=unfollowed, unread_lists=unread)

    def overridden(self, checkpoint: Checkpoint) -> Overridden:
        return overridden(checkpoint, self.deployment.overrides, self.merges_rope)

    @abstractmethod
    def _load(self, checkpoint: Checkpoint, progress: Progress, first_layers: int) -> LoadReport: ...

    @abstractmethod
    def loader(self, checkpoint: Checkpoint, report: LoadReport) -> Loader:
        """The matrices as the engine holds them after loading."""

    def predict(self, checkpoint: Checkpoint) -> LoadReport:
        """What the built-in rules say, at once."""
        return unknown_report(checkpoint, self.package.tested, PREDICTED)

    def knows_family(self, checkpoint: Checkpoint) -> bool:
        """Whether the built-in rules cover this architecture."""
        return False

    @staticmethod
    def read_launch(line: str) -> dict[str, Any] | None:
        """The `Deployment` fields that a launch line sets. None if it does not start this engine."""
        return None

    @staticmethod
    def launch_line(deployment: Deployment, model: str) -> str:
        """One that `read_launch` reads back. Empty for an engine that is no server."""
        return ""

    def other_deployments(self) -> Iterator[Deployment]:
        """Those that may serve what this one cannot, on the same card. The smallest change first."""
        return iter(())

    def read_server(self, server: Server) -> None:
        """Sets its `serving`, from what it states and from the launch line, and the `api` to ask it by."""
        return

    def safer_deployments(
        self, checkpoint: Checkpoint, report: LoadReport, serving: Serving, wrong: Collection[str]
    ) -> Iterator[Deployment]:
        """To try when a server gets these kinds of request wrong. Each turns off one more thing that is in use."""
        return iter(())

    @staticmethod
    def held_weights(live: Any) -> HeldWeights | None:
        """Digests of what a live engine holds. None if the object is not one of this engine's."""
        return None

    @classmethod
    def held_layers(cls, live: Any, layers: range) -> HeldWeights | None:
        """As `held_weights`, where other layers may be left out."""
        return cls.held_weights(live)

    @classmethod
    def held_layout(cls, live: Any) -> HeldWeights | None:
        """As `held_weights`, where only the slices and formats matter. The sketches may be empty."""
        return cls.held_weights(live)

    @staticmethod
    def awaitable(live: Any, work: Callable[[], Any]) -> Awaitable[Any] | None:
        """For work that asks this engine, where waiting for it would stop the event loop that it needs."""
        return None

    @staticmethod
    def knows_loader(checkpoint: Checkpoint) -> bool:
        """Whether its digests undo all that loading does to this model's tensors."""
        return False

    @staticmethod
    def live_engine(live: Any) -> LiveEngine | None:
        """A way to record its tensors. None if the object is not one of this engine's."""
        return None

    @classmethod
    def started(cls, line: str, checkpoint: Checkpoint, version: str | None) -> Callable[[Request], Trace]:
        """A way to start it as that line does, in eager mode, and record it. The line is checked at once."""
        raise WorkbenchError(f"`trace --launch` cannot start {cls.package.title}. Give what it wrote with --dump.")

    @staticmethod
    def read_dump(folder: Path, checkpoint: Checkpoint, line: str | None, progress: Progress) -> Trace | None:
        """None if the folder holds nothing that this engine's own dumper wrote. `line` is how it was started."""
        return None

    def weight_bytes(self, checkpoint: Checkpoint, report: LoadReport) -> int:
        """What one card holds, predicted from the headers."""
        return tensor_parallel.weight_bytes(checkpoint, report, self.deployment)

    def moe_kernel(self, device: str, required: bool) -> MoeKernel | None:
        """The engine's own fused-MoE kernel. Unless it is `required`, None where that cannot be run."""
        if required:
            raise WorkbenchError(f"--kernel: that kernel is not {self.title}'s. Leave it out, or use `--kernel torch`.")
        return None

    @staticmethod
    def ignore_entries(checkpoint: Checkpoint, modules: Iterable[Module], version: str) -> list[str]:
        """The entries that leave these modules unquantized, and with them the rest of any fused module."""
        entries = []
        for place in dict.fromkeys(module.place for module in modules):
            if place.role != "expert":
                entries += [module.name for module in checkpoint.groups[place.group]]
            elif read_intent(checkpoint).dialect == "compressed-tensors":  # which names each projection
                entries.append(rf"re:{re.escape(place.group)}\..*")
            else:
                entries.append(place.group)
        return list(dict.fromkeys(entries))

    @staticmethod
    def expert_layout(checkpoint: Checkpoint, version: str) -> str:
        """The layout of quantized experts that this version loads for this family."""
        stored = {place.pattern.rpartition(".")[2] for place in checkpoint.places if place.role == "expert"}
        return "w1" if "w1" in stored else "gate_proj"

    def finds_module(self, tensor_name: str, shape: Shape) -> bool:
        """Whether walking a trainer's tensor name through the engine's model, with no renaming, reaches a module."""
        raise WorkbenchError(f"What this sender does with {self.title} is not known.")

    def explain_rejection(self, checkpoint: Checkpoint, tensor_name: str) -> Advice | None:
        """Why the engine drops or refuses this tensor, where the cause is peculiar to the engine."""
        return None
