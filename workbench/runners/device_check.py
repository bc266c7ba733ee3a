"""One small seeded layer on a device and on the CPU, through the code that a comparison runs.

Each step starts from the same inputs on both, so the first that differs names what is wrong.
Letters: T tokens, E experts, H hidden width, I intermediate width.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import Computed, LazyTensor, dtype_name
from workbench.errors import LibraryChanged, summary
from workbench.formats import DEFAULT_SCHEME, MXFP8_INPUTS, SCHEMES
from workbench.formats.kv_cache import KvCache
from workbench.formats.quantize import quantize, quantize_activations
from workbench.formats.weight import Weight
from workbench.inputs.tokens import Tokens
from workbench.intent.weights import Weights
from workbench.intent.writing import settings_for
from workbench.runners.emulation.linear import linear
from workbench.runners.emulation.runner import Emulation, runnable
from workbench.runners.logits import Logits, log_probabilities
from workbench.runners.runner import LAYER_OUTPUT
from workbench.runners.runtime import Runtime, is_out_of_memory
from workbench.thresholds import BF16_STEP, BF16_STEPS, FLIPPED_ROWS, FLOAT32_SUMS, ROUNDED_OTHERWISE

T, E, H, I = 32, 8, 256, 128  # noqa: E741
BUDGET = 1 << 30  # so that experts are batched, whatever the user's budget. It takes a few MB
_CONFIG = {
    **{"model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": H, "vocab_size": T},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": H // 4},
    **{"num_experts": E, "num_experts_per_tok": 2, "moe_intermediate_size": I, "norm_topk_prob": True},
}
_SCHEMES = {
    **SCHEMES,
    "mxfp8": MXFP8_INPUTS,
    "nvfp4 with inputs": replace(SCHEMES["nvfp4"], activations="group"),
    "requantized": replace(DEFAULT_SCHEME, requantized=True),
}


class Step(NamedTuple):
    """Errors are relative, and taken for each row."""

    name: str
    rows: Tensor
    limit: float
    flipped: float = 0  # the limit for a few rows, where a value near a rounding boundary may fall on its other side


def difference_from_cpu(runtime: Runtime) -> str | None:
    """A clause about the first step that differs by more than rounding explains."""
    on_device = _steps(runtime)
    with runtime.computing():
        for wanted in _steps(Runtime(torch.device("cpu"), BUDGET)):
            try:
                got = next(on_device).rows.cpu()
            except Exception as error:  # a card that this torch has no kernels for, or its driver, may fail in any way
                if is_out_of_memory(error):
                    raise
                cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
                return f"{wanted.name} failed ({summary(cause).splitlines()[0]})"
            if found := _difference(wanted, got):
                return f"{wanted.name} {found}"
    return None


def _difference(wanted: Step, got: Tensor) -> str | None:
    if not got.isfinite().all():
        return "gave NaN or infinity"
    rows = wanted.rows.double()
    errors = (got.double() - rows).norm(dim=-1) / rows.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    usual = errors.quantile(1 - FLIPPED_ROWS).item()
    for error, limit in ((errors.max().item(), max(wanted.limit, wanted.flipped)), (usual, wanted.limit)):
        if error > limit:
            return f"was off by {error:.2g}, where rounding explains a relative error of {limit:.2g}"
    return None


def _steps(runtime: Runtime) -> Iterator[Step]:
    yield from _format_steps(runtime.device)
    try:
        yield from _layer_steps(runtime)
    except LibraryChanged:  # the job says so if it runs layers. `sync` may need none
        return


def _format_steps(device: torch.device) -> Iterator[Step]:
    noise = torch.Generator().manual_seed(0)
    x, matrix = torch.randn(T, H, generator=noise), torch.randn(T, H, generator=noise)
    wide = matrix * torch.rand(T, H, generator=noise).mul(-18).exp2()  # so that small codes occur too
    for scheme in _SCHEMES.values():
        error, stored = scheme.format.rounding_error, quantize(wide, scheme).to(device)
        yield Step(f"decoding {scheme}", stored.values().reshape(-1, 1), FLOAT32_SUMS)
        yield Step(f"rounding weights to {scheme}", quantize(matrix.to(device), scheme).values(), FLOAT32_SUMS, error)
        yield Step(f"rounding inputs for {scheme}", quantize_activations(x.to(device), scheme), FLOAT32_SUMS, error)
        product = linear(x.to(device), quantize(matrix, scheme).to(device))
        yield Step(f"a float32 product in {scheme}", product, FLOAT32_SUMS, error)
    cached = KvCache("fp8_e4m3", None).rounded(x.to(device), "k")
    yield Step("rounding the KV cache", cached, FLOAT32_SUMS, DEFAULT_SCHEME.rounding_error)
    product = linear(x.bfloat16().to(device), Weight(matrix.bfloat16()).to(device))
    yield Step("a BF16 product", product, 2 * BF16_STEP)  # a card may round partial sums too


def _layer_steps(runtime: Runtime) -> Iterator[Step]:
    noise = torch.Generator().manual_seed(0)
    weights = Weights.of(_checkpoint(noise))
    meta_model = runnable(weights, runtime)
    tokens = Tokens([list(range(T // 2 + 2)), list(range(T // 2 + 2, T))], None)  # one batch, with padding
    # In float32, since BF16 would hide a product that is summed in less.
    x, (shares, ids) = torch.randn(T, H, generator=noise), torch.rand(T, E, generator=noise).topk(2)
    routing = tuple(tensor.to(runtime.device) for tensor in (x, ids, shares))
    name, error = DEFAULT_SCHEME.format.name, DEFAULT_SCHEME.rounding_error
    model, reference = (Emulation.start(w, meta_model, tokens, runtime, ()) for w in (weights, weights.dequantized()))
    _, (batched,) = model.run(0, [], lambda: None, [routing])
    yield Step(f"the batched MoE in {name}", batched, FLOAT32_SUMS, ROUNDED_OTHERWISE * error)
    yield from _parts(reference, "BF16", BF16_STEPS * BF16_STEP)
    yield from _parts(model, name, ROUNDED_OTHERWISE * error)
    model.state = model.state._replace(hidden=routing[0].bfloat16())
    yield Step("the head", model.logits().read(slice(T), (0, T)), BF16_STEPS * BF16_STEP)
    yield Step("the log-softmax", log_probabilities(Logits.of(routing[0]), ids), FLOAT32_SUMS)


def _parts(emulation: Emulation, format: str, limit: float) -> Iterator[Step]:
    tensors = emulation.step(0, lambda: None)
    for name, key in (("attention", "attention.output"), ("the MoE", "experts.output"), ("a layer", LAYER_OUTPUT)):
        yield Step(f"{name} in {format}", tensors[key], limit)


def _checkpoint(noise: torch.Generator) -> Checkpoint:
    """The router reads E channels that attention leaves alone and that are far apart, so no routing can flip."""

    def matrix(rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, generator=noise) / columns**0.5

    layer, embedding = "model.layers.0", torch.randn(T, H, generator=noise)
    embedding[:, :E] = torch.rand(T, E, generator=noise).argsort() / 4
    norms = {
        "input_layernorm": H,
        "post_attention_layernorm": H,
        "self_attn.q_norm": H // 4,
        "self_attn.k_norm": H // 4,
    }
    plain = {"model.embed_tokens": embedding, "model.norm": torch.ones(H), "lm_head": matrix(T, H)}
    plain |= {f"{layer}.{name}": torch.ones(width) for name, width in norms.items()}
    plain[f"{layer}.mlp.gate"] = torch.eye(E, H)
    shapes = {"q": (H, H), "k": (H // 2, H), "v": (H // 2, H), "o": (H, H)}
    matrices = {f"{layer}.self_attn.{name}_proj": matrix(*shape) for name, shape in shapes.items()}
    matrices[f"{layer}.self_attn.o_proj"][:E] = 0
    for name, shape in {"gate": (I, H), "up": (I, H), "down": (H, I)}.items():
        matrices |= {f"{layer}.mlp.experts.{expert}.{name}_proj": matrix(*shape) for expert in range(E)}

    tensors = {f"{name}.weight": _lazy(values.bfloat16()) for name, values in plain.items()}
    for name, values in matrices.items():
        made = quantize(values, DEFAULT_SCHEME).tensors()
        tensors |= {f"{name}.weight": _lazy(made["data"]), f"{name}.weight_scale_inv": _lazy(made["scale"])}
    config = _CONFIG | {"quantization_config": settings_for(DEFAULT_SCHEME)}
    return Checkpoint("the device's check", config, tensors, in_memory=True)


def _lazy(tensor: Tensor) -> LazyTensor:
    return Computed(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.clone)
