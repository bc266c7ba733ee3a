"""From the names and layouts on disk to those of transformers' classes, by its own `conversion_mapping`."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.architecture import architecture_settings, build_empty, family_of
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import common_name

if TYPE_CHECKING:
    from torch import Tensor


class Conversion:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        text_type = str(checkpoint.text_config.get("model_type"))
        self._renamings, self._converters = _transforms(checkpoint.architecture, checkpoint.model_type, text_type)
        self._known: frozenset[str] | None = None

    def renamed(self, name: str) -> str:
        """A name that the model has already stays as it is, as in transformers' loader."""
        new = name
        for renaming in self._renamings:
            new = renaming.rename_source_key(new)[0]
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
        converted, started = {}, {}
        for name, tensor in tensors.items():
            if not (matches := self._matches(name)):
                converted[self.renamed(name)] = tensor
                continue
            converter, target, pattern = matches[0]
            if target not in started:
                started[target] = copy.deepcopy(converter)
            started[target].add_tensor(target, name, pattern, lambda tensor=tensor: tensor)
        for target, converter in started.items():
            converted |= converter.convert(target, model=model, config=model.config)
        return {common_name(name): made[0] if isinstance(made, list) else made for name, made in converted.items()}

    def _matches(self, name: str) -> list[tuple[Any, str, str]]:
        renamed = self.renamed(name)
        tried = ((converter, *converter.rename_source_key(renamed)) for converter in self._converters)
        return [match for match in tried if match[2] is not None]


@lru_cache(maxsize=16)
def _transforms(class_name: str, model_type: str, text_type: str) -> tuple[list[Any], list[Any]]:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping as mapping_for
    from transformers.core_model_loading import WeightConverter

    every = mapping_for(class_name) or mapping_for(model_type) or []
    every += (mapping_for(text_type) or []) if text_type != model_type else []
    converters = [transform for transform in every if isinstance(transform, WeightConverter)]
    return [transform for transform in every if transform not in converters], converters


@lru_cache(maxsize=16)
def _tensor_names(family: str, settings: str) -> frozenset[str]:
    try:
        return frozenset(map(common_name, build_empty(family, json.loads(settings)).state_dict()))
    except Exception:  # transformers reports a bad config in many ways, and `MetaModel` passes that on
        return frozenset()
