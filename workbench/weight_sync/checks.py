"""What a sender makes of a trainer's tensors, against what the engine holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from workbench.checkpoint.catalog import Catalog
from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import abbreviate
from workbench.diagnosis.finding import Finding, about, claim, counted, finding
from workbench.weight_sync.senders import CRASHES, NOTHING, QUANTIZES, REFUSES, UNSCALED, Sender, Sent

_FIX = "choose tensors by what the engine holds, as `workbench.SyncQuantizer` does."
_NO_SCALES = "but the engine holds BF16 there and has no place for the scales"
_CAST = ". It casts the values and keeps its old scales, so those weights become near zero after the first sync."
_DOES_NOT_FIT = ". That does not fit its parameters, so it refuses the update or keeps old values."


@dataclass(frozen=True)
class SyncRow:
    name: str  # the trainer's; a layer's experts that agree share a row
    sent: str
    held: str
    ok: bool
    layer: int | None = None
    count: int = 1


def sync_rows(trainer: Catalog, sent: Mapping[str, Sent]) -> list[SyncRow]:
    alike = defaultdict(list)
    for name, one in sent.items():
        alike[trainer.slots[trainer.keys_of(name)[0]].module.place, one].append(name)
    return [
        SyncRow(
            name=abbreviate(names).strip("`"),
            sent=one.words,
            held=one.scheme.format_name if one.held else "BF16",
            ok=one.sound,
            layer=place.layer,
            count=len(names),
        )
        for (place, one), names in alike.items()
    ]


def sync_findings(sender: Sender | None, title: str, sent: Mapping[str, Sent]) -> Iterator[Finding]:
    wrong = defaultdict(list)
    for name, one in sent.items():
        if not one.sound:
            aside = [sender.on_packed] if sender and one.held and one.scheme.storage else []
            wrong[one.words, *_fault(one), *aside].append(name)
    for (words, what, rest, *aside), names in wrong.items():
        fault = about(names, "is", "are", what, rest, lead=f"With the sender `{title}`, ")
        yield finding("sync-skips-tensor", "error", names, fault, *aside, fix=_FIX, sent=words)


def _fault(sent: Sent) -> tuple[str, str]:
    """What is wrong, and what follows."""
    name = sent.scheme.format_name
    if sent.how == NOTHING:
        return "never sent", ", so the engine keeps serving the old weights."
    if sent.how == CRASHES:
        return f"chosen for {name}, and the sender then crashes", ": its quantizer takes 2-D tensors only."
    if sent.how == REFUSES:
        return f"held as {sent.scheme}, on which the sender crashes", ": its quantizer does not take that config."
    if sent.how == UNSCALED:
        return f"sent as {sent.words}", ", so the engine keeps its old ones."
    if not sent.held:
        return f"sent as {name if sent.how == QUANTIZES else sent.words}, {_NO_SCALES}", "."
    if not sent.loads:
        return f"sent as {sent.words}, but the engine holds {sent.scheme} there", _DOES_NOT_FIT
    return f"sent as BF16 with no scales, but the engine holds {name} there", _CAST


def unplaced_finding(names: Iterable[str]) -> Finding:
    modules = set(map(owner_of, names))
    fault = f"The served model has no place for {counted(len(modules), 'tensor')} of the trainer's"
    return finding("tensor-not-loaded", "warning", modules, claim(fault, f": {abbreviate(modules)}."))
