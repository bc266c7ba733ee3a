"""Matrix products. Letters: T tokens, K inputs, N outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.formats.quantize import quantize_activations
from workbench.formats.weight import Weight
from workbench.runners.runtime import FAST_BF16
from workbench.runners.torch_private import HAS_AMX, HAS_BF16

_FEWEST_WIDENED = 8  # rows. With fewer, converting the matrix takes longer than the product
_SMALLEST_WIDENED = 1 << 19  # values. A smaller matrix costs little either way, so it keeps transformers' last bits
# Torch's default for float32 is the faster one with AVX2 and on recent Xeons, and up to twice as slow elsewhere.
_ONEDNN_FOR_FLOAT32 = not HAS_AMX and torch.backends.cpu.get_cpu_capability() != "AVX2"


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """As the engine's kernels compute it: both sides quantized, summed in float32, rounded to BF16."""
    rows = x.reshape(-1, x.shape[-1])
    if weight.scale is None:
        matrix = weight.data.to(x.dtype)
        if not _widens(rows, matrix):
            return F.linear(x, matrix, bias)
        product = _in_float32(rows, matrix)
    else:
        rounded = quantize_activations(rows, weight.scheme, weight.input_scale)
        product = torch.cat([multiply(rounded, tile.served().values()) for tile in weight.tiles()], -1)
    return (product if bias is None else product + bias).to(x.dtype).view(*x.shape[:-1], -1)


def multiply(x: Tensor, matrix: Tensor) -> Tensor:
    """[T, K] by [N, K], giving [T, N]."""
    if _widens(x, matrix):
        return _in_float32(x, matrix).to(x.dtype)
    # oneDNN compiles code for each shape, which outlasts an expert's product. So rows are padded to few shapes.
    if not _may_reorder(x):
        return F.linear(x, matrix)
    if x.dtype != torch.float32:
        return F.linear(_padded(x, 32) if HAS_AMX else x, matrix)[: len(x)]
    if not _ONEDNN_FOR_FLOAT32 or len(x) < 32:
        return F.linear(x, matrix)
    return F.linear(_padded(x, 16).to_mkldnn(), matrix.contiguous()).to_dense()[: len(x)]


def _may_reorder(x: Tensor) -> bool:
    return x.is_cpu and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def _widens(x: Tensor, matrix: Tensor) -> bool:
    """With no BF16 instructions, torch's product takes eight times as long as the same sums in float32."""
    slow = x.dtype == torch.bfloat16 and not HAS_BF16 and len(x) >= _FEWEST_WIDENED
    return slow and matrix.numel() >= _SMALLEST_WIDENED and FAST_BF16.get() and _may_reorder(x)


def _in_float32(x: Tensor, matrix: Tensor) -> Tensor:
    rows = x.float()
    columns = [multiply(rows, tile.values()) for tile in Weight(matrix).tiles()]
    return torch.cat(columns, -1) if columns[1:] else columns[0]


def _padded(x: Tensor, multiple: int) -> Tensor:
    return F.pad(x, (0, 0, 0, -len(x) % multiple))
