"""Whether a checkpoint holds everything that its architecture needs, and whether a layer fits in memory."""

import math

from workbench.checkpoint.catalog import EMBEDDING, Key
from workbench.checkpoint.tensors import Shape
from workbench.intent.weights import Weights
from workbench.runners.emulation.experts_module import ExpertsModule
from workbench.runners.emulation.layer_parts import parts_of
from workbench.runners.emulation.meta_model import MetaModel

PROCESS_BYTES = 450_000_000  # Python with torch and transformers loaded


def needed_shapes(meta_model: MetaModel) -> dict[Key, Shape]:
    shapes = {EMBEDDING: meta_model.embedding_shape} | meta_model.parameters.shapes
    for index, layer in enumerate(meta_model.layers):
        if module := parts_of(layer).get("experts"):
            experts = ExpertsModule(module)
            sides = experts.shapes().items()
            shapes |= {Key(index, name, expert): shape for name, shape in sides for expert in range(experts.count)}
    return shapes


def first_misfit(weights: Weights, meta_model: MetaModel, shapes: dict[Key, Shape]) -> str | None:
    """The first tensor that is absent, has another shape or cannot be multiplied as the engine does, in words."""
    if weights.obstacle:
        return weights.obstacle
    for key, shape in (*shapes.items(), (meta_model.head_key(weights), meta_model.head_shape)):
        slot = weights.slots.get(key)
        if slot is None:
            where = "" if key.layer is None else f" in layer {key.layer}"
            return f"it has no {key.part}{'' if key.expert is None else f' for expert {key.expert}'}{where}"
        if slot.shape != shape:
            return f"{slot.label} is {list(slot.shape)} where the model's config needs {list(shape)}"
        if slot.module.scale and not weights.readable(key):
            return f"{slot.label} is stored in a way that only the engine can read"
    return None


def least_memory(meta_model: MetaModel, shapes: dict[Key, Shape], tokens: int) -> int:
    """Roughly the bytes that a comparison needs with one expert in memory at a time."""
    dense: dict[int, int] = {}
    expert, inner = 0, 0
    for key, shape in shapes.items():
        if key.expert is not None:
            expert, inner = max(expert, math.prod(shape)), min(shape)
        elif key.layer is not None:
            dense[key.layer] = dense.get(key.layer, 0) + math.prod(shape)
    config = meta_model.config
    per_token = 60 * meta_model.embedding_shape[1] + 24 * inner * (getattr(config, "num_experts_per_tok", 0) or 0)
    process = PROCESS_BYTES if meta_model.device.type == "cpu" else 0
    return process + 3 * max(dense.values(), default=0) + 18 * expert + tokens * per_token
