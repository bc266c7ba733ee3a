"""Every name of transformers' that it does not promise to keep. Where one has changed, `LibraryChanged` says which.

Each is imported as it is used, since a header audit does not import transformers.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from packaging.version import Version

from workbench.checkpoint.parsing import Json
from workbench.errors import LibraryChanged


def changed(cause: Exception | str) -> LibraryChanged:
    import transformers

    return LibraryChanged("transformers", transformers.__version__, cause)


def require_release() -> None:
    """For running layers. We install beside earlier releases too, since trainers pin them."""
    import transformers

    if Version(transformers.__version__).release < (5, 17):
        raise changed("running layers takes 5.17 or later; upgrade it, or use an environment apart from the trainer's")


@contextmanager
def _reporting_changes() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise changed(error) from error


@_reporting_changes()
def class_names() -> tuple[Mapping[str, str], Mapping[str, str]]:
    """By model type: of the language models, and of the vision-language models."""
    from transformers.models.auto import modeling_auto

    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


@_reporting_changes()
def decode_floats(config_class: Any, settings: Json) -> Json:
    """JSON has no infinity, so transformers writes a tag for it."""
    return config_class._decode_special_floats(copy.deepcopy(settings))


def from_config(model_class: Any, config: Any) -> Any:
    """A bad config raises the same errors as a change would, so the caller must tell them apart."""
    attention = "sdpa" if model_class._supports_sdpa else "eager"
    return model_class._from_config(config, dtype=None, attn_implementation=attention, experts_implementation="eager")


@_reporting_changes()
def attends_eagerly(model: Any) -> bool:
    """If so it holds every head's scores at once."""
    return not model._supports_sdpa


def compute_buffers(model: Any, module: Any) -> None:
    """As `from_pretrained` does. It raises as `from_config` does."""
    model._init_weights(module)


@_reporting_changes()
def float32_patterns(model: Any, dtype: Any) -> list[str]:
    """Of the tensors that stay in float32 when the model is loaded in `dtype`."""
    return [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]


@_reporting_changes()
def gate_of(experts: Any) -> Callable[[Any], Any]:
    """The activation, which takes the gate's and the up projection's outputs in one tensor."""
    return experts._apply_gate


@_reporting_changes()
def decoder_output(hidden: Any) -> Any:
    from transformers.modeling_outputs import MoeModelOutputWithPast

    return MoeModelOutputWithPast(last_hidden_state=hidden)


@contextmanager
def attention_replaced(by_name: Callable[[Callable[..., Any]], Mapping[str, Callable[..., Any]]]) -> Iterator[None]:
    """`by_name` is given transformers' own SDPA, and gives the functions that stand in the registry meanwhile."""
    with _reporting_changes():
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        overrides, sdpa = ALL_ATTENTION_FUNCTIONS._local_mapping, ALL_ATTENTION_FUNCTIONS._global_mapping["sdpa"]
    earlier = dict(overrides)
    overrides.update(by_name(sdpa))
    try:
        yield
    finally:
        overrides.clear()
        overrides.update(earlier)


@contextmanager
def attention_wrapped(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Whichever function a model attends with, `wrapper` is called with that and its arguments."""
    with _reporting_changes():
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        choose = ALL_ATTENTION_FUNCTIONS.get_interface
    vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = lambda *args, **kwargs: partial(wrapper, choose(*args, **kwargs))
    try:
        yield
    finally:
        del vars(ALL_ATTENTION_FUNCTIONS)["get_interface"]


@_reporting_changes()
def weight_transforms(class_name: str, model_type: str, text_type: str) -> tuple[list[Any], list[Any]]:
    """From the tensors on disk to the model's: those that only rename, and the converters."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping as mapping_for
    from transformers.core_model_loading import WeightConverter

    every = mapping_for(class_name) or mapping_for(model_type) or []
    every += (mapping_for(text_type) or []) if text_type != model_type else []
    for transform in every:
        rename(transform, "")  # so that a change shows here, and not at some tensor
    converters = [transform for transform in every if isinstance(transform, WeightConverter)]
    return [transform for transform in every if transform not in converters], converters


def rename(transform: Any, name: str) -> tuple[str, str | None]:
    """The new name, and the pattern that matched."""
    new, pattern = transform.rename_source_key(name)
    return new, pattern


@_reporting_changes()
def convert(converter: Any, target: str, sources: list[tuple[str, str, Any]], model: Any) -> dict[str, Any]:
    """`sources` has each tensor with its name and the pattern that matched it."""
    converter = copy.deepcopy(converter)
    for name, pattern, tensor in sources:
        converter.add_tensor(target, name, pattern, lambda tensor=tensor: tensor)
    return converter.convert(target, model=model, config=model.config)


@_reporting_changes()
def as_saved(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Some of a model's tensors, under the names and in the layouts that `save_pretrained` writes."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def render_chat(template: str | None, messages: list[Json], tools: Any = None, /, **variables: Any) -> str:
    """In Jinja's sandbox. It raises whatever the template does."""
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template([messages], tools, chat_template=template, **variables)[0][0]


@_reporting_changes()
def require_chat_rendering() -> None:
    if render_chat("{{ messages[0].content }}", [{"role": "user", "content": "Hello"}]) != "Hello":
        raise changed("`render_jinja_template` gives another result")
