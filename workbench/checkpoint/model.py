"""The checkpoint record. Edits make a new one that shares the untouched tensors."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from workbench.checkpoint.modules import Module, are_stored_alike, find_modules
from workbench.checkpoint.names import Place, locate
from workbench.checkpoint.packing import declared_widths
from workbench.checkpoint.parsing import Json, parse_config, read_limited
from workbench.checkpoint.tensors import LazyTensor, Traffic, total_bytes
from workbench.errors import WorkbenchError

EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_ZERO_CENTRED = re.compile(r"gemma(?!3n|4)|qwen3_next|qwen3_5|qwen4|minimax_m3|muse_|nemotron$|step3p")


class FileDefect(NamedTuple):
    """Something about a file that we read past, and an engine may not."""

    kind: str  # stale-index, stray-weights, shard-layout, encoding or other-format
    file: str
    detail: str  # a clause


def stamp_of(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str  # the folder or hub id, for messages
    config: Json
    tensors: Mapping[str, LazyTensor] = field(repr=False)
    side_config: Json | None = None  # hf_quant_config.json
    folder: Path | None = None  # where the tokenizer and other files are
    absent: Mapping[str, str] = field(default_factory=dict, repr=False)  # indexed but not found: tensor to shard
    notes: tuple[str, ...] = ()
    defects: tuple[FileDefect, ...] = ()
    files: Mapping[str, bytes | None] = field(
        default_factory=dict, repr=False
    )  # in place of the folder's; None removes
    commit: str = ""  # on the hub
    traffic: Traffic = field(default_factory=Traffic, repr=False)
    shards: tuple[str, ...] = field(default=(), repr=False)  # the files that it was read from
    # All that its repository on the hub holds. Calling one downloads it into `folder`.
    hub_files: Mapping[str, Callable[[], object]] = field(default_factory=dict, repr=False)
    in_memory: bool = False  # a variant or a live model, whose weights need not be its folder's
    stored_names: bool = False  # its keys skip transformers' renaming, so they may match no other checkpoint's
    stamps: Mapping[Path, tuple[int, int] | None] = field(default_factory=dict, repr=False)  # when it was opened

    def require_unchanged(self) -> None:
        """A notebook holds a checkpoint, and what it measured of it, while the folder may be written again."""
        for path, stamp in self.stamps.items():
            if stamp_of(path) != stamp:
                raise WorkbenchError(f"{path} has changed since {self.name} was opened. Open the model again.")

    def read_file(self, name: str) -> bytes | None:
        """A file beside the weights, such as the tokenizer's. None if there is none."""
        if name in self.files:
            return self.files[name]
        return read_limited(self.folder / name) if self.folder and (self.folder / name).exists() else None

    def read_settings(self, name: str) -> Json:
        """The same for a config file. Empty if there is none."""
        raw = self.read_file(name)
        return {} if raw is None else parse_config(raw, f"{self.name}/{name}")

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
        return self.size(*EXPERT_COUNT_KEYS)

    @property
    def has_zero_centred_norms(self) -> bool:
        """Whether a norm multiplies by 1 + its weight, so that zeros are its neutral value."""
        return bool(_ZERO_CENTRED.search(self.model_type))

    @property
    def interleaves_gate_and_up(self) -> bool:
        """In fused experts. Headers do not show it; before layers are run, it is checked against transformers."""
        return self.model_type == "gpt_oss"

    @cached_property
    def modules(self) -> dict[str, Module]:
        return find_modules(self.tensors, self.layer_count, declared_widths(self.config, self.text_config))

    @cached_property
    def outside_experts(self) -> list[str]:
        """The names of all tensors but the routed experts': a few thousand at most."""
        return [name for name in self.tensors if ".experts." not in name]

    @cached_property
    def layer_tensors(self) -> dict[int | None, list[str]]:
        """The text model's tensor names by layer; None has those outside the layers."""
        layers = defaultdict(list)
        for name in self.tensors:
            if (place := locate(name, self.layer_count)[0]).tower == "text":
                layers[place.layer].append(name)
        return dict(layers)

    @cached_property
    def places(self) -> dict[Place, list[Module]]:
        """Modules by place: one each, but for experts stored one by one."""
        places = defaultdict(list)
        for module in self.modules.values():
            places[module.place].append(module)
        return dict(places)

    @cached_property
    def alike(self) -> set[Place]:
        """Where all modules are stored in one way, so that a check of the first is a check of each."""
        return {place for place, modules in self.places.items() if are_stored_alike(modules, self.tensors)}

    def distinct(self, place: Place) -> list[Module]:
        """Enough of a place's modules to have each way in which they are stored."""
        return self.places[place][:1] if place in self.alike else self.places[place]

    @cached_property
    def loose_tensors(self) -> set[str]:
        """Those that are no module's, such as norms and biases."""
        loose, owned = set(self.outside_experts), 0
        for place, modules in self.places.items():
            if place in self.alike and ".experts." in place.pattern:
                owned += len(modules) * len(modules[0].tensor_names)
            else:
                loose.difference_update(names := [name for module in modules for name in module.tensor_names])
                owned += len(names)
        if owned + len(loose) == len(self.tensors):  # so none is among the experts
            return loose
        return set(self.tensors).difference(*(module.tensor_names for module in self.modules.values()))

    @property
    def stored_bytes(self) -> int:
        def size(names: Iterable[str]) -> int:
            return total_bytes({name: self.tensors[name] for name in names})

        return size(self.loose_tensors) + sum(
            len(modules) * size(modules[0].tensor_names)
            if place in self.alike
            else size(name for module in modules for name in module.tensor_names)
            for place, modules in self.places.items()
        )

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
