"""A loaded Granite against independent code, and the time of a what-if in its last layer. Arguments: [TOKENS]."""

import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import workbench
from benchmarks import GRANITE


def count_unequal_weights(model: workbench.Model, folder: Path) -> tuple[int, int]:
    """Against a decode with none of our code. Also gives the number of quantized weights."""
    tensors = {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    names = [name for name in model.names() if f"{name}.weight_scale_inv" in tensors]
    unequal = 0
    for name in names:
        scales = tensors[f"{name}.weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
        unequal += not torch.equal(model.weight(name, stored=True), tensors[f"{name}.weight"].float() * scales)
    return unequal, len(names)


@torch.no_grad()
def activation_errors(model: workbench.Model, tokens: int = 32) -> list[float]:
    """For each layer's output, the median token's distance from what a hook sees in transformers."""
    layers = [f"model.layers.{index}" for index in range(24)]
    seen, hooked = model.reference.activations(None, *layers, tokens=tokens), []
    whole = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    for layer in whole.model.layers:
        layer.register_forward_hook(lambda _, __, output: hooked.append(output[0].float()))
    whole.model(input_ids=torch.tensor([seen.ids]))
    pairs = zip((seen[name].output for name in layers), hooked, strict=True)
    return [((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median().item() for ours, theirs in pairs]


def main(tokens: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        workbench.quantize(GRANITE, fp8 := Path(scratch, "fp8"))
        model = workbench.load_model(fp8, GRANITE, engine="rules")
        print("Unequal weights: {} of {}".format(*count_unequal_weights(model, fp8)), flush=True)
        print(f"Activations against hooks: at most {max(activation_errors(model)):.2%}", flush=True)
        times = [time.process_time()]
        model.compare(tokens=tokens)
        times.append(time.process_time())
        variant = model.keep_bf16("model.layers.23")
        kl = variant.compare(tokens=tokens).output.kl
        first, again = times[1] - times[0], time.process_time() - times[1]
        print(f"The first comparison {first:.0f} s; the what-if {again:.1f} s, {again / first:.2f} of it", flush=True)
        variant.save(out := Path(scratch, "variant"))
        print(f"KL {kl}; of its export {workbench.compare(out, GRANITE, engine='rules', tokens=tokens).output.kl}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 256)
