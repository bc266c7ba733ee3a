"""The real trained MoE, and FP8 copies of it."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import Computed, dtype_name
from workbench.intent import with_settings

HUGE_ACTIVATIONS = (5, 23)  # layers


def with_values(checkpoint: Checkpoint, values: Mapping[str, Tensor | None]) -> Checkpoint:
    return checkpoint.with_tensors(
        {name: t if t is None else Computed(dtype_name(t.dtype), tuple(t.shape), t.clone) for name, t in values.items()}
    )


@torch.no_grad()
def calibrated(per_tensor: Checkpoint, original: Path) -> Checkpoint:
    """With static input scales, taken by transformers on other text than the comparison's."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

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
    texts = [topics[key] for key in sorted(topics)[:16]]
    for ids in AutoTokenizer.from_pretrained(original)(texts).input_ids:
        model.model(torch.tensor([ids[:128]]))
    scales = {}
    for module in per_tensor.modules.values():
        if module.scale:
            place = module.place
            seen = module.name if place.role != "expert" else place.group + ".down" * (place.projection == "down")
            scales[f"{module.name}.input_scale"] = torch.tensor(largest[seen] / 448)
    return with_settings(with_values(per_tensor, scales), {"activation_scheme": "static"})
