import math

import pytest
import torch

from workbench.inputs.tokens import Tokens
from workbench.measure.kl import perplexity_change, score
from workbench.runners.logits import Logits


@pytest.mark.parametrize("vocabulary", [[(0, 50)], [(0, 7), (7, 8), (8, 50)]], ids=["whole", "sliced"])
def test_any_source_of_log_probabilities_is_scored_as_torch_would(vocabulary, monkeypatch):
    monkeypatch.setattr("workbench.runners.logits.TOKENS_AT_ONCE", 4)
    torch.manual_seed(0)
    sequences = [torch.randint(50, (length,)).tolist() for length in (6, 3, 1)]
    reference = 3 * torch.randn(10, 50)
    other = (reference + torch.randn(10, 50)).log_softmax(-1)
    first, *models = (Logits.of(one)._replace(vocabulary=vocabulary) for one in (reference, other, reference + 5))
    own, noisy, shifted = score(first, models, Tokens(sequences, None))

    kl = torch.nn.functional.kl_div(other, reference.log_softmax(-1), reduction="none", log_target=True).sum(-1)
    torch.testing.assert_close(noisy.kl, kl, atol=1e-5, rtol=0)
    assert own.kl.max() == 0 and shifted.kl.max() < 1e-5
    assert torch.equal(noisy.top_id, other.argmax(-1))
    followed, targets = [0, 1, 2, 3, 4, 6, 7], [*sequences[0][1:], *sequences[1][1:]]
    assert noisy.perplexity == pytest.approx(other[followed, targets].mean().neg().exp().item(), rel=1e-5)


def test_perplexitys_interval_is_paired_and_holds_where_a_prompts_tokens_move_together():
    draw, tokens, held = torch.Generator().manual_seed(0), Tokens([[0] * 65] * 32, None), 0
    for _ in range(200):
        reference = 10 * torch.rand(32, 64, generator=draw)
        noise = 0.05 * torch.randn(32, 1, generator=draw) + 0.1 * torch.randn(32, 64, generator=draw)
        change = perplexity_change(reference.flatten(), (reference + math.log(1.1) + noise).flatten(), tokens)
        held += change.low < 0.1 < change.high
        assert change.high - change.low < 0.08  # unpaired, it would be 0.4
    assert 180 <= held <= 198


@pytest.mark.parametrize("loss", [[1.0], [1.0, math.nan], [1.0, math.inf], [1e4, 2e4]])
def test_there_is_no_interval_of_one_token_or_of_what_is_not_finite(loss):
    assert perplexity_change(torch.ones(len(loss)), torch.tensor(loss), Tokens([[0] * (len(loss) + 1)], None)) is None
