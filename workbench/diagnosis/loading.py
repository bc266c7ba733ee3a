"""What the engine drops, refuses or cannot slice, where no other finding explains it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import REPEATED_PREFIX, TRAINING_WRAPPERS, abbreviate, group_of, locate
from workbench.diagnosis.finding import Claim, Finding, about, claim, counted, extended, finding, quoted
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.load_report import OBSERVED, Advice, Refusal
from workbench.formats import format_of


def unsliceable_modules(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    for misalignment in table.report.misalignments:
        sizes = ", ".join(map(str, misalignment.working_sizes))
        yield finding(
            "block-vs-tp",
            "error" if misalignment.refused else "warning",
            misalignment.modules,
            about(misalignment.modules, "does", "do", "not split into whole blocks at this tensor-parallel size"),
            f"{table.release} refuses to build the model: {quoted(misalignment.detail)}"
            if misalignment.refused
            else f"{table.release} carries on ({misalignment.detail}), which fewer of its kernels support.",
            f"Sizes that work: {sizes}." if sizes else "No size works; use per-channel scales, or keep them in BF16.",
            "Expert parallelism avoids cutting experts."
            if any(".experts" in name for name in misalignment.modules)
            else "",
            of_deployment=True,
            working_sizes=list(misalignment.working_sizes),
            refused=misalignment.refused,
        )


def unrotated_modules(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    if names := table.report.unrotated - blamed:
        yield finding(
            "rotation-not-undone",
            "error",
            names,
            about(names, "is", "are", f"stored rotated, and {table.release} does not rotate activations there"),
            "`transform_config` asks for that, but it is applied only to plain linear layers. The model loads with no",
            "message, and these modules compute something unrelated.",
            fix="take them out of `transform_config`, and quantize them again from the BF16 original (`--reference`).",
        )


def misread_modules(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    if names := table.report.misread - blamed:
        yield finding(
            "scale-shape",
            "error",
            names,
            about(
                names, "ends", "end", f"in a part of a block, and {table.release} is predicted to misplace the scales"
            ),
            "On this card it dequantizes while loading, and takes all blocks to be of one size.",
            fix="store those in BF16.",
            fault="misread",
        )


def with_load_failures(table: ModuleTable, findings: list[Finding], blamed: set[str]) -> list[Finding]:
    """Adds each refusal to the finding that explains it, and makes findings of what is left."""
    report, findings = table.report, list(findings)
    at_fault = {group_of(name) for name in blamed}
    explained = set(at_fault)
    for refusal in report.refusals:
        owners = set(map(owner_of, refusal.tensors))
        groups = set(map(group_of, owners))
        for at, found in enumerate(findings):
            lacks_refusal = found.severity == "error" and "refusal" not in found.details
            if lacks_refusal and groups & set(map(group_of, found.modules)):
                findings[at] = extended(found, _refusal_claim(table, refusal).text, refusal=refusal.message)
        rest = [name for name in refusal.tensors if owner_of(name) not in blamed]
        rest = [name for name in rest if not (refusal.jointly and group_of(owner_of(name)) in at_fault)]
        if rest or not refusal.tensors:
            findings.append(_refused(table, refusal._replace(tensors=tuple(rest))))
        explained |= groups

    # Once one of a module's tensors is refused, the loader may never get to the others.
    told = blamed | table.refused_modules
    if dropped := [name for name in report.dropped if owner_of(name) not in told]:
        findings += _dropped(table, dropped)
    explained |= {group_of(owner_of(name)) for name in report.dropped}
    gaps = [gap for gap in report.unloaded if not {group_of(owner_of(name)) for name in gap.tensors} & explained]
    if gaps and not report.refusals and not dropped:
        names = {owner_of(name) for gap in gaps for name in gap.tensors or [gap.parameter]}
        left = f"{counted(len(gaps), 'parameter')} wholly or partly unloaded, `{gaps[0].parameter}` first"
        expected = f"It expects them from {abbreviate(names)}."
        findings.append(finding("tensor-not-loaded", "error", names, claim(f"{table.release} leaves {left}"), expected))
    return findings


def _refusal_claim(table: ModuleTable, refusal: Refusal) -> Claim:
    verb = "refuses" if table.report.basis == OBSERVED else "is predicted to refuse"
    verb = "is predicted to load but fail to run" if refusal.when_run else verb
    at = f" at `{refusal.tensors[0]}`" if refusal.tensors else ""
    return claim(f"{table.release} {verb} the checkpoint{at}", f": {quoted(refusal.message)}")


def _refused(table: ModuleTable, refusal: Refusal) -> Finding:
    names, advice = set(map(owner_of, refusal.tensors)), refusal.advice or _advice(table, refusal.tensors)
    if refusal.of_deployment:
        advice = _deployment_advice(table, names)
    return finding(
        "engine-refuses",
        "error",
        names,
        _refusal_claim(table, refusal),
        f"This concerns {abbreviate(names)}." if len(names) > 1 else "",
        advice.explanation,
        fix=advice.fix,
        refusal=refusal.message,
        tensors=list(refusal.tensors),
        of_deployment=refusal.of_deployment,
        config=dict(advice.config),
    )


def _deployment_advice(table: ModuleTable, names: set[str]) -> Advice:
    if not (module := table.checkpoint.modules.get(min(names, default=""))):
        return Advice("It stops before any tensor is read, because of the options that it is started with.")
    scheme = table.report.built[module.name].at_load or table.intent.quantized_scheme(module)
    inputs = {"none": "unquantized", "static": "static"}.get(scheme.activations, f"per-{scheme.activations}")
    weights, gpu = replace(scheme, activations=""), table.engine.deployment.gpu.name
    return Advice(f"It cannot start {weights} weights with {inputs} inputs there, on `{gpu}` with these options.")


def _dropped(table: ModuleTable, tensors: list[str]) -> Iterator[Finding]:
    spare = {name for name in tensors if _is_spare(table, name)}
    for severity, some in (("error", [name for name in tensors if name not in spare]), ("warning", sorted(spare))):
        if some:
            names, advice = set(map(owner_of, some)), _advice(table, some)
            yield finding(
                "tensor-not-loaded",
                severity,
                names,
                claim(f"{table.release} silently drops {counted(len(some), 'tensor')} of {abbreviate(names)}"),
                "The model runs without them, so its output is wrong."
                if severity == "error"
                else "It has no use for them.",
                advice.explanation,
                fix=advice.fix,
                tensors=some,
            )


def _is_spare(table: ModuleTable, name: str) -> bool:
    """A scale that its module does not need."""
    module = table.checkpoint.modules.get(owner_of(name))
    if module is None:
        return name.endswith(("_scale", "zero_point"))
    needed = module.tensor_names if module.packing else [] if format_of(module).plain else [module.scale]
    return module.weight not in table.rejected and name not in needed


def _lone_scale(table: ModuleTable, name: str) -> str:
    """What this tensor is, if its weight arrives without it. The module's name and layout are then right."""
    module = table.checkpoint.modules.get(owner_of(name))
    if module is None or module.weight in table.rejected or name not in table.report.dropped:
        return ""
    kinds = {module.scale: "scales", module.global_scale: "global scales", module.zero_point: "zero points"}
    return kinds.get(name, "")


