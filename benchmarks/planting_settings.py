"""Faults in Granite's config and tokenizer."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from workbench.checkpoint.model import Checkpoint

CONFIG_FAULTS = {
    "rope_theta": 10_000.0,
    "rms_norm_eps": 1e-2,
    "num_experts_per_tok": 4,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
    "hidden_act": "gelu",
}


def _editing(name: str, change: Callable[[Any], object]) -> Callable[[Checkpoint], Checkpoint]:
    def plant(checkpoint: Checkpoint) -> Checkpoint:
        document = checkpoint.read_settings(name)
        change(document)
        return replace(checkpoint, files={name: json.dumps(document).encode()})

    return plant


def _exchange_ids(document: Any) -> None:
    ids = document["model"]["vocab"]
    ids["z"], ids["q"] = ids["q"], ids["z"]


def _rename_role(document: Any) -> None:
    document["chat_template"] = document["chat_template"].replace("role|>assistant", "role|>bot")


# For each: the `fault` that its finding must have, and the edit.
TOKENIZER_FAULTS = {
    "two ids exchanged": ("vocabulary", _editing("tokenizer.json", _exchange_ids)),
    "merges lost": ("vocabulary", _editing("tokenizer.json", lambda d: d["model"].update(merges=[]))),
    "template lost": ("template", _editing("tokenizer_config.json", lambda d: d.pop("chat_template"))),
    "role renamed": ("template", _editing("tokenizer_config.json", _rename_role)),
    "stop token changed": ("stop-tokens", _editing("generation_config.json", lambda d: d.update(eos_token_id=2))),
    "end token changed": ("stop-tokens", _editing("tokenizer_config.json", lambda d: d.update(eos_token="<fim_pad>"))),
}
