"""What a reproducer holds, taken from a wrong step while its tensors are at hand.

Activations can be turned back into text. So of the user's own prompts it takes one token's row at most, unless asked.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from workbench.checkpoint.parsing import Json
from workbench.measure.trace.causes import WrongStep
from workbench.measure.trace.steps import Step
from workbench.reproducer.evidence import Evidence, Outputs
from workbench.reproducer.inputs import Inputs, Model, Recipe, needs_context
from workbench.runners.emulation import points
from workbench.runners.traced import tensor_name

_TRIES = 3  # sets of tokens, since each may read other experts
_ONE_ROW = (
    "The reproducer has one row that was computed from your prompts, with no id or text. It may tell that one token."
)
_NO_CONTEXT = "It lacks that token's context, which only `--quote-prompts` lets in."
_TOO_PRIVATE = (
    "No reproducer was written: the fault shows only over several tokens that are not known to be built in, "
    "and activations can be turned back into text. `--quote-prompts` lets them in."
)
_TOO_FAINT = "No reproducer was written: the fault shows in no set of tokens by itself. `--save DIR` keeps all of them."


@dataclass(frozen=True, eq=False)
class Case:
    module: str
    step: str
    layer: int | None
    kernel: str
    rank: int | None
    tensors: dict[str, Tensor]  # on the CPU, with `expected` and `actual`
    stored_as: dict[str, str]  # the checkpoint's name for each weight
    emulated: list[str]  # the inputs that the trace does not have
    is_net: bool  # the outputs are without what the step only passes on
    evidence: Evidence
    recipe: Recipe | None  # None unless it gives `expected`
    errors: tuple[float, float]  # the engine's and ours, as the script prints them
    tokens: list[Json]  # where each is, if that may be told


def case_of(wrong: WrongStep, model: Model, quote_prompts: bool) -> tuple[Case | None, list[str]]:
    """With notes for the user."""
    outputs, step = Outputs(wrong), wrong.step
    builtin = torch.tensor([one.builtin for one in model.trace.sequences for _ in one.ids])[step.tokens.cpu()]
    builtin, context = builtin.to(step.tokens.device), needs_context(step)
    every = torch.ones_like(builtin)
    for allowed in (builtin, every) if quote_prompts else (builtin,):
        if case := _best(outputs, outputs.evidence(allowed, context), model, is_private=False):
            return case, []
    others = list(outputs.evidence(every, earliest=False))
    if case := _best(outputs, (one for one in others if len(one.rows) == 1), model, is_private=True):
        return case, [f"{_ONE_ROW} {_NO_CONTEXT}" if context else _ONE_ROW]
    return None, [_TOO_PRIVATE if others else _TOO_FAINT]


def _best(outputs: Outputs, found: Iterator[Evidence], model: Model, is_private: bool) -> Case | None:
    """The first that plain torch computes, or else the first."""
    first = None
    for evidence in islice(found, _TRIES):
        case = _case(outputs, evidence, model, is_private)
        if case.recipe:
            return case
        first = first or case
    return first


def _case(outputs: Outputs, evidence: Evidence, model: Model, is_private: bool) -> Case:
    step, rows = outputs.wrong.step, evidence.rows
    inputs = Inputs(model, step, step.tokens[rows])
    inputs.gather(with_context=not is_private)
    own = {"expected": outputs.expected[rows], "actual": outputs.actual[rows], **evidence.arguments}
    tensors = {name: one.detach().cpu().contiguous().clone() for name, one in (inputs.tensors | own).items()}
    computed = _computed(inputs.recipes, tensors, evidence, outputs.limits[rows].cpu())
    recipe, reference = next(computed, (None, tensors["expected"]))
    return Case(
        module=model.names.module(step.layer, step.point.module, step.point.step),
        step=step.point.step,
        layer=step.layer,
        kernel=_kernel(model.trace.engine.kernels, step),
        rank=outputs.wrong.rank,
        tensors=tensors,
        stored_as=inputs.stored_as,
        emulated=inputs.emulated,
        is_net=outputs.is_net,
        evidence=evidence,
        recipe=recipe,
        errors=(evidence.error(tensors["actual"], reference), evidence.error(tensors["expected"], reference)),
        tokens=[] if is_private else _places(model, inputs.tokens.tolist()),
    )


def _computed(
    recipes: list[Recipe], tensors: dict[str, Tensor], evidence: Evidence, limits: Tensor
) -> Iterator[tuple[Recipe, Tensor]]:
    """Those that give our output within each token's limit, and show the engine's to be wrong."""
    expected, actual = tensors["expected"].float(), tensors["actual"]
    for recipe in recipes:
        try:
            output = recipe.function(tensors, recipe.settings)
        except (KeyError, RuntimeError):  # this module has other tensors, or other shapes
            continue
        if output.shape == expected.shape and ((output - expected).norm(dim=1) <= limits * expected.norm(dim=1)).all():
            ours, theirs = (evidence.error(one, output) <= evidence.limit for one in (expected, actual))
            if ours and not theirs:
                yield recipe, output


def _kernel(kernels: dict[str, str], step: Step) -> str:
    wanted = tensor_name(f"{step.point.module}.output")
    if step.point.step == points.ROUTING:  # it is often part of the experts' kernel
        wanted = "mlp.experts.output"
    elif step.point.step == points.ATTENTION:
        return next((kernel for name, kernel in reversed(kernels.items()) if name.endswith("attn")), "")
    return next((kernel for name, kernel in kernels.items() if tensor_name(f"{name}.output") == wanted), "")


def _places(model: Model, tokens: list[int]) -> list[Json]:
    every = [(one, at) for one in model.trace.sequences for at in range(len(one.ids))]
    kept = (every[token] for token in tokens)
    return [{"position": at, "decoded": at >= one.prefilled, "token_ids": one.ids[: at + 1]} for one, at in kept]
