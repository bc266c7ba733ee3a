"""Scales that are absent, spelt for another dialect, or of the wrong shape."""

from collections import defaultdict
from collections.abc import Iterator

from workbench.checkpoint.modules import companion_name, owner_of
from workbench.diagnosis.finding import MAY_BE_CUSTOM, Finding, finding, subject
from workbench.diagnosis.stories import Cohort, Stories

_NEEDS_REFERENCE = "A scale cannot be guessed. Fix: quantize again from the BF16 original (`--reference`)."
_DRAFT = "This matters only with speculative decoding, which loads the draft layers."


def faulty_scales(stories: Stories, blamed: set[str]) -> Iterator[Finding]:
    story = stories.story
    troubled = {owner_of(name) for gap in story.unloaded for name in gap.tensors}
    troubled.update(map(owner_of, stories.rejected))
    faults = [
        (cohort, _fault(stories, cohort, troubled))
        for cohort in stories.cohorts
        if cohort.kind == "fp8" and len(cohort.shape) <= 3 and stories.intent.fp8_scheme(cohort.first).kind == "fp8"
        if cohort.built.kind != "plain"  # no scale would help there
    ]
    sound = {(cohort.place.part, cohort.shape) for cohort, fault in faults if fault is None}
    found: dict[tuple[str, str], list[Cohort]] = defaultdict(list)
    for cohort, fault in faults:
        if fault is None or blamed.issuperset(cohort.names):
            continue
        # In a family that we do not know, an odd scale may be its custom, unless a twin module follows ours.
        certain = story.knows_architecture or (cohort.place.part, cohort.shape) in sound
        cleared = story.basis == "observed" and fault != "shape" and not troubled.intersection(cohort.names)
        if cleared and cohort.built.kind != "absent" and not story.refusals:
            continue
        found[fault, "error" if certain and cohort.place.tower != "draft" else "warning"].append(cohort)
    for (fault, severity), cohorts in found.items():
        names = [name for cohort in cohorts for name in cohort.names if name not in blamed]
        yield finding(
            "scale-shape" if fault == "shape" else "missing-scale",
            severity,
            names,
            *_words(stories, fault, cohorts[0], names),
            "" if severity == "error" else _DRAFT if story.knows_architecture else MAY_BE_CUSTOM,
            fault=fault,
        )


def _fault(stories: Stories, cohort: Cohort, troubled: set[str]) -> str | None:
    module, leaf = cohort.first, cohort.built.scale_leaf
    if module.scale is None:
        return "absent"
    if cohort.scale_shape not in stories.sound_scale_shapes(cohort):
        return "shape"
    if leaf and module.scale != companion_name(module, leaf) and troubled.intersection(cohort.names):
        return "spelling"
    if stories.intent.fp8_scheme(module).activations == "static" and module.input_scale is None:
        return "input"
    return None


def _words(stories: Stories, fault: str, cohort: Cohort, names: list[str]) -> tuple[str, ...]:
    engine, module = stories.story.title, cohort.first
    if fault == "absent":
        left = "1" if cohort.place.role == "expert" else "-3.4e38"
        return (
            f"{subject(names, 'is', 'are')} stored as FP8 with no scale.",
            f"{engine} leaves such a scale at {left}, often with no message, so the output is wrong.",
            _NEEDS_REFERENCE,
        )
    if fault == "input":
        return (
            f"{subject(names, 'has', 'have')} no input scale, though the config asks for static activations.",
            "Fix: switch the checkpoint to dynamic activations, which need none.",
        )
    if fault == "spelling":
        return (
            f"{subject(names, 'has', 'have')} a scale spelt for another dialect: `{module.scale}`,",
            f"where {engine} loads `{companion_name(module, cohort.built.scale_leaf)}`.",
            "Fix: rename the scales.",
        )
    return (
        f"{subject(names, 'has', 'have')} scales of the wrong shape.",
        f"`{module.scale}` is {list(cohort.scale_shape or ())}, but a {list(cohort.shape)} weight in",
        f"{stories.intent.fp8_scheme(module)} needs {list(stories.sound_scale_shapes(cohort)[0])}.",
        "Fix: if the grid is only transposed, or the config's block size is wrong, correct that;",
        "otherwise quantize again from the BF16 original (`--reference`).",
    )
