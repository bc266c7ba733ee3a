"""The real trained MoE, and FP8 copies of it."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import Computed, dtype_name
from workbench.intent import with_settings

HUGE_ACTIVATIONS = (5, 23)  # layers
_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("block_sparse_moe.router.layer", "block_sparse_moe.input_linear"),
}


def with_values(checkpoint: Checkpoint, values: Mapping[str, Tensor | None]) -> Checkpoint:
    return checkpoint.with_tensors(
        {name: t if t is None else Computed(dtype_name(t.dtype), tuple(t.shape), t.clone) for name, t in values.items()}
    )


@torch.no_grad()
def calibrated(per_tensor: Checkpoint, original: Path) -> Checkpoint:
    """With static input scales, taken by transformers on other text than the comparison's."""
    from transformers import AutoModelForCausalLM

    largest: dict[str, float] = defaultdict(float)

    def record(name: str, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        largest[name] = max(largest[name], args[0].abs().max().item())
        for expert, weight in enumerate(module.get_parameter("gate_up_proj")) if name.endswith("experts") else ():
            gate, up = (args[0][(args[1] == expert).any(-1)] @ weight.T).chunk(2, -1)
            inner = (nn.functional.silu(gate) * up).abs().flatten()
            largest[f"{name}.down"] = max([largest[f"{name}.down"], *inner.topk(min(len(inner), 1)).values.tolist()])

    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.bfloat16)
    for name, module in model.named_modules():
        if name.endswith(("_proj", ".experts")):
            module.register_forward_pre_hook(partial(record, name))
    _calibrate(model, original)
    scales = {}
    for module in per_tensor.modules.values():
        if module.scale:
            place = module.place
            seen = module.name if place.role != "expert" else place.group + ".down" * (place.projection == "down")
            scales[f"{module.name}.input_scale"] = torch.tensor(largest[seen] / 448)
    return with_settings(with_values(per_tensor, scales), {"activation_scheme": "static"})


@torch.no_grad()
def smoothed(reference: Checkpoint) -> Checkpoint:
    """SmoothQuant at strength 0.5 on both norms of every layer, still in BF16."""
    from transformers import AutoModelForCausalLM

    assert reference.folder is not None
    largest: dict[str, Tensor] = defaultdict(lambda: torch.tensor(1e-5))

    def record(name: str, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        largest[name] = torch.maximum(largest[name], output.float().abs().amax((0, 1)))

    model = AutoModelForCausalLM.from_pretrained(reference.folder, dtype=torch.bfloat16)
    for name, module in model.named_modules():
        if name.endswith("layernorm"):
            module.register_forward_hook(partial(record, name))
    _calibrate(model, reference.folder)
    values = {}
    for norm, inputs in largest.items():
        layer, _, leaf = norm.rpartition(".")
        names = {f"{layer}.{part}.weight" for part in _READERS[leaf]}
        readers = {name: reference.tensors[name].read() for name in names}
        weights = torch.stack([w.flatten(0, -2).abs().amax(0) for w in readers.values()]).amax(0).float()
        factors = (inputs / weights).sqrt()
        values[f"{norm}.weight"] = (reference.tensors[f"{norm}.weight"].read() / factors).bfloat16()
        values |= {name: (weight * factors).bfloat16() for name, weight in readers.items()}
    return with_values(reference, values)


def _calibrate(model: Any, folder: Path) -> None:
    from transformers import AutoTokenizer

    for ids in AutoTokenizer.from_pretrained(folder)([topics[key] for key in sorted(topics)[:16]]).input_ids:
        model.model(torch.tensor([ids[:128]]))
