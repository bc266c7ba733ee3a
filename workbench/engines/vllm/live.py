"""Asks each worker of a live `vllm.LLM` for digests of its weights."""

import json
import sys
from functools import partial
from typing import Any

import torch

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import FUSED_PARTS, common_name, locate
from workbench.checkpoint.parsing import Json
from workbench.engines.held import Digest, HeldWeights
from workbench.engines.vllm.families import family_of
from workbench.engines.vllm.worker.digests import digests, sketch
from workbench.errors import WorkbenchError

_SWITCH = "VLLM_ALLOW_INSECURE_SERIALIZATION"


def held_weights(llm: Any) -> HeldWeights | None:
    if not hasattr(llm, "apply_model") or not hasattr(llm, "llm_engine"):
        return None
    try:
        answers = [json.loads(answer) for answer in llm.apply_model(partial(digests, fused=FUSED_PARTS))]
    except TypeError as error:
        if _SWITCH not in str(error):
            raise
        raise WorkbenchError(
            "vLLM passes no function to an engine in another process. Start it with VLLM_ENABLE_V1_MULTIPROCESSING=0, "
            f"or with {_SWITCH}=1."
        ) from None
    found = [
        _digest(entry, row)
        for answer in answers
        for entry, row in zip(answer["entries"], torch.tensor(answer["sketches"], device="cpu"), strict=True)
    ]
    unread = {path: kernel for answer in answers for path, kernel in answer["unread"].items()}
    model, version = llm.llm_engine.model_config.model, sys.modules["vllm"].__version__
    return HeldWeights(model, version, found, unread, sketch, _knows_loader)


def _knows_loader(checkpoint: Checkpoint) -> bool:
    return family_of(checkpoint) is not None or checkpoint.architecture.startswith("Llama4")


def _digest(entry: Json, row: torch.Tensor) -> Digest:
    place = locate(entry["name"], 0)[0]
    if "expert" in entry:
        keys = [Key(place.layer, entry["projection"], entry["expert"], place.tower)]
    else:
        part = common_name(place.part)
        bias = "mlp.gate.e_score_correction_bias", "mlp.e_score_correction_bias"
        names = bias if part.endswith("correction_bias") else (part, part.replace("mlp.gate.", "mlp.router."))
        keys = [Key(place.layer, name, None, place.tower) for name in names]
    more = {
        name: entry[name] for name in ("rank", "ranks", "start", "granularity", "scale", "requantized") if name in entry
    }
    return Digest(tuple(keys), tuple(entry["shape"]), row, **more)
