"""What every runner answers, and the one loop over layers.

Tensors have a row for each token, in the order of `Tokens`. A layer's are named:

    layer.output                  the hidden state
    PART.input, PART.output       for each of `PARTS` that it has. A router's output is its logits
    topk_ids, topk_weights        the routing
    MODULE.input, MODULE.output   by the module's name within the layer, such as `self_attn.q_proj`
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Generic, TypeVar

from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import layer_of, prefetched
from workbench.inputs.tokens import Tokens
from workbench.progress import Progress
from workbench.runners.logits import Logits

LAYERS, LOGITS, TOP_LOGPROBS = "layers", "logits", "top_logprobs"
PARTS = ("attention", "router", "experts", "shared_expert", "mlp")
LAYER_OUTPUT, TOPK_IDS, TOPK_WEIGHTS = "layer.output", "topk_ids", "topk_weights"

Tensors = Mapping[str, Tensor]
Tick = Callable[[], None]  # reports that work goes on, and raises to cancel it
Step = TypeVar("Step", covariant=True)
Index = TypeVar("Index", bound=int | None)  # None stands for what is outside the layers


class Runner(Generic[Step]):
    gives: Collection[str]  # which of the three methods it answers
    tokens: Tokens

    def step(self, index: int, tick: Tick) -> Step:
        """Runs its next layer."""
        raise NotImplementedError(f"It gives only {self.gives}.")

    def logits(self) -> Logits:
        """Once it has run every layer."""
        raise NotImplementedError(f"It gives only {self.gives}.")

    def top_logprobs(self) -> Tensors:
        """`ids` and their `logprobs`, for a part of the vocabulary at each token."""
        raise NotImplementedError(f"It gives only {self.gives}.")


def run_layers(
    runners: Sequence[Runner[Step]],
    layers: Sequence[Index],
    progress: Progress,
    task: str,
    checkpoints: Sequence[Checkpoint] = (),
    start: int = 0,
) -> Iterator[tuple[Index, list[Step]]]:
    """Each layer, with each runner's tensors. Until the next, its `checkpoints` are at hand."""
    for done, index in enumerate(layers[start:], start):
        with prefetched(layer_of(index, *checkpoints), progress, f"Downloading layer {index}"):
            (tick := partial(progress, task, done, len(layers) + 1))()
            steps = [runner.step(index, tick) for runner in runners if index is not None]
            yield index, steps
            steps.clear()  # or the caller's variable would keep them through the next layer
    progress(task, len(layers), len(layers) + 1)


def run_through(
    runners: Sequence[Runner[Step]], count: int, progress: Progress, task: str, checkpoints: Sequence[Checkpoint] = ()
) -> None:
    """For a caller that wants only the logits."""
    for _ in run_layers(runners, range(count), progress, task, checkpoints):
        pass


class LazyTensors(Mapping[str, Tensor]):
    """Each is made when it is asked for."""

    def __init__(self, makers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._makers = makers

    def __getitem__(self, name: str) -> Tensor:
        return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


def rows_of(tensors: Tensors, tokens: Tensor | None) -> Tensors:
    """Of these tokens, or of all."""
    if tokens is None:
        return tensors
    return LazyTensors({name: partial(lambda name: tensors[name][tokens], name) for name in tensors})
