"""Runs in each worker of a live engine: sketches of its weights, in the checkpoint's layout. It changes nothing.

Letters: E experts, N outputs, K inputs.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from workbench.engines.worker.sketches import sketch

from .kernel_choice import kernel_of
from .layouts import as_stored, expert_matrices, own_parameters, unpermuted

_DERIVED = ("scale", "scale_inv", "scale_ub", "zero_point", "workspace")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_layouts: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def digests(model: Any, fused: dict[str, tuple[str, ...]], layers: range | None = None) -> str:
    """As JSON. `fused` gives the parts of each fused module. What is outside all layers is always read."""
    entries, sketches, unread = [], [], {}
    seen: set[int] = set()
    with torch.no_grad():
        for path, layer in model.named_modules():
            if layers is not None and (number := _LAYER.search(path)) and int(number[1]) not in layers:
                continue
            requantized = "deepgemm" in kernel_of(layer).lower()
            try:
                for entry, values in _pieces(path, layer, model.get_submodule(path.rpartition(".")[0]), fused, seen):
                    entries.append(entry | {"shape": values.shape, "requantized": requantized})
                    sketches.append(sketch(values))
            except NotImplementedError:
                unread[path] = kernel_of(layer) or type(layer).__name__
    rows = torch.stack([one.to(sketches[0].device) for one in sketches]).tolist() if sketches else []
    return json.dumps({"entries": entries, "sketches": rows, "unread": unread})


def layout(model: Any, fused: dict[str, tuple[str, ...]]) -> str:
    """As `digests`, with empty sketches. It is worked out once, since no update changes it."""
    if model not in _layouts:
        found = json.loads(digests(model, fused))
        _layouts[model] = json.dumps(found | {"sketches": [[]] * len(found["entries"])})
    return _layouts[model]


def _pieces(path: str, layer: Any, owner: Any, fused: Any, seen: set[int]) -> Iterator[tuple[dict[str, Any], Tensor]]:
    own = own_parameters(layer)
    own |= {name: buffer for name, buffer in layer.named_buffers(recurse=False) if name.endswith("bias")}
    if "w2_weight" in own:
        moe = layer.moe_config.moe_parallel_config
        split = {"rank": moe.tp_rank, "ranks": moe.tp_size}
        for expert, projection, values, held in expert_matrices(layer, kernel_of(layer), owner):
            yield {"name": path, "expert": expert, "projection": projection, **split, **held}, values
        return
    parent, _, leaf = path.rpartition(".")
    knows_rank = hasattr(layer, "tp_rank") and hasattr(layer, "tp_size")
    split = {"rank": layer.tp_rank, "ranks": layer.tp_size} if knows_rank else {"rank": 0, "ranks": 1}
    for name, tensor in own.items():
        if name.endswith(_DERIVED) or not tensor.numel() or id(tensor) in seen:  # a tied head is the embedding
            continue
        seen.add(id(tensor))
        values, held = as_stored(layer, name, tensor, kernel_of(layer))
        widths = list(getattr(layer, "output_partition_sizes", ()))
        if hasattr(layer, "shard_indices"):  # the vocabulary is padded
            start, stop = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
            yield {"name": f"{path}.{name}", "start": start, **held}, values[: stop - start]
        elif len(widths) == len(fused.get(leaf, ())) > 1 and sum(widths) == len(values):
            for part, rows in zip(fused[leaf], values.split(widths)):  # noqa: B905
                yield {"name": f"{parent}.{part}.{name}", **split, **held}, unpermuted(rows, part, owner)
        elif split["ranks"] > 1 and (len(widths) > 1 or leaf == "conv1d"):
            raise NotImplementedError  # each rank has a slice of each of several parts
        else:
            yield {"name": f"{path}.{name}".lstrip("."), **split, **held}, values
