"""Weight-sync senders: what each does with a trainer's tensor."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import FUSED_EXPERT_NAMES, locate
from workbench.checkpoint.tensors import Shape
from workbench.engines import SENT_TO_BY_NAME
from workbench.engines.engine import Engine
from workbench.errors import WorkbenchError
from workbench.formats import SCHEMES
from workbench.formats.scheme import Scheme
from workbench.intent import read_intent
from workbench.intent.matching import NameList
from workbench.intent.native import IGNORE_KEYS
from workbench.intent.record import Intent

# How a tensor is sent. Results hold these words, with the served format's name filled in. Any others name a scheme
# that the engine does not hold.
QUANTIZES, UNSCALED, PASSES, NOTHING, CRASHES = "{} with scales", "{} with no scales", "BF16", "nothing", "crashes"
MISSHAPEN, MISNAMED, REFUSES = "{} with scales that do not fit", "{} under other names", "crashes on the config"

_BLOCK_FP8, _INT4 = SCHEMES["block"], SCHEMES["int4"]


class TrainerTensor(NamedTuple):
    name: str
    shape: Shape
    held_quantized: bool  # by the engine
    scheme: Scheme  # the served model's for it, if it is or were quantized


Rule = Callable[[TrainerTensor], str]


class Sender(NamedTuple):
    rule: Callable[[Checkpoint, Engine], Rule]  # for one served model
    emulated: bool = True  # it stands for another project's code
    engine: str = ""  # the only one that it sends to, where its rule does not ask that engine itself
    on_packed: str = ""  # a sentence, where the project has another way to update packed weights


class Sent(NamedTuple):
    how: str
    held: bool  # quantized, by the engine
    scheme: Scheme

    @property
    def words(self) -> str:
        return self.how.format(self.scheme.format_name)

    @property
    def sound(self) -> bool:
        return self.how == (QUANTIZES if self.held else PASSES)

    @property
    def loads(self) -> bool:
        """Whether it fits the engine's parameters, so that there is a model to run afterwards."""
        castable = self.how in (PASSES, QUANTIZES, UNSCALED) and not self.scheme.storage
        return self.sound or self.how == NOTHING or castable


def _as(made: Scheme, tensor: TrainerTensor) -> str:
    """For a sender that makes this scheme, whatever is served."""
    served = tensor.scheme
    return QUANTIZES if (made.format, made.block) == (served.format, served.block) else str(made)


def _verl_by_module(is_candidate: Callable[[str], bool], served: Checkpoint, engine: Engine) -> Rule:
    intent = read_intent(served)
    quantizes = intent.dialect == "fp8" and served.model_type != "deepseek_v4"  # whose trainer must send codes

    def send(tensor: TrainerTensor) -> str:
        found = engine.finds_module(tensor.name, tensor.shape)
        if not (quantizes and found and is_candidate(tensor.name) and tensor.held_quantized) or tensor.scheme.storage:
            return PASSES
        rows, columns = tensor.scheme.block
        return CRASHES if len(tensor.shape) != 2 else QUANTIZES if rows == columns > 0 else REFUSES

    return send


def _verl_by_name(served: Checkpoint, engine: Engine) -> Rule:
    """It goes by names alone, and sends as it is any tensor that its quantizer raises on."""
    settings, entries = read_intent(served).settings, []
    for listed in (settings.get(key) or [] for key in IGNORE_KEYS):
        entries += [str(entry).strip() for entry in (listed.split(",") if isinstance(listed, str) else listed)]
    patterns = _patterns(served, entries)
    runs = {f".{entry.lower().strip('.')}." for entry in entries if entry and not entry.startswith("re:")}
    never = re.compile(r"embed_tokens|embeddings|lm_head|norm|ln_|mlp\.gate\.weight")
    linear = re.compile(r"(?:[qkvo]|gate|up|down)_proj|fc[12]|mlp")

    def send(tensor: TrainerTensor) -> str:
        name = tensor.name.lower()
        if len(tensor.shape) != 2 or not name.endswith(".weight") or never.search(name) or not linear.search(name):
            return PASSES
        matched = (any(patterns.entries_for(one)) for one in (tensor.name, tensor.name.removesuffix(".weight")))
        return PASSES if any(run in f".{name}." for run in runs) or any(matched) else _as(_BLOCK_FP8, tensor)

    return send


