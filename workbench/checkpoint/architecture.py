"""The model that transformers builds from a config, with no weights. A checkpoint's own code is never run."""

import copy
import threading
from typing import Any

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import Json

_NOT_ARCHITECTURE = ("model_type", "quantization_config", "compression_config", "auto_map", "torch_dtype", "dtype")
# These ask for extra outputs, or for kernels from the hub.
_SWITCHED_OFF = ("output_hidden_states", "output_attentions", "output_router_logits", "use_mamba_kernels")
_BUILDING = threading.Lock()  # torch and transformers each keep some of a build's state for the whole process


def family_of(checkpoint: Checkpoint) -> str | None:
    """The model type that runs the text model: its own, that of the class it names, or that of the whole."""
    from transformers.models.auto import modeling_auto

    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    stated = str(checkpoint.text_config.get("model_type") or checkpoint.model_type)
    classes = str(checkpoint.text_config.get("architectures"))
    named = (family for family, name in causal.items() if repr(name) in classes)
    if family := next((family for family in (f"{stated}_text", stated, *named) if family in causal), None):
        return family
    whole = checkpoint.model_type
    return whole if whole in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES else None


def architecture_settings(checkpoint: Checkpoint) -> Json:
    """The text model's config, less what does not shape it and what can name code on the hub."""
    return {
        key: value
        for key, value in checkpoint.text_config.items()
        if key not in _NOT_ARCHITECTURE and not key.endswith("_implementation") and key[:1] != "_"
    }


def build_empty(family: str, settings: Json) -> Any:
    """With its head, on the meta device. Buffers that no checkpoint stores are real. Raises what transformers does."""
    import torch
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    from workbench.torch_state import DefaultDtype, Settings

    kind = CONFIG_MAPPING[family]
    settings = kind._decode_special_floats(copy.deepcopy(settings))  # JSON has no infinity
    settings |= {key: False for key in _SWITCHED_OFF if key in settings or hasattr(kind, key) and "use_" in key}
    if "text_config" in kind.sub_configs:
        config, model_class = kind(text_config=settings), MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    else:
        config, model_class = kind(**settings), MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    attention = "sdpa" if model_class._supports_sdpa else "eager"
    with _BUILDING, Settings().applied():
        # Given a dtype, transformers would make it the default of every thread for a while.
        with torch.device("meta"), DefaultDtype(torch.bfloat16):
            model = model_class._from_config(
                config, dtype=None, attn_implementation=attention, experts_implementation="eager"
            )
        decoder = decoder_of(model)
        config.dtype = decoder.config.dtype = torch.bfloat16
        for module in decoder.modules():
            if computed := [name for name in module._non_persistent_buffers_set if getattr(module, name) is not None]:
                for name in computed:
                    setattr(module, name, torch.empty_like(getattr(module, name), device="cpu"))
                decoder._init_weights(module)  # as `from_pretrained` does
    return model.eval()


def decoder_of(model: Any) -> Any:
    """The innermost of transformers' models that holds the token embedding. It also holds the text's layers."""
    from transformers import PreTrainedModel

    embedding = model.get_input_embeddings()
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return [one for one in models if any(module is embedding for module in one.modules())][-1]
