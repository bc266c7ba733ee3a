"""Scales that are absent, spelt for another dialect, or of the wrong shape."""

from collections import defaultdict
from collections.abc import Iterator

from workbench.checkpoint.modules import companion_name, owner_of
from workbench.diagnosis.finding import MAY_BE_CUSTOM, Finding, finding, subject
from workbench.diagnosis.module_table import ModuleTable, Row

_NEEDS_REFERENCE = "A scale cannot be guessed. Fix: quantize again from the BF16 original (`--reference`)."
_DRAFT = "This matters only with speculative decoding, which loads the draft layers."


def faulty_scales(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    report = table.report
    troubled = {owner_of(name) for gap in report.unloaded for name in gap.tensors}
    troubled.update(map(owner_of, table.rejected))
    faults = [
        (row, _fault(table, row, troubled))
        for row in table.rows
        if row.kind == "fp8" and len(row.shape) <= 3 and table.intent.fp8_scheme(row.first).kind == "fp8"
        if row.built.kind != "plain"  # no scale would help there
    ]
    sound = {(row.place.part, row.shape) for row, fault in faults if fault is None}
    found: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row, fault in faults:
        if fault is None or blamed.issuperset(row.names):
            continue
        # In a family that we do not know, an odd scale may be its custom, unless a twin module follows ours.
        certain = report.knows_architecture or (row.place.part, row.shape) in sound
        cleared = report.basis == "observed" and fault != "shape" and not troubled.intersection(row.names)
        if cleared and row.built.kind != "absent" and not report.refusals:
            continue
        found[fault, "error" if certain and row.place.tower != "draft" else "warning"].append(row)
    for (fault, severity), rows in found.items():
        names = [name for row in rows for name in row.names if name not in blamed]
        yield finding(
            "scale-shape" if fault == "shape" else "missing-scale",
            severity,
            names,
            *_words(table, fault, rows[0], names),
            "" if severity == "error" else _DRAFT if report.knows_architecture else MAY_BE_CUSTOM,
            fault=fault,
        )


def _fault(table: ModuleTable, row: Row, troubled: set[str]) -> str | None:
    module, leaf = row.first, row.built.scale_leaf
    if module.scale is None:
        return "absent"
    if row.scale_shape not in table.sound_scale_shapes(row):
        return "shape"
    if leaf and module.scale != companion_name(module, leaf) and troubled.intersection(row.names):
        return "spelling"
    if table.intent.fp8_scheme(module).activations == "static" and module.input_scale is None:
        return "input"
    return None


def _words(table: ModuleTable, fault: str, row: Row, names: list[str]) -> tuple[str, ...]:
    engine, module = table.report.title, row.first
    if fault == "absent":
        left = "1" if row.place.role == "expert" else "-3.4e38"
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
            f"where {engine} loads `{companion_name(module, row.built.scale_leaf)}`.",
            "Fix: rename the scales.",
        )
    return (
        f"{subject(names, 'has', 'have')} scales of the wrong shape.",
        f"`{module.scale}` is {list(row.scale_shape or ())}, but a {list(row.shape)} weight in",
        f"{table.intent.fp8_scheme(module)} needs {list(table.sound_scale_shapes(row)[0])}.",
        "Fix: if the grid is only transposed, or the config's block size is wrong, correct that;",
        "otherwise quantize again from the BF16 original (`--reference`).",
    )
