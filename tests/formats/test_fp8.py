import random

import pytest
import torch

from workbench.formats import FORMATS, SCHEMES
from workbench.formats.fp8 import BLOCK, CHANNEL, FP8, TENSOR
from workbench.formats.quantize import quantize, quantize_activations
from workbench.formats.weight import Weight
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.linear import linear, multiply

E4M3 = torch.float8_e4m3fn


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("with_nan", [False, True])
def test_every_code_decodes_as_torch_decodes_it(with_nan):
    codes = torch.tensor([[c for c in range(256) if with_nan or c & 0x7F != 0x7F]], dtype=torch.uint8).view(E4M3)
    values = Weight(codes, torch.ones(1, 1), (1, 256), CHANNEL).values()
    torch.testing.assert_close(values, codes.float(), rtol=0, atol=0, equal_nan=True)


def test_values_out_of_range_saturate():
    assert FP8.encode(torch.tensor([1e9, -torch.inf, 449])).float().tolist() == [448, -448, 448]


@pytest.mark.parametrize("scheme", [BLOCK, CHANNEL, TENSOR], ids=str)
def test_quantizing_equals_a_loop_over_blocks(scheme):
    draw = random.Random(0)
    for _ in range(8):
        matrix = noise(draw.randrange(1, 300), draw.randrange(1, 300)).bfloat16()
        weight, (rows, columns) = quantize(matrix, scheme), scheme.block_of(matrix.shape)
        values = weight.values()
        for row in range(0, matrix.shape[0], rows):
            for column in range(0, matrix.shape[1], columns):
                at = slice(row, row + rows), slice(column, column + columns)
                scale = matrix[at].float().abs().max() / 448
                assert weight.scale[row // rows, column // columns] == scale
                assert torch.equal(values[at], (matrix[at].float() / scale).clamp(-448, 448).to(E4M3).float() * scale)


def test_any_rows_of_a_weight_keep_their_scales():
    weight, draw = quantize(noise(576, 200) * torch.arange(576)[:, None], BLOCK), random.Random(0)
    for _ in range(30):
        start, stop = sorted(draw.sample(range(577), 2))
        assert torch.equal(weight.rows(start, stop).values(), weight.values()[start:stop])


def test_all_zero_block_gets_a_positive_scale():
    weight = quantize(torch.zeros(128, 256), BLOCK)
    assert (weight.scale > 0).all() and not weight.values().any()


def test_a_huge_activation_flushes_only_its_own_group():
    x = torch.full((2, 256), 1e-3)
    x[0, 0] = 14_000
    assert (quantize_activations(x, BLOCK) == 0).sum(-1).tolist() == [127, 0]
    assert (quantize_activations(x, CHANNEL) == 0).sum(-1).tolist() == [255, 0]


@pytest.mark.parametrize("rows", [0, 1, 33, 100])
def test_products_keep_float32_precision(rows):
    x, matrix = noise(rows, 300), noise(70, 300)
    torch.testing.assert_close(multiply(x, matrix), (x.double() @ matrix.double().T).float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 33])
def test_bf16_products_in_float32_differ_from_torchs_by_the_last_bit_at_most(rows, monkeypatch):
    monkeypatch.setattr("workbench.runners.emulation.linear.HAS_BF16", False)
    monkeypatch.setattr("workbench.formats.weight.TILE", 1)
    x, matrix, bias = (noise(*shape).bfloat16() for shape in ((rows, 600), (900, 600), (1, 900)))
    wanted = torch.nn.functional.linear(x.double(), matrix.double(), bias[0].double())
    with make_runtime("cpu").computing():
        got = linear(x[None], Weight(matrix), bias[0])[0]
    assert got.dtype == torch.bfloat16 and (got == wanted.bfloat16()).float().mean() > 0.99
    torch.testing.assert_close(got.double(), wanted, rtol=2**-7, atol=1e-4)


def edge_values():
    """Every BF16 value, which has each code and each tie, with its neighbours in float32."""
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32) << 16
    return torch.cat([bits, bits | 1, bits | 0x8000, bits | 0xFFFF]).view(torch.float32)


@pytest.mark.parametrize("format", [format for format in FORMATS if format.quantized], ids=str)
def test_the_ways_that_overwrite_give_the_bits_of_encode_and_decode(format):
    values = edge_values() if format is FP8 else edge_values().nan_to_num(0)  # the others have no code for NaN
    codes = format.encode(values)
    assert torch.equal(format.encode_(values.clone()).view(torch.uint8), codes.view(torch.uint8))
    (decoded, factor), rounded, known = format.decode(codes), format.round_(values.clone()), ~values.isnan()
    assert torch.equal(rounded[known].view(torch.int32), (decoded * factor)[known].view(torch.int32))
    assert rounded[~known].isnan().all()


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
def test_rounding_leaves_its_input_alone(scheme):
    x = noise(128, 256)
    quantize(x, scheme), quantize_activations(x, scheme)
    assert torch.equal(x, noise(128, 256))
