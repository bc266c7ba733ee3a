"""Where a tensor sits in a model, read from its name alone."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

PROJECTIONS = ("gate", "up", "down")
# What checkpoints call these three where experts are stored one by one. Keyed by the name for gate.
EXPERT_NAMES = {"gate_proj": ("gate_proj", "up_proj", "down_proj"), "w1": ("w1", "w3", "w2")}
# What they call gate with up, and down, where experts are fused.
FUSED_EXPERT_NAMES = ("gate_up_proj", "down_proj")
GRANITE_EXPERT_NAMES = ("input_linear", "output_linear")
EXPERT_PROJECTIONS = {
    **{name: part for names in EXPERT_NAMES.values() for name, part in zip(names, PROJECTIONS, strict=True)},
    **dict(zip(FUSED_EXPERT_NAMES + GRANITE_EXPERT_NAMES, ("gate_up", "down") * 2, strict=True)),
}
# What engines hold in one parameter, by the engine's name for it.
FUSED_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")  # of a model, with its revision
TRAINING_WRAPPERS = re.compile(r"^(?:module\.|base_model\.model\.)+|_orig_mod\.|_(?:fsdp|checkpoint)_wrapped_module\.")
REPEATED_PREFIX = re.compile(r"(?<![^.])((?:model\.)?language_model\.|model\.)\1+")
_WRAPPERS = re.compile(
    r"^(?:(?:model|module|_orig_mod|_fsdp_wrapped_module|base_model|language_model|transformer|backbone)\.)+"
)
_EMBEDDING = re.compile(r"^(?:embed|embeddings?|word_embeddings|wte)(?=\.weight$)")
_FUSED_NAME = {part: fused for fused, parts in FUSED_PARTS.items() for part in parts}
_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks|h)\.(\d{1,9})\.")
_VISION = re.compile(r"visual|vision|audio|mm_projector|multi_modal")
_DRAFT = re.compile(r"(?:^|\.)(?:mtp|mtp_layers|nextn)\.")
_ROLES = tuple(
    (role, re.compile(pattern))
    for role, pattern in (
        ("embedding", r"embed|(?:^|\.)w[tp]e$"),
        ("head", r"(?:^|\.)(?:lm_head|head)$"),
        ("other", r"conv|norm|shared_expert_gate$"),
        ("router", r"(?:^|\.)(?:gate|router)(?:\.layer|\.wg|\.classifier|\.proj)?$"),
        ("shared_expert", r"shared_(?:expert|mlp)"),
        ("attention", r"attn|attention|(?:^|\.)[qkvo]_proj$"),
        ("mlp", r"mlp|ffn|feed_forward|(?:gate|up|down)_proj$"),
    )
)


class Place(NamedTuple):
    """Shared by all of one layer's experts for one projection."""

    tower: str  # text, draft or vision
    layer: int | None
    part: str  # the name inside the layer, with `*` for an expert's number
    role: str  # expert, router, attention, shared_expert, mlp, head, embedding or other
    projection: str  # of a routed expert: gate, up, down or gate_up; otherwise empty
    group: str  # the fused module that engines hold it in, or its own name
    pattern: str  # the full name, with `*` for an expert's number

    @property
    def is_linear(self) -> bool:
        return self.role != "embedding" and not (self.role == "other" and ("conv" in self.part or "norm" in self.part))


def locate(name: str, layer_count: int) -> tuple[Place, int | None]:
    """A module's or tensor's place, and its expert number where experts are stored one by one."""
    before, found, after = name.partition(".experts.")
    if found:
        number, _, leaf = after.partition(".")
        if number.isdecimal() and len(number) < 10:
            return _place(f"{before}.experts.*.{leaf}", layer_count), int(number)
    return _place(name, layer_count), None


@lru_cache(maxsize=1 << 15)
def _place(pattern: str, layer_count: int) -> Place:
    match = _LAYER.search(pattern)
    layer, part = (int(match[1]), pattern[match.end() :]) if match else (None, pattern)
    if _VISION.search(pattern):
        tower = "vision"
    elif _DRAFT.search(pattern) or (layer is not None and 0 < layer_count <= layer):
        tower = "draft"
    else:
        tower = "text"
    parent, _, leaf = pattern.rpartition(".")
    block, per_expert, _ = pattern.partition(".experts.*.")
    granite_fused = leaf in GRANITE_EXPERT_NAMES and parent.endswith("moe")
    if per_expert or granite_fused or (parent.endswith(".experts") and leaf in EXPERT_PROJECTIONS):
        block = block if per_expert else parent.removesuffix(".experts")
        return Place(tower, layer, part, "expert", EXPERT_PROJECTIONS.get(leaf, ""), f"{block}.experts", pattern)
    role = next((role for role, regex in _ROLES if regex.search(part)), "other")
    group = f"{parent}.{_FUSED_NAME[leaf]}" if leaf in _FUSED_NAME else pattern
    return Place(tower, layer, part, role, "", group, pattern)


def common_name(name: str) -> str:
    """One form of a name that differs between checkpoints and transformers' classes."""
    name = _EMBEDDING.sub("embed_tokens", _WRAPPERS.sub("", name))
    return name.replace("block_sparse_moe.", "mlp.").replace("router.layer.", "router.")


def split_label(label: str) -> tuple[str, int | None]:
    """`NAME[3]` is expert 3 of the fused tensor NAME."""
    match = re.fullmatch(r"(.*)\[(\d+)\]", label)
    return (match[1], int(match[2])) if match else (label, None)


def group_of(label: str) -> str:
    return locate(split_label(label)[0], 0)[0].group


def natural_key(name: str) -> list[str]:
    return [piece.zfill(12) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]


def number_ranges(numbers: Iterable[int]) -> str:
    """0, 1, 2, 5 gives `{0-2,5}`; a lone number stays bare."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return text if len(ordered) == 1 else f"{{{text}}}"


def abbreviate(names: Iterable[str], most: int = 3) -> str:
    """Many names as a few patterns, such as `model.layers.{0-47}.mlp.gate`, that cover those names and no others."""
    rows = {tuple(re.split(r"(?<=[.\[])(\d{1,9})(?=[.\]])", name)) for name in names}
    for position in (3, 1):  # expert numbers first, then layers
        merged: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row in [row for row in rows if len(row) > position]:
            rows.remove(row)
            merged[row[:position] + row[position + 1 :]].append(int(row[position]))
        rows |= {(*key[:position], number_ranges(numbers), *key[position:]) for key, numbers in merged.items()}
    patterns = sorted(("".join(row) for row in rows), key=natural_key)
    shown = ", ".join(f"`{pattern}`" for pattern in patterns[:most])
    return shown + (f" and {len(patterns) - most} more" if len(patterns) > most else "")
