"""Tensors that should be in the checkpoint and are not."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import abbreviate, locate, number_ranges
from workbench.diagnosis.finding import Finding, counted, finding
from workbench.diagnosis.stories import Stories

_NO_WEIGHT = re.compile(r"scale(_inv|_2)?$|inv_freq$|zero_point$|weight_shape$")
_FIX = "Fix: download the checkpoint again, or restore them from the BF16 original (`--reference`)."


def missing_tensors(stories: Stories, blamed: set[str]) -> Iterator[Finding]:
    checkpoint, story = stories.checkpoint, stories.story
    indexed = {name for name in checkpoint.absent if not _NO_WEIGHT.search(name)}
    present = (
        {tensor.shard.name for tensor in checkpoint.tensors.values() if hasattr(tensor, "shard")} if indexed else ()
    )
    lost_shards = sorted({checkpoint.absent[name] for name in indexed}.difference(present))
    # A module whose scale went with a lost shard is part of the same loss.
    indexed |= {name for name, shard in checkpoint.absent.items() if shard in lost_shards}
    if indexed:
        cause = (
            f"{counted(len(lost_shards), 'shard')} that the index lists cannot be found: {', '.join(lost_shards[:4])}."
        )
        yield _missing(indexed, "error", cause if lost_shards else "The index lists tensors that no shard holds.")

    expected = _holes_among_experts(checkpoint)
    if story.knows_architecture:
        expected |= _holes_among_layers(checkpoint)
    expected |= {name for gap in story.unloaded for name in gap.tensors if _truly_absent(stories, name)}
    known = set(map(owner_of, indexed))
    if expected := {name for name in expected if owner_of(name) not in known}:
        draft_only = all(locate(name, checkpoint.layer_count)[0].tower == "draft" for name in expected)
        severity = "error" if story.knows_architecture and not draft_only else "warning"
        yield _missing(expected, severity, "The model needs tensors that the checkpoint does not hold.")

    held = {place.layer for place in checkpoint.places if place.tower == "text"}
    lost_layers = set(range(checkpoint.layer_count)) - held
    if lost_layers and story.knows_architecture and not indexed and not expected:
        message = (
            f"The config has {checkpoint.layer_count} layers, but there is no weight of {number_ranges(lost_layers)}."
        )
        yield finding("missing-tensor", "error", [], message, _FIX)


def _missing(tensors: set[str], severity: str, cause: str) -> Finding:
    modules = set(map(owner_of, tensors))
    return finding(
        "missing-tensor",
        severity,
        modules,
        cause,
        f"Absent: {counted(len(tensors), 'tensor')} of {abbreviate(modules)}.",
        "The engine refuses such a checkpoint, or leaves that memory unset.",
        _FIX,
        tensors=sorted(tensors),
    )


def _truly_absent(stories: Stories, name: str) -> bool:
    """Not just present under a name that the engine passes over."""
    checkpoint = stories.checkpoint
    if _NO_WEIGHT.search(name) or name in checkpoint.tensors or stories.story.dropped or stories.story.refusals:
        return False
    return owner_of(name) not in checkpoint.modules


def _holes_among_experts(checkpoint: Checkpoint) -> set[str]:
    holes: set[str] = set()
    for place, modules in checkpoint.places.items():
        first = modules[0]
        if first.expert is not None and place.projection and len(modules) < checkpoint.expert_count:
            absent = set(range(checkpoint.expert_count)).difference(module.expert for module in modules)
            suffix = first.weight.removeprefix(first.name)
            holes.update(place.pattern.replace("*", str(expert)) + suffix for expert in absent)
    return holes


def _holes_among_layers(checkpoint: Checkpoint) -> set[str]:
    """Weights that a block of the same name has in other layers, and the weights outside the layers."""
    blocks: dict[tuple[str, bool], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    prefixes = {}
    sparse = {place.layer for place in checkpoint.places if place.role == "expert"}
    for place, modules in checkpoint.places.items():
        if place.tower == "text" and place.layer is not None and modules[0].kind != "other":
            prefix = prefixes[place.layer] = place.pattern.removesuffix(place.part)
            suffix = modules[0].weight.removeprefix(modules[0].name)
            blocks[place.part.partition(".")[0], place.layer in sparse][prefix].add(place.part + suffix)
    holes: set[str] = set()
    for layers in blocks.values():
        usual = Counter(map(frozenset, layers.values()))
        fullest = max(usual, key=lambda parts: (len(parts), usual[parts]))
        for prefix, parts in layers.items():
            if parts < fullest and 2 * usual[fullest] >= len(layers):
                for part in (part for part in fullest - parts if "indexer" not in part):
                    numbers = range(checkpoint.expert_count) if "*" in part else [0]
                    holes.update(prefix + part.replace("*", str(number)) for number in numbers)

    if prefixes and (match := re.fullmatch(r"(model\.(?:language_model\.)?)layers\.\d+\.", min(prefixes.values()))):
        tied = checkpoint.config.get("tie_word_embeddings", checkpoint.text_config.get("tie_word_embeddings"))
        holes |= {f"{match[1]}embed_tokens.weight", f"{match[1]}norm.weight", *["lm_head.weight"] * (tied is False)}
        for prefix in prefixes.values():
            holes |= {f"{prefix}input_layernorm.weight", f"{prefix}post_attention_layernorm.weight"}
    return {name for name in holes if name not in checkpoint.tensors and owner_of(name) not in checkpoint.modules}
