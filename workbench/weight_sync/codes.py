"""Holds the codes and scales of a trainer that runs FP8 itself against the rollout's, one matrix at a time."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import abbreviate
from workbench.diagnosis.coverage import CODES, Check, not_asked, not_run, ran
from workbench.diagnosis.finding import counted
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.loader import Loader
from workbench.errors import WorkbenchError
from workbench.formats import format_of, unsupported_name
from workbench.formats.weight import row_tiles
from workbench.intent.weights import Weights
from workbench.progress import Progress
from workbench.runners.runtime import MOST_WORKERS, Runtime
from workbench.weight_sync.code_causes import are_equal, causes_of
from workbench.weight_sync.code_checks import (
    BLOCK_SHAPE,
    FORMAT,
    ONE_SIDE,
    ROLLOUT,
    TRAINER,
    Cause,
    CodesRow,
    Compared,
    code_findings,
    code_rows,
)
from workbench.weight_sync.update import Update, shared_keys


class CodeComparison:
    """The rollout's codes are those that were really sent, where those are given, and else the served checkpoint's."""

    def __init__(self, table: ModuleTable, update: Update, trainer_fp8: Checkpoint) -> None:
        if all(format_of(module).plain for module in trainer_fp8.modules.values()):
            raise WorkbenchError(
                f"--trainer-fp8: {trainer_fp8.name} has nothing quantized. Give the codes and scales that the trainer "
                "multiplies by."
            )
        self._table, self._served, self._master = table, update.served, update.trained
        self._sides = {ROLLOUT: update.stream or update.served, TRAINER: Weights.of(trainer_fp8)}
        shared_keys(self._served, self._sides[TRAINER])

    def run(self, runtime: Runtime, progress: Progress) -> tuple[list[Check], list[CodesRow]]:
        keys = dict.fromkeys(key for side in self._sides.values() for key in side.slots if _is_quantized(side, key))
        held = self._table.loader()
        keys |= dict.fromkeys(key for key in held.slots if held.scheme(key).format.quantized)
        wanted = [key for key in keys if key.tower != "draft"]
        compared, left_out = [], defaultdict(set)
        with runtime.computing():
            outcomes = runtime.map(lambda key: self._compare(key, held, runtime.device), wanted, MOST_WORKERS)
            for done, (key, outcome) in enumerate(zip(wanted, outcomes, strict=True), 1):
                progress("Comparing codes", done, len(wanted))
                if isinstance(outcome, str):
                    left_out[outcome].add(key)
                else:
                    compared.append(outcome)
        checks = [*self._checks(compared, held), *(self._gap(why, some) for why, some in left_out.items())]
        return checks, code_rows(self._served.catalog, compared)

    def _checks(self, compared: list[Compared], held: Loader) -> Iterator[Check]:
        if compared:
            theirs = "served checkpoint's" if self._sides[ROLLOUT] is self._served else "sent ones"
            equal = f"{sum(not one.causes for one in compared):,} of {counted(len(compared), 'matrix', 'matrices')}"
            what = f"The trainer's own codes and scales against the {theirs}: {equal} are equal."
            yield ran(CODES, what, code_findings(self._served.catalog, compared))
        yield not_asked(CODES, "only quantized matrices are compared", "the trainer's routers, norms and activations")
        keys = (one.key for one in compared if held.readable(one.key) and not held.scheme(one.key).power_of_two)
        if again := sum(held.read(key, (0, 1)).is_rounded_again for key in keys):
            why = f"{self._table.release} rounds them again, so it multiplies by other codes than are stored or sent"
            yield not_asked(CODES, why, f"the codes of {counted(again, 'matrix', 'matrices')} after loading")

    def _gap(self, why: str, keys: set[Key]) -> Check:
        sides = (self._served, *self._sides.values())
        names = {next(side.slots[key].label for side in sides if key in side.slots) for key in keys}
        return not_run(CODES, why, f"the trainer's codes for {abbreviate(names)}")

    def _compare(self, key: Key, held: Loader, device: torch.device) -> Compared | str:
        """Or why it cannot be compared."""
        if key not in self._served.slots:
            return "the served model has no such matrix"
        if absent := next((name for name, side in self._sides.items() if key not in side.slots), None):
            return f"the {absent}'s tensors lack them"
        rollout, trainer = sides = self._sides[ROLLOUT], self._sides[TRAINER]
        if held.scheme(key).format.quantized != _is_quantized(rollout, key) and rollout.readable(key):
            return "the engine changes their format as it loads them"
        record = Compared(key, _scheme_name(rollout, key), _scheme_name(trainer, key))
        if len(quantizing := [name for name, side in self._sides.items() if _is_quantized(side, key)]) == 1:
            return record._replace(causes=frozenset([Cause(ONE_SIDE, quantizing[0])]))
        if not all(side.readable(key) for side in sides):
            if len({side.slots[key].module.dtype for side in sides}) > 1:
                return record._replace(causes=frozenset([Cause(FORMAT)]))
            return "that format is not supported"
        for name, side in self._sides.items():
            if not side.reader.scale_fits(side.slots[key]):
                return f"the {name}'s scales are absent, or are not those of {side.scheme(key)}, as its config reads"
        first, second = rollout.scheme(key), trainer.scheme(key)
        causes = set()
        if first.format is not second.format:
            causes.add(Cause(FORMAT))
        elif (
            len({tuple(map(min, one.block_of(shape := rollout.slots[key].shape), shape)) for one in (first, second)})
            > 1
        ):
            causes.add(Cause(BLOCK_SHAPE))
        return self._measured(record, causes, device)

    def _measured(self, record: Compared, of_scheme: set[Cause], device: torch.device) -> Compared | str:
        key, causes = record.key, set[Cause]()
        shape = self._served.slots[key].shape
        changed, gap, size = 0, 0.0, 0.0
        for rows in row_tiles(shape):
            rollout, trainer = (side.stored(key, rows).to(device) for side in self._sides.values())
            first, second = rollout.values(), trainer.values()
            if not first.isfinite().all():
                return "the rollout's hold NaN or infinity (`audit --values`)"
            size += first.square().sum().item()
            if are_equal(first, second):
                continue
            gap += (first - second).square().sum().item()
            causes |= of_scheme
            if Cause(FORMAT) in of_scheme:  # beside which any other cause is small
                continue
            if key not in self._master.slots:
                return "they differ, and the trainer's unquantized weights lack them"
            differ = 0 if of_scheme else int((rollout.data.float() != trainer.data.float()).sum())
            changed += differ
            master = self._master.stored(key, rows).to(device).values()
            causes |= causes_of(rollout, trainer, master, not of_scheme, not of_scheme and not differ)
        error = math.sqrt(gap / size) if size else math.inf if gap else 0.0
        share = None if of_scheme else changed / max(math.prod(shape), 1)
        return record._replace(
            causes=frozenset(causes), codes_differ=share, error=error if math.isfinite(error) else None
        )


def _is_quantized(side: Weights, key: Key) -> bool:
    return not format_of(side.slots[key].module).plain


def _scheme_name(side: Weights, key: Key) -> str:
    module = side.slots[key].module
    if side.readable(key):
        return str(side.scheme(key))
    return unsupported_name(module.dtype, side.intent.quantized_scheme(module).format_name)