def _patterns(served: Checkpoint, entries: list[str]) -> NameList:
    expressions = tuple(entry for entry in entries if entry.startswith("re:"))
    return NameList("quantization_config", expressions, "exact", f"{served.name}/config.json")


def _is_listed(leaves: str, tensor: TrainerTensor) -> bool:
    """In a fixed list of each layer's modules, whatever the engine holds or the config ignores."""
    listed = rf"\.(?:self_attn\.(?:[qkvo]_proj|q_[ab]_proj|kv_b_proj|kv_a_proj_with_mqa)|{leaves})\.weight$"
    place = locate(tensor.name.removesuffix(".weight"), 0)[0]
    in_mlp = place.role in ("expert", "shared_expert", "mlp") and len(tensor.shape) > 1
    return place.tower != "vision" and (in_mlp or bool(re.search(listed, tensor.name)))


def _prime_rl(served: Checkpoint, engine: Engine) -> Rule:
    return lambda tensor: _as(_BLOCK_FP8, tensor) if _is_listed(r"indexer\.wq_b", tensor) else PASSES


def _slime(served: Checkpoint, engine: Engine) -> Rule:
    intent = read_intent(served)
    if intent.dialect == "compressed-tensors":
        return _slime_int4(served, intent)

    def send(tensor: TrainerTensor) -> str:
        more = r"indexer\.(?:wq_b|wk)|linear_attn\.(?:in_proj_qkv|in_proj_z|out_proj)"
        if intent.dialect != "fp8" or not _is_listed(more, tensor):
            return PASSES
        return REFUSES if intent.default.activations == "static" else _as(intent.default, tensor)

    return send


def _slime_int4(served: Checkpoint, intent: Intent) -> Rule:
    """Every matrix that `ignore` leaves, in the groups of `group_0`. Entries are held against names with `.weight`."""
    first = ((intent.settings.get("config_groups") or {}).get("group_0") or {}).get("weights") or {}
    size, entries = first.get("group_size"), intent.settings.get("ignore") or []
    patterns, starts = _patterns(served, entries), tuple(entries)

    def send(tensor: TrainerTensor) -> str:
        place = locate(tensor.name.removesuffix(".weight"), 0)[0]
        # Its trainer holds experts one by one, whatever the checkpoint does.
        name = f"{place.group}.0.down_proj.weight" if place.projection and len(tensor.shape) == 3 else tensor.name
        if len(tensor.shape) < 2 or not name.endswith(".weight") or name.startswith(starts):
            return PASSES
        if any(patterns.entries_for(name)):
            return PASSES
        return _as(replace(_INT4, block=(1, size)), tensor) if size else REFUSES

    return send


_QAT = "verl's quantization-aware training packs NVFP4 in the trainer, which this rule does not cover."
SENDERS = {
    "verl-0.9.0": Sender(partial(_verl_by_module, lambda name: name.endswith("weight")), on_packed=_QAT),
    "verl-0.9.1": Sender(
        partial(_verl_by_module, lambda name: name.rpartition(".")[2] in ("weight", *FUSED_EXPERT_NAMES)),
        on_packed=_QAT,
    ),
    **{f"verl-{engine}": Sender(_verl_by_name, engine=engine) for engine in SENT_TO_BY_NAME},
    "slime": Sender(_slime),
    "prime-rl": Sender(_prime_rl),
    "workbench": Sender(lambda *_: lambda tensor: QUANTIZES if tensor.held_quantized else PASSES, emulated=False),
}


def choose_sender(name: str) -> Sender:
    if name not in SENDERS:
        raise WorkbenchError(f"--sender {name!r} is not known. Choose from {', '.join(SENDERS)}.")
    return SENDERS[name]
