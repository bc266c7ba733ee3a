"""Emulates the tokens that a server scored, as the model is and in variants, and judges the server against each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.gpus import parse_gpu
from workbench.engines.loader import Loader
from workbench.intent.weights import Weights
from workbench.measure.agreement import Agreement, Rounding, judge_agreement, phases_of
from workbench.measure.comparison import Comparison
from workbench.progress import Progress
from workbench.runners.emulation.runner import Emulation
from workbench.runners.emulation.variants import Variant, Variants
from workbench.runners.runner import Tensors
from workbench.runners.server import ServerRunner

Phases = dict[str, Agreement]
_OTHER_CARDS = ("a100", "l40s", "h100", "12.0")  # between them, every arithmetic


class Trial(NamedTuple):
    comparison: Comparison
    model: Weights  # with the arithmetic that the server is taken to have
    logits: bool  # whether its values may be logits
    progress: Progress

    def emulate(self, server: ServerRunner, variants: Sequence[Variant] = ()) -> tuple[Tensors, Rounding, list[Tensor]]:
        """For the tokens that the server scored: its own values, the model's, and each variant's."""
        comparison, model, served = self.comparison, self.model, server.top_logprobs()
        rows = served["given"].any(1).nonzero()[:, 0]
        served = {name: tensor[rows] for name, tensor in served.items()}
        every = [Variant(model, jitter_seed=1), Variant(model, jitter_seed=2), Variant(model), *variants]
        with comparison.runtime.computing():
            start = Emulation.start(model, comparison.meta_model, server.tokens, comparison.runtime)
            first, second, clean, *others = Variants(start, every).logprobs(served["ids"], self.progress, rows)
        return served, Rounding(clean, [first, second]), others

    def agreements(self, server: ServerRunner, variants: Sequence[Variant] = ()) -> list[Phases]:
        """The model's own, then each variant's."""
        served, rounding, others = self.emulate(server, variants)
        phases = phases_of(served, self.logits)
        return [judge_agreement(served, one, rounding, phases, self.logits) for one in (rounding.clean, *others)]


def holds(parts: Mapping[str, Agreement]) -> bool:
    return all(agreement.holds for agreement in parts.values())


def other_arithmetic(table: ModuleTable) -> Iterator[tuple[Weights, str]]:
    """Honest ones: a server does not say which card it has, and may not say whether its cache is quantized."""
    given, own = table.engine.deployment, table.loader()
    others = {
        f"the arithmetic of `--gpu {name}`": replace(given, gpu=parse_gpu(name), flags=(), variables=())
        for name in _OTHER_CARDS
    }
    others["an FP8 KV cache"] = replace(given, kv_cache_dtype="fp8")

    def arithmetic(loader: Loader) -> object:
        keys = (key for key in loader.slots if not key.expert)
        schemes = frozenset((key.part, loader.kernel_scheme(key, loader.scheme(key))) for key in keys)
        return schemes, loader.report.kv_cache

    seen = {arithmetic(own)}
    for words, deployment in others.items():
        engine = type(table.engine)(deployment)
        built = {name: module._replace(kernel="") for name, module in table.report.built.items()}
        report = replace(table.report, built=built, kv_cache=engine.predict(table.checkpoint).kv_cache)
        if (kind := arithmetic(loader := engine.loader(table.checkpoint, report))) not in seen:
            seen.add(kind)
            yield loader.weights, words
