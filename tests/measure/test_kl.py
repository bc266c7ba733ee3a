import pytest
import torch

from workbench.inputs.tokens import Tokens
from workbench.measure.kl import score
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
