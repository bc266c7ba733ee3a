"""One layer as a function of the user's own hidden states."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.errors import WorkbenchError
from workbench.inputs.tokens import Tokens
from workbench.intent.weights import Weights
from workbench.jobs.compare_setup import naming
from workbench.runners.emulation.calls import main_output
from workbench.runners.emulation.layer import load_layer
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.emulation.streaming import BatchedModel
from workbench.runners.runtime import Runtime


def layer_function(weights: Weights, meta_model: MetaModel, runtime: Runtime, index: int) -> Callable[..., Tensor]:
    """All but the routed experts is read now. Those are read as tokens choose them."""
    with runtime.computing():
        layer = load_layer(weights, meta_model, index)

    def one_sequence(hidden: Tensor, ids: list[int] | None) -> Tensor:
        model = BatchedModel.of(meta_model, Tokens([ids or [0] * len(hidden)], None))
        state = model.start(weights)
        (first,) = model.inputs(0, state)
        if hidden[0].numel() != first.hidden[0, 0].numel():
            widths = f"{first.hidden[0, 0].numel():,} values for each token, and this has {hidden[0].numel():,}"
            raise WorkbenchError(f"Layer {index} takes {widths}.")
        hidden = hidden.to(first.hidden).view_as(first.hidden)
        (given,) = model.inputs(index, state._replace(hidden=hidden[0], carried=(None,)))
        if ids is None and given.kwargs.get("input_ids") is not None:
            raise WorkbenchError("This model's layers also read the token ids. Give them as `ids`.")
        output = layer.run_whole(
            given.with_hidden(hidden), lambda part, expert: weights.read(Key(index, part, expert)).to(runtime.device)
        )
        return main_output(output)[0].flatten(1)

    def run(hidden: Tensor, ids: Sequence[int] | Sequence[Sequence[int]] | Tensor | None = None) -> Tensor:
        """`hidden` is [tokens, width] or [batch, tokens, width], from position 0 on. It comes back in the same form."""
        if (
            not isinstance(hidden, Tensor)
            or not hidden.is_floating_point()
            or hidden.ndim not in (2, 3)
            or not hidden.numel()
        ):
            raise WorkbenchError("A layer takes a tensor of floats: [tokens, width], or [batch, tokens, width].")
        batch = hidden.detach().reshape(-1, *hidden.shape[-2:])
        if ids is not None and torch.as_tensor(ids).shape != hidden.shape[:-1]:
            raise WorkbenchError(f"`ids` needs one id for each token: {list(hidden.shape[:-1])}.")
        by_row = [None] * len(batch) if ids is None else torch.as_tensor(ids).view(len(batch), -1).tolist()
        with runtime.computing(), naming(weights.checkpoint):
            outputs = [one_sequence(rows.clone(), own) for rows, own in zip(batch, by_row, strict=True)]
        return torch.stack(outputs).to(hidden).view_as(hidden)

    return run
