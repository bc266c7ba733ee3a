import pytest
import torch

from workbench.measure.kl import sampled_kl
from workbench.runners.logits import Logits, log_probabilities
from workbench.runners.recording import sample_vocabulary


@pytest.mark.parametrize("lead", [0, 15, 22, 30])
def test_a_tokens_kl_is_estimated_however_certain_the_model_is(lead):
    draw, count, vocabulary = torch.Generator().manual_seed(lead), 200, [(0, 3000), (3000, 8000)]
    reference = 2 * torch.randn(count, 8000, generator=draw) + 10
    reference[:, 5] += lead
    model = reference + 0.2 * torch.randn(reference.shape, generator=draw)

    sources = [Logits.of(logits)._replace(vocabulary=vocabulary) for logits in (reference, model)]
    ids, logprobs, threshold = sample_vocabulary(sources[0], count)
    estimate = sampled_kl(logprobs, threshold, log_probabilities(sources[1], ids))
    own, other = (logits.double().log_softmax(1) for logits in (reference, model))
    exact = (own.exp() * (own - other)).sum(1)
    assert ((estimate - exact).abs() < 0.3 * exact + 1e-5).all()
    assert estimate.mean().item() == pytest.approx(exact.mean().item(), rel=0.02, abs=2e-6)
