"""The final norm and the head: turns the streams of hidden states into logits for the scorer."""

from functools import lru_cache

from torch import Tensor

from workbench.checkpoint.catalog import FINAL_NORM
from workbench.formats.weight import Weight, row_tiles
from workbench.intent.weights import Weights
from workbench.numerics.expected_error import WeightErrors
from workbench.numerics.layer_comparison import Streams
from workbench.numerics.linear import linear
from workbench.numerics.meta_model import MetaModel
from workbench.numerics.pair import ModelPair
from workbench.numerics.records import OutputFigures
from workbench.numerics.runtime import Runtime
from workbench.numerics.scorer import LogitSource, output_figures, score
from workbench.numerics.text import Tokens


def measure_output(
    pair: ModelPair, meta_model: MetaModel, streams: Streams, tokens: Tokens, runtime: Runtime, errors: WeightErrors
) -> OutputFigures:
    """Reads each side's head once, a tile at a time, and adds its weight error to `errors`."""
    errors.add(FINAL_NORM, *(weight.to(runtime.device) for weight in pair.read(FINAL_NORM)))
    key, reference_key = meta_model.head_key(pair.model), meta_model.head_key(pair.reference)
    vocabulary = row_tiles(pair.model.slots[key].shape)
    tiles = runtime.read_ahead(
        vocabulary, lambda ids: [pair.model.read(key, ids), pair.reference.read(reference_key, ids)]
    )

    @lru_cache(maxsize=1)
    def heads(ids: tuple[int, int]) -> dict[Weights, Weight]:
        head, reference_head = next(tiles)[1]  # the scorer asks for the tiles in order
        errors.add(key, head, reference_head)
        return {pair.model: head, pair.reference: Weight(reference_head.bf16())}

    def source(side: Weights, hidden: Tensor) -> LogitSource:
        normed = meta_model.final_norm(side, hidden)
        return lambda rows, ids: (linear(normed[rows], heads(ids)[side]) / meta_model.logits_divisor).float()

    models = [source(pair.model, streams.model)]
    if streams.control is not None:
        models.append(source(pair.reference, streams.control))
    reference, *scores = score(source(pair.reference, streams.reference), models, tokens, vocabulary, runtime.device)
    return output_figures(reference, scores[0], scores[-1], tokens)
