"""What the engine drops, refuses or cannot slice, where no other finding explains it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import abbreviate, group_of, locate
from workbench.diagnosis.finding import Finding, counted, finding, quoted, subject
from workbench.diagnosis.stories import Stories
from workbench.engine.story import Refusal, Story

_TOO_OLD = "This release does not know the config's `model_type`. Try a newer vLLM."


def unsliceable_modules(stories: Stories, blamed: set[str]) -> Iterator[Finding]:
    for slicing in stories.story.slicing:
        sizes = ", ".join(map(str, slicing.working_sizes))
        yield finding(
            "block-vs-tp",
            "error" if slicing.refused else "warning",
            slicing.modules,
            f"{subject(slicing.modules, 'does', 'do')} not split into whole blocks at this tensor-parallel size.",
            f"{stories.story.title} refuses to build the model: {quoted(slicing.detail)}"
            if slicing.refused
            else f"{stories.story.title} carries on ({slicing.detail}), which fewer of its kernels support.",
            f"Sizes that work: {sizes}." if sizes else "No size works; use per-channel scales, or keep them in BF16.",
            "Expert parallelism avoids cutting experts.",
            working_sizes=list(slicing.working_sizes),
        )


def with_engine_objections(stories: Stories, findings: list[Finding], blamed: set[str]) -> list[Finding]:
    """Adds each refusal to the finding that explains it, and makes findings of what is left."""
    story, findings = stories.story, list(findings)
    explained = {group_of(name) for name in blamed}
    for refusal in story.refusals:
        owners = set(map(owner_of, refusal.tensors))
        groups = set(map(group_of, owners))
        for at, found in enumerate(findings):
            if (
                found.severity == "error"
                and "refusal" not in found.details
                and groups & set(map(group_of, found.modules))
            ):
                message = f"{found.message} {_refusal_words(story, refusal)}"
                findings[at] = replace(found, message=message, details=found.details | {"refusal": refusal.message})
        rest = [name for name in refusal.tensors if owner_of(name) not in blamed]
        if rest or not refusal.tensors:
            findings.append(_refused(stories, refusal._replace(tensors=tuple(rest))))
        explained |= groups

    # Once one of a module's tensors is refused, the loader may never get to the others.
    told = blamed.union(owner_of(name) for refusal in story.refusals for name in refusal.tensors)
    if dropped := [name for name in story.dropped if owner_of(name) not in told]:
        findings += _dropped(stories, dropped)
    explained |= {group_of(owner_of(name)) for name in story.dropped}
    gaps = [gap for gap in story.unloaded if not {group_of(owner_of(name)) for name in gap.tensors} & explained]
    if gaps and not story.refusals and not dropped:
        names = {owner_of(name) for gap in gaps for name in gap.tensors or [gap.parameter]}
        left = f"{counted(len(gaps), 'parameter')} wholly or partly unloaded, `{gaps[0].parameter}` first"
        message = f"{story.title} leaves {left}. It expects them from {abbreviate(names)}."
        findings.append(finding("tensor-not-loaded", "error", names, message))
    return findings


def _refusal_words(story: Story, refusal: Refusal) -> str:
    verb = "refuses" if story.basis == "observed" else "is predicted to refuse"
    at = f" at `{refusal.tensors[0]}`" if refusal.tensors else ""
    return f"{story.title} {verb} the checkpoint{at}: {quoted(refusal.message)}"


def _refused(stories: Stories, refusal: Refusal) -> Finding:
    names = set(map(owner_of, refusal.tensors))
    return finding(
        "engine-refuses",
        "error",
        names,
        _refusal_words(stories.story, refusal),
        f"This concerns {abbreviate(names)}." if len(names) > 1 else "",
        _TOO_OLD
        if "does not recognize this architecture" in refusal.message
        else _explanation(stories, refusal.tensors),
        refusal=refusal.message,
        tensors=list(refusal.tensors),
    )


def _dropped(stories: Stories, tensors: list[str]) -> Iterator[Finding]:
    spare = {name for name in tensors if _is_spare(stories, name)}
    for severity, some in (("error", [name for name in tensors if name not in spare]), ("warning", sorted(spare))):
        if some:
            names = set(map(owner_of, some))
            yield finding(
                "tensor-not-loaded",
                severity,
                names,
                f"{stories.story.title} silently drops {counted(len(some), 'tensor')} of {abbreviate(names)}.",
                "The model runs on whatever that memory held." if severity == "error" else "It has no use for them.",
                _explanation(stories, some),
                tensors=some,
            )


def _is_spare(stories: Stories, name: str) -> bool:
    """A scale that its module does not need."""
    module = stories.checkpoint.modules.get(owner_of(name))
    if module is None:
        return name.endswith(("_scale", "zero_point"))
    return module.weight not in stories.rejected and (module.kind == "plain" or name != module.scale)


def _explanation(stories: Stories, tensors: Iterable[str]) -> str:
    first = next(iter(tensors), None)
    if first is None:
        return "It stops before any tensor is read, so the cause is in the config or the options."
    if _is_spare(stories, first):
        return "The module that it builds takes no such scale. Fix: remove them."
    if first.startswith(("module.", "_orig_mod.", "base_model.")) or "_wrapped_module." in first:
        return "The names carry a training wrapper's prefix. Fix: strip it."
    role, config = locate(owner_of(first), 0)[0].role, stories.checkpoint.text_config
    renamed = stories.checkpoint.architecture.startswith("Qwen") and "num_experts" not in config
    if role == "router" and renamed and "num_local_experts" in config:
        return (
            "The config counts its experts in `num_local_experts`, as transformers 5 writes it, and a vLLM built on "
            "transformers 4 reads `num_experts`. Fix: add that key to config.json."
        )
    if role == "expert":
        return "This version expects other names or another layout for this family's experts. Fix: convert them."
    return "The tensor's name or shape does not fit the model that the config describes."
