"""A trace's result at the size of DeepSeek-V3, which no test can run: dense layers first, and then sparse ones."""

import random
from dataclasses import replace

from workbench.measure.trace.records import TraceGap, TraceRow, TraceToken

_ATTENTION = [
    ("", "residual"),
    ("input_layernorm", "norm"),
    ("self_attn", "attention"),
    ("self_attn.q_a_proj", "projection"),
    ("self_attn.q_a_layernorm", "norm"),
    ("self_attn.q_b_proj", "projection"),
    ("self_attn.kv_a_proj_with_mqa", "projection"),
    ("self_attn.kv_a_layernorm", "norm"),
    ("self_attn.kv_b_proj", "projection"),
    ("self_attn", "rope"),
    ("self_attn.o_proj", "projection"),
    ("post_attention_layernorm", "norm"),
]
_DENSE = [(".gate_proj", "projection"), (".up_proj", "projection"), ("", "activation"), (".down_proj", "projection")]
_SPARSE = [(".gate", "router"), ("", "sum"), (".gate", "routing"), (".experts", "experts")]
_SPARSE += [(f".shared_experts{name}", step) for name, step in _DENSE]
PREFILLED, DECODED = 1024, 32


def at_full_size(result):
    """Of 61 layers, 50 to 53 are not traced. RoPE is wrong in all the rest, and the experts of layer 17 give NaN.

    Layer 30's `o_proj` was not recorded, nor was any of layer 40.
    """
    draw, count = random.Random(0), PREFILLED + DECODED

    def row(module, step, layer):
        wrong = step == "rope" or (layer, step) == (17, "experts")
        error = draw.uniform(0.03, 0.4) if wrong else draw.uniform(0.001, 0.012)
        tokens = sorted(draw.sample(range(count), 512 if wrong else 16))
        errors = [round(error * draw.uniform(0.5, 2), 5) for _ in tokens]
        channels = [round(draw.uniform(0.2, 9), 3) for _ in range(56)] if wrong else []
        if wrong and step == "experts":
            error = errors[3] = channels[5] = None
        return TraceRow(module, error, 0.02, step, layer, "median", tokens, errors, [0.06] * len(tokens), channels, 128)

    rows = [row("model.embed_tokens", "embedding", 0)]
    for layer in sorted(set(range(61)) - {40, 50, 51, 52, 53}):
        for name, step in _ATTENTION + [(f"mlp{name}", step) for name, step in (_DENSE if layer < 3 else _SPARSE)]:
            if (layer, name) != (30, "self_attn.o_proj"):
                rows.append(row(f"model.layers.{layer}.{name}".rstrip("."), step, layer))
    gaps = [
        TraceGap("model.layers.30.self_attn.o_proj", 30, "they were not recorded"),
        TraceGap("model.layers.40", 40, "its input is not in the trace"),
        TraceGap("lm_head", None, "they were not recorded"),
    ]
    tokens = [TraceToken(f" w{at}", 1, at, at >= PREFILLED) for at in range(count)]
    traced = replace(result.traced, tokens=tokens, gaps=gaps, layer_count=61, ranks=8, expert_parallel=True)
    return replace(result, trace=[*rows, row("model.norm", "norm", None)], traced=traced)
