"""Whether `compare --server` sees one layer's swapped gate and up in Granite: `python -m benchmarks.server`.

The server is emulated, with jitter of its own, since the real one would take hours on a CPU.
"""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import workbench
from benchmarks import GRANITE
from workbench.checkpoint.sources import open_checkpoint
from workbench.engines.completions import Scored
from workbench.jobs.audit import Audit
from workbench.jobs.compare import compare_checkpoint
from workbench.measure.agreement import Rounding, judge_agreement, phases_of
from workbench.measure.known_faults import known_faults
from workbench.options import Options
from workbench.progress import silent
from workbench.runners.emulation.runner import Emulation
from workbench.runners.emulation.variants import Variant, Variants
from workbench.runners.server import ServerRunner

LAYERS = (0, 4, 8, 12, 16, 20, 23)


@torch.no_grad()
def main(served: Path) -> None:
    workbench.quantize(GRANITE, served, pow2_scales=False)
    options = Options(engine="rules", tokens=256, kernel="torch")
    comparison = compare_checkpoint(
        Audit.of(open_checkpoint(served), options, silent), None, options, silent
    ).comparison
    assert comparison
    tokens, model, original = comparison.tokens, comparison.pair.model, AutoModelForCausalLM.from_pretrained(GRANITE)
    likely = torch.cat([original(torch.tensor([ids])).logits[0].topk(10).indices for ids in tokens.sequences])
    servers = {f"sound, seed {seed}": Variant(model, jitter_seed=seed) for seed in (3, 4)}
    swapped = next(fault for fault in known_faults(model, comparison.meta_model) if fault.cause == "gate-up-swapped")
    servers |= {f"layer {at} swapped": Variant(swapped.weights(model), at, 3) for at in LAYERS}
    variants = [Variant(model), Variant(model, jitter_seed=1), Variant(model, jitter_seed=2), *servers.values()]
    start = Emulation.start(model, comparison.meta_model, tokens, comparison.runtime)
    clean, first, second, *outputs = Variants(start, variants).logprobs(likely, silent)
    for name, output in zip(servers, outputs, strict=True):
        rows = (dict(zip(*row, strict=True)) for row in zip(likely.tolist(), output.tolist(), strict=True))
        scored = [Scored(ids, [next(rows) for _ in ids][:-1]) for ids in tokens.sequences]
        served = ServerRunner(scored, comparison.meta_model.config.vocab_size).top_logprobs()
        found = judge_agreement(served, clean, Rounding(clean, [first, second]), phases_of(served, logits=False))
        print(f"| {name} | {found['prefill'].ratio:.3g} | {found['prefill'].limit:.3g} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "served"))
