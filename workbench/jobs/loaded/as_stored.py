"""Lets a variant be measured although the engine cannot load it."""

from dataclasses import replace

from workbench.checkpoint.modules import owner_of
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.load_report import EngineModule
from workbench.formats import format_of
from workbench.jobs.audit import Audit


def as_stored(variant: Audit, original: Audit) -> Audit:
    """If its changes bring new errors: with the changed modules held as they are stored, and the rest as before.

    The findings stay, so that the result says what the engine would do.
    """
    known = {(found.code, name) for found in original.findings for name in found.modules or [""]}
    errors = (found for found in variant.findings if found.severity == "error")
    if all((found.code, name) in known for found in errors for name in found.modules or [""]):
        return variant
    checkpoint, before, report = variant.table.checkpoint, original.table.checkpoint, original.table.report
    changed = {
        name: EngineModule(format_of(module))
        for name, module in checkpoint.modules.items()
        if name not in before.modules
        or checkpoint.tensors[module.weight] != before.tensors[before.modules[name].weight]
    }
    gaps = (
        gap._replace(tensors=tuple(one for one in gap.tensors if owner_of(one) not in changed))
        for gap in report.unloaded
    )
    report = replace(
        report,
        built={**report.built, **changed},
        dropped=tuple(name for name in report.dropped if owner_of(name) not in changed),
        unloaded=tuple(gap for gap in gaps if gap.tensors),
    )
    return replace(variant, tables=[ModuleTable(checkpoint, variant.table.engine, report), *variant.tables[1:]])
