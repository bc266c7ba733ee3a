"""What a tokenizer does when transformers loads it. A checkpoint's own class is never run."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.checkpoint.folder import CONFIG, TOKENIZER, TOKENIZER_CONFIG
from workbench.checkpoint.model import Checkpoint
from workbench.errors import WorkbenchError

LOADED_FILES = TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"


def as_transformers_loads(checkpoint: Checkpoint, texts: list[str]) -> dict[str, object]:
    loaded = auto_tokenizer(checkpoint)
    with _naming(checkpoint):
        ids = [loaded.encode(text) for text in texts]
        return {
            "its ids": ids,
            "the text that it decodes": list(map(loaded.decode, ids)),
            "its end token": loaded.eos_token_id,
        }


def auto_tokenizer(checkpoint: Checkpoint) -> Any:
    from transformers import AutoTokenizer

    files = {name: checkpoint.read_settings(name) for name in LOADED_FILES} | {
        CONFIG: {"model_type": checkpoint.model_type}
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, settings in files.items():
            if kept := {key: value for key, value in settings.items() if key != "auto_map" and "_file" not in key}:
                Path(folder, name).write_text(json.dumps(kept))
        with _naming(checkpoint):
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


@contextmanager
def _naming(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a tokenizer's class may raise anything
        raise WorkbenchError(f"transformers fails on that of {checkpoint.name}: {str(error)[:200]}") from None
