"""The final norm and the head: turns the streams of hidden states into logits for the scorer."""

from dataclasses import replace
from functools import lru_cache

import torch

from workbench.checkpoint.catalog import EMBEDDING, HEAD
from workbench.formats.quantize import convert
from workbench.formats.weight import Weight, row_tiles
from workbench.numerics.expected_error import WeightErrors
from workbench.numerics.layer_comparison import Streams
from workbench.numerics.linear import linear
from workbench.numerics.overflow import PeakMeter
from workbench.numerics.pair import ModelPair
from workbench.numerics.recording import Recording
from workbench.numerics.records import Figure, OutputFigures, figure
from workbench.numerics.runtime import Runtime
from workbench.numerics.scorer import LogitSource, TokenScores, Watched, output_figures, score
from workbench.numerics.streaming import Side, State
from workbench.numerics.text import Tokens


def measure_output(
    pair: ModelPair,
    sides: tuple[Side, Side],
    streams: Streams,
    tokens: Tokens,
    runtime: Runtime,
    errors: WeightErrors,
    recording: Recording | None,
    peaks: PeakMeter,
) -> tuple[OutputFigures, Figure]:
    """Reads each head once, a tile at a time, and adds its weight error to `errors`.

    KL is from the untouched reference. The second figure is that of the reference as smoothed or rotated.
    """
    own, theirs = (side.meta_model for side in sides)
    sides[1].require_streaming(len(theirs), streams.reference)
    for outer_key in own.parameters.keys(None):
        errors.add(outer_key, *(weight.to(runtime.device) for weight in pair.read(outer_key)))
    key, original_key = own.head_key(pair.model), theirs.head_key(pair.original)
    transformed = bool(pair.transforms([HEAD, EMBEDDING]))
    reads = [(pair.model, key), (pair.original, original_key), *[(pair.reference, HEAD)] * transformed]
    vocabulary = row_tiles((own.vocabulary, own.head_shape[1]))
    tiles = runtime.read_ahead(vocabulary, lambda ids: [weights.read(at, ids) for weights, at in reads])

    @lru_cache(maxsize=1)
    def heads(ids: tuple[int, int]) -> dict[str, Weight]:
        head, *others = next(tiles)[1]  # the scorer asks for the tiles in order
        if key in (HEAD, reads[-1][1]):  # a head that is wrongly tied is a fault of the config
            errors.add(key, head, others[-1])
        plain = [Weight(other.bf16()) for other in others]
        return {"model": head, "original": plain[0], "reference": plain[-1], "control": convert(plain[-1], head.scheme)}

    def source(name: str, side: Side, state: State) -> LogitSource:
        watch = peaks.add if name == "model" else lambda _, values: values
        normed, logits = watch("norm", side.head_input(state)), side.meta_model.logits
        return lambda rows, ids: logits(watch("lm_head", linear(normed[rows], heads(ids)[name]))).float()

    sources, outer = {"model": source("model", sides[0], streams.model)}, streams.reference.outer
    if recording:
        sources["model"] = watched = Watched(sources["model"], recording.ids.to(runtime.device))
    if streams.control or not all(map(torch.equal, outer.values(), streams.model.outer.values())):
        sources["control"] = source("control", sides[1], (streams.control or streams.model)._replace(outer=outer))
    if streams.original:
        sources["reference"] = source("reference", sides[1], streams.reference)
    last = (streams.original or streams.reference)._replace(outer=theirs.outer_weights(pair.original))
    original = source("original", sides[1], last)
    wanted, *rest = score(original, list(sources.values()), tokens, vocabulary, runtime.device)
    scores = dict(zip(sources, rest, strict=True))
    if recording:
        model = TokenScores(recording.kl(watched.logprobs.cpu()), scores["model"].top_id.cpu(), scores["model"].loss)
        schemes = (pair.model.scheme(key) for key in pair.model.slots if not key.expert)
        input_kl = scores.get("control", scores["model"]).kl.mean().item()
        expected = recording.expected_kl(max(schemes, key=lambda scheme: scheme.rounding_error), input_kl)
        return replace(output_figures(recording.own_scores, model, model, tokens), kl_expected=figure(expected)), 0
    output = output_figures(wanted, scores["model"], scores.get("control", scores["model"]), tokens)
    return output, figure(scores.get("reference", wanted).kl.mean().item())
