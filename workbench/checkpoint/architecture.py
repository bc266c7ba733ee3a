"""The model that transformers builds from a config, with no weights. A checkpoint's own code is never run."""

import math
import threading
from typing import Any

from workbench.checkpoint import transformers_private
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import Json
from workbench.errors import LibraryChanged, NotRunnable

_NOT_ARCHITECTURE = ("model_type", "quantization_config", "compression_config", "auto_map", "torch_dtype", "dtype")
# These ask for extra outputs, or for kernels from the hub.
_SWITCHED_OFF = ("output_hidden_states", "output_attentions", "output_router_logits", "use_mamba_kernels")
_BUILDING = threading.Lock()  # torch and transformers each keep some of a build's state for the whole process


def family_of(checkpoint: Checkpoint) -> str | None:
    """The model type that runs the text model: its own, that of the class it names, or that of the whole."""
    try:
        causal, with_vision = transformers_private.class_names()
    except LibraryChanged:  # `require_transformers` says why
        return None
    stated = str(checkpoint.text_config.get("model_type") or checkpoint.model_type)
    classes = str(checkpoint.text_config.get("architectures"))
    named = (family for family, name in causal.items() if repr(name) in classes)
    if family := next((family for family in (f"{stated}_text", stated, *named) if family in causal), None):
        return family
    return checkpoint.model_type if checkpoint.model_type in with_vision else None


def architecture_settings(checkpoint: Checkpoint) -> Json:
    """The text model's config, less what does not shape it and what can name code on the hub."""
    return {
        key: value
        for key, value in checkpoint.text_config.items()
        if key not in _NOT_ARCHITECTURE and not key.endswith("_implementation") and key[:1] != "_"
    }


def build_empty(family: str, settings: Json) -> Any:
    """With its head, on the meta device. Buffers that no checkpoint stores are real.

    Raises LibraryChanged if no model can be built, and otherwise whatever transformers does for a bad config.
    """
    try:
        return _build(family, settings)
    except Exception:
        require_transformers()
        raise


def require_transformers() -> None:
    """Builds a model whose config is surely good. If that fails, the user's config is not to blame."""
    transformers_private.require_release()
    transformers_private.class_names()
    try:
        _build("llama", {"num_hidden_layers": 1})
    except LibraryChanged:
        raise
    except Exception as error:
        raise transformers_private.changed(error) from error


def _build(family: str, settings: Json) -> Any:
    import torch
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    from workbench.torch_state import DefaultDtype, Settings

    kind = CONFIG_MAPPING[family]
    settings = transformers_private.decode_floats(kind, settings)
    settings |= {key: False for key in _SWITCHED_OFF if key in settings or hasattr(kind, key) and "use_" in key}
    if "text_config" in kind.sub_configs:
        config, model_class = kind(text_config=settings), MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    else:
        config, model_class = kind(**settings), MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    with _BUILDING, Settings().applied():
        # Given a dtype, transformers would make it the default of every thread for a while.
        with torch.device("meta"), DefaultDtype(torch.bfloat16):
            model = transformers_private.from_config(model_class, config)
        decoder = decoder_of(model)
        config.dtype = decoder.config.dtype = torch.bfloat16
        for module in decoder.modules():
            _compute_buffers(decoder, module)
    return model.eval()


def _compute_buffers(decoder: Any, module: Any) -> None:
    """Those that no checkpoint stores. They start as NaN, so that one that is left out shows."""
    buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    if not buffers or not (computed := sorted(buffers.keys() - module.state_dict().keys())):
        return
    for name in computed:
        blank = math.nan if buffers[name].is_floating_point() else 0
        setattr(module, name, buffers[name].new_full(buffers[name].shape, blank, device="cpu"))
    transformers_private.compute_buffers(decoder, module)
    if left := [name for name in computed if getattr(module, name).isnan().all() and buffers[name].numel()]:
        raise NotRunnable(f"transformers does not compute `{left[0]}` of {type(module).__name__}")


def decoder_of(model: Any) -> Any:
    """The innermost of transformers' models that holds the token embedding. It also holds the text's layers."""
    from transformers import PreTrainedModel

    embedding = model.get_input_embeddings()
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return [one for one in models if any(module is embedding for module in one.modules())][-1]
