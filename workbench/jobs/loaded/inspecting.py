"""One module up close, with its input. `Model.inspect` and the dashboard's Inspector both show this."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from workbench.checkpoint.catalog import Key
from workbench.errors import WorkbenchError
from workbench.inputs.tokens import Tokens
from workbench.intent.weights import Weights
from workbench.jobs.compare_setup import naming
from workbench.jobs.loaded.activations import Recorder
from workbench.jobs.loaded.module_input import InputReader, Places
from workbench.jobs.loaded.names import name_of, unknown
from workbench.measure.channels import Channels
from workbench.measure.weights.inspection import Inspection, inspect_matrix
from workbench.measure.weights.pair import ModelPair
from workbench.progress import Progress
from workbench.runners.emulation.runner import Emulation
from workbench.runners.emulation.streaming import State
from workbench.runners.runner import run_layers

Known = Callable[[int], tuple[int, State | None]]  # the last layer up to this one whose input is at hand, and that


def nothing_known(layer: int) -> tuple[int, State | None]:
    return 0, None


@dataclass(frozen=True, repr=False)
class ModuleInspection:
    name: str
    weights: list[str]  # the names of all that it holds
    weight: Inspection | None = None  # where that is one
    input: Channels | None = None
    input_of: str = ""  # the name that `activations` has for the module that takes it
    notes: list[str] = field(default_factory=list)  # what is not shown, or not rounded, and why
    layers_to_run: int = 0  # where the input was left out, since so many layers would have had to run first

    def without_input(self, why: WorkbenchError) -> ModuleInspection:
        return replace(self, notes=[*self.notes, f"Its input is not shown. {why}"])


@dataclass(eq=False)
class Inspecting:
    """The modules of one model."""

    weights: Weights
    pair: ModelPair | None  # None where there is nothing to compare with
    recorder: Callable[[], Recorder]  # raises if the model cannot be run
    _entered: tuple[Tokens, int, State] | None = None  # the last layer, so that its other modules are quick

    def weight(self, name: str, names: Mapping[str, list[Key]], progress: Progress) -> ModuleInspection:
        """Runs nothing. `names` are those of the weights."""
        keys = names.get(name) or self._inside(name, names)
        seen = ModuleInspection(name, [name_of(self.weights.catalog, key) for key in keys])
        if len(keys) != 1:
            return seen
        if not self.weights.readable(key := keys[0]):
            return replace(seen, notes=["Its weight is in a format that is not supported."])
        pair = self.pair if self.pair and self.pair.comparable(key) else None
        notes = ["The reference has no weight that fits this one."] if self.pair and not pair else []
        if pair and (transforms := pair.equivalent.recognised([key])):
            notes.append(f"It is held against the reference changed as the model was: {'; '.join(transforms)}.")
        if len(self.weights.slots[key].shape) == 2 and self.weights.read(key, (0, 1)).is_rounded_again:
            notes.append("The engine rounds it a second time. `weight` gives that; the error here is from before it.")
        return replace(seen, weight=inspect_matrix(self.weights, key, pair, progress), notes=notes)

    def with_input(
        self,
        seen: ModuleInspection,
        keys: list[Key],
        tokens: Callable[[], Tokens],
        progress: Progress,
        known: Known = nothing_known,
        run_earlier: bool = True,
    ) -> ModuleInspection:
        """`keys` are those that its name stands for, if it is a weight's."""
        try:
            recorder = self.recorder()
        except WorkbenchError as error:
            return seen.without_input(error)
        name, place = Places(recorder).find(seen.name, keys)
        if isinstance(place, str):
            return replace(seen, input_of=name, notes=[*seen.notes, place])
        own, layer = tokens(), len(recorder.meta_model) if place.layer is None else place.layer
        with recorder.runtime.computing(), naming(self.weights.checkpoint):
            start, state = known(layer)
            if self._entered and self._entered[0].sequences == own.sequences and start <= self._entered[1] <= layer:
                _, start, state = self._entered
            if start < layer and not run_earlier:
                return replace(seen, input_of=name, layers_to_run=layer - start)
            runner = Emulation.start(self.weights, recorder.meta_model, own, recorder.runtime)
            runner.state = state or runner.state
            for _ in run_layers([runner], range(layer), progress, "Running", [self.weights.checkpoint], start):
                pass
            self._entered = own, layer, runner.state
            channels, notes = InputReader(recorder, runner).measure(place, progress)
        return replace(seen, input=channels, input_of=name, notes=[*seen.notes, *notes, *own.notes])

    def _inside(self, name: str, names: Mapping[str, list[Key]]) -> list[Key]:
        try:
            recorder = self.recorder()
        except WorkbenchError:  # a model that cannot be run still has weights
            if keys := [key for one in names if one.startswith(f"{name}.") for key in names[one]]:
                return list(dict.fromkeys(keys))
            raise unknown(name, names, self.weights.checkpoint.name) from None
        if name not in recorder.places:
            raise unknown(name, {**names, **recorder.places}, self.weights.checkpoint.name)
        return Places(recorder).keys(recorder.places[name])

    def forget(self) -> None:
        """For a model in memory, which may have changed."""
        self._entered = None
