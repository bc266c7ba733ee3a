"""Modules that the engine builds in another precision than they are stored in."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import locate
from workbench.diagnosis.finding import MAY_BE_CUSTOM, Finding, finding, it_or_them, subject
from workbench.diagnosis.stories import Cohort, Stories
from workbench.engine.story import NO_QUANT_METHOD

_NO_SCALES = "The weights are cast with no scaling and their scales never load, so expect garbage such as `!!!!`."
_OLD_SCALES = (
    "Scales are stored too. The weights are cast with no scaling and then multiplied by those scales, which is wrong "
    "unless they are FP8 values saved in a wider dtype."
)


class _Cause(NamedTuple):
    why: str  # with `{them}` and `{entry}` to fill in
    fix: str


def mixed_fused_modules(stories: Stories, blamed: set[str]) -> Iterator[Finding]:
    story = stories.story
    held: dict[str, list[Cohort]] = defaultdict(list)
    for cohort in stories.cohorts:
        if cohort.built.kind != "absent" and not stories.unchecked_format(cohort):
            held[cohort.built.holder or cohort.place.group].append(cohort)
    refused = {owner_of(name) for refusal in story.refusals for name in refusal.tensors}
    odd: dict[str, list[str]] = defaultdict(list)
    for cohorts in held.values():
        if len({cohort.place.group for cohort in cohorts}) > 1:
            continue  # a fusion of the engine's own, which converts its parts as it loads them
        unintended = [cohort for cohort in cohorts if cohort.decision.scheme.kind != cohort.kind]
        if len({cohort.kind for cohort in cohorts}) > 1:
            if (
                all(cohort.built.kind == cohort.kind for cohort in cohorts)
                and story.basis == "observed"
                and not refused
            ):
                continue  # seen to be built apart
            sizes: Counter[str] = Counter(module.kind for cohort in cohorts for module in cohort.modules)
            rare = "fp8" if sizes["fp8"] < sizes["plain"] else "plain"
            at_fault = unintended or [cohort for cohort in cohorts if cohort.kind == rare]
            odd["stored"] += [name for cohort in at_fault for name in cohort.names]
        elif 0 < len(unintended) < len(cohorts) and any(cohort.first.name in refused for cohort in cohorts):
            odd["listed"] += [name for cohort in unintended for name in cohort.names]
        else:
            continue
        blamed.update(name for cohort in cohorts for name in cohort.names)

    for how, names in odd.items():
        differs = "stored in a different precision" if how == "stored" else "treated differently by the ignore list"
        yield finding(
            "mixed-fused-module",
            "error" if story.knows_architecture else "warning",
            names,
            f"{subject(names, 'is', 'are')} {differs} from the other parts of the same fused module.",
            f"{story.title} holds q/k/v, gate/up, and a layer's experts in one parameter each, with one precision.",
            "Fix: make each such group uniform." if story.knows_architecture else MAY_BE_CUSTOM,
        )


def unquantized_in_fp8_modules(stories: Stories, blamed: set[str]) -> Iterator[Finding]:
    story = stories.story
    by_cause: dict[tuple[_Cause, bool], list[tuple[Cohort, str]]] = defaultdict(list)
    for cohort in stories.cohorts:
        if cohort.kind == "plain" and cohort.built.kind == "fp8" and not blamed.issuperset(cohort.names):
            cause, entry = _why_not_ignored(stories, cohort)
            by_cause[cause, cohort.first.scale is not None].append((cohort, entry))
    for (cause, scaled), found in by_cause.items():
        names = [name for cohort, _ in found for name in cohort.names if name not in blamed]
        (first, entry), them = found[0], it_or_them(names)
        yield finding(
            "unquantized-in-fp8-module",
            "error",
            names,
            f"{subject(names, 'is', 'are')} stored as {first.dtype}, but {story.title} builds {them} as FP8.",
            cause.why.replace("{them}", them).replace("{entry}", f"`{entry}`"),
            _OLD_SCALES if scaled else _NO_SCALES,
            f"Fix: quantize {them}, or drop the scales and list {them}."
            if scaled
            else f"Fix: {cause.fix.replace('{them}', them)} (config only).",
        )

    modules = stories.checkpoint.modules
    drafts = [
        name for name, built in story.draft_built.items() if built.kind == "fp8" and modules[name].kind == "plain"
    ]
    if drafts:
        them = it_or_them(drafts)
        yield finding(
            "unquantized-in-fp8-module",
            "warning",
            drafts,
            f"{subject(drafts, 'is', 'are')} stored unquantized in a draft layer, and no ignore entry covers {them}.",
            f"The main model does not load draft layers, but with speculative decoding {story.title} is predicted to",
            f"build {them} as FP8. Fix: list {them} (config only).",
        )


def _why_not_ignored(stories: Stories, cohort: Cohort) -> tuple[_Cause, str]:
    """With the ignore entry that was meant to cover the cohort, if there is one."""
    read, engine, lists = stories.story.ignore_key, stories.story.title, stories.intent.ignore_lists
    listed = {names.key: entry for names in lists if (entry := names.match(cohort.first))}
    listed = listed or {names.key: entry for names in lists if (entry := _near_miss(names.entries, cohort))}
    if not listed:
        return _Cause("No entry of the ignore list covers {them}.", "list {them}"), ""
    key = read if read in listed else next(iter(listed))
    if key == read:
        why = f"`{key}` has a short name, pattern or spelling for {{them}} that {engine} does not match: {{entry}}."
        return _Cause(why, "list {them} by the exact names that it reads"), listed[key]
    if any(names.key == read for names in lists):
        return _Cause(
            f"`{key}` lists {{them}}, but vLLM skips that because `{read}` is set.", "merge the two lists"
        ), ""
    return _Cause(f"`{key}` lists {{them}}, but {engine} does not read that here.", "list {them} where it looks"), ""


def _near_miss(entries: tuple[str, ...], cohort: Cohort) -> str | None:
    """An entry with the wrong prefix, a `.weight` too many, or only the end of the name."""
    name, layer = cohort.first.name, cohort.place.layer
    tail = name if layer is None else f".{layer}.{cohort.place.part}"
    stems = ((entry, entry.removesuffix(".weight")) for entry in entries)
    towers = (pair for pair in stems if locate(pair[1], 0)[0].tower in ("text", cohort.place.tower))
    return next((entry for entry, stem in towers if stem.endswith(tail) or f".{name}".endswith(f".{stem}")), None)


def fp8_in_unquantized_modules(stories: Stories, blamed: set[str]) -> Iterator[Finding]:
    by_cause: dict[_Cause, list[str]] = defaultdict(list)
    entries: dict[_Cause, str] = {}
    for cohort in stories.cohorts:
        if cohort.kind == "fp8" and cohort.built.kind == "plain" and not blamed.issuperset(cohort.names):
            cause, entry = _why_not_quantized(stories, cohort)
            by_cause[cause] += (name for name in cohort.names if name not in blamed)
            entries.setdefault(cause, entry)
    for cause, names in by_cause.items():
        them = it_or_them(names)
        yield finding(
            "fp8-in-unquantized-module",
            "error",
            names,
            f"{subject(names, 'is', 'are')} stored as FP8, but {stories.story.title} builds {them} as BF16.",
            cause.why.replace("{entry}", f"`{entries[cause]}`"),
            "The scales have nowhere to go: it refuses them, or uses the raw FP8 values, hundreds of times too large.",
            f"Fix: {cause.fix.replace('{them}', them)}.",
        )


def _why_not_quantized(stories: Stories, cohort: Cohort) -> tuple[_Cause, str]:
    if stories.intent.dialect == "none":
        return _Cause("The checkpoint has no quantization config.", "declare one (config only)"), ""
    group, reason = stories.checkpoint.groups[cohort.place.group], cohort.built.reason
    if reason == NO_QUANT_METHOD:
        return _Cause(f"This is because {reason}.", "add that key (config only)"), ""
    entries = (names.match(module) for names in stories.intent.ignore_lists for module in group)
    # The engine matches more loosely than some producers do; its reason then quotes the entry.
    quoted = re.match(r"`(.+)` in `\w+` covers", reason)
    if entry := next(filter(None, entries), quoted and quoted[1]):
        return _Cause("The ignore list catches too much, as with {entry}.", "narrow it (config only)"), entry
    return _Cause(f"This is because {reason or 'it does not quantize this module'}.", "store {them} as BF16"), ""
