"""The fields in which two configs differ so that the output does.

A field that only moved or was respelt builds the same model. So models are built, with one field exchanged at a time.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from workbench.checkpoint.architecture import architecture_settings, build_empty, decoder_of, family_of
from workbench.checkpoint.model import EXPERT_COUNT_KEYS, Checkpoint
from workbench.checkpoint.parsing import Json

# Keys that are one setting, under the names that transformers' versions give it.
_SAME_SETTING = (("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"), EXPERT_COUNT_KEYS)
_READ_OUTSIDE = ("sliding_window", "attention_chunk_size", "layer_types")  # when masks are made
_READ_BY_ENGINES = ("scoring_func", "topk_method", "moe_layer_freq", "norm_topk_prob", "routed_scaling_factor")
_NO_EFFECT = re.compile(
    r"^_|^training$|dropout|jitter|padding_idx|max_seq_len|^use_cache$|^output_|aux_loss|^rope_type$"
)
_SYNONYMS = {"swish": "silu"}


class FieldChange(NamedTuple):
    name: str
    model: Any  # each as transformers reads it
    reference: Any
    keys: tuple[str, ...]  # in config.json, all that may hold it


def config_changes(model: Checkpoint, reference: Checkpoint) -> list[FieldChange]:
    """Both must be of families that can be built."""
    family, ours, theirs = family_of(model) or "", _settings(model), _settings(reference)
    if family != family_of(reference):
        return [FieldChange("model_type", model.model_type, reference.model_type, ("model_type", "architectures"))]
    if ours == theirs:
        return []
    built = build_empty(family, ours), build_empty(family, theirs)
    signatures = _signature(built[0]), _signature(built[1])
    changes = [
        FieldChange(key, ours[key], theirs[key], (key,))
        for key in _READ_BY_ENGINES
        if None not in (ours.get(key), theirs.get(key)) and ours[key] != theirs[key]
    ]
    if signatures[0] == signatures[1]:
        return changes
    differing = {
        keys: fields
        for keys in sorted({next((same for same in _SAME_SETTING if key in same), (key,)) for key in ours | theirs})
        if (fields := list(_differences(keys, decoder_of(built[0]).config, decoder_of(built[1]).config)))
    }

    def matters(keys: tuple[str, ...]) -> bool:
        # In both directions, since some fields act only together.
        for base, other, signature in ((theirs, ours, signatures[1]), (ours, theirs, signatures[0])):
            trial = {k: v for k, v in base.items() if k not in keys} | {k: other[k] for k in keys if k in other}
            try:
                if _signature(build_empty(family, trial)) != signature:
                    return True
            except Exception:  # transformers reports a bad config in many ways
                return True
        return False

    named = {change.name for change in changes}
    found = [field for keys in list(filter(matters, differing)) or differing for field in differing[keys]]
    return [*changes, *(field for field in found if field.name not in named)]


def _settings(checkpoint: Checkpoint) -> Json:
    settings = architecture_settings(checkpoint).items()
    return {key: _SYNONYMS.get(value, value) if isinstance(value, str) else value for key, value in settings}


def _differences(keys: tuple[str, ...], ours: Any, theirs: Any) -> Iterator[FieldChange]:
    key = next((key for key in keys if hasattr(ours, key) or hasattr(theirs, key)), keys[0])
    own, wanted = getattr(ours, key, None), getattr(theirs, key, None)
    if isinstance(own, dict) and isinstance(wanted, dict):
        names = sorted((own.keys() | wanted.keys()) - {"type"})  # the old name of `rope_type`
        yield from (FieldChange(n, own.get(n), wanted.get(n), keys) for n in names if own.get(n) != wanted.get(n))
    elif own != wanted:
        yield FieldChange(key, own, wanted, keys)


def _signature(model: Any) -> Json:
    """All that decides what the model computes from given weights."""
    decoder = decoder_of(model)
    modules = dict(decoder.named_modules())
    read = {field for module in (model, *modules.values()) for field in _fields_read(type(module).forward)}
    read.update(_READ_OUTSIDE)
    signature: Json = {field: getattr(decoder.config, field, None) for field in read if not _NO_EFFECT.search(field)}
    signature |= {name: value for name, value in vars(model).items() if "logit" in name}
    for path, module in modules.items():
        simple = {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, int | float | str | list | tuple | None) and not _NO_EFFECT.search(name)
        }
        signature[f"/{path}"] = type(module), simple, [weight.shape for weight in module.parameters(recurse=False)]
    return signature | {"/": (signature["/"], [buffer.tolist() for buffer in decoder.buffers() if not buffer.is_meta])}


@cache
def _fields_read(forward: Callable[..., Any]) -> list[str]:
    """The config's fields that a module reads as it runs."""
    return re.findall(r"""self\.config(?:\.|, ")(\w+)""", inspect.getsource(forward))
