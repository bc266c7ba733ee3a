"""The scales of a quantized KV cache: absent, or too small for real keys and values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.finding import Finding, about, claim, finding
from workbench.diagnosis.module_table import ModuleTable
from workbench.intent.kv_cache import FP8_CACHE, cache_scales, declared_cache
from workbench.measure.records import as_metric

if TYPE_CHECKING:
    from workbench.measure.measurement import Measurement

_FIX = "calibrate the cache again, or serve with the cache in BF16."


def _attention_blocks(checkpoint: Checkpoint) -> dict[int, str]:
    """The names of those that have a cache, by layer."""
    places = (place for place in checkpoint.places if place.tower == "text" and place.part.startswith("self_attn."))
    return {p.layer: p.pattern.removesuffix(p.part) + "self_attn" for p in places if p.layer is not None}


def _scale_names(checkpoint: Checkpoint) -> dict[tuple[int, str], str]:
    """What each scale is called, or would be."""
    stored, kinds = cache_scales(checkpoint), "k" if checkpoint.size("kv_lora_rank") else "kv"
    blocks = _attention_blocks(checkpoint).items()
    return {(at, kind): stored.get(at, {}).get(kind, f"{block}.{kind}_scale") for at, block in blocks for kind in kinds}


def absent_cache_scales(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    if table.report.kv_cache != FP8_CACHE:
        return
    names = _scale_names(table.checkpoint)
    if dropped := table.report.dropped_cache_scales.intersection(names.values()):
        yield finding(
            "tensor-not-loaded",
            "error",
            dropped,
            about(dropped, "is", "are", f"dropped by {table.release}'s loader, though the KV cache is FP8"),
            "The cache is then rounded with a scale of 1, and not with the calibrated one.",
            fix="serve with the cache in BF16.",
            fault="cache",
        )
    absent = [name for name in names.values() if name not in table.checkpoint.tensors]
    # ModelOpt also declares a cache that is only cast, with no scales at all.
    promised = declared_cache(table.intent) and table.intent.dialect != "modelopt"
    if absent and (promised or len(absent) < len(names)):
        fault = about(absent, "is", "are", "absent, though the KV cache is FP8")
        consequence = f"{table.release} takes 1 or the other scale instead, or refuses to start."
        yield finding("missing-scale", "error", absent, fault, consequence, fix=_FIX, fault="cache")
    elif absent:
        yield finding(
            "kv-cache-unscaled",
            "info" if declared_cache(table.intent) else "warning",
            [],
            claim("The KV cache is FP8, and the checkpoint has no scales for it"),
            f"{table.release} takes 1, which clips keys and values beyond FP8's range. `compare` measures that.",
        )


def clipped_cache(checkpoint: Checkpoint, measured: Measurement, known: list[Finding]) -> Iterator[Finding]:
    names, blamed = _scale_names(checkpoint), {name for f in known if f.severity == "error" for name in f.modules}
    harmful = {names.get(at): clip for at, clip in measured.cache_clipping.items() if clip.harmful}
    if clipped := {name: clip for name, clip in harmful.items() if name and name not in blamed}:
        overshoot = max(clip.overshoot for clip in clipped.values())
        fault = about(clipped, "is", "are", "too small for real keys or values", ": they reach")
        reach = f"{overshoot:.3g} times what the FP8 cache can hold."
        yield finding(
            "kv-cache-clipping", "error", clipped, fault, reach, fix=_FIX, overshoot=as_metric(overshoot), fault="cache"
        )
