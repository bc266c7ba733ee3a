"""Every weight by what it is, so that two checkpoints line up whatever their names and expert layouts."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from workbench.checkpoint.conversion import Conversion
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module, owner_of
from workbench.checkpoint.names import Place, common_name, locate
from workbench.checkpoint.packing import Packing
from workbench.checkpoint.tensors import Shape

_NOT_PARAMETERS = re.compile(
    r"(?:weight|input|activation|output|_global|\.[qkv]|\.kv|prob)_scale(?:_inv|_2|_ub)?$"
    r"|_scale_inv$|zero_point$|inv_freq$|weight_shape$|g_idx$|qzeros$|scales$|_cached$"
)


class Key(NamedTuple):
    layer: int | None
    part: str  # a tensor's name inside its layer; of a routed expert, gate, up or down
    expert: int | None = None
    tower: str = "text"


EMBEDDING, FINAL_NORM, HEAD = (Key(None, f"{name}.weight") for name in ("embed_tokens", "norm", "lm_head"))


@dataclass(frozen=True, slots=True)
class Slot:
    """One matrix or vector: a whole module, or one expert's projection within a fused tensor."""

    module: Module
    shape: Shape  # of a matrix, [outputs, inputs]
    index: int | None = None  # the expert, in a fused tensor
    half: int | None = None  # 0 for gate and 1 for up, where they share a tensor
    transposed: bool = False
    interleaved: bool = False  # gate and up take turns, row by row

    @property
    def label(self) -> str:
        return self.module.name if self.index is None else f"{self.module.name}[{self.index}]"


def is_transposed(checkpoint: Checkpoint, module: Module) -> bool:
    """Whether fused experts are stored [E, inputs, outputs], as Qwen3-VL and Llama 4 store them."""
    if not module.fused_experts or module.packing not in (None, Packing.BYTES):
        return False
    per_word = 2 if module.packing else 1
    shapes = {m.place.projection: checkpoint.tensors[m.weight].shape for m in checkpoint.groups[module.place.group]}
    if "gate_up" in shapes and "down" in shapes:
        return shapes["gate_up"][-2] * per_word == shapes["down"][-1]
    hidden_side = -1 if module.place.projection != "down" else -2
    hidden = shapes[module.place.projection][hidden_side] * (per_word if hidden_side == -1 else 1)
    return hidden != checkpoint.size("hidden_size")


def weight_shape(checkpoint: Checkpoint, module: Module) -> Shape:
    """As it would be stored in BF16."""
    shape = checkpoint.tensors[module.weight].shape
    return module.packing.unpacked(shape, module.bits, is_transposed(checkpoint, module)) if module.packing else shape


class Catalog:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.slots: dict[Key, Slot] = {}
        self.conversion = Conversion(checkpoint)
        for name, tensor in checkpoint.tensors.items():
            module = checkpoint.modules.get(owner_of(name))
            if module is not None and module.weight == name:
                self._add_module(module, weight_shape(checkpoint, module))
            elif module is None and not _NOT_PARAMETERS.search(name):
                place, expert = locate(name, checkpoint.layer_count)
                if expert is None:
                    vector = Module(name.removesuffix(".weight"), name, None, None, tensor.dtype, place, None)
                    self.slots[self._key(name, place)] = Slot(vector, tensor.shape)

    def _add_module(self, module: Module, shape: Shape) -> None:
        place = module.place
        if not place.projection or len(shape) != (3 if module.fused_experts else 2):
            self.slots[self._key(module.matrix_name, place)] = Slot(module, shape)
            return
        transposed = is_transposed(self.checkpoint, module)
        rows, columns = shape[:-3:-1] if transposed else shape[-2:]
        halves = {"gate": 0, "up": 1} if place.projection == "gate_up" else {place.projection: None}
        interleaved = len(halves) == 2 and self.checkpoint.interleaves_gate_and_up
        for index in range(shape[0]) if module.fused_experts else [None]:
            for projection, half in halves.items():
                key = Key(place.layer, projection, module.expert if index is None else index, place.tower)
                self.slots[key] = Slot(module, (rows // len(halves), columns), index, half, transposed, interleaved)

    def _key(self, name: str, place: Place) -> Key:
        return key_of(self.conversion.renamed(name) if place.tower == "text" else name, place.tower)

    @cached_property
    def layers(self) -> dict[int | None, list[Key]]:
        """The text model's keys by layer; None holds those outside the layers."""
        layers = defaultdict(list)
        for key in self.slots:
            if key.tower == "text":
                layers[key.layer].append(key)
        return dict(layers)

    def keys_of(self, label: str) -> list[Key]:
        """The matrices that a module's name, or `NAME[e]`, stands for."""
        return self._labelled.get(label, [])

    @cached_property
    def _labelled(self) -> dict[str, list[Key]]:
        labelled = defaultdict(list)
        for key, slot in self.slots.items():
            for label in {slot.label, slot.module.name}:
                labelled[label].append(key)
        return dict(labelled)

    def labels(self, keys: set[Key]) -> list[str]:
        """Names for these matrices. A fused tensor goes by its plain name when all its experts are among them."""
        labels = {self.slots[key].label for key in keys}
        for name in {self.slots[key].module.name for key in keys}:
            every = {self.slots[key].label for key in self.keys_of(name)}
            if every <= labels:
                labels = labels - every | {name}
        return list(labels)


def key_of(name: str, tower: str = "text") -> Key:
    """Of a tensor that is no routed expert's matrix, by the name that transformers' model has for it."""
    place, expert = locate(name, 0)
    return Key(place.layer, common_name(place.part.replace("*", str(expert))), None, tower)
