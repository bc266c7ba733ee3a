"""Edits of the model's config, its tokenizer and its other files."""

import json
from collections.abc import Collection
from dataclasses import replace

from workbench.checkpoint.folder import CONFIG, GENERATION_CONFIG, SIDE_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import Json
from workbench.engines.loader import DTYPE_KEYS
from workbench.inputs.tokenizer import OLD_TEMPLATE, TEMPLATE, Tokenizer

_TOKENIZER_FILES = (
    *(TOKENIZER, TOKENIZER_CONFIG, TEMPLATE, OLD_TEMPLATE),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"),
)
_STOP = "eos_token_id"
_TOWERS = ("text_config", "vision_config", "audio_config")


def with_fields(checkpoint: Checkpoint, fields: Json, removed: Collection[str] = ()) -> Checkpoint:
    """Sets them in the text model's config, and in an outer config that repeats them."""

    def edited(config: Json, new: Json) -> Json:
        return {key: value for key, value in config.items() if key not in removed} | new

    config, text = checkpoint.config, edited(checkpoint.text_config, fields)
    if checkpoint.text_config is not config:
        text = edited(config, {key: fields[key] for key in fields if key in config}) | {"text_config": text}
    return replace(checkpoint, config=text)


def with_dtype(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    """Under both names, since releases of transformers read one or the other, and in every tower that states one."""

    def edited(config: Json) -> Json:
        towers = {key: edited(value) for key, value in config.items() if key in _TOWERS and isinstance(value, dict)}
        return config | towers | {key: dtype for key in DTYPE_KEYS if key in config}

    return replace(checkpoint, config=edited(checkpoint.config) | dict.fromkeys(DTYPE_KEYS, dtype))


def with_reference_fields(checkpoint: Checkpoint, reference: Checkpoint, keys: Collection[str]) -> Checkpoint:
    stated = {key: value for key, value in reference.text_config.items() if key in keys}
    return with_fields(checkpoint, stated, set(keys) - stated.keys())


def with_reference_tokenizer(checkpoint: Checkpoint, reference: Checkpoint) -> Checkpoint:
    differing = {
        name: raw for name in _TOKENIZER_FILES if (raw := reference.read_file(name)) != checkpoint.read_file(name)
    }
    return replace(checkpoint, files={**checkpoint.files, **differing})


def with_reference_stops(checkpoint: Checkpoint, reference: Checkpoint) -> Checkpoint:
    """The generation config keeps its sampling settings."""
    own, wanted = Tokenizer.find(checkpoint), Tokenizer.find(reference)
    if own and wanted and own.end_id() != wanted.end_id():
        checkpoint = with_reference_tokenizer(checkpoint, reference)
    settings, stops = checkpoint.read_settings(GENERATION_CONFIG), reference.read_settings(GENERATION_CONFIG).get(_STOP)
    if settings.get(_STOP) != stops:
        settings = {key: value for key, value in (settings | {_STOP: stops}).items() if value is not None}
        checkpoint = replace(checkpoint, files={**checkpoint.files, GENERATION_CONFIG: _encoded(settings)})
    return with_reference_fields(checkpoint, reference, [_STOP])


def with_sound_files(checkpoint: Checkpoint) -> Checkpoint:
    """The writer makes the configs, the index and damaged shards anew, and leaves out stray weights."""
    copied = (d.file for d in checkpoint.defects if d.kind == "encoding" and d.file not in (CONFIG, SIDE_CONFIG))
    files = {name: _encoded(checkpoint.read_settings(name)) for name in copied if not name.endswith("index.json")}
    return replace(checkpoint, defects=(), files={**checkpoint.files, **files})


def _encoded(document: Json) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
