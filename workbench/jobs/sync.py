"""The weight-sync check: what the engine holds after one update from a trainer."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Catalog, Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import Computed, LazyTensor, dtype_name
from workbench.diagnosis.finding import counted
from workbench.diagnosis.module_table import ModuleTable
from workbench.errors import WorkbenchError
from workbench.fixes.packing import Make, conform, rewrite
from workbench.formats.weight import Weight, encode
from workbench.intent.weights import Weights
from workbench.jobs.audit import Audit
from workbench.jobs.compare import compare_checkpoint
from workbench.jobs.options import Options
from workbench.progress import Progress
from workbench.result import Result
from workbench.weight_sync.checks import (
    NOTHING,
    UNSCALED,
    holds_fp8,
    is_sound,
    sync_findings,
    sync_rows,
    unplaced_finding,
)
from workbench.weight_sync.senders import CRASHES, PASSES, QUANTIZES, choose_sender

# A built-in sender's name, a predicate that says by name which tensors are quantized, or what a sender yields.
SenderChoice = str | Callable[[str], bool] | Iterable[tuple[str, Tensor]]


def check_sync(
    served: Checkpoint, trainer: Checkpoint, sender: SenderChoice, options: Options, measure: bool, progress: Progress
) -> Result:
    if any(module.kind != "plain" for module in trainer.modules.values()):
        raise WorkbenchError(
            f"The trainer's checkpoint {trainer.name} is quantized. Give the BF16 weights that it trains."
        )
    rule = choose_sender(sender) if isinstance(sender, str) else None
    audit = Audit.of(served, options, progress)
    engine, trained = Weights(served), Weights(trainer)
    modules = {slot.module.name: (slot.module, key) for key, slot in trained.slots.items()}
    unplaced = [name for name, (_, key) in modules.items() if key not in engine.slots and key.tower == "text"]
    shared = engine.slots.keys() & trained.slots.keys()
    misfit = next((key for key in shared if engine.slots[key].shape != trained.slots[key].shape), None)
    if misfit or not shared:
        what = f"`{trained.slots[misfit].label}` has another shape" if misfit else "they share no weight"
        raise WorkbenchError(f"{trainer.name} is not the model that {served.name} serves: {what}.")
    modules = {name: pair for name, pair in modules.items() if pair[1] in shared and pair[1].tower != "draft"}
    held = {name: holds_fp8(engine.catalog, audit.table.report, key) for name, (_, key) in modules.items()}

    source = trained
    if rule is not None:
        sent = {n: rule(m.weight, trainer.tensors[m.weight].shape, held[n]) for n, (m, _) in modules.items()}
    elif callable(sender):
        sent = {n: QUANTIZES if n in trainer.modules and sender(m.weight) else PASSES for n, (m, _) in modules.items()}
    else:
        assert not isinstance(sender, str)
        source = Weights(replace(served, tensors=_collect(sender)))
        sent = {name: _how_sent(source.catalog, trained.catalog.keys_of(name), held[name]) for name in modules}

    title = sender if isinstance(sender, str) else "your own"
    findings = [*sync_findings(title, sent, held), *([unplaced_finding(unplaced)] if unplaced else [])]
    result = audit.result("sync", findings)
    if measure and CRASHES not in sent.values():
        received = _received(engine, source, trained, sent, held)
        # The served model's names for what is at fault, so that the damage is not blamed a second time.
        wrong = {key for name in sent if not is_sound(sent[name], held[name]) for key in trained.catalog.keys_of(name)}
        known = [replace(found, modules=engine.catalog.labels(wrong & shared)) for found in findings[:1] if wrong]
        after = Audit(ModuleTable(received, audit.table.report), [*audit.findings, *known], [])
        compared = compare_checkpoint(after, trainer, options, progress).result
        measured = [found for found in compared.findings if found not in after.findings]
        figures = {name: getattr(compared, name) for name in ("layers", "output", "checked", "not_checked", "notes")}
        result = replace(audit.result("sync", [*findings, *measured]), **figures)
    elif measure:
        result = replace(result, notes=[*result.notes, "The sender crashes, so there is no synced model to measure."])
    basis = "as that release's code is known to act" if title.startswith("verl") else "as it chooses"
    return replace(
        result,
        reference=trainer.name,
        sync=sync_rows(trained.catalog, sent, held),
        checked=[*result.checked, f"What `{title}` sends for {counted(len(sent), 'tensor')}, {basis}."],
        reproduce=options.command_line("sync", served, trainer=trainer, sender=sender),
    )


def _collect(stream: Iterable[tuple[str, Tensor]]) -> dict[str, LazyTensor]:
    """Copies each tensor, since a sender may reuse its buffers."""
    return {
        name: Computed(
            dtype_name(tensor.dtype), tuple(tensor.shape), partial(torch.detach, tensor.to("cpu", copy=True))
        )
        for name, tensor in stream
    }


def _how_sent(stream: Catalog, keys: list[Key], held_in_fp8: bool) -> str:
    modules = [stream.slots[key].module if key in stream.slots else None for key in keys]
    ways = {
        NOTHING if module is None else PASSES if module.kind == "plain" else QUANTIZES if module.scale else UNSCALED
        for module in modules
    }
    return min(ways, key=lambda how: (is_sound(how, held_in_fp8), how))


def _received(
    engine: Weights, source: Weights, trained: Weights, sent: dict[str, str], held: dict[str, bool]
) -> Checkpoint:
    updates: dict[Key, Make] = {}
    for name, how in sent.items():
        for key in trained.catalog.keys_of(name):
            if key not in source.slots or key not in engine.slots or engine.slots[key].module.kind == "other":
                continue
            if is_sound(how, held[name]):
                updates[key] = partial(source.stored, key)
            else:
                updates[key] = partial(_cast_into, engine, source, key, how)
    return rewrite(engine, updates)


def _cast_into(engine: Weights, source: Weights, key: Key, how: str) -> Weight:
    """The sent values, cast to the parameter's dtype under the scales that the engine already had."""
    sent, old = source.stored(key), engine.stored(key)
    if old.scale is not None:
        return replace(old, data=encode(sent.data.float()))
    if how == QUANTIZES:
        sent = conform(sent, engine.fp8_scheme(engine.slots[key].module))
    return Weight(sent.data.to(old.data.dtype))
