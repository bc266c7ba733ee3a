"""The checkpoint record. Edits make a new one that shares the untouched tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from workbench.checkpoint.modules import Module, find_modules
from workbench.checkpoint.names import Place
from workbench.checkpoint.tensors import LazyTensor

Json = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str  # the folder or hub id, for messages
    config: Json
    tensors: Mapping[str, LazyTensor] = field(repr=False)
    side_config: Json | None = None  # hf_quant_config.json
    folder: Path | None = None  # where the tokenizer and other files are
    absent: Mapping[str, str] = field(default_factory=dict, repr=False)  # indexed but not found: tensor to shard
    notes: tuple[str, ...] = ()

    @property
    def text_config(self) -> Json:
        nested = self.config.get("text_config")
        return nested if isinstance(nested, dict) else self.config

    @property
    def architecture(self) -> str:
        listed = self.config.get("architectures")
        return str(listed[0]) if isinstance(listed, list) and listed else ""

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", ""))

    def size(self, *keys: str) -> int:
        """The first of these sizes that the text model's config states, or 0."""
        values = (self.text_config.get(key) for key in keys)
        return next((value for value in values if type(value) is int and value > 0), 0)

    @cached_property
    def layer_count(self) -> int:
        return self.size("num_hidden_layers")

    @property
    def expert_count(self) -> int:
        return self.size("n_routed_experts", "num_local_experts", "num_experts")

    @cached_property
    def modules(self) -> dict[str, Module]:
        return find_modules(self.tensors, self.layer_count)

    @cached_property
    def outside_experts(self) -> list[str]:
        """The names of all tensors but the routed experts': a few thousand at most."""
        return [name for name in self.tensors if ".experts." not in name]

    @cached_property
    def places(self) -> dict[Place, list[Module]]:
        """Modules by place: one each, but for experts stored one by one."""
        places = defaultdict(list)
        for module in self.modules.values():
            places[module.place].append(module)
        return dict(places)

    @cached_property
    def groups(self) -> dict[str, list[Module]]:
        """Modules by the fused module that engines hold them in."""
        groups: dict[str, list[Module]] = defaultdict(list)
        for place, modules in self.places.items():
            groups[place.group] += modules
        return dict(groups)

    def with_tensors(self, changes: Mapping[str, LazyTensor | None]) -> Checkpoint:
        """A copy with these tensors set, or removed where the value is None."""
        tensors = {name: tensor for name, tensor in {**self.tensors, **changes}.items() if tensor is not None}
        return replace(self, tensors=tensors, absent={k: v for k, v in self.absent.items() if k not in changes})
