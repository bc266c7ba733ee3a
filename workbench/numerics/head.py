"""The final norm and the head: turns the streams of hidden states into logits for the scorer."""

from functools import lru_cache

import torch
from torch import Tensor

from workbench.checkpoint.catalog import EMBEDDING, FINAL_NORM, HEAD
from workbench.formats.quantize import convert
from workbench.formats.weight import Weight, row_tiles
from workbench.intent.weights import Weights
from workbench.numerics.expected_error import WeightErrors
from workbench.numerics.layer import Side
from workbench.numerics.layer_comparison import Streams
from workbench.numerics.linear import linear
from workbench.numerics.meta_model import MetaModel
from workbench.numerics.pair import ModelPair
from workbench.numerics.records import Figure, OutputFigures, figure
from workbench.numerics.runtime import Runtime
from workbench.numerics.scorer import LogitSource, output_figures, score
from workbench.numerics.text import Tokens


def measure_output(
    pair: ModelPair, sides: tuple[Side, Side], streams: Streams, tokens: Tokens, runtime: Runtime, errors: WeightErrors
) -> tuple[OutputFigures, Figure]:
    """Reads each head once, a tile at a time, and adds its weight error to `errors`.

    KL is from the untouched reference. The second figure is that of the reference as smoothed or rotated.
    """
    own, theirs = (side.meta_model for side in sides)
    norms = [weight.to(runtime.device) for weight in pair.read(FINAL_NORM)]
    errors.add(FINAL_NORM, *norms)
    key, original_key = own.head_key(pair.model), theirs.head_key(pair.original)
    transformed = bool(pair.transforms([HEAD, EMBEDDING]))
    reads = [(pair.model, key), (pair.original, original_key), *[(pair.reference, HEAD)] * transformed]
    vocabulary = row_tiles(pair.model.slots[key].shape)
    tiles = runtime.read_ahead(vocabulary, lambda ids: [weights.read(at, ids) for weights, at in reads])

    @lru_cache(maxsize=1)
    def heads(ids: tuple[int, int]) -> dict[str, Weight]:
        head, *others = next(tiles)[1]  # the scorer asks for the tiles in order
        if key in (HEAD, reads[-1][1]):  # a head that is wrongly tied is a fault of the config
            errors.add(key, head, others[-1])
        plain = [Weight(other.bf16()) for other in others]
        return {"model": head, "original": plain[0], "reference": plain[-1], "control": convert(plain[-1], head.scheme)}

    def source(name: str, meta_model: MetaModel, weights: Weights, hidden: Tensor) -> LogitSource:
        normed = meta_model.final_norm(weights, hidden)
        return lambda rows, ids: (linear(normed[rows], heads(ids)[name]) / meta_model.logits_divisor).float()

    sources = {"model": source("model", own, pair.model, streams.model)}
    if streams.control is not None or not torch.equal(norms[0].bf16(), norms[1].bf16()):
        hidden = streams.model if streams.control is None else streams.control
        sources["control"] = source("control", theirs, pair.reference, hidden)
    if streams.original is not None:
        sources["reference"] = source("reference", theirs, pair.reference, streams.reference)
    hidden = streams.reference if streams.original is None else streams.original
    original = source("original", theirs, pair.original, hidden)
    wanted, *rest = score(original, list(sources.values()), tokens, vocabulary, runtime.device)
    scores = dict(zip(sources, rest, strict=True))
    output = output_figures(wanted, scores["model"], scores.get("control", scores["model"]), tokens)
    return output, figure(scores.get("reference", wanted).kl.mean().item())
