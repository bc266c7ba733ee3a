"""`load_model` and the object that it gives. Heavy imports wait until it is called."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import natural_key
from workbench.errors import WorkbenchError
from workbench.inputs.prompts import PromptSource
from workbench.isolation import isolated
from workbench.options import RUNNING, SCORING, Options, declared, taking
from workbench.paths import user_path
from workbench.progress import Progress, silent
from workbench.views.result import Result, as_result

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.jobs.loaded.activations import Activations
    from workbench.jobs.loaded.loaded import Loaded
    from workbench.views.inspected import Inspected

_DEPLOYMENT = (*RUNNING, "tp")
_COMPARING = ("prompts", "tokens", "kernel", "max_kl", "baseline", *SCORING)


class Model:
    """A checkpoint as an engine would hold it. It reads only what is asked for, and never changes."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded

    @property
    def checkpoint(self) -> Checkpoint:
        """For commands, which take a model wherever they take a folder."""
        self._loaded.refresh()
        return self._loaded.checkpoint

    @property
    def command_defaults(self) -> dict[str, Any]:
        """What it was loaded with. A command that is given this model takes these, unless it is given others."""
        loaded, options = self._loaded, self._loaded.options
        own = loaded.original and loaded.reference and loaded.reference.checkpoint  # a BF16 model's, for its variants
        reference = loaded.family.reference or own
        given = {name: value for name in _DEPLOYMENT if (value := getattr(options, name)) != getattr(Options, name)}
        return given | ({"reference": reference} if reference else {})

    @cached_property
    def reference(self) -> Model:
        """The BF16 model. A model that is not quantized is its own."""
        if (reference := self._loaded.reference) is None:
            raise WorkbenchError(f"{self._loaded.checkpoint.name} was loaded with no `reference`.")
        return Model(reference)

    @isolated
    def names(self, pattern: str = "*") -> list[str]:
        """Of the weights. `*` stands for any text."""
        from workbench.jobs.loaded.names import matching

        return matching(self._loaded.names, pattern, self._loaded.checkpoint.name, inside=True)

    @isolated
    def weight(self, name: str, *, stored: bool = False) -> Tensor:
        """Dequantized, in float32 and [out, in], as the engine holds it; or as it is `stored`."""
        return self._loaded.weight(name, stored)

    @isolated
    def activations(
        self, prompts: PromptSource, *patterns: str, tokens: int | None = None, progress: Progress = silent
    ) -> Activations:
        """Each matching module's `input` and `output`, a row for each token, with its layer's routing.

        `prompts` is a list, a file, or None for the built-in ones. Only their first `tokens` are run.
        """
        return self._loaded.activations(prompts, patterns, tokens, progress)

    @isolated
    def inspect(
        self,
        name: str,
        prompts: PromptSource = None,
        *,
        tokens: int | None = None,
        input: bool = True,
        progress: Progress = silent,
    ) -> Inspected:
        """The Inspector for one module, as a widget. Its `weight` and `input` have the figures.

        `prompts` and `tokens` are those of `activations`. With `input=False` no layer is run.
        """
        from workbench.views.inspected import Inspected

        seen = self._loaded.inspect(name, prompts, tokens, input, progress)
        return Inspected(**vars(seen), _other=lambda other: self.inspect(other, prompts, tokens=tokens, input=input))

    @isolated
    def layer(self, index: int) -> Callable[..., Tensor]:
        """A function that runs this layer on your own hidden states, [tokens, width] or [batch, tokens, width]."""
        return self._loaded.layer(index)

    @isolated
    def keep_bf16(self, *patterns: str) -> Model:
        """A variant with these modules taken from the reference, unquantized."""
        return Model(self._loaded.keep_bf16(patterns))

    @isolated
    def requantize(self, pattern: str, scheme: str) -> Model:
        """A variant with these modules quantized from the reference, in one of `quantize`'s schemes."""
        return Model(self._loaded.requantize(pattern, scheme))

    @isolated
    def replace(self, name: str, tensor: Tensor) -> Model:
        """A variant with these values, shaped as `weight` gives them. They are quantized as the module is."""
        return Model(self._loaded.replace(name, tensor))

    @isolated
    @taking(declared(*_COMPARING))
    def compare(self, *, options: Options, progress: Progress = silent) -> Result:
        """As `workbench.compare` does. It starts at the first layer that no related model has run on these tokens."""
        own = replace(self._loaded.options, **{name: getattr(options, name) for name in _COMPARING})
        return as_result(self._loaded.compare(own, progress))

    @isolated
    def save(self, folder: str | os.PathLike[str], *, progress: Progress = silent) -> Result:
        """Writes it to a new folder, and audits that."""
        return as_result(self._loaded.save(user_path(folder), progress))

    def __getitem__(self, name: str) -> Tensor:
        return self.weight(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names())

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name.removesuffix(".weight") in self._loaded.every_name

    def __repr__(self) -> str:
        from workbench.views.model_tree import ModelTree

        return ModelTree(self._loaded).text()

    def _repr_html_(self) -> str:
        from workbench.views.model_tree import ModelTree

        return ModelTree(self._loaded).html()

    def _ipython_key_completions_(self) -> list[str]:
        return sorted(self._loaded.names, key=natural_key)


@isolated
@taking(declared(*_DEPLOYMENT))
def load_model(model: Any, reference: Any = None, *, options: Options) -> Model:
    """Opens a folder, a hub id or a transformers model, for its weights, its activations and what-ifs.

    `reference` is the BF16 original, in any of those forms. Only headers are read now.
    """
    from workbench.jobs.loaded.loaded import Loaded
    from workbench.views.completion import complete_names

    complete_names(_loaded_of)
    return Model(Loaded.open(model, reference, options))


def _loaded_of(value: object) -> Loaded | None:
    return value._loaded if type(value) is Model else None
