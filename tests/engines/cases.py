"""Seeded checkpoints with random ignore lists, stored dtypes, layouts and misnamed scales."""

import random
import re

from tests.engines import tiny
from workbench.checkpoint.model import Checkpoint


def _spellings(module):
    """Ways in which people have tried to list a module. Most do not work."""
    name, group = module.name, module.place.group
    parent, _, leaf = name.rpartition(".")
    return [
        *[name] * 3,
        group,
        parent,
        leaf,
        ".".join(name.split(".")[-2:]),
        name.removeprefix("model."),
        name.replace("model.language_model.", "language_model.model."),
        f"{name}.weight",
        f"re:.*{leaf}$",
        f"re:{re.escape(group)}.*",
        f"*{leaf}",
        f"{parent}*",
    ]


def _layout(rng, family):
    if rng.random() < 0.6:
        return None
    return rng.choice(["gate_proj", "w1", "fused", *["granite"] * (family == "granitemoe")])


def generate(seed):
    """A checkpoint and a tensor-parallel size."""
    rng = random.Random(seed)
    family, dialect = rng.choice(list(tiny.FAMILIES)), rng.choice([*tiny.DIALECTS, "block", "block"])
    # Fused experts with one scale for each tensor have no agreed shape.
    layout = _layout(rng, family) if "block" in dialect or "channel" in dialect else rng.choice([None, None, "w1"])
    source = tiny.plain(family, layout)
    groups = [modules for modules in source.groups.values() if len(source.tensors[modules[0].weight].shape) < 4]
    linear = [modules for modules in groups if modules[0].place.role != "embedding" and "conv" not in modules[0].name]

    listed = [module.name for modules in groups for module in modules if tiny.usually_plain(module)]
    entries = [name for name in listed if rng.random() < 0.9]
    for modules in rng.sample(linear, rng.randint(0, 3)):
        style = rng.randrange(len(_spellings(modules[0])))
        entries += [_spellings(module)[style] for module in (modules if rng.random() < 0.7 else [rng.choice(modules)])]
    hiding = {"ignored_layers": ["lm_head"]} if dialect == "block" and rng.random() < 0.15 else {}

    flipped = rng.sample(linear, rng.randint(0, 2))
    fp8 = [module for modules in linear for module in modules if (module.name in listed) == (modules in flipped)]
    checkpoint = tiny.stored_as_fp8(tiny.configured(source, dialect, entries, **hiding), dialect, fp8)

    tensors = dict(checkpoint.tensors)
    scaled = [module for module in checkpoint.modules.values() if module.scale]
    if scaled and rng.random() < 0.2:
        name = rng.choice(scaled).scale
        tensors[name.removesuffix("_inv") if name.endswith("_inv") else f"{name}_inv"] = tensors.pop(name)
    if rng.random() < 0.05:
        tensors = {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}
    label = f"{family}, {dialect}, seed {seed}"
    return Checkpoint(label, checkpoint.config, tensors), rng.choice([1, 1, 1, 2, 4])
