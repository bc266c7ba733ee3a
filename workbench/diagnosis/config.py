"""Checks of the config itself, and of what could not be judged."""

from collections import defaultdict
from collections.abc import Iterator

from workbench.checkpoint.names import abbreviate
from workbench.diagnosis.finding import Finding, counted, finding, subject
from workbench.diagnosis.stories import Stories


def shadowed_ignore_lists(stories: Stories, blamed: set[str]) -> Iterator[Finding]:
    lists = {names.key: set(names.entries) for names in stories.intent.ignore_lists}
    read = stories.story.ignore_key or next(iter(lists), "")
    for key, entries in lists.items():
        if read in lists and (hidden := entries - lists[read]):
            yield finding(
                "shadowed-ignore-list",
                "warning",
                [],
                f"The config has two ignore lists that disagree. vLLM reads `{read}` alone, and so misses",
                f"{counted(len(hidden), 'entry', 'entries')} of `{key}`: {abbreviate(hidden)}.",
                "Fix: merge the two lists (config only).",
            )


def dead_ignore_entries(stories: Stories, blamed: set[str]) -> Iterator[Finding]:
    checkpoint = stories.checkpoint
    if not stories.intent.ignore_lists:
        return
    # One expert stands for its cohort: entries that name others in full are looked up directly.
    names = {name for cohort in stories.cohorts for name in (cohort.first.name, cohort.place.group)}
    loose = [name for name in checkpoint.tensors if ".experts." not in name]
    names.update(loose, (name.rpartition(".")[0] for name in loose))
    for listed in stories.intent.ignore_lists:
        used = {cohort.decision.reason for cohort in stories.cohorts}
        dead = [
            entry
            for entry in listed.unused(names)
            if entry not in checkpoint.modules and entry != "lm_head" and f"`{entry}` in `{listed.key}`" not in used
        ]
        if dead:
            yield finding(
                "dead-ignore-entry",
                "info",
                [],
                f"{counted(len(dead), 'entry', 'entries')} of `{listed.key}` {'matches' if len(dead) == 1 else 'match'}",
                f"nothing in the checkpoint: {abbreviate(dead)}. That is harmless in itself.",
                entries=dead,
            )


def unchecked_modules(stories: Stories, blamed: set[str]) -> Iterator[Finding]:
    by_format = defaultdict(list)
    for cohort in stories.cohorts:
        if cohort.kind == "other":
            scheme = cohort.decision.scheme
            by_format[scheme.format if scheme.kind == "other" else f"a packed or {cohort.dtype} form"] += cohort.names
    for name, modules in by_format.items():
        message = f"{subject(modules, 'is', 'are')} in {name}: not checked."
        yield finding("not-checked", "info", modules, message, "Only FP8 (E4M3) and unquantized modules are.")

    if not stories.story.knows_architecture and stories.intent.default.kind == "fp8":
        yield finding(
            "unknown-architecture",
            "warning",
            [],
            f"The built-in rules do not know `{stories.checkpoint.architecture or 'this architecture'}`, so what vLLM",
            "builds from it was not checked. Ask the real engine: `fp8-workbench engine install VERSION`, then",
            "`--engine vllm`.",
        )
