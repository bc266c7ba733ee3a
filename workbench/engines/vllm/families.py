"""How vLLM 0.35.0's model classes differ, as far as loading goes. A new family is one row."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import EXPERT_NAMES, FUSED_EXPERT_NAMES, FUSED_PARTS, Place
from workbench.engines.vllm import PACKAGE

VERSION = PACKAGE.tested
_PROJ, _W = EXPERT_NAMES["gate_proj"], EXPERT_NAMES["w1"]


_OUTER_MATRIX = re.compile(r"(?:model\.|language_model\.)*(?:embed_tokens|lm_head)")
_LAYER_MATRIX = re.compile(
    r"self_attn\.(?:(?:[qkvo]|qkv|q_[ab]|kv_b)_proj|kv_a_proj_with_mqa|indexer\.(?:wq_b|wk|weights_proj))"
    r"|linear_attn\.(?:in_proj_\w+|out_proj|conv1d)"
    r"|(?:mlp|block_sparse_moe)\.(?:gate|router(?:\.layer)?|shared_expert_gate)"
    r"|mlp\.(?:shared_experts?\.)?(?:gate|up|gate_up|down)_proj"
)
_VISION_MATRIX = re.compile(
    r"visual\.(?:blocks\.\d+\.(?:attn\.(?:qkv|proj)|mlp\.linear_fc[12])|patch_embed\.proj|pos_embed"
    r"|(?:merger|deepstack_merger_list\.\d+)\.linear_fc[12])$"
)
_COMMON_VECTOR = re.compile(
    r"(?:model\.|language_model\.)*(?:norm|layers\.\d+\.(?:input|post_attention)_layernorm)\.weight"
    r"|(?:model\.)?visual\.(?:(?:blocks\.\d+\.norm[12]|(?:merger|deepstack_merger_list\.\d+)\.norm)\.(?:weight|bias)"
    r"|(?:.*\.(?:qkv|proj|linear_fc[12]))\.bias)"
)


class Vectors(NamedTuple):
    """Biases, norms and the like that only some models have."""

    endings: tuple[str, ...]
    key: str = ""  # in the config, if that decides it
    default: bool = False


_QKV = tuple(f"self_attn.{part}.bias" for part in (*FUSED_PARTS["qkv_proj"], "qkv_proj"))
_QKV_BIASES = Vectors(_QKV, "attention_bias")
_QK_NORMS = Vectors(("self_attn.q_norm.weight", "self_attn.k_norm.weight"))
_ROUTER_BIAS = Vectors(("mlp.gate.e_score_correction_bias",))
_LLAMA_BIASES = (
    Vectors((*_QKV, "self_attn.o_proj.bias"), "attention_bias"),
    Vectors(tuple(f"mlp.{part}.bias" for part in (*_PROJ, "gate_up_proj")), "mlp_bias"),
)
_LINEAR_ATTENTION = Vectors(("linear_attn.A_log", "linear_attn.dt_bias", "linear_attn.norm.weight"))
_LATENT_NORMS = Vectors(("_a_layernorm.weight", "indexer.k_norm.weight", "indexer.k_norm.bias"))


@dataclass(frozen=True)
class Family:
    roots: tuple[str, ...] = ("model.", "lm_head.")  # every name that it loads starts with one of these
    prefixes: Mapping[str, str] = field(default_factory=dict)  # renamed, in tensor names and ignore lists alike
    fuses: tuple[str, ...] = ("qkv_proj", "gate_up_proj")  # modules that hold several of the checkpoint's
    unlisted_fusions: tuple[str, ...] = ()  # of those, the ones whose parts an ignore list cannot name
    never_quantized: tuple[str, ...] = ()  # endings of module names
    takes_either: tuple[str, ...] = ()  # and of those that it holds as FP8 or BF16, whichever arrives
    quantizes_router: bool = False
    quantizes_head: bool = True
    router: str = ""  # the engine's name for it, if not the checkpoint's
    moe_block: str = ""  # its name for `block_sparse_moe`, which it does not rename in ignore lists
    expert_names: tuple[str, ...] = _PROJ  # gate, up and down, by the engine's names
    expert_aliases: tuple[str, ...] = ()  # other names of single experts that it loads
    fused_experts: tuple[str, ...] = FUSED_EXPERT_NAMES  # the 3-D tensors that it loads
    fused_transposed: bool = False
    drops_unknown_experts: bool = True  # otherwise it refuses them
    drops_spare: tuple[str, ...] = ()  # endings that it drops, not refuses, on a lone linear with no place for them
    vectors: tuple[Vectors, ...] = ()
    refuses_biases: tuple[str, ...] = ()  # roles whose stray bias it refuses. It drops any other
    adds_head_bias: bool = False  # when one arrives
    mtp_prefix: str = ""  # draft (MTP) layers that the main model skips: by name,
    mtp_count_key: str = ""  # or numbered on from the last layer
    serves_mtp: bool = True

    def renamed(self, name: str) -> str:
        for old, new in self.prefixes.items():
            if name.startswith(old):
                name = new + name.removeprefix(old)
        return name

    def prefix_of(self, place: Place) -> str:
        """The engine's name for the module that holds this place."""
        if place.role == "router" and self.router:
            return f"{place.pattern.removesuffix('.layer').rpartition('.')[0]}.{self.router}"
        fused = place.role == "expert" or place.group.rpartition(".")[2] in self.fuses
        return self.engine_name(place.group if fused else place.pattern)

    def engine_name(self, name: str) -> str:
        name = self.renamed(f"{name}.")[:-1]
        return name.replace("block_sparse_moe", self.moe_block) if self.moe_block else name

    def listed_parts(self, prefix: str) -> list[str]:
        """The names by which an ignore list reaches a fused module's parts; none for any other module."""
        return [] if prefix.rpartition(".")[2] in self.unlisted_fusions else self.parts_of(prefix)

    def parts_of(self, prefix: str) -> list[str]:
        parent, _, leaf = prefix.rpartition(".")
        return [f"{parent}.{part}" for part in FUSED_PARTS[leaf]] if leaf in self.fuses else []

    def misplaces(self, place: Place) -> bool:
        """Whether this is a vision tower's tensor, under another name than the tower's."""
        in_tower = place.tower == "vision" and "visual." in self.roots
        return in_tower and not self.renamed(place.pattern).startswith("visual.")

    def recognises(self, place: Place) -> bool:
        """Whether the model is known to have a matrix of this name. If not, the rules claim nothing about it."""
        if place.tower == "vision":
            return "visual." in self.roots and bool(_VISION_MATRIX.search(place.pattern))
        matrices = _OUTER_MATRIX if place.layer is None else _LAYER_MATRIX
        return place.role == "expert" or bool(matrices.fullmatch(place.part))

    def has_vector(self, checkpoint: Checkpoint, name: str) -> bool:
        """Whether the model is known to have a parameter of this name that is no matrix or scale."""
        for endings, key, default in self.vectors:
            if name.endswith(endings) and (not key or checkpoint.text_config.get(key, default)):
                return True
        return bool(_COMMON_VECTOR.fullmatch(name))

    def is_mtp(self, checkpoint: Checkpoint, name: str, layer: int | None) -> bool:
        if self.mtp_prefix and name.startswith(self.mtp_prefix):
            return True
        first = checkpoint.layer_count
        return layer is not None and 0 < first <= layer < first + checkpoint.size(self.mtp_count_key)


