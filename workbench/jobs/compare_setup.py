"""Whether a model and its reference can be run side by side, each with its own config."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from workbench.cache import key_of
from workbench.checkpoint.architecture import family_of
from workbench.checkpoint.catalog import EMBEDDING
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import Stored
from workbench.diagnosis.finding import Finding
from workbench.diagnosis.module_table import ModuleTable
from workbench.diagnosis.settings import wrongly_tied
from workbench.engines.installs import home
from workbench.engines.worker.dependencies import stamp
from workbench.errors import NotRunnable, WorkbenchError
from workbench.inputs.prompt_rows import Prompt
from workbench.inputs.tokenizer import Tokenizer
from workbench.inputs.tokens import Tokens, tokenize
from workbench.measure.configs import FieldChange, config_changes
from workbench.measure.layer_cache import SavedRun
from workbench.measure.weights.pair import ModelPair
from workbench.options import Options
from workbench.runners.emulation.experts_module import require_same_experts
from workbench.runners.emulation.meta_model import MetaModel, why_not_runnable
from workbench.runners.emulation.requirements import first_misfit, least_memory, needed_shapes
from workbench.runners.recording import Recording
from workbench.runners.runtime import Runtime


@dataclass(frozen=True)
class Setup:
    meta_models: tuple[MetaModel, MetaModel] | None = None  # the model's and the reference's, if they can be run
    obstacle: str = ""  # otherwise why not
    changes: list[FieldChange] | None = None  # in the config, where both could be built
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
    for side in (model, reference):
        if family_of(side) is None:
            return Setup(obstacle=why_not_runnable(side) or "")
    obstacle = why_not_runnable(model)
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
    return Setup(None if obstacle else (own, theirs), obstacle or "", None if pair.self_referenced else changes)


@contextmanager
def naming(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except NotRunnable as error:
        raise WorkbenchError(f"{cannot_be_run(checkpoint.name, error)}.") from None


def tokens_for(
    meta_model: MetaModel,
    prompts: list[Prompt],
    options: Options,
    runtime: Runtime,
    reference: Checkpoint,
    model: Checkpoint,
    recording: Recording | None = None,
) -> Tokens:
    """By the reference's tokenizer, or else the model's. Raises if a layer would not fit in memory with them."""
    shapes = needed_shapes(meta_model)
    if recording is None:
        tokenizer, window = Tokenizer.find(reference, model), reference.size("max_position_embeddings")
        tokens = tokenize(prompts, options.tokens, tokenizer, shapes[EMBEDDING][0], window)
    elif recording.vocabulary != meta_model.vocabulary:
        sizes = f"{recording.vocabulary:,} tokens, and {model.name} has {meta_model.vocabulary:,}"
        raise WorkbenchError(f"{recording.name} was recorded from another model: its vocabulary has {sizes}.")
    else:
        tokens = recording.tokens
    runtime.require(least_memory(meta_model, shapes, tokens.count), f"One layer with {tokens.count:,} tokens")
    return tokens


def saved_run(
    table: ModuleTable, pair: ModelPair, tokens: Tokens, options: Options, runtime: Runtime
) -> SavedRun | None:
    """Only where something is streamed from the hub, since that is what takes hours."""
    shards = [{t.shard for t in side.tensors.values() if isinstance(t, Stored)} for side in pair.checkpoints]
    if not any(shard.remote for own in shards for shard in own):
        return None
    for side in pair.checkpoints:  # a name and a commit do not stand for weights that a fix or an update has made
        if not all(
            isinstance(tensor, Stored) and tensor.name == name and tensor.shard.traffic is side.traffic
            for name, tensor in side.tensors.items()
        ):
            return None
    states = [
        (side.name, side.commit, side.config, side.side_config, sorted(stamp(str(s.path)) for s in own if s.path))
        for side, own in zip(pair.checkpoints, shards, strict=True)
    ]
    facts = states, tokens.digest, table.engine.deployment, table.report.version, options.kernel, options.layers
    return SavedRun(home() / "runs" / key_of(repr((facts, runtime.device))))