def _stray_advice(table: ModuleTable, name: str) -> Advice | None:
    parent, _, leaf = name.rpartition(".")
    if (module := table.checkpoint.modules.get(parent)) is None:
        return None
    if name == module.weight and leaf != "weight" and not module.packing and format_of(module).supported:
        return Advice(f"`{leaf}` is a packed weight's name, and these are not packed.", "rename them to `weight`.")
    if name not in module.tensor_names and module.weight not in table.rejected:
        fix = (
            "remove them if they are left over. If the model was trained with them, it needs another config or engine."
        )
        return Advice(f"The module that it builds takes no `{leaf}`.", fix)
    return None


def _advice(table: ModuleTable, tensors: Iterable[str]) -> Advice:
    first = next(iter(tensors), None)
    if first is None:
        return Advice("It stops before any tensor is read, so the cause is in the config or the options.")
    if _is_spare(table, first):
        return Advice("The module that it builds takes no such scale.", "remove them.")
    if REPEATED_PREFIX.search(first):
        return Advice("The names repeat a prefix, as some releases of transformers save them.", "write it once.")
    if TRAINING_WRAPPERS.search(first):
        return Advice("The names carry a training wrapper's prefix.", "strip it.")
    if locate(first, 0)[0].tower == "vision":
        return Advice("The vision tower's names have another prefix than the model's.", "rename them.")
    if scale := _lone_scale(table, first):
        return Advice(
            f"Its loader takes these modules' weights, but not their {scale} (`{first.rpartition('.')[2]}`).",
            "serve it with another engine, or quantize it in a scheme that this one loads.",
        )
    if advice := _stray_advice(table, first):
        return advice
    if advice := table.engine.explain_rejection(table.checkpoint, first):
        return advice
    if locate(owner_of(first), 0)[0].role == "expert":
        return Advice("This version expects other names or another layout for this family's experts.", "convert them.")
    return Advice("The tensor's name or shape does not fit the model that the config describes.")
