"""transformers' own model on the meta device. It supplies the layer classes, masks and rotary embeddings."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.checkpoint.catalog import EMBEDDING, FINAL_NORM, HEAD, Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import Json
from workbench.errors import WorkbenchError
from workbench.formats import FORMATS, format_of
from workbench.intent.transforms import online_rotations
from workbench.intent.weights import Weights
from workbench.numerics.attention import implementation

FAMILIES = frozenset(
    {
        *("qwen3_moe", "qwen2_moe", "granitemoe", "mixtral", "deepseek_v3", "glm4_moe", "qwen3_next", "minimax_m2"),
        *("qwen3_5_moe_text", "qwen3_vl_moe_text", "llama", "qwen3", "qwen2", "mistral"),
    }
)
_ALIASES = {"kimi_k2": "deepseek_v3", "qwen3_5_moe": "qwen3_5_moe_text", "qwen3_vl_moe": "qwen3_vl_moe_text"}
_NOT_ARCHITECTURE = ("model_type", "quantization_config", "compression_config", "auto_map", "torch_dtype", "dtype")


class Arguments(NamedTuple):
    """What a module is called with, besides the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


RunLayer = Callable[[int, Tensor, Arguments], Tensor]


def family_of(checkpoint: Checkpoint) -> str | None:
    stated = str(checkpoint.text_config.get("model_type") or checkpoint.model_type)
    family = _ALIASES.get(stated, stated)
    return family if family in FAMILIES else None


def needs_remote_code(checkpoint: Checkpoint) -> bool:
    return family_of(checkpoint) is None and "auto_map" in checkpoint.config


def why_not_runnable(checkpoint: Checkpoint) -> str | None:
    if family_of(checkpoint) is None:
        name = checkpoint.architecture or checkpoint.model_type or "this architecture"
        if needs_remote_code(checkpoint):
            return f"{checkpoint.name}/config.json needs remote code for {name}, and a checkpoint's code is never run"
        return f"{checkpoint.name}: {name} is not among the architectures that can be run layer by layer"
    if any(not format_of(module).supported and module.place.tower == "text" for module in checkpoint.modules.values()):
        names = " or ".join(format.name for format in FORMATS)
        return f"{checkpoint.name} has modules in a format other than {names}, so its layers cannot be run"
    if online_rotations(checkpoint):
        return f"{checkpoint.name} rotates activations as it runs (`transform_config`), which is not emulated"
    return None


def architecture_settings(checkpoint: Checkpoint) -> Json:
    """The text model's config, less what does not shape it and what can name code on the hub."""
    return {
        key: value
        for key, value in checkpoint.text_config.items()
        if key not in _NOT_ARCHITECTURE and not key.endswith("_implementation") and key[:1] != "_"
    }


def build_empty(family: str, settings: Json) -> Any:
    """The model with no weights, but with its real rotary embedding. Raises whatever transformers does."""
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(family, **copy.deepcopy(settings))
    attention = implementation()
    with torch.device("meta"):
        model = AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation=attention).eval()
    model.rotary_emb = type(model.rotary_emb)(config)
    return model


class MetaModel:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        try:
            self._base = build_empty(family_of(checkpoint) or "", architecture_settings(checkpoint))
        except Exception as error:  # transformers reports a bad config in many ways
            raise WorkbenchError(
                f"{checkpoint.name}/config.json: transformers cannot build this model: {error}"
            ) from None
        self._base.rotary_emb.to(device)
        self.config = self._base.config
        self.device = device
        self.tied = bool(checkpoint.config.get("tie_word_embeddings", self.config.tie_word_embeddings))
        self.logits_divisor = getattr(self.config, "logits_scaling", 1)
        self.templates = list(self._base.layers)
        self._base.layers = nn.ModuleList(map(copy.copy, self.templates))  # these get another `forward`
        self._norm, self._base.norm = self._base.norm, nn.Identity()
        self._cache_name = "cache" if "cache" in inspect.signature(self._base.forward).parameters else "past_key_values"

    def __len__(self) -> int:
        return len(self.templates)

    def empty_layer(self, index: int) -> nn.Module:
        return copy.deepcopy(self.templates[index], {id(self.config): self.config})

    def forward(
        self, embedded: Tensor, run_layer: RunLayer, cache: Any = None, use_cache: bool = False
    ) -> tuple[Tensor, Any]:
        """The model's own forward, less the final norm, with `run_layer` in each layer's place."""

        def relay(index: int, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return run_layer(index, hidden_states, Arguments(args, kwargs))

        for index, layer in enumerate(self._base.layers):
            layer.forward = partial(relay, index)
        try:
            output = self._base(inputs_embeds=embedded, use_cache=use_cache, **{self._cache_name: cache})
        finally:
            for layer in self._base.layers:
                del layer.forward
        return output.last_hidden_state, output.get(self._cache_name)

    def embed(self, weights: Weights, ids: Tensor) -> Tensor:
        """Reads only the rows that these ids need."""
        wanted, position = ids.cpu().unique(return_inverse=True)
        rows = torch.cat([weights.read(EMBEDDING, (id, id + 1)).bf16() for id in wanted.tolist()])
        return rows[position].to(self.device)

    def final_norm(self, weights: Weights, hidden: Tensor) -> Tensor:
        weight = weights.read(FINAL_NORM).bf16().to(self.device)
        return torch.func.functional_call(self._norm, {"weight": weight}, hidden)

    def head_key(self, weights: Weights) -> Key:
        return EMBEDDING if self.tied and EMBEDDING in weights.slots else HEAD
