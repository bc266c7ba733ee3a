"""From the names and layouts on disk to those of transformers' classes, by its own `conversion_mapping`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from workbench.checkpoint import transformers_private
from workbench.checkpoint.architecture import architecture_settings, build_empty, family_of
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import common_name
from workbench.errors import LibraryChanged

if TYPE_CHECKING:
    from torch import Tensor

_transforms = lru_cache(maxsize=16)(transformers_private.weight_transforms)


class Conversion:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        text_type = str(checkpoint.text_config.get("model_type"))
        self.failure: LibraryChanged | None = None  # with it, names stay as stored and no layer can be run
        try:
            types = checkpoint.architecture, checkpoint.model_type, text_type
            self._renamings, self._converters = ([], []) if checkpoint.stored_names else _transforms(*types)
        except LibraryChanged as error:
            self._renamings, self._converters, self.failure = [], [], error
        self._known: frozenset[str] | None = None

    def renamed(self, name: str) -> str:
        """A name that the model has already stays as it is, as in transformers' loader."""
        new = name
        for renaming in self._renamings:
            new = transformers_private.rename(renaming, new)[0]
        if common_name(new) == common_name(name):
            return new
        if self._known is None:
            settings = json.dumps(architecture_settings(self._checkpoint))
            self._known = _tensor_names(family_of(self._checkpoint) or "", settings)
        return name if common_name(name) in self._known and common_name(new) not in self._known else new

    def target_of(self, name: str) -> str | None:
        """The first tensor that a converter makes of this one, where it takes more than renaming."""
        return next((target for _, target, _ in self._matches(name)), None)

    def convert(self, tensors: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        """By `common_name`. Experts must come in order."""
        converted = {}
        started: dict[str, tuple[Any, list[tuple[str, str, Tensor]]]] = {}
        for name, tensor in tensors.items():
            if not (matches := self._matches(name)):
                converted[self.renamed(name)] = tensor
                continue
            converter, target, pattern = matches[0]
            started.setdefault(target, (converter, []))[1].append((name, pattern, tensor))
        for target, (converter, sources) in started.items():
            converted |= transformers_private.convert(converter, target, sources, model)
        return {common_name(name): made[0] if isinstance(made, list) else made for name, made in converted.items()}

    def _matches(self, name: str) -> list[tuple[Any, str, str]]:
        renamed = self.renamed(name)
        tried = ((converter, *transformers_private.rename(converter, renamed)) for converter in self._converters)
        return [(converter, target, pattern) for converter, target, pattern in tried if pattern is not None]


@lru_cache(maxsize=16)
def _tensor_names(family: str, settings: str) -> frozenset[str]:
    try:
        return frozenset(map(common_name, build_empty(family, json.loads(settings)).state_dict()))
    except Exception:  # transformers reports a bad config in many ways, and `MetaModel` passes that on
        return frozenset()
