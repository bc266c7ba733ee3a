"""The names of tensors that the rest of a checkpoint implies. Callers drop those that turn out to be present."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from workbench.checkpoint.catalog import weight_shape
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module, owner_of
from workbench.checkpoint.names import (
    EXPERT_NAMES,
    FUSED_EXPERT_NAMES,
    FUSED_PARTS,
    GRANITE_EXPERT_NAMES,
    Place,
    locate,
)
from workbench.checkpoint.tensors import Shape
from workbench.formats import format_of
from workbench.intent.transforms import matrix_suffixes

MOST_NAMED = 300_000  # a config may claim thousands of layers and experts that were never there
_MLP = EXPERT_NAMES["gate_proj"]
_ATTENTION = (*FUSED_PARTS["qkv_proj"], "o_proj")
_EXPERT_SETS = (*EXPERT_NAMES.values(), FUSED_EXPERT_NAMES, GRANITE_EXPERT_NAMES)


def implied_by_siblings(checkpoint: Checkpoint) -> Iterator[str]:
    """In any family: the weight of a lone scale, and one projection of an expert that has the others."""
    parts = {place.part for place in checkpoint.places}
    for owner in (owner_of(name) for name in checkpoint.outside_experts if ".weight_scale" in name):
        if owner not in checkpoint.modules and locate(owner, 0)[0].part in parts:
            yield f"{owner}.weight"
    for modules in _single_experts(checkpoint):
        if len(modules) != checkpoint.expert_count:
            group = checkpoint.groups[modules[0].place.group]
            numbers = {module.expert for module in group if module.place.projection and module.expert is not None}
            yield from _named_like(modules[0], numbers.difference(module.expert for module in modules))


def absent_experts(checkpoint: Checkpoint) -> Iterator[str]:
    for modules in _single_experts(checkpoint):
        if len(modules) < checkpoint.expert_count and modules[0].place.tower != "vision":
            numbers = set(range(checkpoint.expert_count)).difference(module.expert for module in modules)
            yield from _named_like(modules[0], numbers)


def _single_experts(checkpoint: Checkpoint) -> Iterator[list[Module]]:
    return (
        modules for place, modules in checkpoint.places.items() if place.projection and not modules[0].fused_experts
    )


def _named_like(module: Module, experts: Iterable[int], pattern: str = "") -> Iterator[str]:
    """The weights of these experts, named as this module's is; a fused tensor's name comes out for each."""
    weight = (pattern or module.place.pattern) + module.weight.removeprefix(module.name)
    return (weight.replace("*", str(expert)) for expert in experts)


def common_parts(checkpoint: Checkpoint) -> Iterator[str]:
    """What every known family has, so that its absence from all layers at once is seen too."""
    places = [place for place in checkpoint.places if place.tower == "text" and place.layer is not None]
    patterns = {place.pattern for place in places}
    router = "router.layer" if checkpoint.architecture.startswith("Granite") else "gate"
    routed = any(place.role == "router" for place in places)
    for place in places:
        parent, _, leaf = place.pattern.rpartition(".")
        if place.role == "expert":
            # `down_proj` is in two sets: on its own, its layout says which.
            fused = checkpoint.places[place][0].fused_experts
            sets = [leaves for leaves in _EXPERT_SETS if leaf in leaves]
            if leaf == "down_proj":
                sets = [FUSED_EXPERT_NAMES if fused else _MLP]
            for pattern in {f"{parent}.{other}" for other in sets[0]} - patterns if len(sets) == 1 else ():
                yield from _named_like(checkpoint.places[place][0], range(checkpoint.expert_count), pattern)
            if not routed:
                yield f"{place.group.removesuffix('experts')}{router}.weight"
            if bias := _router_bias(checkpoint):
                yield place.group.removesuffix("experts") + bias
        elif leaf in ("k_proj", "v_proj", "gate_proj", "up_proj"):
            yield from (f"{parent}.{other}.weight" for other in (_ATTENTION if leaf in _ATTENTION else _MLP))

    if places and (match := re.match(r"model\.(?:language_model\.)?(?=layers\.)", places[0].pattern)):
        yield from (f"{match[0]}embed_tokens.weight", f"{match[0]}norm.weight")
        if checkpoint.config.get("tie_word_embeddings", checkpoint.text_config.get("tie_word_embeddings")) is False:
            yield "lm_head.weight"
        for layer in range(checkpoint.layer_count):
            yield from (f"{match[0]}layers.{layer}.{norm}_layernorm.weight" for norm in ("input", "post_attention"))


def _router_bias(checkpoint: Checkpoint) -> str:
    """Its name beside the experts, in a family that has one. Without it the wrong experts are chosen."""
    config = checkpoint.text_config
    if config.get("use_routing_bias"):
        return "e_score_correction_bias"
    always = checkpoint.architecture.startswith(("DeepseekV3", "Glm4Moe"))
    biased = config.get("topk_method", "noaux_tc" if always else "") == "noaux_tc"
    return "gate.e_score_correction_bias" if biased else ""


def routed_groups(checkpoint: Checkpoint) -> set[str]:
    """Where experts belong: beside each router."""
    routers = (place for place in checkpoint.places if place.role == "router" and place.tower == "text")
    return {f"{place.pattern.removesuffix('.layer').rpartition('.')[0]}.experts" for place in routers}


def _empty_groups(checkpoint: Checkpoint) -> set[str]:
    return routed_groups(checkpoint).difference(place.group for place in checkpoint.places if place.projection)


def experts_beside_routers(checkpoint: Checkpoint, layout: str) -> Iterator[str]:
    """As modules, one by one, for each router that has none."""
    for group in _empty_groups(checkpoint):
        for expert in range(checkpoint.expert_count):
            yield from (f"{group}.{expert}.{leaf}" for leaf in EXPERT_NAMES.get(layout, _MLP))


def possible_modules(checkpoint: Checkpoint) -> Iterator[str]:
    """Those that a known family may have, under the names that it would have for them."""
    for group in _empty_groups(checkpoint):
        yield from (f"{group}.{leaf}" for leaf in FUSED_EXPERT_NAMES)
    for name in () if checkpoint.size("kv_lora_rank") else checkpoint.outside_experts:
        if name.endswith(".input_layernorm.weight"):
            layer = name.removesuffix("input_layernorm.weight")
            yield from (f"{layer}self_attn.{leaf}" for leaf in (*_ATTENTION, "q_norm", "k_norm"))


def shapes_of(checkpoint: Checkpoint, name: str) -> set[Shape]:
    """What a module may be, unpacked: as in other layers, or else by the config. Empty if neither tells."""
    size, place, leaf = checkpoint.size, locate(name, 0)[0], name.rpartition(".")[2]
    if alike := [modules[0] for other, modules in checkpoint.places.items() if other.part == place.part]:
        return {weight_shape(checkpoint, module) for module in alike}
    hidden, heads = size("hidden_size"), size("num_attention_heads")
    head = size("head_dim") or hidden // max(heads, 1)
    inner = size("moe_intermediate_size", "intermediate_size") if place.role == "expert" else size("intermediate_size")
    query, key = heads * head, size("num_key_value_heads", "num_attention_heads") * head
    if place.role == "shared_expert" or (place.role == "expert" and "*" not in place.part):
        return set()
    gates, ups, downs = zip(*EXPERT_NAMES.values(), strict=True)
    shapes: dict[tuple[str, ...], set[Shape]] = {
        (*gates, *ups): {(inner, hidden)},
        downs: {(hidden, inner)},
        ("q_proj",): {(query, hidden), (2 * query, hidden)},  # some put an output gate in it
        ("k_proj", "v_proj"): {(key, hidden)},
        ("o_proj",): {(hidden, heads * (size("v_head_dim") or head))},
        ("q_norm", "k_norm"): {(head,), (query if leaf == "q_norm" else key,)},
        ("gate",): {(checkpoint.expert_count, hidden)},
        ("e_score_correction_bias",): {(checkpoint.expert_count,)},
        ("embed_tokens", "lm_head"): {(size("vocab_size"), hidden)},
        ("input_layernorm", "post_attention_layernorm"): {(hidden,)},
        ("norm",): {(hidden,)} if place.layer is None else set(),
    }
    return next((shapes[leaves] for leaves in shapes if leaf in leaves), set())


class Layers:
    """A known family's layers, each held against the others. A layer has two sides, attention and MLP."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        parts = list(self._parts())
        self._numbers = {layer for layer, _, _ in parts}.union(range(checkpoint.layer_count))
        roots = Counter(place.pattern.removesuffix(f"{layer}.{place.part}") for layer, place, _ in parts)
        self._root = max(roots, key=roots.__getitem__, default="")
        sparse = {layer for layer, place, _ in parts if place.role in ("expert", "router")}
        # By side, then by kind of block (`linear_attn`, or an `mlp` with experts), then by layer.
        self._blocks: dict[str, dict[tuple[str, bool], dict[int, set[str]]]] = {"attention": {}, "MLP": {}}
        self._experts: dict[int, list[Module]] = defaultdict(list)  # one module for each projection
        for layer, place, part in parts:
            block = part.partition(".")[0]
            if side := "attention" if block.endswith("attn") else "MLP" if block.endswith(("mlp", "moe")) else "":
                kind = self._blocks[side].setdefault((block, side == "MLP" and layer in sparse), defaultdict(set))
                kind[layer].update([] if place.role == "expert" else [part])
            if place.role == "expert":
                self._experts[layer].append(checkpoint.places[place][0])

    def _parts(self) -> Iterator[tuple[int, Place, str]]:
        """Weights, norms and biases by their names inside the layer, however they are packed."""
        checkpoint = self._checkpoint
        shared = matrix_suffixes(checkpoint)  # stored in one layer for all
        named = [(place, f"{place.part}.weight") for place in checkpoint.places if not place.part.endswith(shared)]
        for name in checkpoint.outside_experts:
            if name.endswith(("norm.weight", "bias", "A_log")):
                owner, place = checkpoint.modules.get(name.rpartition(".")[0]), locate(name, checkpoint.layer_count)[0]
                if owner is None or not owner.packing and format_of(owner).supported:  # GPTQ adds biases of its own
                    named.append((place, place.part))
        for place, part in named:
            if place.tower == "text" and place.layer is not None and "indexer" not in part:  # some share an indexer
                yield place.layer, place, part

    def usual_parts(self) -> Iterator[str]:
        """What at least half of the blocks of the same kind have."""
        for kinds in self._blocks.values():
            for (_, sparse), held in kinds.items():
                counts = Counter(part for parts in held.values() for part in parts)
                usual = {part for part, count in counts.items() if 2 * count >= len(held)}
                for layer in sorted(self._numbers if len(kinds) == 1 else held):
                    prefix = f"{self._root}{layer}."
                    yield from (prefix + part for part in usual.difference(held.get(layer, ())))
                    if sparse and layer not in self._experts:
                        for module in next(iter(self._experts.values()), []):
                            experts = range(self._checkpoint.expert_count)
                            yield from _named_like(module, experts, prefix + module.place.part)

    def bare(self) -> dict[str, set[int]]:
        """For attention, the MLP and the experts: the layers that have none of it."""
        lacking = {side: self._numbers.difference(*kinds.values()) for side, kinds in self._blocks.items()}
        routed = {layer for (_, sparse), held in self._blocks["MLP"].items() if sparse for layer in held}
        lacking["experts"] = routed.difference(self._experts)
        return {side: layers for side, layers in lacking.items() if layers}
