"""All that the rest of the code may ask of an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.names import Place
from workbench.checkpoint.tensors import Shape
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import Advice, LoadReport
from workbench.progress import Progress, silent

if TYPE_CHECKING:
    from workbench.engines.held import HeldWeights
    from workbench.engines.loaded_weights import LoadedWeights
    from workbench.engines.moe_kernel import MoeKernel


class Installed(NamedTuple):
    version: str
    python: Path


class Engine(ABC):
    """One engine in one deployment. Keep it for a whole job, since it may remember its answers."""

    name: ClassVar[str]  # in options and results
    title: ClassVar[str]  # in sentences
    rules_version: ClassVar[str]  # the release that the built-in rules describe
    file_failures: ClassVar[Mapping[str, str]]  # by a `FileDefect`'s kind: how it fails on such a file

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment

    @staticmethod
    @abstractmethod
    def install(version: str, progress: Progress = silent) -> Installed:
        """Installs a release in an environment of its own."""

    @staticmethod
    @abstractmethod
    def installed() -> list[Installed]:
        """The releases that can be asked, the default one first."""

    @staticmethod
    @abstractmethod
    def read_launch(line: str) -> dict[str, Any] | None:
        """The `Deployment` fields that a launch line sets. None if it does not start this engine."""

    @staticmethod
    @abstractmethod
    def launch_line(deployment: Deployment, model: str) -> str:
        """One that `read_launch` reads back."""

    @abstractmethod
    def other_deployments(self) -> Iterator[Deployment]:
        """Those that may serve what this one cannot, on the same card. The smallest change first."""

    @abstractmethod
    def next_launches(self, model: str, decoding: bool) -> list[str]:
        """Lines to try when a server is wrong and its checkpoint is not. Each turns one more thing off."""

    @staticmethod
    @abstractmethod
    def held_weights(live: Any) -> HeldWeights | None:
        """Digests of what a live engine holds. None if the object is not one of this engine's."""

    @abstractmethod
    def weight_bytes(self, checkpoint: Checkpoint, report: LoadReport) -> int:
        """What one card holds, predicted from the headers."""

    @abstractmethod
    def load(self, checkpoint: Checkpoint, progress: Progress = silent, first_layers: int = 0) -> LoadReport:
        """Reads the config and headers only. Raises WorkbenchError if the engine cannot be asked.

        With `first_layers` the checkpoint holds only those, and only kernels, refusals and misalignments count.
        """

    @abstractmethod
    def predict(self, checkpoint: Checkpoint) -> LoadReport:
        """What the built-in rules say, at once."""

    @abstractmethod
    def knows_family(self, checkpoint: Checkpoint) -> bool:
        """Whether the built-in rules cover this architecture."""

    @abstractmethod
    def weights(self, checkpoint: Checkpoint, report: LoadReport) -> LoadedWeights:
        """The matrices as the engine holds them after loading."""

    @abstractmethod
    def unloaded_scale(self, place: Place) -> float:
        """What a scale holds if loading never writes to it."""

    @abstractmethod
    def moe_kernel(self, device: str, required: bool) -> MoeKernel | None:
        """The engine's own fused-MoE kernel. Unless it is `required`, None where the engine is not installed."""

    @abstractmethod
    def ignore_entries(self, checkpoint: Checkpoint, modules: Iterable[Module], version: str) -> list[str]:
        """The entries that leave these modules unquantized, and with them the rest of any fused module."""

    @abstractmethod
    def expert_layout(self, checkpoint: Checkpoint, version: str) -> str:
        """The layout of quantized experts that this version loads for this family."""

    @abstractmethod
    def finds_module(self, tensor_name: str, shape: Shape) -> bool:
        """Whether walking a trainer's tensor name through the engine's model, with no renaming, reaches a module."""

    def explain_rejection(self, checkpoint: Checkpoint, tensor_name: str) -> Advice | None:
        """Why the engine drops or refuses this tensor, where the cause is peculiar to the engine."""
        return None