_DENSE = Family()
_BARE = {name: f"model.{name}" for name in ("layers.", "embed_tokens.", "norm.")}
_THROUGH_TRANSFORMERS = Family(roots=(*_DENSE.roots, *_BARE), prefixes=_BARE, adds_head_bias=True)
_VISION_LANGUAGE = {
    "model.visual.": "visual.",
    "lm_head.": "language_model.lm_head.",
    "model.language_model.": "language_model.model.",
}
_VISION_ROOTS = (*_VISION_LANGUAGE, "visual.", "language_model.")
_QWEN3_MOE = Family(
    unlisted_fusions=("gate_up_proj",),
    never_quantized=("shared_expert_gate",),
    quantizes_router=True,
    drops_spare=("weight_scale", "input_scale", "_bias"),
    vectors=(_QK_NORMS, _QKV_BIASES),
)
_QWEN3_NEXT = Family(
    never_quantized=("shared_expert_gate",),
    quantizes_head=False,
    vectors=(_QK_NORMS, _LINEAR_ATTENTION, Vectors(_QKV, "qkv_bias")),
    mtp_prefix="mtp.",
)
_QWEN3_5 = replace(
    _QWEN3_NEXT,
    prefixes={"model.language_model.": "model."},
    fuses=("qkv_proj", "gate_up_proj", "in_proj_qkvz", "in_proj_ba"),
    quantizes_head=True,
)
_QWEN3_5_VL = replace(_QWEN3_5, roots=_VISION_ROOTS, prefixes=_VISION_LANGUAGE)
_DEEPSEEK = Family(
    fuses=("gate_up_proj", "fused_qkv_a_proj"),
    never_quantized=("indexer.weights_proj", "eh_proj"),
    takes_either=("indexer.wk",),
    fused_experts=(),
    drops_unknown_experts=False,
    vectors=(_LATENT_NORMS, _ROUTER_BIAS),
    refuses_biases=("expert",),
    mtp_count_key="num_nextn_predict_layers",
)

