"""Matrix products. Letters: T tokens, K inputs, N outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.formats.quantize import quantize_activations
from workbench.formats.weight import Weight
from workbench.runners.torch_private import HAS_AMX


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """As the engine's kernels compute it: both sides quantized, summed in float32, rounded to BF16."""
    if weight.scale is None:
        return F.linear(x, weight.data.to(x.dtype), bias)
    rounded = quantize_activations(x.flatten(0, -2), weight.scheme, weight.input_scale)
    product = torch.cat([multiply(rounded, tile.served().values()) for tile in weight.tiles()], -1)
    return (product if bias is None else product + bias).to(x.dtype).view(*x.shape[:-1], -1)


def multiply(x: Tensor, matrix: Tensor) -> Tensor:
    """[T, K] by [N, K], giving [T, N]."""
    # oneDNN compiles code for each shape, which outlasts an expert's product. So rows are padded to few shapes.
    if not x.is_cpu or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return F.linear(x, matrix)
    if HAS_AMX:
        return F.linear(x if x.dtype == torch.float32 else _padded(x, 32), matrix)[: len(x)]
    if x.dtype != torch.float32 or len(x) < 32:
        return F.linear(x, matrix)
    # Torch's default for float32 is the faster one on recent Xeons, and up to twice as slow elsewhere.
    return F.linear(_padded(x, 16).to_mkldnn(), matrix.contiguous()).to_dense()[: len(x)]


def _padded(x: Tensor, multiple: int) -> Tensor:
    return F.pad(x, (0, 0, 0, -len(x) % multiple))
