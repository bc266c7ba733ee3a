"""What a sender makes of a trainer's tensors, against what the engine holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from workbench.checkpoint.catalog import Catalog
from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import abbreviate
from workbench.diagnosis.finding import Finding, about, claim, counted, finding
from workbench.weight_sync.senders import CRASHES, NOTHING, PASSES, QUANTIZES, UNSCALED, is_sound

_FIX = "choose tensors by what the engine holds, as `workbench.SyncQuantizer` does."
_FAULTS = {
    PASSES: (
        "sent as BF16 with no scales, but the engine holds {} there",
        ". It casts the values and keeps its old scales, so those weights become near zero after the first sync.",
    ),
    QUANTIZES: ("sent as {}, but the engine holds BF16 there and has no place for the scales", "."),
    UNSCALED: ("sent as {} with no scales", ", so the engine keeps its old ones."),
    CRASHES: ("chosen for {}, and the sender then crashes", ": its quantizer takes 2-D tensors only."),
    NOTHING: ("never sent", ", so the engine keeps serving the old weights."),
}


@dataclass(frozen=True)
class SyncRow:
    name: str  # the trainer's; a layer's experts that agree share a row
    sent: str
    held: str
    ok: bool
    layer: int | None = None
    count: int = 1


def sync_rows(trainer: Catalog, sent: Mapping[str, str], held: Mapping[str, bool], format_name: str) -> list[SyncRow]:
    alike = defaultdict(list)
    for name, how in sent.items():
        place = trainer.slots[trainer.keys_of(name)[0]].module.place
        alike[place, how, held[name]].append(name)
    return [
        SyncRow(
            name=abbreviate(names).strip("`"),
            sent=how.format(format_name),
            held=format_name if quantized else "BF16",
            ok=is_sound(how, quantized),
            layer=place.layer,
            count=len(names),
        )
        for (place, how, quantized), names in alike.items()
    ]


def sync_findings(
    sender: str, sent: Mapping[str, str], held: Mapping[str, bool], format_name: str
) -> Iterator[Finding]:
    wrong = defaultdict(list)
    for name, how in sent.items():
        if not is_sound(how, held[name]):
            wrong[how].append(name)
    for how, names in wrong.items():
        what, rest = (words.format(format_name) for words in _FAULTS[how])
        fault = about(names, "is", "are", what, rest, lead=f"With the sender `{sender}`, ")
        yield finding("sync-skips-tensor", "error", names, fault, fix=_FIX, sent=how.format(format_name))


def unplaced_finding(names: Iterable[str]) -> Finding:
    modules = set(map(owner_of, names))
    fault = f"The served model has no place for {counted(len(modules), 'tensor')} of the trainer's"
    return finding("tensor-not-loaded", "warning", modules, claim(fault, f": {abbreviate(modules)}."))
