"""Scales that are absent, named for another dialect, or of the wrong shape."""

from collections import defaultdict
from collections.abc import Iterator

from workbench.checkpoint.modules import companion_name, owner_of
from workbench.diagnosis.finding import Finding, about, finding
from workbench.diagnosis.module_table import ModuleTable, Row
from workbench.engines.load_report import OBSERVED

_MTP_CAVEAT = "This matters only with speculative decoding, which loads the draft layers."


def faulty_scales(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    report = table.report
    troubled = {owner_of(name) for gap in report.unloaded for name in gap.tensors}
    troubled.update(map(owner_of, table.rejected))
    faults = [
        (row, _fault(table, row, troubled))
        for row in table.rows
        if row.format.quantized and len(row.shape) <= 3 and table.intent.quantized_scheme(row.first).format.quantized
        if not row.built.format.plain  # no scale would help there
    ]
    sound = {(row.place.part, row.shape) for row, fault in faults if fault is None}
    found: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row, fault in faults:
        if fault is None or blamed.issuperset(row.names):
            continue
        # In a family that we do not know, an odd scale may be its convention, unless a twin module follows ours.
        certain = report.knows_architecture or (row.place.part, row.shape) in sound
        cleared = row.built.basis == OBSERVED and fault != "shape" and not troubled.intersection(row.names)
        if cleared and row.built.served and not report.refusals:
            continue
        found[fault, "error" if certain and row.place.tower != "draft" else "warning"].append(row)
    for (fault, severity), rows in found.items():
        names = [name for row in rows for name in row.names if name not in blamed]
        yield _finding(table, fault, severity, rows[0], names)


def _fault(table: ModuleTable, row: Row, troubled: set[str]) -> str | None:
    module, leaf = row.first, row.built.scale_leaf
    if module.scale is None:
        return "absent"
    if row.scale_shape not in table.sound_scale_shapes(row):
        return "shape"
    if leaf and module.scale != companion_name(module, leaf) and troubled.intersection(row.names):
        return "spelling"
    if table.intent.quantized_scheme(module).activations == "static" and module.input_scale is None:
        return "input"
    return None


def _finding(table: ModuleTable, fault: str, severity: str, row: Row, names: list[str]) -> Finding:
    module, sentence = row.first, ""
    if fault == "absent":
        left = f"{table.engine.unloaded_scale(row.place):.2g}".replace("e+", "e")
        opening = about(names, "is", "are", f"stored as {row.format.name} with no scale")
        sentence = (
            f"{table.release} leaves such a scale at {left}, often with no message, so the output is wrong. "
            "A scale cannot be guessed."
        )
        fix = "quantize again from the BF16 original (`--reference`)."
    elif fault == "input":
        opening = about(names, "has", "have", "no input scale, though the config asks for static activations")
        fix = "switch the checkpoint to dynamic activations, which need none."
    elif fault == "spelling":
        loaded = f": `{module.scale}`, where {table.release} loads `{companion_name(module, row.built.scale_leaf)}`."
        opening = about(names, "has", "have", "a scale spelt for another dialect", loaded)
        fix = "rename the scales."
    else:
        opening = about(names, "has", "have", "scales of the wrong shape")
        sentence = (
            f"`{module.scale}` is {list(row.scale_shape or ())}, but a {list(row.shape)} weight in "
            f"{table.intent.quantized_scheme(module)} needs {list(table.sound_scale_shapes(row)[0])}."
        )
        fix = (
            "if the grid is only transposed, or the config's block size is wrong, correct that; "
            "otherwise quantize again from the BF16 original (`--reference`)."
        )
    if severity != "error":
        fix += f" {_MTP_CAVEAT if table.report.knows_architecture else table.may_be_convention}"
    code = "scale-shape" if fault == "shape" else "missing-scale"
    return finding(code, severity, names, opening, sentence, fix=fix, fault=fault)
