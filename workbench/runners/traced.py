"""One layer of a trace, with the ranks' shares put together and the engine's names and layouts made ours.

Letters: T tokens, W a tensor's width.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from workbench.engines.tracing.trace import ByRank
from workbench.engines.worker.recorder import KEY, QUERY, TOPK_IDS, TOPK_WEIGHTS
from workbench.thresholds import BF16_STEP, CLEAR_IMPROVEMENT, WHOLE_NOT_PARTIAL

_SPELLINGS = (
    (r"^(?:self_attn|self_attention|attention|attn)\.", "attention."),
    (r"^(?:block_sparse_moe|feed_forward|ffn)\.", "mlp."),
    (r"^mlp\.(?:gate|router)(?:\.layer|\.wg)?\.(?=(?:in|out)put$)", "mlp.router."),
    (r"\bshared_(?:experts|mlp)\.", "shared_expert."),
)
_PROJECTIONS = ("attention.q_proj.output", "attention.k_proj.output")


def tensor_name(name: str) -> str:
    """One form of a name that differs between engines."""
    for pattern, spelling in _SPELLINGS:
        name = re.sub(pattern, spelling, name)
    return name


def to_halves(x: Tensor) -> Tensor:
    """RoPE pairs a channel with its neighbour, or with the one half a head away. This goes from the first layout."""
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2)


def to_pairs(x: Tensor) -> Tensor:
    return x.unflatten(-1, (2, -1)).mT.flatten(-2)


class TracedLayer:
    def __init__(self, by_rank: ByRank, config: Any, device: torch.device) -> None:
        self._by_rank = {tensor_name(name): tensors for name, tensors in by_rank.items()}
        self._config, self._device = config, device
        self.copies: dict[str, list[Tensor]] = {}  # each [T, W]: one, or one for each rank that holds it whole
        self.partial_sums: dict[str, list[Tensor]] = {}
        self.slices: dict[str, int] = {}  # for one that is split by columns, into how many

    def routing(self, rows: slice) -> tuple[Tensor, Tensor] | None:
        """The first rank's. The others' logits are compared, and a rank that routes otherwise spoils the sum."""
        if TOPK_IDS not in self._by_rank or TOPK_WEIGHTS not in self._by_rank:
            return None
        ids, weights = (self._by_rank[name][0][rows].to(self._device) for name in (TOPK_IDS, TOPK_WEIGHTS))
        return (ids.long(), weights.float()) if ids.shape == weights.shape else None

    def whole(self, name: str, ours: Tensor, rows: slice) -> Tensor | None:
        """These rows of it. `ours` are the same rows, and tell how the ranks share it. None if it is not there."""
        if name not in self.copies and name in self._by_rank:
            ranks = [tensor.to(self._device) for tensor in self._by_rank.pop(name)]
            if copies := self._put_together(name, ranks, ours, rows):
                layout = self._layout(name, copies[0][rows], ours)
                self.copies[name] = list(map(layout, copies))
        return self.copies[name][0][rows] if name in self.copies else None

    def _put_together(self, name: str, ranks: list[Tensor], ours: Tensor, rows: slice) -> list[Tensor]:
        width, own = ours.shape[1], ranks[0].shape[1]
        if own != width:  # a KV head may be on several neighbouring ranks
            if not own or width % own or len(ranks) % (width // own):
                return []
            self.slices[name] = width // own
            repeats = len(ranks) // self.slices[name]
            return _distinct([torch.cat(ranks[first::repeats], 1) for first in range(repeats)])
        if len(copies := _distinct(ranks)) == 1 or not name.endswith(".output") or name == "layer.output":
            return copies
        total = torch.stack(ranks).float().sum(0)
        nearest = min(_distance(rank[rows], ours) for rank in ranks)
        if nearest < min(WHOLE_NOT_PARTIAL, _distance(total[rows], ours) / 2) or "norm" in name:
            return copies
        self.partial_sums[name] = ranks
        return [total]

    def _layout(self, name: str, theirs: Tensor, ours: Tensor) -> Callable[[Tensor], Tensor]:
        """Engines order RoPE's channels in either way, which attention does not notice if queries and keys agree."""
        chosen, least = (lambda x: x), CLEAR_IMPROVEMENT * _distance(theirs, ours)
        for layout in self._layouts(name, ours.shape[1]):
            if (distance := _distance(layout(theirs), ours)) < least:
                chosen, least = layout, distance
        return chosen

    def _layouts(self, name: str, width: int) -> Iterator[Callable[[Tensor], Tensor]]:
        config = self._config
        if rotated := getattr(config, "qk_rope_head_dim", 0):
            head = rotated + (getattr(config, "qk_nope_head_dim", 0) if name in (QUERY, KEY) else 0)
            applies = name == QUERY or name.endswith(KEY)
        else:
            heads = getattr(config, "num_attention_heads", 0) or 1
            head = rotated = getattr(config, "head_dim", 0) or config.hidden_size // heads
            # Elsewhere, projections with their rows in another order are a fault of loading.
            applies = name in (QUERY, KEY) or (name in _PROJECTIONS and config.model_type.startswith("llama4"))

        def reordered(order: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
            def layout(x: Tensor) -> Tensor:
                plain, turned = x.unflatten(1, (-1, head)).split([head - rotated, rotated], -1)
                return torch.cat([plain, order(turned)], -1).flatten(1)

            return layout

        if applies and width % head == 0 and rotated % 2 == 0:
            yield from map(reordered, (to_halves, to_pairs))


def _distinct(copies: list[Tensor]) -> list[Tensor]:
    """Only the first, if they differ by no more than rounding."""
    first = copies[0].float().nan_to_num()
    size = BF16_STEP * first.norm(dim=1)
    alike = all(((other.float().nan_to_num() - first).norm(dim=1) <= size).all() for other in copies[1:])
    return copies[:1] if alike else copies


def _distance(theirs: Tensor, ours: Tensor) -> float:
    """The median over tokens."""
    errors = (theirs.double() - ours.double()).norm(dim=1) / ours.double().norm(dim=1).clamp(min=1e-30)
    return errors.nan_to_num(torch.inf).median().item()
