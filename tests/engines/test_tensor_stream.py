import io

import pytest
import torch

from workbench.engines.worker.tensor_stream import receive_tensors, send_tensors

VALUES = torch.arange(24.0).view(2, 3, 4)
TENSORS = {
    "codes": VALUES.to(torch.float8_e4m3fn),
    "transposed": VALUES.bfloat16().mT,
    "offset": VALUES[1],
    "one strided value": VALUES[1:, 2, 3],
    "scalar": torch.tensor(3, dtype=torch.int32),
    "empty": VALUES[:0],
}


def sent():
    send_tensors(TENSORS, stream := io.BytesIO())
    return stream.getvalue()


def test_tensors_arrive_as_they_were_sent():
    received = receive_tensors(io.BytesIO(sent()))
    assert received.keys() == TENSORS.keys()
    for name, tensor in TENSORS.items():
        assert received[name].dtype == tensor.dtype and torch.equal(received[name].float(), tensor.float())


@pytest.mark.parametrize("kept", [0, -1])
def test_a_stream_that_ends_early_is_an_error(kept):
    with pytest.raises(ConnectionError):
        receive_tensors(io.BytesIO(sent()[:kept]))
