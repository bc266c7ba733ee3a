"""Scales that are absent, named for another dialect, or of the wrong shape."""

from collections import defaultdict
from collections.abc import Iterator

from workbench.checkpoint.modules import companion_name, owner_of
from workbench.diagnosis.finding import Finding, about, finding
from workbench.diagnosis.module_table import ModuleTable, Row
from workbench.engines.load_report import OBSERVED, unloaded_scale

INPUT_SCALE_FIX = "take the largest of the other experts' input scales, or quantize the weights only."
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
    loaded = all(refusal.tensors for refusal in report.refusals)
    known = report.knows_architecture and (loaded or table.engine.knows_family(table.checkpoint))
    found: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row, fault in faults:
        if fault is None or blamed.issuperset(row.names):
            continue
        # In a family that we do not know, an odd scale may be its convention, unless a twin module follows ours.
        certain = known or (row.place.part, row.shape) in sound
        if not _engine_accepts(table, row, fault, troubled):
            severity, misfit = "error" if certain and row.place.tower != "draft" else "warning", table.misfit(row)
            found[fault, severity, misfit.what if misfit else ""].append(row)
    for (fault, severity, _), rows in found.items():
        names = [name for row in rows for name in row.names if name not in blamed]
        yield _finding(table, fault, severity, rows[0], names)


def _engine_accepts(table: ModuleTable, row: Row, fault: str, troubled: set[str]) -> bool:
    """A loader takes the slice that it wants, so a scale of an odd shape is sound only if all of it is used."""
    if row.built.basis != OBSERVED or not row.built.served or troubled.intersection(row.names):
        return False
    if fault == "shape":
        return all(module.scale in table.report.regrouped for module in row.modules)
    return not table.report.refusals


def _fault(table: ModuleTable, row: Row, troubled: set[str]) -> str | None:
    module, leaf = row.first, row.built.scale_leaf
    if misfit := table.misfit(row):
        return "shape" if misfit.name else "absent"
    if leaf and module.scale != companion_name(module, leaf) and troubled.intersection(row.names):
        return "spelling"
    if table.intent.quantized_scheme(module).activations == "static" and module.input_scale is None:
        return "input"
    return None


def _finding(table: ModuleTable, fault: str, severity: str, row: Row, names: list[str]) -> Finding:
    module, sentence, misfit = row.first, "", table.misfit(row)
    scheme = table.intent.quantized_scheme(module)
    if misfit and fault == "absent":
        fills = (gap.fill for gap in table.report.unloaded if module.name in map(owner_of, gap.tensors))
        fill = next(fills, None if table.report.basis == OBSERVED else unloaded_scale(row.place))
        left = "unset" if fill is None or module.packing else f"at {fill:.2g}".replace("e+", "e")
        opening = about(names, "is", "are", f"stored as {table.stored_name(row)} with no {misfit.what}")
        sentence = (
            f"{table.release} leaves such a {misfit.what} {left}, often with no "
            f"message, so the output is wrong. A {misfit.what} cannot be guessed."
        )
        fix = "quantize again from the BF16 original (`--reference`)."
    elif fault == "input":
        opening = about(names, "has", "have", "no input scale, though the config asks for static activations")
        fix = (
            INPUT_SCALE_FIX
            if scheme.has_global_scale
            else "switch the checkpoint to dynamic activations, which need none."
        )
    elif fault == "spelling":
        loaded = f": `{module.scale}`, where {table.release} loads `{companion_name(module, row.built.scale_leaf)}`."
        opening = about(names, "has", "have", "a scale spelt for another dialect", loaded)
        fix = "rename the scales."
    else:
        assert misfit and misfit.name
        tensor = table.checkpoint.tensors[misfit.name]
        has, needs = (tensor.dtype, misfit.dtype) if misfit.dtype else (list(tensor.shape), list(misfit.shape))
        opening = about(names, "has", "have", f"{misfit.what}s of the wrong {'dtype' if misfit.dtype else 'shape'}")
        sentence = f"`{misfit.name}` is {has}, but a {list(row.shape)} weight in {scheme} needs {needs}."
        fix = (
            "if the grid is only transposed, or the config's block size is wrong, correct that; "
            "otherwise quantize again from the BF16 original (`--reference`)."
        )
    if severity != "error":
        fix += f" {_MTP_CAVEAT if row.place.tower == 'draft' else table.may_be_convention}"
    code = "scale-shape" if fault == "shape" else "missing-scale"
    return finding(code, severity, names, opening, sentence, fix=fix, fault=fault)
