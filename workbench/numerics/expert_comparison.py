"""One layer's routed experts in the model and in the reference, on the reference's input and routing."""

from collections.abc import Callable

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.formats.weight import Weight
from workbench.numerics.activations import ActivationMeter
from workbench.numerics.expected_error import WeightCheck, WeightErrors, screen
from workbench.numerics.experts import ExpertBatch, ExpertGroup, TokenExpertPairs, project, read_group, stream_experts
from workbench.numerics.metrics import relative_error
from workbench.numerics.moe import ExpertFunction
from workbench.numerics.pair import ModelPair
from workbench.numerics.records import ExpertFigures, Figure, figure
from workbench.numerics.runtime import Runtime

SAMPLE = 4  # tokens that every expert is tried on, chosen by the router or not


class ExpertComparison:
    def __init__(
        self,
        pair: ModelPair,
        layer: int,
        routing: tuple[Tensor, ...],
        count: int,
        function: ExpertFunction,
        reference_function: ExpertFunction,
    ) -> None:
        self._models, self._layer, self._count = pair, layer, count
        x, self._topk_ids, weights = routing
        self.pairs = TokenExpertPairs.routed(self._topk_ids, weights, count, at_least=SAMPLE)
        self.reference = ExpertBatch(x, self.pairs, reference_function)
        self.isolated = ExpertBatch(x, self.pairs, function)
        self._projections = function.projections
        # On a few rows of each expert: quantized weights with exact activations, and `down` on the reference's input.
        self._sampled = (self.pairs.rank < SAMPLE).nonzero()[:, 0]
        sample = self.pairs.subset(self._sampled)
        self._weights_only = ExpertBatch(x, sample, function, round_inputs=False)
        self._down_alone = ExpertBatch(x, sample, function)
        self._errors: dict[str, list[Tensor]] = {name: [] for name in (*self._projections, "output", "weights_only")}

    def run(
        self, others: list[ExpertBatch], weight_errors: WeightErrors, runtime: Runtime, tick: Callable[[], None]
    ) -> None:
        """Reads each expert's weights once, for this comparison and for the model's other batches."""
        pair, layer = self._models, self._layer

        def read(group: ExpertGroup) -> list[Weight]:
            weight = read_group(pair.model, layer, group)
            return (
                [weight]
                if all(map(pair.same, group.keys(layer)))
                else [weight, read_group(pair.reference, layer, group)]
            )

        def work(group: ExpertGroup, weights: list[Weight]) -> tuple[Tensor, dict[str, Tensor]]:
            weight, reference = weights[0], Weight(weights[-1].bf16())
            tiles, screened = reference.tiles(), []

            def watch(values: Tensor) -> None:
                screened.append(screen(values, next(tiles).data, weight.scheme))

            errors = self._project(group, weight, reference, others, watch)
            return torch.stack(screened).sum(0), errors

        batches = [self.reference, self.isolated, *others]
        for group, (screened, errors) in stream_experts(
            [pair.model, pair.reference], layer, batches, runtime, read, work
        ):
            tick()
            weight_errors.add_screened(group.keys(layer), screened)
            for name, rows in errors.items():
                self._errors[name].append(rows)

    def _project(
        self,
        group: ExpertGroup,
        weight: Weight,
        reference: Weight,
        others: list[ExpertBatch],
        watch: Callable[[Tensor], None],
    ) -> dict[str, Tensor]:
        """The error in each of the group's rows."""
        (wanted,) = project([self.reference], group, reference)
        batches = [self.isolated, self._weights_only, *others]
        if group.projection != "down":
            return {group.projection: relative_error(project(batches, group, weight, watch)[0], wanted)}
        if self._down_alone.intermediate is None and self.reference.intermediate is not None:
            self._down_alone.intermediate = self.reference.intermediate[self._sampled]
        alone, got, weights_only, *_ = project([self._down_alone, *batches], group, weight, watch)
        sample = wanted[
            self._sampled[self._down_alone.pairs.span(group.experts)] - self.pairs.starts[group.experts.start]
        ]
        return {
            "output": relative_error(got, wanted),
            "down": relative_error(alone, sample),
            "weights_only": relative_error(weights_only, sample),
        }

    def meter(self, meter: ActivationMeter) -> None:
        model = self._models.model
        for projections, x in ((self._projections[:-1], self.reference.x), (("down",), self.reference.intermediate)):
            keys = [Key(self._layer, projection, expert) for projection in projections for expert in range(self._count)]
            if x is not None:
                routed = x[self.pairs.counted] if projections == ("down",) else x
                meter.add(keys, routed, model.kernel_scheme(keys[0], model.scheme(keys[0])), model.input_scale(keys[0]))

    def row_errors(self, name: str = "output") -> Tensor:
        return torch.cat(self._errors[name])

    def weight_share(self) -> float:
        share = self.row_errors("weights_only").median() / self.row_errors()[self._sampled].median()
        return share.square().clamp(max=1).item()

    def figures(self, checks: dict[Key, WeightCheck], model_topk_ids: Tensor | None, routed: bool) -> ExpertFigures:
        chosen = self._topk_ids.flatten()
        tokens = torch.bincount(chosen, minlength=self._count)
        changed = torch.full_like(tokens, torch.nan, dtype=torch.float32)
        if model_topk_ids is not None and routed:
            lost = (self._topk_ids[:, :, None] != model_topk_ids[:, None, :]).all(-1).flatten()
            changed = torch.bincount(chosen[lost], minlength=self._count) / tokens.clamp(min=1)
        return ExpertFigures(
            tokens=tokens.tolist(),
            output_error=self._medians("output"),
            routing_changed=[figure(share) for share in changed.tolist()],
            weight_error={
                projection: [figure(checks[Key(self._layer, projection, e)].error) for e in range(self._count)]
                for projection in self._projections
            },
            projection_error={projection: self._medians(projection) for projection in self._projections},
            routed=routed,
        )

    def _medians(self, name: str) -> list[Figure]:
        pairs = self._down_alone.pairs if name == "down" else self.pairs
        return [figure(errors.median().item()) for errors in self.row_errors(name).cpu().split(pairs.counts)]