_FAMILIES = {
    "LlamaForCausalLM": replace(_THROUGH_TRANSFORMERS, vectors=_LLAMA_BIASES),
    "Qwen2ForCausalLM": replace(_THROUGH_TRANSFORMERS, vectors=(Vectors(_QKV),)),
    "Qwen3ForCausalLM": replace(_DENSE, vectors=(_QK_NORMS, _QKV_BIASES)),
    "Qwen2MoeForCausalLM": replace(
        _THROUGH_TRANSFORMERS,
        never_quantized=("shared_expert_gate",),
        expert_aliases=_W,
        vectors=(Vectors(_QKV, "qkv_bias", default=True),),
    ),
    "Qwen3MoeForCausalLM": _QWEN3_MOE,
    "Qwen3VLMoeForConditionalGeneration": replace(
        _QWEN3_MOE, roots=_VISION_ROOTS, prefixes=_VISION_LANGUAGE, fused_transposed=True
    ),
    "Qwen3NextForCausalLM": _QWEN3_NEXT,
    "Qwen3_5MoeForCausalLM": _QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": _QWEN3_5_VL,
    "GraniteMoeForCausalLM": Family(router="gate", refuses_biases=("router",)),
    "MixtralForCausalLM": Family(expert_names=_W, expert_aliases=_PROJ, fused_experts=()),
    "MiniMaxM2ForCausalLM": Family(
        moe_block="mlp",
        expert_names=_W,
        fused_experts=(),
        vectors=(
            _QK_NORMS,
            _QKV_BIASES,
            Vectors(("moe.e_score_correction_bias", "mlp.e_score_correction_bias"), "use_routing_bias"),
        ),
        mtp_count_key="num_mtp_modules",
        serves_mtp=False,
    ),
    "Glm4MoeForCausalLM": Family(
        never_quantized=("eh_proj",),
        vectors=(_QK_NORMS._replace(key="use_qk_norm"), _QKV_BIASES, _ROUTER_BIAS),
        mtp_count_key="num_nextn_predict_layers",
    ),
    "DeepseekV2ForCausalLM": _DEEPSEEK,
    "DeepseekV3ForCausalLM": _DEEPSEEK,
    "DeepseekV32ForCausalLM": _DEEPSEEK,
}
_BORROWED = {("kimik2", "deepseekv3"), ("mixtral", "minimaxm2")}  # model types published under another's class


def family_of(checkpoint: Checkpoint) -> Family | None:
    family = _FAMILIES.get(checkpoint.architecture)
    own_type = checkpoint.architecture.partition("For")[0].replace("_", "").lower()
    stated = checkpoint.model_type.removesuffix("_text").replace("_", "") or own_type
    if family is None or (stated != own_type and (stated, own_type) not in _BORROWED):
        return None  # a class that is given another family's tensors may do anything with them
    if checkpoint.text_config.get("mlp_only_layers"):
        family = replace(family, unlisted_fusions=())
    if "fused_qkv_a_proj" in family.fuses and not checkpoint.size("q_lora_rank"):
        family = replace(family, fuses=("gate_up_proj",))
    routing = checkpoint.text_config.get("topk_method", "greedy" if own_type == "deepseekv2" else "noaux_tc")
    if _LATENT_NORMS in family.vectors and routing != "noaux_tc":
        family = replace(family, vectors=(_LATENT_NORMS,))
    return family
