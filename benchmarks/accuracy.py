"""Plants seeded faults in the real Granite and scores the diagnosis. Arguments: [SEED [SCHEME...]]."""

import itertools
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import workbench
from benchmarks import GRANITE
from benchmarks.granite import HUGE_ACTIVATIONS, calibrated, smoothed, with_values
from benchmarks.planting import FP8, KINDS, Site
from benchmarks.planting_settings import CONFIG_FAULTS, TOKENIZER_FAULTS
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import locate
from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.tensors import Computed, LazyTensor

ROUNDS = {"block": 6, "channel": 2, "tensor": 1, "static": 2, "smoothed": 3, "nvfp4": 6}
compare = partial(workbench.compare, engine="rules", tokens=256, kernel="torch")


class Score(NamedTuple):
    kind: str
    exact_modules: bool  # in its layer, these modules are blamed and no others
    right_cause: bool


def play_round(
    healthy: Checkpoint, reference: Checkpoint, load: list[list[int]], kinds: list[str], draw: random.Random
) -> tuple[list[Score], set[str]]:
    """One fault in each of several layers, half of them at its least used expert. Also gives any blame elsewhere."""
    others = [layer for layer in range(healthy.layer_count) if layer not in HUGE_ACTIVATIONS]
    layers = [*HUGE_ACTIVATIONS, *draw.sample(others, len(kinds) - len(HUGE_ACTIVATIONS))]
    draw.shuffle(layers)
    planted, broken = {}, healthy
    for layer, kind in zip(layers, kinds, strict=True):
        coldest = load[layer].index(min(load[layer]))
        site = Site(healthy, layer, draw.choice([coldest, draw.randrange(healthy.expert_count)]), draw)
        planted[layer] = kind, KINDS[kind].plant(site)
        broken = with_values(broken, site.edits)
    errors = compare(broken, reference).errors
    blamed = {(name, found.code) for found in errors for name in found.modules or [found.code]}
    scores = []
    for layer, (kind, modules) in planted.items():
        here = {(name, code) for name, code in blamed if locate(name, 0)[0].layer == layer}
        blamed -= here
        scores.append(Score(kind, {name for name, _ in here} == modules, {c for _, c in here} == {KINDS[kind].code}))
        if not all(scores[-1]):
            print(f"  missed {kind} in {sorted(modules)}: got {sorted(here)}")
    return scores, {name for name, _ in blamed}


def fine_tuned(reference: Checkpoint, drift: float) -> Checkpoint:
    def moved(tensor: LazyTensor) -> torch.Tensor:
        values = tensor.read()
        return values + drift * values.flatten().roll(12345).view(values.shape)

    def lazily(tensor: LazyTensor) -> Computed:
        if len(tensor.shape) < 3:
            return Computed(tensor.dtype, tensor.shape, partial(moved, tensor))
        return Computed(tensor.dtype, tensor.shape, lambda expert: moved(tensor.expert(expert)), by_row=True)

    return reference.with_tensors({name: lazily(t) for name, t in reference.tensors.items() if len(t.shape) > 1})


def healthy_copy(reference: Checkpoint, scheme: str, folder: Path) -> Checkpoint:
    assert reference.folder is not None
    written = {"static": "tensor", "smoothed": "block"}.get(scheme, scheme)
    source = smoothed(reference) if scheme == "smoothed" else reference
    workbench.quantize(source, folder, scheme=written, pow2_scales=False)
    return calibrated(open_checkpoint(folder), reference.folder) if scheme == "static" else open_checkpoint(folder)


def play_settings(healthy: Checkpoint, reference: Checkpoint) -> Iterator[Score]:
    """Each run has one fault in the config and, while they last, one in the tokenizer."""
    for (field, value), planted in itertools.zip_longest(CONFIG_FAULTS.items(), TOKENIZER_FAULTS.values()):
        broken = replace(healthy, config=healthy.config | {field: value})
        errors = compare(planted[1](broken) if planted else broken, reference, tokens=32).errors
        found = {f.code: f.details.get("fields") or f.details.get("fault") for f in errors}
        alone = len(errors) == 1 + bool(planted)
        yield Score("config field", *[alone and found.get("config-mismatch") == [field]] * 2)
        if planted:
            yield Score(f"tokenizer: {planted[0]}", *[alone and found.get("tokenizer-mismatch") == planted[0]] * 2)


def main(seed: int, schemes: Collection[str]) -> None:
    draw, reference = random.Random(seed), open_checkpoint(GRANITE, access="download")
    scores: list[Score] = []
    stray: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        for scheme in schemes:
            healthy = healthy_copy(reference, scheme, Path(folder, scheme))
            result = compare(healthy, reference)
            alarms = [f.message for f in (*result.findings, *compare(healthy).findings) if f.severity != "info"]
            print(f"{scheme}: KL {result.output and result.output.kl}; alarms when healthy: {alarms}", flush=True)
            load = [layer.experts.tokens for layer in result.layers if layer.experts]
            kinds = itertools.cycle(
                [kind for kind in KINDS if scheme.replace("smoothed", "block") in KINDS[kind].schemes]
            )
            for _ in range(ROUNDS[scheme]):
                scored, elsewhere = play_round(healthy, reference, load, list(itertools.islice(kinds, 12)), draw)
                scores += [s._replace(kind=f"in the {scheme} copy") if scheme not in FP8 else s for s in scored]
                stray += elsewhere
            if scheme == "block":
                scores += play_settings(healthy, reference)
                findings = compare(healthy, fine_tuned(reference, 0.05)).findings
                found = [(f.code, f.modules) for f in findings if f.severity != "info"]
                scores.append(Score("wrong reference", *[found == [("wrong-reference", [])]] * 2))
    for kind, count in Counter(score.kind for score in scores).items():
        exact, right = (sum(score[column] for score in scores if score.kind == kind) for column in (1, 2))
        print(f"| {kind} | {count} | {exact} | {right} |")
    print(f"| all | {len(scores)} | {sum(s.exact_modules for s in scores)} | {sum(s.right_cause for s in scores)} |")
    print(f"Blamed in layers with no fault: {stray}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0, sys.argv[2:] or ROUNDS)
