"""Modules that the engine builds in another precision than they are stored in."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from workbench.checkpoint.modules import owner_of
from workbench.diagnosis.finding import Finding, finding, subject
from workbench.diagnosis.stories import Cohort, Stories

GARBAGE = "so expect garbage such as `!!!!`."


def mixed_fused_modules(stories: Stories, blamed: set[str]) -> Iterator[Finding]:
    story = stories.story
    held: dict[str, list[Cohort]] = defaultdict(list)
    for cohort in stories.cohorts:
        if cohort.kind != "other" and cohort.built.kind != "absent":
            held[cohort.built.holder or cohort.place.group].append(cohort)
    refused = {owner_of(name) for refusal in story.refusals for name in refusal.tensors}
    odd: dict[str, list[str]] = defaultdict(list)
    for cohorts in held.values():
        if len({cohort.place.group for cohort in cohorts}) > 1:
            continue  # a fusion of the engine's own, which converts its parts as it loads them
        unintended = [cohort for cohort in cohorts if cohort.decision.scheme.kind != cohort.kind]
        if len({cohort.kind for cohort in cohorts}) > 1:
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
        differs = "stored in another precision" if how == "stored" else "treated differently by the ignore list"
        yield finding(
            "mixed-fused-module",
            "error" if story.knows_architecture else "warning",
            names,
            f"{subject(names, 'is', 'are')} {differs} than the other parts of the same fused module.",
            f"{story.title} holds q/k/v, gate/up, and a layer's experts in one parameter each, with one precision.",
            "Fix: make each such group uniform.",
        )


def unquantized_in_fp8_modules(stories: Stories, blamed: set[str]) -> Iterator[Finding]:
    story, by_cause = stories.story, defaultdict(list)
    for cohort in stories.cohorts:
        if cohort.kind == "plain" and cohort.built.kind == "fp8" and cohort.first.name not in blamed:
            by_cause[_why_not_ignored(stories, cohort)].append(cohort)
    for (cause, fix), cohorts in by_cause.items():
        names = [name for cohort in cohorts for name in cohort.names]
        yield finding(
            "unquantized-in-fp8-module",
            "error",
            names,
            f"{subject(names, 'is', 'are')} stored as {cohorts[0].dtype}, but {story.title} builds",
            f"{'it' if len(names) == 1 else 'them'} as FP8.",
            cause,
            f"The weights are cast with no scaling and their scales never load, {GARBAGE}",
            f"Fix: {fix} (config only).",
        )

    drafts = [n for c in stories.cohorts if c.kind == "plain" for n in c.names if _draft_kind(stories, n) == "fp8"]
    if drafts:
        yield finding(
            "unquantized-in-fp8-module",
            "warning",
            drafts,
            f"{subject(drafts, 'is', 'are')} stored unquantized in a draft layer, and no ignore entry covers them.",
            f"The main model does not load draft layers, but with speculative decoding {story.title} is predicted to",
            "build these as FP8. Fix: list them (config only).",
        )


def _draft_kind(stories: Stories, name: str) -> str | None:
    built = stories.story.draft_built.get(name)
    return built.kind if built else None


def _why_not_ignored(stories: Stories, cohort: Cohort) -> tuple[str, str]:
    read, engine = stories.story.ignore_key, stories.story.title
    listed = [(names, entry) for names in stories.intent.ignore_lists if (entry := names.match(cohort.first))]
    if not listed:
        return "No entry of the ignore list covers them.", "list them"
    key = next((names.key for names, _ in listed if names.key == read), listed[0][0].key)
    if key != read and any(names.key == read for names in stories.intent.ignore_lists):
        return f"They are listed under `{key}`, which vLLM skips because `{read}` is set.", "merge the two lists"
    if key != read:
        return f"They are listed under `{key}`, which {engine} does not read here.", "list them where it looks"
    return (
        f"`{key}` covers them by a short name, a pattern or a spelling that {engine} does not match.",
        "list them by the exact names that it reads",
    )


def fp8_in_unquantized_modules(stories: Stories, blamed: set[str]) -> Iterator[Finding]:
    by_cause = defaultdict(list)
    for cohort in stories.cohorts:
        if cohort.kind == "fp8" and cohort.built.kind == "plain" and cohort.first.name not in blamed:
            by_cause[_why_not_quantized(stories, cohort)] += cohort.names
    for cause, names in by_cause.items():
        yield finding(
            "fp8-in-unquantized-module",
            "error",
            names,
            f"{subject(names, 'is', 'are')} stored as FP8, but {stories.story.title} builds",
            f"{'it' if len(names) == 1 else 'them'} as BF16.",
            "The scales have nowhere to go: it refuses them, or uses the raw FP8 values, hundreds of times too large.",
            cause,
        )


def _why_not_quantized(stories: Stories, cohort: Cohort) -> str:
    if stories.intent.dialect == "none":
        return "The checkpoint has no quantization config. Fix: declare one (config only)."
    group = stories.checkpoint.groups[cohort.place.group]
    if any(names.match(module) for names in stories.intent.ignore_lists for module in group):
        return "The ignore list catches too much. Fix: narrow it (config only)."
    reason = cohort.built.reason or "it does not quantize this module"
    return f"This is because {reason}. Fix: store them as BF16."
