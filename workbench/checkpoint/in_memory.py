"""A transformers model in memory as a checkpoint, under the names that `save_pretrained` would give its tensors."""

import hashlib
import json
from collections import defaultdict
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor

from workbench.checkpoint import transformers_private
from workbench.checkpoint.folder import CONFIG
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import HUB_ID, locate
from workbench.checkpoint.tensors import Computed, dtype_name
from workbench.errors import WorkbenchError


class InMemory:
    """It copies one layer at a time, when that is read."""

    def __init__(self, model: Any) -> None:
        self._model, name = model, f"{type(model).__name__} in memory"
        if model.get_output_embeddings() is None:
            raise WorkbenchError(f"{name} has no head. Load it with AutoModelForCausalLM.")
        if getattr(model, "hf_quantizer", None):
            raise WorkbenchError(f"{name} is quantized, and transformers has rearranged its tensors. Give its folder.")
        self._names: dict[int | None, list[str]] = defaultdict(list)
        state = self._state()
        for key, tensor in state.items():
            if tensor.is_meta or not dtype_name(tensor.dtype) or type(tensor) is not Tensor:
                raise WorkbenchError(f"`{key}` of {name} is offloaded, sharded or no plain tensor. Give its folder.")
            self._names[locate(key, 0)[0].layer].append(key)
        self._layer = lru_cache(maxsize=1)(partial(self._as_saved, device="cpu"))
        tensors = {
            key: Computed(dtype_name(blank.dtype), tuple(blank.shape), partial(self._read, layer, key))
            for layer in self._names
            for key, blank in self._as_saved(layer, "meta").items()
        }
        config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
        config["dtype"] = str(model.dtype).removeprefix("torch.")
        self.checkpoint = Checkpoint(name, config, tensors, folder=_folder_of(model.name_or_path), in_memory=True)

    def forget(self) -> None:
        """Its owner may have changed it since."""
        self._layer.cache_clear()

    def digest(self) -> str:
        self.forget()
        digest = hashlib.sha256()  # the checksum in results would miss some flipped signs
        for names in self.checkpoint.layer_tensors.values():
            for chunk in (chunk for name in names for chunk in self.checkpoint.tensors[name].chunks()):
                digest.update(chunk)
        return digest.hexdigest()

    def _state(self) -> dict[str, Tensor]:
        """Less a head that is the embedding."""
        model, state = self._model, self._model.state_dict()
        head = model.get_output_embeddings()
        if head.weight is model.get_input_embeddings().weight:
            del state[next(f"{path}.weight" for path, module in model.named_modules() if module is head)]
        return state

    def _as_saved(self, layer: int | None, device: str) -> dict[str, Tensor]:
        state = self._state()
        with torch.no_grad():
            return transformers_private.as_saved(
                self._model, {key: state[key].to(device) for key in self._names[layer]}
            )

    def _read(self, layer: int | None, key: str) -> Tensor:
        return self._layer(layer)[key].clone(memory_format=torch.contiguous_format)


def _folder_of(name: str) -> Path | None:
    """Where it was loaded from, for the tokenizer."""
    if name and (Path(name) / CONFIG).is_file():
        return Path(name)
    cached = try_to_load_from_cache(name, CONFIG) if HUB_ID.fullmatch(name) else None
    return Path(cached).parent if isinstance(cached, str) else None
