"""One rollout, under the column names of verl, TRL, slime or our own. Letters: S tokens that are scored."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.errors import WorkbenchError

Array = NDArray[Any]

PROMPT = ("prompt_token_ids", "prompt_ids", "prompts")
RESPONSE = ("response_token_ids", "response_ids", "responses", "completion_ids")
SEQUENCE = ("tokens", "input_ids")
_RESPONSE_LENGTH = ("response_length", "response_lengths")
_ROLLOUT = ("rollout_logprobs", "rollout_log_probs", "response_logprobs", "sampling_per_token_logps", "logprobs")
_TRAINER = ("trainer_logprobs", "old_log_probs", "old_per_token_logps", "log_probs")
_MASKS = ("response_mask", "completion_mask", "tool_mask", "loss_mask", "loss_masks")
_ROUTING = ("routed_experts", "rollout_routed_experts")
_TEMPERATURE = ("temperature", "sampling_temperature")
_MEDIA = ("multi_modal_data", "multi_modal_inputs", "multimodal_inputs", "multimodal_train_inputs", "pixel_values")
LOGPROBS = (*_ROLLOUT, *_TRAINER)
_ROUNDING = 1e-5  # a kernel that subtracts the normalizer may leave a certain token this far above 0


@dataclass(frozen=True)
class Rollout:
    where: str  # its file and row, for messages
    number: int  # from 1
    ids: Array  # the prompt and the response, less padding, up to the last token that is scored
    prompt_length: int
    offsets: Array  # [S], in the response. A tool's tokens are not scored
    rollout: Array  # [S]
    trainer: Array | None
    temperature: float | None
    routing: Array | None  # [tokens, layers, experts a token], from the first token on

    def first(self, tokens: int) -> "Rollout":
        count = int(np.searchsorted(self.offsets, tokens - self.prompt_length))
        end = self.prompt_length + (int(self.offsets[count - 1]) + 1 if count else 0)
        trainer = None if self.trainer is None else self.trainer[:count]
        routing = None if self.routing is None else self.routing[:end].copy()  # a view would keep a whole batch
        kept: dict[str, Any] = {"offsets": self.offsets[:count], "rollout": self.rollout[:count], "trainer": trainer}
        return replace(self, ids=self.ids[:end], routing=routing, **kept)


def read_rollout(row: Any, where: str, number: int, vocabulary: int, padding: Collection[int]) -> Rollout:
    """`padding` has the ids that this model's batches are padded with."""
    if not isinstance(row, Mapping):
        raise WorkbenchError(f"{where}: expected an object with `{PROMPT[0]}`, `{RESPONSE[0]}` and `{_ROLLOUT[0]}`.")
    columns = _Columns(_split(row, where), where)
    if media := next((name for name in _MEDIA if _is_given(row.get(name))), None):
        raise WorkbenchError(f"{where} has `{media}`. Only rollouts of text can be measured.")
    prompt, response = columns.ids(PROMPT, vocabulary), columns.ids(RESPONSE, vocabulary)
    scored = np.ones(len(response), bool)
    for name in _MASKS:
        scored &= columns.mask(name, len(response))
    real = columns.mask("attention_mask", len(prompt) + len(response))
    real[: len(prompt)] &= columns.mask("prompt_mask", len(prompt))
    scored &= real[len(prompt) :]
    rollout, trainer = columns.logprobs(_ROLLOUT, scored), columns.logprobs(_TRAINER, scored)
    if rollout is None:
        raise WorkbenchError(f"{where} has no log-probabilities from the rollout engine: {_one_of(_ROLLOUT)}.")
    ids, prompt_length = np.concatenate([prompt, response])[real], int(real[: len(prompt)].sum())
    if not prompt_length:
        raise WorkbenchError(f"{where} has an empty prompt, so nothing predicts its first token.")
    if prompt_length > 2 and ids[0] == ids[1] == ids[2] and ids[0] in padding:
        raise WorkbenchError(
            f"{where}: the prompt starts with padding. Keep `attention_mask` or `prompt_mask` with it."
        )
    offsets, routing = scored[real[len(prompt) :]].nonzero()[0], columns.routing(real)
    made = Rollout(where, number, ids, prompt_length, offsets, rollout, trainer, columns.temperature(), routing)
    return made.first(len(ids))


