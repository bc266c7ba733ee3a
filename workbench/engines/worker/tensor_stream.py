"""Named tensors over a socket: a line of JSON, then their bytes. Both ends use this file.

safetensors would copy each tensor twice more on either side, and a layer's experts are gigabytes.
"""

from __future__ import annotations

import json
from io import BufferedIOBase
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def send_tensors(tensors: dict[str, Tensor], stream: BufferedIOBase) -> None:
    header = {name: (str(tensor.dtype).removeprefix("torch."), tensor.shape) for name, tensor in tensors.items()}
    stream.write(json.dumps(header).encode() + b"\n")
    for tensor in tensors.values():
        stream.write(_bytes_of(tensor.cpu().contiguous()))
    stream.flush()


def receive_tensors(stream: BufferedIOBase) -> dict[str, Tensor]:
    import torch

    if not (line := stream.readline()):
        raise ConnectionError("no tensors arrived")
    tensors = {}
    for name, (dtype, shape) in json.loads(line).items():
        tensor = tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype))
        if stream.readinto(_bytes_of(tensor)) != tensor.nbytes:
            raise ConnectionError(f"only part of {name} arrived")
    return tensors


def _bytes_of(tensor: Tensor) -> memoryview:
    import torch

    # A dimension of size 1 may have any stride, and `view` needs a stride of 1.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data
