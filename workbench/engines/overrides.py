"""The config as an engine reads it when the launch line overrides some of its keys."""

import json
from dataclasses import replace
from typing import NamedTuple

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import Json

_ROPE = ("rope_parameters", "rope_scaling")  # one setting, under its new name and its old
_THETA = "rope_theta"
# Engines set a key on the finished config, by when transformers has moved these or worked out others from them.
_READ_EARLIER = (_THETA, "partial_rotary_factor", "sliding_window", "use_sliding_window", "model_type")
_ALWAYS_READ = ("quantization_config", "architectures", "max_position_embeddings")


class Overridden(NamedTuple):
    checkpoint: Checkpoint
    unsure: list[str]  # the keys that are applied as written, and that the engine may take otherwise


def overridden(checkpoint: Checkpoint, overrides: str, merges_rope: bool) -> Overridden:
    """Unless it `merges_rope`, the engine replaces all of the RoPE settings."""
    unsure: list[str] = []
    config = _updated(checkpoint.config, json.loads(overrides or "{}"), merges_rope, unsure)
    return Overridden(checkpoint if config == checkpoint.config else replace(checkpoint, config=config), unsure)


def _updated(stored: Json, overrides: Json, merges_rope: bool, unsure: list[str]) -> Json:
    config = dict(stored)
    name = next((name for name in _ROPE if name in stored), _ROPE[1] if _THETA in stored else _ROPE[0])
    rope: Json = stored[name] if isinstance(stored.get(name), dict) else {}
    for key, value in overrides.items():
        old = stored.get(key)
        if key in _ROPE and isinstance(value, dict) and (rope or _THETA in stored):
            kept = rope if merges_rope else {_THETA: rope[_THETA]} if _THETA in rope else {}
            config[name] = kept | value
            # A base that is left out is the model class's own, and the old name of the type loses to the new.
            sure = ("type" not in value or "rope_type" in value) if merges_rope else _THETA in value
        elif key.endswith("_config") and key != "quantization_config" and all(type(v) is dict for v in (old, value)):
            config[key], sure = _updated(stored[key], value, merges_rope, unsure), True
        else:
            config[key] = value
            known = key in _ALWAYS_READ or (key in stored and key not in (*_READ_EARLIER, *_ROPE))
            sure = known or (key in stored and old == value)
        if not sure:
            unsure.append(key)
    if _THETA in overrides and _THETA in rope and not overrides.keys() & _ROPE:
        config[name] = rope | {_THETA: overrides[_THETA]}
    return config
