"""A device is checked against the CPU before its first use."""

from unittest import mock

import pytest
import torch

import workbench
from tests.gpu import pretend
from workbench.errors import LibraryChanged, WorkbenchError
from workbench.jobs.session import Session
from workbench.options import Options
from workbench.runners import device_check, devices
from workbench.runners.devices import make_runtime

QUICK = {"engine": "rules", "tokens": 32}
PRODUCTS = ("linear", "matmul", "__matmul__", "bmm")
BATCHED = PRODUCTS[1:]
ATTENTION = "scaled_dot_product_attention"


def in_pieces(product, x, matrix, *bias):
    """Sums in another order, and rounds each piece's sum, as cuBLAS may when it splits K."""
    pieces = zip(x.chunk(4, -1), matrix.chunk(4, -1 if product.__name__ == "linear" else -2), strict=False)
    return sum(product(*piece).float() for piece in pieces).to(x.dtype)


def flash(attend, query, key, value, scale, **_):
    """Rounds the scores' exponentials to BF16, and divides by their sum at the end."""
    key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], 1).float() for one in (key, value))
    scores = query.float() @ key.mT * scale
    exponentials = (scores - scores.amax(-1, keepdim=True)).exp().tril()
    return (exponentials.bfloat16().float() @ value / exponentials.sum(-1, keepdim=True)).bfloat16()


def times(factor, dtype=None):
    def kernel(function, *args, **kwargs):
        made = function(*args, **kwargs)
        return made * factor if dtype in (None, made.dtype) else made

    return kernel


