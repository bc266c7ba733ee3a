"""Sketches of a live transformers model's weights. Quantized ones are left unread."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoint.parsing import Json
from workbench.engines.worker.sketches import sketch


@torch.no_grad()
def digests(model: Any) -> Json:
    entries, sketches = [], []
    for name, tensor in model.state_dict().items():
        if tensor.dtype in (torch.bfloat16, torch.float16, torch.float32) and not tensor.is_meta:
            for entry, values in _pieces(name, tensor, model.get_submodule(name.rpartition(".")[0])):
                entries.append(entry | {"shape": list(values.shape)})
                sketches.append(sketch(values).tolist())
    return {"entries": entries, "sketches": sketches, "unread": {}}


def _pieces(name: str, tensor: Tensor, owner: Any) -> Iterator[tuple[Json, Tensor]]:
    path, _, leaf = name.rpartition(".")
    if not path.endswith(".experts") or tensor.ndim != 3:
        yield {"name": name}, tensor
        return
    stack = tensor.mT if getattr(owner, "is_transposed", True) else tensor
    projections = leaf.removesuffix("_proj").split("_")
    for expert, matrix in enumerate(stack):
        together = getattr(owner, "is_concatenated", True)
        for at, projection in enumerate(projections):
            values = matrix.chunk(len(projections))[at] if together else matrix[at :: len(projections)]
            yield {"name": path, "expert": expert, "projection": projection}, values
