"""The judges take any runner's tensors. This one has no checkpoint, no weights and no engine."""

import pytest
import torch

from workbench.inputs.tokens import Tokens
from workbench.measure.kl import judge_outputs
from workbench.measure.layers import first_non_finite, judge_layer
from workbench.progress import silent
from workbench.runners.logits import Logits
from workbench.runners.runner import LAYERS, LOGITS, Runner, run_layers

TOKENS = Tokens([[0, 1, 2, 1]], None)
HIDDEN = torch.tensor([[3.0, 4.0], [0.0, 5.0], [4.0, 3.0], [5.0, 0.0]])
HEAD = torch.tensor([[0.2, 0.0, -0.2], [0.0, 0.2, 0.1]])


class ByHand(Runner):
    """Each layer adds its experts' output, which is their input, to the hidden state."""

    gives, tokens = (LAYERS, LOGITS), TOKENS

    def __init__(self, gains=(1, 1, 1), misrouted=()):
        self.hidden, self.gains, self.misrouted = HIDDEN, gains, misrouted

    def step(self, index, tick):
        experts = self.gains[index] * self.hidden
        self.hidden = self.hidden + experts
        return {
            "experts.output": experts,
            "topk_ids": torch.tensor([[1, 2] if (index, token) in self.misrouted else [0, 1] for token in range(4)]),
            "layer.output": self.hidden,
        }

    def logits(self):
        return Logits.of(self.hidden @ HEAD / 8)


def judged(model):
    steps = run_layers([model, reference := ByHand()], range(3), silent, "")
    return [judge_layer(index, *tensors) for index, tensors in steps], *judge_outputs(reference, [model])


def test_equal_streams_have_no_error():
    layers, output = judged(ByHand())
    assert {(one.status, one.hidden_error, one.routing_changed) for one in layers} == {("ok", 0, 0)}
    assert (output.kl, output.top1_agreement) == (0, 1)


def test_a_gain_and_a_changed_choice_show_in_their_layer_and_in_kl():
    layers, output = judged(ByHand(gains=(1, 1.5, 1), misrouted=[(2, 3)]))
    assert [one.parts["experts"].cumulative for one in layers] == [0, 0.5, 0.25]
    assert [one.hidden_error for one in layers] == [0, 0.25, 0.25]
    assert [one.routing_changed for one in layers] == [0, 0, 0.25]
    right, wrong = ((gain * HIDDEN @ HEAD).log_softmax(1) for gain in (1, 1.25))
    assert output.kl == pytest.approx((right.exp() * (right - wrong)).sum(1).mean().item(), rel=1e-3)


def test_nan_is_found_in_its_part():
    model = ByHand(gains=(1, torch.nan, 1))
    assert [first_non_finite(step) for _, (step,) in run_layers([model], range(2), silent, "")] == [None, "experts"]
    assert [one.status for one in judged(ByHand(gains=(1, torch.nan, 1)))[0]] == ["ok", "non-finite", "non-finite"]
