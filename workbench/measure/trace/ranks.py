"""Which rank a wrong step comes from."""

from functools import partial

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.engines.tracing.trace import TracedEngine
from workbench.formats.weight import Weight
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights
from workbench.measure.known_faults import KnownFault
from workbench.measure.trace.causes import WrongStep
from workbench.measure.trace.experts import share_gains
from workbench.measure.trace.steps import Step
from workbench.runners.emulation.points import EXPERTS, PROJECTION
from workbench.thresholds import CHANNEL_GROUP, STANDS_OUT, STEP_GAIN_LIMIT


def is_unreduced(wrong: WrongStep, earlier: Step) -> bool:
    """Whether each rank went on with its own partial sum of that `earlier` step."""
    copies, parts = wrong.step.copies, earlier.partial_sums
    if len(copies) != len(parts) or copies[0].shape != parts[0].shape:
        return False
    gaps = [(theirs.float() - wrong.ours).flatten() for theirs in copies]
    lacking = [(part.float() - earlier.copies[0]).flatten() for part in parts]
    return torch.cosine_similarity(torch.cat(gaps), torch.cat(lacking), dim=0).item() > 1 - STANDS_OUT


def rank_at_fault(wrong: WrongStep, engine: TracedEngine, rows: Tensor) -> int | None:
    """By its experts, by its columns of the output, or by its part of a sum in some failing `rows` of one sequence."""
    step, ranks = wrong.step, set()
    if engine.expert_ranks and step.point.step == EXPERTS:
        ranks = {engine.expert_ranks[expert] for expert in wrong.experts if expert < len(engine.expert_ranks)}
    elif step.slices == engine.ranks > 1:
        channels = (wrong.error.by_channels > 1).nonzero().flatten() * CHANNEL_GROUP
        ranks = set((channels * step.slices // wrong.theirs.shape[1]).tolist())
    elif step.slices == 1 < engine.ranks and step.point.step in (PROJECTION, EXPERTS) and len(rows):
        ranks = set(_by_partial_sums(wrong, engine.ranks, rows))
    return ranks.pop() if len(ranks) == 1 else None


def _by_partial_sums(wrong: WrongStep, ranks: int, rows: Tensor) -> list[int]:
    ours, parts = wrong.ours[rows].float(), []
    for rank in range(ranks):
        fault = KnownFault("", "", (), read=partial(_without_rank, rank, ranks))
        if (rest := wrong.step.trial(fault, wrong.step.tokens[rows])) is None:
            return []
        parts.append(ours - rest)
    gains = share_gains(wrong.theirs[rows] - ours, torch.stack(parts, 1))[0].median(0).values.abs()
    return (gains > STANDS_OUT * gains.max()).nonzero().flatten().tolist() if gains.max() > STEP_GAIN_LIMIT else []


def _without_rank(rank: int, ranks: int, model: Weights, key: Key, rows: Rows) -> Weight:
    """With zeros for that rank's inputs."""
    weight = model.read(key, rows)
    if weight.data.ndim != 2 or (key.expert is not None and key.part != "down"):
        return weight
    values = weight.bf16().clone()
    values.tensor_split(ranks, 1)[rank].zero_()
    return Weight(values)
