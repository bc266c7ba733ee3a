"""Judges what a runner cannot yield for its size, as it passes: weights, each expert's rows, and inputs to rounding."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.names import PROJECTIONS
from workbench.formats.kv_cache import KvCache
from workbench.formats.scheme import Scheme
from workbench.formats.weight import Weight
from workbench.inputs.tokens import Tokens
from workbench.measure.activations import ActivationMeter, CacheMeter
from workbench.measure.layers import routes
from workbench.measure.metrics import relative_error, worst_tokens
from workbench.measure.records import ExpertMetrics, Metric, TokenError, as_metric
from workbench.measure.weights.expected_error import WeightCheck, WeightErrors, screen
from workbench.measure.weights.pair import ModelPair
from workbench.runners.emulation.experts import TokenExpertPairs
from workbench.runners.emulation.paired_experts import FEWEST_ROWS
from workbench.runners.emulation.peaks import PeakMeter
from workbench.runners.runner import TOPK_IDS, Tensors


class LayerMeters:
    """For one layer, or the head."""

    def __init__(self, pair: ModelPair) -> None:
        self._pair = pair
        self.peaks, self.activations, self.cache = PeakMeter(pair.loader.dtype), ActivationMeter(), CacheMeter()
        self._weights = WeightErrors()
        self._screened: dict[tuple[Key, ...], list[Tensor]] = defaultdict(list)
        self._errors: dict[str, dict[int, Tensor]] = defaultdict(dict)  # by the first expert of each group
        self._pairs: dict[str, TokenExpertPairs] = {}

    def weight(self, key: Key, weight: Weight, reference: Weight) -> None:
        self._weights.add(key, weight, reference)

    def inputs(self, keys: list[Key], x: Tensor) -> None:
        loader, key = self._pair.loader, keys[0]
        self.activations.add(keys, x, loader.kernel_scheme(key, loader.scheme(key)), loader.input_scale(key))

    def cached(self, cache: KvCache, x: Tensor, kind: str) -> Tensor:
        return self.cache.add(cache, x, kind)

    def expert_weights(self, keys: Sequence[Key], values: Tensor, reference: Tensor, scheme: Scheme) -> None:
        self._screened[tuple(keys)].append(screen(values, reference, scheme))

    def expert_rows(self, name: str, pairs: TokenExpertPairs, first: int, got: Tensor, wanted: Tensor) -> None:
        self._pairs[name], self._errors[name][first] = pairs, relative_error(got, wanted)

    def weight_errors(self) -> WeightErrors:
        """Threads finish in any order, and findings must not."""
        for keys in sorted(self._screened, key=lambda keys: (PROJECTIONS.index(keys[0].part), keys[0].expert)):
            self._weights.add_screened(keys, torch.stack(self._screened.pop(keys)).sum(0))
        return self._weights

    def worst_tokens(self, expert: int, tokens: Tokens) -> list[TokenError]:
        pairs = self._pairs["output"]
        routed = (pairs.expert == expert) & pairs.counted
        return worst_tokens(self._rows("output")[routed], tokens, pairs.token[routed])

    def weight_share(self) -> float:
        """Of the experts' squared error."""
        both = self._rows("output")[self._pairs["output"].rank < FEWEST_ROWS]
        return (self._rows("weights_only").median() / both.median()).square().clamp(max=1).item()

    def experts(self, index: int, checks: dict[Key, WeightCheck], got: Tensors, wanted: Tensors) -> ExpertMetrics:
        count, chosen = len(self._pairs["output"].counts), wanted[TOPK_IDS]
        tokens = torch.bincount(chosen.flatten(), minlength=count)
        changed = torch.full_like(tokens, torch.nan, dtype=torch.float32)
        if routes(got) and routes(wanted):
            lost = (chosen[:, :, None] != got[TOPK_IDS][:, None, :]).all(-1)
            changed = torch.bincount(chosen[lost], minlength=count) / tokens.clamp(min=1)
        names = [name for name in PROJECTIONS if name in self._errors]
        return ExpertMetrics(
            tokens=tokens.tolist(),
            output_error=self._medians("output"),
            routing_changed=list(map(as_metric, changed.tolist())),
            weight_error={name: [as_metric(checks[Key(index, name, e)].error) for e in range(count)] for name in names},
            projection_error={name: self._medians(name) for name in names},
            routed=routes(wanted),
        )

    def _rows(self, name: str) -> Tensor:
        return torch.cat([self._errors[name][first] for first in sorted(self._errors[name])])

    def _medians(self, name: str) -> list[Metric]:
        return [as_metric(errors.median().item()) for errors in self._rows(name).cpu().split(self._pairs[name].counts)]
