"""What the engine drops, refuses or cannot slice, where no other finding explains it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import abbreviate, group_of, locate
from workbench.diagnosis.finding import Finding, counted, finding, quoted, subject
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.load_report import LoadReport, Refusal

_TOO_OLD = "This release does not know the config's `model_type`. Try a newer vLLM."


def unsliceable_modules(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    for slicing in table.report.slicing:
        sizes = ", ".join(map(str, slicing.working_sizes))
        yield finding(
            "block-vs-tp",
            "error" if slicing.refused else "warning",
            slicing.modules,
            f"{subject(slicing.modules, 'does', 'do')} not split into whole blocks at this tensor-parallel size.",
            f"{table.report.title} refuses to build the model: {quoted(slicing.detail)}"
            if slicing.refused
            else f"{table.report.title} carries on ({slicing.detail}), which fewer of its kernels support.",
            f"Sizes that work: {sizes}." if sizes else "No size works; use per-channel scales, or keep them in BF16.",
            "Expert parallelism avoids cutting experts.",
            working_sizes=list(slicing.working_sizes),
        )


def with_engine_objections(table: ModuleTable, findings: list[Finding], blamed: set[str]) -> list[Finding]:
    """Adds each refusal to the finding that explains it, and makes findings of what is left."""
    report, findings = table.report, list(findings)
    explained = {group_of(name) for name in blamed}
    for refusal in report.refusals:
        owners = set(map(owner_of, refusal.tensors))
        groups = set(map(group_of, owners))
        for at, found in enumerate(findings):
            if (
                found.severity == "error"
                and "refusal" not in found.details
                and groups & set(map(group_of, found.modules))
            ):
                message = f"{found.message} {_refusal_words(report, refusal)}"
                findings[at] = replace(found, message=message, details=found.details | {"refusal": refusal.message})
        rest = [name for name in refusal.tensors if owner_of(name) not in blamed]
        if rest or not refusal.tensors:
            findings.append(_refused(table, refusal._replace(tensors=tuple(rest))))
        explained |= groups

    # Once one of a module's tensors is refused, the loader may never get to the others.
    told = blamed.union(owner_of(name) for refusal in report.refusals for name in refusal.tensors)
    if dropped := [name for name in report.dropped if owner_of(name) not in told]:
        findings += _dropped(table, dropped)
    explained |= {group_of(owner_of(name)) for name in report.dropped}
    gaps = [gap for gap in report.unloaded if not {group_of(owner_of(name)) for name in gap.tensors} & explained]
    if gaps and not report.refusals and not dropped:
        names = {owner_of(name) for gap in gaps for name in gap.tensors or [gap.parameter]}
        left = f"{counted(len(gaps), 'parameter')} wholly or partly unloaded, `{gaps[0].parameter}` first"
        message = f"{report.title} leaves {left}. It expects them from {abbreviate(names)}."
        findings.append(finding("tensor-not-loaded", "error", names, message))
    return findings


def _refusal_words(report: LoadReport, refusal: Refusal) -> str:
    verb = "refuses" if report.basis == "observed" else "is predicted to refuse"
    at = f" at `{refusal.tensors[0]}`" if refusal.tensors else ""
    return f"{report.title} {verb} the checkpoint{at}: {quoted(refusal.message)}"


def _refused(table: ModuleTable, refusal: Refusal) -> Finding:
    names = set(map(owner_of, refusal.tensors))
    return finding(
        "engine-refuses",
        "error",
        names,
        _refusal_words(table.report, refusal),
        f"This concerns {abbreviate(names)}." if len(names) > 1 else "",
        _TOO_OLD if "does not recognize this architecture" in refusal.message else _explanation(table, refusal.tensors),
        refusal=refusal.message,
        tensors=list(refusal.tensors),
    )


def _dropped(table: ModuleTable, tensors: list[str]) -> Iterator[Finding]:
    spare = {name for name in tensors if _is_spare(table, name)}
    for severity, some in (("error", [name for name in tensors if name not in spare]), ("warning", sorted(spare))):
        if some:
            names = set(map(owner_of, some))
            yield finding(
                "tensor-not-loaded",
                severity,
                names,
                f"{table.report.title} silently drops {counted(len(some), 'tensor')} of {abbreviate(names)}.",
                "The model runs on whatever that memory held." if severity == "error" else "It has no use for them.",
                _explanation(table, some),
                tensors=some,
            )


def _is_spare(table: ModuleTable, name: str) -> bool:
    """A scale that its module does not need."""
    module = table.checkpoint.modules.get(owner_of(name))
    if module is None:
        return name.endswith(("_scale", "zero_point"))
    return module.weight not in table.rejected and (module.kind == "plain" or name != module.scale)


def _explanation(table: ModuleTable, tensors: Iterable[str]) -> str:
    first = next(iter(tensors), None)
    if first is None:
        return "It stops before any tensor is read, so the cause is in the config or the options."
    if _is_spare(table, first):
        return "The module that it builds takes no such scale. Fix: remove them."
    if first.startswith(("module.", "_orig_mod.", "base_model.")) or "_wrapped_module." in first:
        return "The names carry a training wrapper's prefix. Fix: strip it."
    role, config = locate(owner_of(first), 0)[0].role, table.checkpoint.text_config
    renamed = table.checkpoint.architecture.startswith("Qwen") and "num_experts" not in config
    if role == "router" and renamed and "num_local_experts" in config:
        return (
            "The config counts its experts in `num_local_experts`, as transformers 5 writes it, and a vLLM built on "
            "transformers 4 reads `num_experts`. Fix: add that key to config.json."
        )
    if role == "expert":
        return "This version expects other names or another layout for this family's experts. Fix: convert them."
    return "The tensor's name or shape does not fit the model that the config describes."
