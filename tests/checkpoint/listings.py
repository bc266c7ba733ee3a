"""Checkpoints written from a listing of names, dtypes and shapes, with none of the product's code."""

import copy
import json
import math
import re
import struct
from dataclasses import dataclass, field

import workbench

FP8 = "F8_E4M3"
LAYERS, EXPERTS, HIDDEN, WIDTH = 3, 4, 256, 384
_BYTES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F16": 2}
_ONE = {"F32": struct.pack("<f", 1), "BF16": b"\x80\x3f", "F16": b"\x00\x3c", FP8: b"\x38", "U8": b"\x7f"}


def shard_bytes(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def split_shard(path):
    raw = path.read_bytes()
    end = 8 + struct.unpack("<Q", raw[:8])[0]
    return json.loads(raw[8:end]), raw[end:]


@dataclass
class Listing:
    config: dict
    tensors: dict  # name: (dtype, shape)
    side_config: dict | None = None
    values: dict = field(default_factory=dict)  # name: bytes

    @property
    def settings(self):
        return self.config["quantization_config"]

    def ignore_list(self):
        return next(
            self.settings[key] for key in ("modules_to_not_convert", "ignored_layers", "ignore") if key in self.settings
        )

    def modules(self, pattern):
        """The weight matrices whose name, less `.weight`, holds this pattern."""
        names = (name.removesuffix(".weight") for name in self.tensors if self._is_matrix(name))
        return [name for name in names if re.search(pattern, name)]

    def _is_matrix(self, name):
        return len(self.tensors[name][1]) > 1 and name.endswith((".weight", "_proj"))

    def weight(self, module):
        return module if module in self.tensors else f"{module}.weight"

    def companion(self, module, leaf):
        return f"{module}_{leaf.removeprefix('weight_')}" if module in self.tensors else f"{module}.{leaf}"

    def scale(self, module):
        names = (self.companion(module, leaf) for leaf in ("weight_scale", "weight_scale_inv"))
        return next(name for name in names if name in self.tensors)

    def drop(self, pattern):
        self.tensors = {name: form for name, form in self.tensors.items() if not re.search(pattern, name)}

    def quantize(self, modules, companions):
        for module in modules:
            shape = self.tensors[self.weight(module)][1]
            for leaf, (dtype, *grid) in companions(*shape[-2:]).items():
                self.tensors[self.companion(module, leaf)] = dtype, (*shape[:-2], *grid)
            self.tensors[self.weight(module)] = FP8, shape

    def unquantize(self, modules):
        for module in modules:
            self.tensors[self.weight(module)] = "BF16", self.tensors[self.weight(module)][1]
            for leaf in ("weight_scale", "weight_scale_inv", "input_scale"):
                self.tensors.pop(self.companion(module, leaf), None)

    def write(self, folder, shards=1, filled=False):
        """Data is a hole in a sparse file or, if `filled`, all ones but for `values`."""
        folder.mkdir(parents=True, exist_ok=True)
        names, weight_map = list(self.tensors), {}
        for number in range(shards):
            file = "model.safetensors" if shards == 1 else f"model-{number + 1:05}-of-{shards:05}.safetensors"
            header, end, data = {}, 0, []
            for name in names[len(names) * number // shards : len(names) * (number + 1) // shards]:
                dtype, shape = self.tensors[name]
                start, end = end, end + math.prod(shape) * _BYTES.get(dtype, 1)
                header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
                if filled:
                    data.append(self.values.get(name) or _ONE[dtype] * math.prod(shape))
            with (folder / file).open("wb") as out:
                out.truncate(out.write(shard_bytes(header)) + end)
                out.writelines(data)
            weight_map |= dict.fromkeys(header, file)
        index = {"weight_map": weight_map} if shards > 1 else None
        documents = {"config": self.config, "hf_quant_config": self.side_config, "model.safetensors.index": index}
        for name, document in documents.items():
            if document is not None:
                (folder / f"{name}.json").write_text(json.dumps(document, indent=2))
        return folder

    def audit(self, folder, **options):
        return workbench.audit(self.write(folder, filled=options.get("values", False)), engine="rules", **options)


def problems(result):
    """Each error and warning, as (severity, code, modules)."""
    return sorted((f.severity, f.code, sorted(f.modules)) for f in result.findings if f.severity != "info")


def error(code, *modules):
    return "error", code, sorted(modules)


def _compressed(weights, inputs):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {"targets": ["Linear"], "weights": fp8 | weights, "input_activations": fp8 | {"dynamic": True} | inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": []}


def blocks(leaf, dtype="F32"):
    return lambda rows, columns: {leaf: (dtype, -(-rows // 128), -(-columns // 128))}


def channels(dtype):
    return lambda rows, _: {"weight_scale": (dtype, rows, 1)}


def static(*form):
    return lambda *_: {"weight_scale": form, "input_scale": form}


_NATIVE = {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": []}
_BLOCK = _NATIVE | {"weight_block_size": [128, 128]}
# The config, and the companions of a weight of so many rows and columns.
DIALECTS = {
    "block": (_BLOCK, blocks("weight_scale_inv")),
    "ue8m0": (_BLOCK | {"scale_fmt": "ue8m0"}, blocks("weight_scale_inv")),
    "tensor": (_NATIVE, lambda *_: {"weight_scale": ("F32",)}),
    "static": (_NATIVE | {"activation_scheme": "static"}, static("F32")),
    "compressed-block": (
        _compressed({"strategy": "block", "block_structure": [128, 128]}, {"strategy": "group", "group_size": 128}),
        blocks("weight_scale", "BF16"),
    ),
    "compressed-channel": (_compressed({"strategy": "channel"}, {"strategy": "token"}), channels("BF16")),
    "compressed-static": (
        _compressed({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
        static("BF16", 1),
    ),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": []}, static("F32")),
    "mxfp8": (
        {"quant_method": "mxfp8", "ignored_layers": []},
        lambda rows, columns: {"weight_scale": ("U8", rows, columns // 32)},
    ),
    "fbgemm": (
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": []},
        channels("F32"),
    ),
}


def bf16_moe(fused=False):
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": HIDDEN,
        "moe_intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_experts": EXPERTS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": False,
    }
    layer = {
        "input_layernorm.weight": (HIDDEN,),
        "self_attn.q_proj.weight": (512, HIDDEN),
        "self_attn.k_proj.weight": (256, HIDDEN),
        "self_attn.v_proj.weight": (256, HIDDEN),
        "self_attn.o_proj.weight": (HIDDEN, 512),
        "self_attn.q_norm.weight": (128,),
        "self_attn.k_norm.weight": (128,),
        "post_attention_layernorm.weight": (HIDDEN,),
        "mlp.gate.weight": (EXPERTS, HIDDEN),
    }
    if fused:
        layer["mlp.experts.gate_up_proj"] = EXPERTS, 2 * WIDTH, HIDDEN
        layer["mlp.experts.down_proj"] = EXPERTS, HIDDEN, WIDTH
    for expert in range(0 if fused else EXPERTS):
        for name, shape in {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}.items():
            layer[f"mlp.experts.{expert}.{name}_proj.weight"] = shape
    shapes = {"model.embed_tokens.weight": (64, HIDDEN)}
    shapes |= {f"model.layers.{number}.{part}": shape for number in range(LAYERS) for part, shape in layer.items()}
    shapes |= {"model.norm.weight": (HIDDEN,), "lm_head.weight": (64, HIDDEN)}
    return Listing(config, {name: ("BF16", shape) for name, shape in shapes.items()})


def fp8_moe(dialect="block", fused=False):
    """A healthy Qwen3-MoE. vLLM's fbgemm covers no experts, so there they stay in BF16."""
    listing, (settings, companions) = bf16_moe(fused), DIALECTS[dialect]
    listing.config["quantization_config"] = copy.deepcopy(settings)
    listing.quantize(listing.modules("attn.*_proj" if dialect == "fbgemm" else "_proj"), companions)
    listing.ignore_list().extend(listing.modules(r"lm_head|\.gate$"))
    return listing
