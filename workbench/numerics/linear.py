"""Matrix products. Letters: T tokens, K inputs, N outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.formats.quantize import quantize_activations
from workbench.formats.weight import Weight


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """As the engine's kernels compute it: both sides quantized, summed in float32, rounded to BF16."""
    if weight.scale is None:
        return F.linear(x, weight.data.to(x.dtype), bias)
    rounded = quantize_activations(x.flatten(0, -2), weight.scheme, weight.input_scale)
    product = torch.cat([multiply(rounded, tile.served().values()) for tile in weight.tiles()], -1)
    return (product if bias is None else product + bias).to(x.dtype).view(*x.shape[:-1], -1)


def multiply(x: Tensor, matrix: Tensor) -> Tensor:
    """[T, K] by [N, K], giving [T, N]."""
    if x.dtype != torch.float32 or not x.is_cpu or len(x) < 32 or not torch.backends.mkldnn.is_available():
        return F.linear(x, matrix)
    # oneDNN is up to twice as fast as the default here, but compiles for each shape, so rows are padded to few shapes.
    return F.linear(F.pad(x, (0, 0, 0, -len(x) % 16)).to_mkldnn(), matrix.contiguous()).to_dense()[: len(x)]
