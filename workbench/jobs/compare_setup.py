"""Whether a model and its reference can be run side by side, each with its own config."""

from dataclasses import dataclass, field

import torch

from workbench.checkpoint.architecture import family_of
from workbench.diagnosis.finding import Finding
from workbench.diagnosis.settings import wrongly_tied
from workbench.errors import WorkbenchError
from workbench.numerics.calls import NotRunnable
from workbench.numerics.configs import FieldChange, config_changes
from workbench.numerics.experts_module import require_same_experts
from workbench.numerics.meta_model import MetaModel, why_not_runnable
from workbench.numerics.pair import ModelPair
from workbench.numerics.requirements import first_misfit, needed_shapes


@dataclass(frozen=True)
class Setup:
    meta_models: tuple[MetaModel, MetaModel] | None = None  # the model's and the reference's, if they can be run
    obstacle: str = ""  # otherwise why not
    changes: list[FieldChange] = field(default_factory=list)
    configs_compared: bool = False
    other_model: str = ""  # the evidence that the reference is another model altogether


def size_obstacle(name: str, findings: list[Finding]) -> str | None:
    if any(found.code == "size-mismatch" for found in findings):
        return cannot_be_run(name, "its config and its tensors disagree")
    return None


def set_up(pair: ModelPair, known: list[Finding], device: torch.device) -> Setup:
    try:
        return _set_up(pair, known, device)
    except NotRunnable as error:
        return Setup(obstacle=cannot_be_run(pair.model.checkpoint.name, error))


def cannot_be_run(name: str, why: object) -> str:
    return f"{name} cannot be run: {why}"


def _set_up(pair: ModelPair, known: list[Finding], device: torch.device) -> Setup:
    model, reference = pair.model.checkpoint, pair.reference.checkpoint
    if obstacle := size_obstacle(model.name, known):
        return Setup(obstacle=obstacle)
    obstacle = why_not_runnable(model)
    if family_of(model) is None:
        return Setup(obstacle=obstacle or "")
    if family_of(reference) is None:
        return Setup(obstacle=why_not_runnable(reference) or "")
    own = theirs = MetaModel(pair.model, device)
    changes = []
    if not pair.self_referenced:
        theirs = MetaModel(pair.original, device)
        changes = config_changes(model, reference) + wrongly_tied(pair, own.tied)
        if own.parameters.converted != theirs.parameters.converted and not changes:
            obstacle = obstacle or "The model and the reference split some tensors differently"
        if not changes and own.tied == theirs.tied:
            theirs = own

    shapes = needed_shapes(own)
    if obstacle is None and (misfit := first_misfit(pair.model, own, shapes)):
        obstacle = cannot_be_run(model.name, misfit)
    if obstacle is None and (misfit := first_misfit(pair.original, theirs, shapes)):
        if reference.absent or why_not_runnable(reference):
            raise WorkbenchError(f"The reference {reference.name} cannot be used: {misfit}.")
        return Setup(other_model=misfit)
    if obstacle is None and theirs is not own and needed_shapes(theirs) != shapes:
        obstacle = "The two configs need different tensors, so their layers cannot be run side by side"
    obstacle = obstacle or why_not_runnable(reference)
    if not obstacle:
        require_same_experts(theirs, pair.original)
    return Setup(None if obstacle else (own, theirs), obstacle or "", changes, not pair.self_referenced)
