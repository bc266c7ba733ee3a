"""A wrong reference says nothing of the model, in the result and on the page."""

import pytest
import torch

import workbench
from tests.faults import FAULTS, S, expert
from tests.models import edited, problems
from tests.views.board import Board

QUICK = {"tokens": 64, "engine": "rules"}


@pytest.fixture(scope="module")
def tuned(demo_bf16, tmp_path_factory):
    def fine_tune(tensors, _):
        for tensor in tensors.values():
            tensor += 0.2 * tensor.std() * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))

    return edited(demo_bf16, tmp_path_factory.mktemp("tuned") / "model", fine_tune)


def test_a_sound_model_is_undecided_and_no_layer_or_weight_is_called_bad(demo_fp8, tuned):
    board = Board(demo_fp8, tuned)
    assert board.result.status == "undecided" and problems(board.result) == {"wrong-reference": set()}
    assert "is not the model that" in board.page.select_one(".verdict strong").get_text()
    assert "Correct or clear the BF16 reference" in board.text and "bad layer" not in str(board.page)
    assert "not judged" in board.press(board.inspector.inspect).page.select_one(".inspected").get_text()


def test_a_limit_on_kl_and_a_sample_are_undecided_too(demo_fp8, tuned):
    gated = workbench.compare(demo_fp8, tuned, max_kl=1e-6, **QUICK)
    assert gated.status == "undecided" and "KL against its limit" in gated.verdict
    assert workbench.compare(demo_fp8, tuned, sample="30%", engine="rules").status == "undecided"


def test_the_models_own_errors_and_nans_still_count(broken, demo_fp8, tuned, tmp_path):
    def overflow(tensors, _):
        for name in ("gate", "up"):
            tensors[expert(4, name) + S] *= 1e22

    overflowing = edited(demo_fp8, tmp_path / "model", overflow)
    for model, code in ((broken, "unquantized-in-fp8-module"), (overflowing, "kl-out-of-range")):
        result = workbench.compare(model, tuned, **QUICK)
        assert [found.code for found in result.errors] == [code] and result.wrong_reference


def test_swapped_inputs_are_a_finding_and_the_original_is_not_blamed(demo_fp8, demo_bf16, tmp_path):
    faulty = edited(demo_fp8, tmp_path / "faulty", FAULTS["scales_doubled"].plant)
    for quantized in (demo_fp8, faulty):
        result = workbench.compare(demo_bf16, quantized, **QUICK)
        assert result.status == "undecided" and problems(result) == {"wrong-reference": set()}
        assert result.wrong_reference.details["cause"] == "swapped"


def test_a_nan_in_the_reference_is_not_the_models(demo_fp8, demo_bf16, tmp_path):
    reference = edited(demo_bf16, tmp_path / "nan", lambda t, _: t[f"{expert(4, 'down')}.weight"].fill_(torch.nan))
    result = workbench.compare(demo_fp8, reference, **QUICK)
    assert result.status == "undecided" and result.wrong_reference.details["cause"] == "not-finite"


def test_scrambled_weights_beside_the_same_embedding_are_the_models_fault(demo_fp8, demo_bf16, tmp_path):
    def scramble(tensors, _):
        for name, tensor in tensors.items():
            if tensor.dtype == torch.float8_e4m3fn:
                tensors[name] = tensor.view(torch.uint8).roll(1, 1).view(tensor.dtype)

    result = workbench.compare(edited(demo_fp8, tmp_path / "scrambled", scramble), demo_bf16, **QUICK)
    assert [found.code for found in result.errors] == ["unexplained-error"] and not result.wrong_reference