def _split(row: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    """slime, and TRL's asynchronous trainer, keep the prompt and the response in one list."""
    columns = _Columns(row, where)
    if columns.name(PROMPT) and columns.name(RESPONSE):
        return row
    length, is_masked = columns.name(_RESPONSE_LENGTH), columns.name(("completion_mask",))
    if not columns.name(SEQUENCE) or not (length or is_masked):
        raise WorkbenchError(
            f"{where} needs token ids: {_one_of(PROMPT)}, with {_one_of(RESPONSE)}; or `tokens` with "
            "`response_length`. A trainer's log of decoded text cannot be measured."
        )
    whole = columns.ids(SEQUENCE)
    if length:
        if type(row[length]) is not int or not 0 <= row[length] <= len(whole):
            raise WorkbenchError(f"{where}: `{length}` must be a whole number from 0 to its {len(whole):,} tokens.")
        start = len(whole) - row[length]
        return {**row, PROMPT[0]: whole[:start], RESPONSE[0]: whole[start:]}
    # There the mask and the log-probabilities cover the prompt too, and `old_log_probs` are the engine's.
    mask = columns.mask("completion_mask", len(whole))
    start, theirs = int(mask.argmax()) if mask.any() else len(whole), columns.name(("old_log_probs",))
    renamed = {_ROLLOUT[0] if name == theirs and not columns.name(_ROLLOUT) else name: name for name in row}
    cut = {
        new: columns.by_token(old, len(whole))[start:]
        for new, old in renamed.items()
        if columns.name([old]) and old in LOGPROBS
    }
    rest = {name: value for name, value in row.items() if name not in LOGPROBS}
    return rest | cut | {PROMPT[0]: whole[:start], RESPONSE[0]: whole[start:], "completion_mask": mask[start:]}


def _is_given(value: Any) -> bool:
    return any(map(_is_given, value.values())) if isinstance(value, dict) else value is not None and np.size(value) > 0


def _one_of(names: tuple[str, ...]) -> str:
    return f"`{'`, `'.join(names[:-1])}` or `{names[-1]}`"


@dataclass(frozen=True)
class _Columns:
    row: Mapping[str, Any]
    where: str

    def name(self, names: Collection[str]) -> str:
        """The one of these that the row has, or empty. Text under such a name is the decoded tokens."""
        found = [name for name in names if self.row.get(name) is not None]
        found = [name for name in found if not isinstance(self.row[name], str) or name not in (*PROMPT, *RESPONSE)]
        for other in found[1:]:
            if not np.array_equal(self.array(found[0]), self.array(other)):
                raise WorkbenchError(f"{self.where}: `{found[0]}` and `{other}` mean the same, and differ. Remove one.")
        return found[0] if found else ""

    def array(self, name: str) -> Array:
        value = self.row[name]
        if hasattr(value, "detach"):  # numpy has no BF16, and cannot read from a GPU
            value = value.detach().cpu()
            value = value.double() if value.is_floating_point() else value
        try:
            array = np.asarray(value)
            array = array.astype(float) if array.dtype == object else array  # a null becomes NaN
        except (ValueError, TypeError, OverflowError):
            array = None
        if array is None or array.dtype.kind not in "biuf":
            raise WorkbenchError(f"{self.where}: `{name}` must hold numbers, not text or uneven lists.")
        return array

    def by_token(self, name: str, count: int) -> Array:
        array = self.array(name)
        if array.shape not in ((count,), (count, 1)):
            has = f"{len(array):,} values" if array.ndim == 1 else f"the shape {list(array.shape)}"
            raise WorkbenchError(f"{self.where}: `{name}` has {has}, for {count:,} tokens.")
        return array.reshape(count)

    def ids(self, names: Collection[str], vocabulary: int = 0) -> Array:
        array = self.array(name := self.name(names))
        if array.ndim != 1 or (len(array) and (array.dtype.kind not in "iu" or array.min() < 0)):
            raise WorkbenchError(f"{self.where}: `{name}` must be a list of token ids.")
        if vocabulary and len(array) and array.max() >= vocabulary:
            raise WorkbenchError(f"{self.where} has the id {array.max()}, and the model's vocabulary has {vocabulary}.")
        return array.astype(np.int64)

    def mask(self, name: str, count: int) -> Array:
        if not self.name([name]):
            return np.ones(count, bool)
        array = self.by_token(name, count)
        if ((array != 0) & (array != 1)).any():
            raise WorkbenchError(f"{self.where}: `{name}` must hold only 0 and 1.")
        return array.astype(bool)

    def logprobs(self, names: Collection[str], scored: Array) -> Array | None:
        if not (name := self.name(names)):
            return None
        values = self.by_token(name, len(scored)).astype(float)
        for at in (scored & ~(np.isfinite(values) & (values <= _ROUNDING))).nonzero()[0][:1]:
            what = "null or NaN" if np.isnan(values[at]) else f"{values[at]:g}"
            raise WorkbenchError(
                f"{self.where}: value {at + 1} of `{name}` is {what}. A log-probability is finite, and at most 0."
            )
        return values[scored]

    def temperature(self) -> float | None:
        nested = self.row.get("sampling_params")
        if not (name := self.name(_TEMPERATURE)):
            return _Columns(nested, self.where).temperature() if isinstance(nested, Mapping) else None
        value = self.array(name)
        if value.size != 1 or not 0 <= value.item() < np.inf:
            raise WorkbenchError(f"{self.where}: `{name}` must be one number, 0 or more.")
        return float(value.item())

    def routing(self, real: Array) -> Array | None:
        """Engines give none for the last token. `real` marks the tokens that are not padding."""
        if not (name := self.name(_ROUTING)):
            return None
        array, count = self.array(name), int(real.sum())
        if array.ndim != 3 or array.dtype.kind not in "iu" or len(array) not in (len(real), count, count - 1):
            raise WorkbenchError(
                f"{self.where}: `{name}` has the shape {list(array.shape)}. It must hold expert ids, as [tokens, "
                f"layers, experts a token], for the {count:,} tokens of the prompt and the response or one fewer."
            )
        return array[real] if len(array) == len(real) else array
