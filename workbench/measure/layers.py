"""Judges one layer of any runner against the same layer of another."""

import math

import torch
from torch import Tensor

from workbench.formats.format import Format
from workbench.measure.metrics import median_error, relative_error
from workbench.measure.records import LayerMetrics, Metric, PartMetrics, as_metric
from workbench.runners.runner import LAYER_OUTPUT, PARTS, TOPK_IDS, TOPK_WEIGHTS, Tensors, rows_of
from workbench.thresholds import BF16_STEP, FEWEST_KERNEL_TOKENS


def judge_layer(
    index: int,
    got: Tensors,
    wanted: Tensors,
    replayed: Tensors | None = None,
    control: Tensors | None = None,
    sample: Tensor | None = None,
) -> LayerMetrics:
    """`replayed` has parts on the inputs in `wanted`. `control` has what `got` and `replayed` should be at best.

    With a `sample` of tokens, the replayed parts hold only those.
    """
    sampled = rows_of(wanted, sample)

    def error(tensors: Tensors | None, name: str, right: Tensors = wanted) -> Metric:
        return median_error(tensors[name], right[name]) if tensors and name in tensors and name in right else None

    def judge_part(part: str) -> PartMetrics:
        isolated, given = error(replayed, f"{part}.output", sampled), f"{part}.input"
        nan_input = isolated is None and given in wanted and not wanted[given].isfinite().all()
        return PartMetrics(isolated, error(got, f"{part}.output"), nan_input)

    parts = {part: judge_part(part) for part in parts_in(wanted)}
    changed = None
    if routes(got) and routes(wanted):
        same = wanted[TOPK_IDS][:, :, None] == got[TOPK_IDS][:, None, :]  # top-k may differ
        changed = as_metric((~(same.any(1).all(1) & same.any(2).all(1))).float().mean().item())
    return LayerMetrics(
        index,
        status="ok" if got[LAYER_OUTPUT].isfinite().all() else "non-finite",
        hidden_error=error(got, LAYER_OUTPUT),
        hidden_expected=error(control, LAYER_OUTPUT),
        moe_error=parts["experts"].isolated if "experts" in parts else None,
        moe_expected=error(control, "experts.output", sampled),
        routing_changed=changed,
        parts=parts,
        isolated_tokens=None if sample is None else len(sample),
    )


def parts_in(tensors: Tensors) -> list[str]:
    """In the order of running."""
    return [name.removesuffix(".output") for name in tensors if name.removesuffix(".output") in PARTS]


def routes(tensors: Tensors) -> bool:
    """Whether its choice of experts means anything: the top of NaN logits is arbitrary."""
    names = (name for name in (TOPK_WEIGHTS, "router.output") if name in tensors)
    return TOPK_IDS in tensors and all(bool(tensors[name].isfinite().all()) for name in names)


def first_non_finite(tensors: Tensors) -> str | None:
    return next((part for part in parts_in(tensors) if not tensors[f"{part}.output"].isfinite().all()), None)


def shift_by_token(replayed: Tensors, wanted: Tensors, width: int) -> Tensor:
    """How far the replayed parts move each hidden state, for its size. Latent experts have another `width`."""
    hidden = wanted[LAYER_OUTPUT]
    shift = hidden.new_zeros(len(hidden), width, dtype=torch.float32)
    for name in (f"{part}.output" for part in parts_in(wanted) if part != "router"):
        if (right := wanted[name]).shape == shift.shape:
            shift += replayed[name].float() - right
    return shift.norm(dim=-1) / hidden.float().norm(dim=-1)


def gap_between(kernel: Tensor, emulated: Tensor, topk_ids: Tensor) -> float | None:
    """The mean over tokens, or the worst expert's median if that is larger. 1 if the kernel alone gives any NaN."""
    sound = emulated.float().norm(dim=-1).isfinite()
    errors, topk_ids = relative_error(kernel[sound], emulated[sound]).cpu(), topk_ids[sound].cpu()
    if not len(errors) or not errors.isfinite().all():
        return 1.0 if len(errors) else None
    by_expert = (errors[(topk_ids == expert).any(-1)] for expert in topk_ids.unique())
    medians = (some.median().item() for some in by_expert if len(some) >= FEWEST_KERNEL_TOKENS)
    return max(errors.mean().item(), *medians, 0)


def gap_limit(format: Format) -> float:
    """The largest gap that a sound kernel gives.

    Sound kernels differ in where they round to BF16 and how they sum, so down's inputs differ by up to a BF16 step, δ.
    Quantizing those with a relative step s moves a share δ/s of them by s each, which is an error of √(δ·s).
    """
    step = math.sqrt(12) * format.rounding_error  # rounding errors are spread evenly over one step
    return math.sqrt(BF16_STEP * step)
