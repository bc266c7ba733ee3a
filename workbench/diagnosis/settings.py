"""The model's config against the reference's."""

from collections.abc import Iterator

from workbench.checkpoint.architecture import architecture_settings, family_of
from workbench.checkpoint.catalog import EMBEDDING, HEAD
from workbench.checkpoint.folder import GENERATION_CONFIG
from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.coverage import CONFIG, Check, not_run, ran
from workbench.diagnosis.finding import Finding, claim, finding
from workbench.measure.configs import FieldChange, config_changes
from workbench.measure.metrics import relative_error
from workbench.measure.weights.pair import ModelPair
from workbench.thresholds import DRIFT

TIED, _LENGTH = "tie_word_embeddings", "max_position_embeddings"
_SAMPLING = {
    "temperature": 1,
    "top_p": 1,
    "top_k": None,
    "min_p": None,
    "repetition_penalty": 1,
    "max_new_tokens": None,
}


def check_config(model: Checkpoint, reference: Checkpoint, changes: list[FieldChange] | None = None) -> Check:
    """`changes` are given where they are known already."""
    settings = [(side.model_type, architecture_settings(side)) for side in (model, reference)]
    if changes is None and settings[0] != settings[1]:
        if not (family_of(model) and family_of(reference)):
            return not_run(CONFIG, "they differ, and transformers cannot build the model to tell whether that matters")
        try:
            changes = config_changes(model, reference)
        except Exception as error:  # transformers reports a bad config in many ways
            return not_run(CONFIG, f"they differ, and transformers cannot build one of them: {error}")
        if model.config.get(TIED) and reference.config.get(TIED) is False:
            changes.append(FieldChange(TIED, True, False, (TIED,)))
    classes = model.architecture, reference.architecture
    if model.model_type == reference.model_type and all(classes) and classes[0] != classes[1]:  # engines choose by it
        changes = [*(changes or ()), FieldChange("architectures", *classes, ("architectures",))]
    return ran(CONFIG, "The config against the reference's.", _changed_config(changes or []))


def _changed_config(changes: list[FieldChange]) -> Iterator[Finding]:
    if changes:
        names = ", ".join(f"`{change.name}`" for change in changes)
        values = (f"`{c.name}` is {_shown(c.model)} and should be {_shown(c.reference)}" for c in changes)
        yield finding(
            "config-mismatch",
            "error",
            [],
            claim(f"The config differs from the reference's in {names}", ", which changes the output:"),
            f"{'; '.join(values)}.",
            fix="take those values from the reference (config only).",
            fields=[change.name for change in changes],
            keys=sorted({key for change in changes for key in change.keys}),
        )


def changed_defaults(model: Checkpoint, reference: Checkpoint) -> Iterator[str]:
    """A note on what engines serve by, though it changes no logit."""
    own, theirs = (
        {name: side.read_settings(GENERATION_CONFIG).get(name) or usual for name, usual in _SAMPLING.items()}
        | {_LENGTH: side.size(_LENGTH) or None}
        for side in (model, reference)
    )
    if changed := [
        f"`{name}` {_shown(own[name])} against {_shown(theirs[name])}" for name in own if own[name] != theirs[name]
    ]:
        yield f"Serving defaults differ from the reference's: {', '.join(changed)}."


def wrongly_tied(pair: ModelPair, tied: bool) -> list[FieldChange]:
    """Tying matters only if the head should differ from the embedding. Untying never does."""
    slots = pair.reference.slots
    if not tied or HEAD not in slots or EMBEDDING not in slots or slots[HEAD].shape != slots[EMBEDDING].shape:
        return []
    if pair.original.checkpoint.config.get(TIED) and not pair.equivalent.recognised([HEAD]):
        return []
    rows = 0, min(slots[HEAD].shape[0], 256)
    error = relative_error(*(pair.reference.read(key, rows).values().flatten() for key in (EMBEDDING, HEAD)))
    return [FieldChange(TIED, True, False, (TIED,))] if error > DRIFT else []


def _shown(value: object) -> str:
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)[:200]
