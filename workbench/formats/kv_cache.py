"""Keys and values as an FP8 cache holds them. Letters: B batch, L length, D a head's width."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.formats.exact import divide
from workbench.formats.quantize import AMAX_FLOOR

_DTYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass(frozen=True, eq=False)
class KvCache:
    dtype: str
    scales: dict[str, Tensor] | None  # of `k` and `v`, one or one a head. None fits them to what is stored

    @staticmethod
    def supports(dtype: str) -> bool:
        return dtype in _DTYPES

    def limit(self, x: Tensor, kind: str) -> Tensor:
        """The largest magnitude that it holds, shaped to fit `x`, which is [B, heads, L, D] or has no heads."""
        if self.scales is None:
            return x.float().abs().amax().clamp(min=AMAX_FLOOR)
        scale = self.scales[kind].to(x.device).flatten()
        scale = scale[:, None, None] if x.ndim == 4 and len(scale) == x.shape[1] else scale.max()
        return scale * torch.finfo(_DTYPES[self.dtype]).max

    def rounded(self, x: Tensor, kind: str) -> Tensor:
        dtype = _DTYPES[self.dtype]
        largest = torch.finfo(dtype).max
        scale = divide(self.limit(x, kind), largest)
        return ((x.float() / scale).clamp(-largest, largest).to(dtype).float() * scale).to(x.dtype)