def tf32(product, *operands):
    def cut(tensor):
        return ((tensor.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)

    return product(*(cut(one) if getattr(one, "dtype", None) == torch.float32 else one for one in operands))


def decoding(wrong):
    return {"float": lambda cast, codes: wrong(cast(codes)) if codes.dtype == torch.float8_e4m3fn else cast(codes)}


def one_row(factor):
    def kernel(function, *args, **kwargs):
        made = function(*args, **kwargs)
        made[-1, 0] *= factor
        return made

    return kernel


def raising(error):
    return mock.Mock(side_effect=error)


HONEST = dict.fromkeys(PRODUCTS, in_pieces) | {ATTENTION: flash}
HONEST |= dict.fromkeys(("rsqrt", "silu", "softmax", "cos", "sin", "logsumexp"), times(1 + 2**-22, torch.float32))
WRONG = {
    "fnuz": (decoding(lambda values: values / 2), "decoding FP8 block 128x128 was off by 0.5,"),
    "no subnormals": (decoding(lambda values: values * (values.abs() >= 2**-6)), "decoding FP8 block 128x128 was off"),
    "truncates": ({"round": lambda _, values: values.trunc()}, "rounding weights to INT4 .* was off"),
    "largest input": ({"abs": lambda _, values: values}, "rounding inputs for FP8 block 128x128 was off"),
    "tf32": (dict.fromkeys(PRODUCTS, tf32), "a float32 product in FP8 block 128x128 was off by 0.000"),
    "tf32 in batches": (dict.fromkeys(BATCHED, tf32), "the batched MoE in FP8 was off"),
    "one row of a batch": (dict.fromkeys(BATCHED, one_row(0.5)), "the batched MoE in FP8 was off"),
    "nan in a batch": (dict.fromkeys(BATCHED, one_row(torch.nan)), "the batched MoE in FP8 gave NaN"),
    "bf16 product": ({"linear": times(1.02, torch.bfloat16)}, "a BF16 product was off"),
    "not causal": (
        {ATTENTION: lambda attend, *args, **kwargs: attend(*args, **kwargs | {"is_causal": False})},
        "attention in BF16 was off",
    ),
    "rope": ({"sin": times(-1)}, "attention in BF16 was off"),
    "top-k": ({"topk": lambda top, *args, **kwargs: top(*args, **kwargs, largest=False)}, "the MoE in BF16 was off"),
    "logsumexp": ({"logsumexp": times(1.001)}, "the log-softmax was off"),
    "no kernel": (
        {ATTENTION: raising(RuntimeError("CUDA error: no kernel image\nCompile with"))},
        r"attention in BF16 failed \(RuntimeError: CUDA error: no kernel image\)",
    ),
}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_each_real_card_computes_what_the_cpu_does():
    devices._difference_from_cpu.cache_clear()
    for index in range(torch.cuda.device_count()):
        assert make_runtime(f"cuda:{index}").device == torch.device("cuda", index)


def test_a_card_that_only_rounds_otherwise_passes_with_half_of_each_limit():
    halved = {name: getattr(device_check, name) / 2 for name in ("FLOAT32_SUMS", "BF16_STEPS", "ROUNDED_OTHERWISE")}
    with pretend.pretend_card(own_kernels=HONEST), mock.patch.multiple(device_check, **halved):
        assert make_runtime("cuda").device == pretend.CARD


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_card_is_refused_with_the_step_that_differs(name):
    kernels, said = WRONG[name]
    with pretend.pretend_card(own_kernels=kernels):
        with pytest.raises(WorkbenchError, match=rf"^cuda:0 \(Pretend 100\) .* layer, {said}.* Use --device cpu\.$"):
            make_runtime()
        assert make_runtime("cpu").device.type == "cpu"


def test_a_value_that_falls_on_the_other_side_of_a_boundary_is_no_difference():
    def nudged(divide, values, scale):
        made = divide(values, scale)
        if scale.shape == (device_check.T, 1, 2, 1):  # in groups of 128: one value gets its next code
            made[0, 0, 0, 0] *= 1.125
            seen.append(made)
        return made

    seen = []
    with pretend.pretend_card(own_kernels={"div_": nudged}):
        assert make_runtime("cuda").device == pretend.CARD and seen


def test_a_card_is_checked_once_whatever_the_budget_and_the_callers_settings():
    watched = mock.Mock(side_effect=lambda attend, *args, **kwargs: attend(*args, **kwargs))
    with pretend.pretend_card(own_kernels={ATTENTION: watched}), torch.autocast("cpu"):
        state = torch.get_rng_state()
        assert make_runtime("cuda", "1MB").memory == 10**6 and torch.equal(state, torch.get_rng_state())
        first = watched.call_count
        make_runtime("cuda:0")
        assert watched.call_count == first > 0


def test_a_card_that_was_full_is_checked_again():
    with pretend.pretend_card(own_kernels={"linear": raising(torch.OutOfMemoryError())}):
        with pytest.raises(WorkbenchError, match="Out of memory on cuda:0"):
            make_runtime("cuda")
        pretend.kernels["linear"] = tf32
        with pytest.raises(WorkbenchError, match="a float32 product"):
            make_runtime("cuda")


def test_formats_are_checked_where_transformers_can_run_no_layer(monkeypatch):
    monkeypatch.setattr(device_check, "runnable", raising(LibraryChanged("transformers", "5.5.3", "too old")))
    with pretend.pretend_card(own_kernels={}):
        assert make_runtime("cuda").device == pretend.CARD
    with pretend.pretend_card(own_kernels=WRONG["fnuz"][0]), pytest.raises(WorkbenchError, match="decoding"):
        make_runtime("cuda")


def test_no_command_gives_a_verdict_from_a_wrong_card(demo_fp8, demo_bf16, tmp_path):
    rollouts = [{"prompt_token_ids": [5, 6], "response_token_ids": [7, 8], "rollout_logprobs": [-1.0, -1.0]}]
    commands = [
        lambda: workbench.compare(demo_fp8, demo_bf16, **QUICK),
        lambda: workbench.diff(demo_bf16, demo_fp8, **QUICK),
        lambda: workbench.record(demo_bf16, tmp_path / "recording.safetensors"),
        lambda: workbench.plan(demo_fp8, demo_bf16, **QUICK),
        lambda: workbench.fix(demo_fp8, tmp_path / "fixed", reference=demo_bf16, **QUICK),
        lambda: workbench.trace(model=demo_fp8, dump=tmp_path, **QUICK),
        lambda: workbench.mismatch(demo_fp8, demo_bf16, rollouts, engine="rules"),
        lambda: workbench.sync(demo_fp8, demo_bf16, **QUICK),
        lambda: workbench.generate(demo_fp8, "Hello", engine="rules"),
        lambda: Session(demo_fp8, demo_bf16, Options(**QUICK)).compare(),  # as the dashboard does
        lambda: workbench.load_model(demo_fp8, engine="rules").activations([[5, 6]], "lm_head"),
    ]
    with pretend.pretend_card(own_kernels=WRONG["fnuz"][0]):
        for command in commands:
            with pytest.raises(WorkbenchError, match=r"does not compute what the CPU does.*--device cpu"):
                command()
    assert list(tmp_path.iterdir()) == []
