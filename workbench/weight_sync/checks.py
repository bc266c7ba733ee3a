"""What a sender makes of a trainer's tensors, against what the engine holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from workbench.checkpoint.catalog import Catalog, Key
from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import abbreviate
from workbench.diagnosis.finding import Finding, counted, finding, subject
from workbench.engines.load_report import UNKNOWN, LoadReport
from workbench.weight_sync.senders import CRASHES, PASSES, QUANTIZES

UNSCALED, NOTHING = "FP8 with no scales", "nothing"
_FIX = "Fix: choose tensors by what the engine holds, as `workbench.SyncQuantizer` does."
_FAULTS = {
    PASSES: "sent as BF16 with no scales, but the engine holds FP8 there. It casts the values and keeps its old "
    "scales, so those weights become near zero after the first sync.",
    QUANTIZES: "sent as FP8, but the engine holds BF16 there and has no place for the scales.",
    UNSCALED: "sent as FP8 with no scales, so the engine keeps its old ones.",
    CRASHES: "chosen for FP8, and the sender then crashes: its quantizer takes 2-D tensors only.",
    NOTHING: "never sent, so the engine keeps serving the old weights.",
}


@dataclass(frozen=True)
class SyncRow:
    name: str  # the trainer's; a layer's experts that agree share a row
    sent: str
    held: str
    ok: bool
    layer: int | None = None
    count: int = 1


def holds_fp8(served: Catalog, report: LoadReport, key: Key) -> bool:
    if key not in served.slots:
        return False
    module = served.slots[key].module
    built = report.built.get(module.name, UNKNOWN).kind
    return (built if built in ("fp8", "plain") else module.kind) == "fp8"


def sync_rows(trainer: Catalog, sent: Mapping[str, str], held: Mapping[str, bool]) -> list[SyncRow]:
    alike = defaultdict(list)
    for name, how in sent.items():
        place = trainer.slots[trainer.keys_of(name)[0]].module.place
        alike[place, how, held[name]].append(name)
    return [
        SyncRow(
            abbreviate(names).strip("`"), how, "FP8" if fp8 else "BF16", is_sound(how, fp8), place.layer, len(names)
        )
        for (place, how, fp8), names in alike.items()
    ]


def is_sound(how: str, held_in_fp8: bool) -> bool:
    return how == (QUANTIZES if held_in_fp8 else PASSES)


def sync_findings(sender: str, sent: Mapping[str, str], held: Mapping[str, bool]) -> Iterator[Finding]:
    wrong = defaultdict(list)
    for name, how in sent.items():
        if not is_sound(how, held[name]):
            wrong[how].append(name)
    for how, names in wrong.items():
        message = f"With the sender `{sender}`, {subject(names, 'is', 'are').replace('The', 'the', 1)} {_FAULTS[how]}"
        yield finding("sync-skips-tensor", "error", names, message, _FIX, sent=how)


def unplaced_finding(names: Iterable[str]) -> Finding:
    modules = set(map(owner_of, names))
    message = (
        f"The served model has no place for {counted(len(modules), 'tensor')} of the trainer's: {abbreviate(modules)}."
    )
    return finding("tensor-not-loaded", "warning", modules, message)
