"""Every check that needs only the config, the headers and the engine's load report."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from workbench.checkpoint.names import split_label
from workbench.diagnosis import config, files, kv_cache, loading, missing_tensors, precision, scales, sizes
from workbench.diagnosis.disagreements import held_forms
from workbench.diagnosis.finding import Finding, worst_first
from workbench.diagnosis.module_table import ModuleRow, ModuleTable

# A check is given the modules already blamed, and passes over them: one cause is one finding. So order matters.
CHECKS: tuple[Callable[[ModuleTable, set[str]], Iterable[Finding]], ...] = (
    files.unloadable_files,
    missing_tensors.missing_tensors,
    sizes.contradicted_sizes,
    scales.faulty_scales,
    kv_cache.absent_cache_scales,
    precision.mixed_fused_modules,
    precision.unquantized_in_quantized_modules,
    precision.quantized_in_unquantized_modules,
    loading.unrotated_modules,
    loading.misread_modules,
    loading.unsliceable_modules,
    config.shadowed_ignore_lists,
    config.dead_ignore_entries,
    config.unchecked_modules,
    config.unknown_architecture,
)


def check_headers(table: ModuleTable) -> list[Finding]:
    findings: list[Finding] = []
    blamed: set[str] = set()
    for check in CHECKS:
        for found in check(table, blamed):
            findings.append(found)
            if found.severity == "error":
                blamed.update(found.modules, found.details.get("misnamed", ()))
    if any(found.details.get("fields") for found in findings):
        # The engine built another model than the tensors are for, so all that it says follows from that.
        return [found for found in findings if found.code != "missing-tensor" or table.checkpoint.absent]
    return loading.with_load_failures(table, findings, blamed)


def module_rows(tables: list[ModuleTable], findings: list[Finding]) -> list[ModuleRow]:
    """Of the first engine's table."""
    blame = defaultdict(list)
    for found in worst_first(findings):
        if found.severity != "info":
            for name in {split_label(label)[0] for label in found.modules}:
                blame[name].append((found.severity, found.code))
    return tables[0].module_rows(blame, list(map(held_forms, tables)) if tables[1:] else [])
