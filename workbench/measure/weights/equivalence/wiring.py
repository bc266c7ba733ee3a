"""Which weights of a decoder feed which, by their names."""

from workbench.checkpoint.catalog import FINAL_NORM, HEAD, Key
from workbench.intent.weights import Weights

_WRITERS = ("o_proj", "out_proj", "down_proj", "output_linear", "w2")
_LATENT_NORMS = {"q_b_proj": "q_a_layernorm", "wq_b": "q_a_layernorm", "kv_b_proj": "kv_a_layernorm"}
_BLOCK_NORMS = ("input_layernorm.weight", "pre_feedforward_layernorm.weight", "post_attention_layernorm.weight")


def leaf_of(key: Key) -> str:
    """`o_proj`, of its weight or its bias."""
    return key.part.rpartition(".")[0].rpartition(".")[2]


def writes_hidden(key: Key) -> bool:
    """Whether this weight or bias adds to the hidden state."""
    return key.tower == "text" and (key.part == "down" or leaf_of(key) in _WRITERS)


def is_hidden_norm(key: Key) -> bool:
    return key == FINAL_NORM or (key.tower == "text" and key.part in _BLOCK_NORMS)


def norm_before(weights: Weights, key: Key) -> Key | None:
    """The norm whose output this matrix reads."""
    shape, block = weights.slots[key].shape, key.part.partition(".")[0]
    if key.tower != "text" or len(shape) != 2 or writes_hidden(key):
        return None
    if key.layer is None:
        parts: tuple[str, ...] = (FINAL_NORM.part,) if key == HEAD else ()
    elif leaf_of(key) in _LATENT_NORMS:
        parts = (f"{block}.{_LATENT_NORMS[leaf_of(key)]}.weight",)
    else:
        parts = _BLOCK_NORMS[:1] if block.endswith("attn") else _BLOCK_NORMS[1:]
    norms = (Key(key.layer, part) for part in parts)
    return next((norm for norm in norms if norm in weights.slots and weights.slots[norm].shape == shape[1:]), None)
