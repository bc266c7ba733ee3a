"""A checkpoint's weights with and without the rounding that an honest engine may add.

Neither follows an engine's loader, so whatever that gets wrong shows in the trace.
"""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import OBSERVED, EngineModule, unknown_report
from workbench.engines.loader import FusedLoader
from workbench.engines.tracing.trace import TracedEngine
from workbench.errors import NotRunnable
from workbench.formats import DEFAULT_SCHEME, MXFP8_INPUTS, SCHEMES
from workbench.formats.kv_cache import KvCache
from workbench.formats.scheme import Scheme
from workbench.formats.weight import Weight
from workbench.intent import read_intent
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights


class Roundings(NamedTuple):
    rounded: Weights  # inputs and the KV cache are quantized, and weights rounded again where a kernel may
    exact: Weights  # the stored values, and nothing else is rounded

    def differ(self, layer: int | None) -> bool:
        keys = self.rounded.catalog.layers.get(layer, ())
        cached = layer is not None and self.rounded.kv_cache(layer) is not None
        return cached or any(self.rounded.scheme(key).format.quantized for key in keys)


class _AsIntended(FusedLoader):
    def _kernel_scheme(self, key: Key, scheme: Scheme) -> Scheme:
        """Some kernels round their inputs although the scheme does not ask for it, and some round blocks again."""
        if scheme.format is DEFAULT_SCHEME.format and scheme.block[0] > 1:
            scheme = replace(scheme, requantized=not scheme.power_of_two)
        unrounded = scheme.format.quantized and scheme.activations == "none"
        return replace(scheme, activations="group", inputs=MXFP8_INPUTS) if unrounded else scheme

    def kept_global_scale(self, key: Key) -> Tensor | None:
        return None


def roundings(checkpoint: Checkpoint, engine: TracedEngine) -> Roundings:
    """Raises NotRunnable."""
    if engine.kv_cache and not KvCache.supports(engine.kv_cache):
        raise NotRunnable(f"the rounding of a KV cache in {engine.kv_cache} is not known")
    report = replace(unknown_report(checkpoint, engine.version, OBSERVED), kv_cache=engine.kv_cache)
    if engine.quantization and read_intent(checkpoint).dialect == "none":
        if DEFAULT_SCHEME.format.name not in engine.quantization.upper():
            raise NotRunnable(f"the engine quantizes it with `{engine.quantization}`, whose rounding is not known")
        linears = (one for one in checkpoint.modules.values() if one.place.is_linear and one.place.layer is not None)
        at_load = dict.fromkeys((one.name for one in linears), EngineModule(at_load=SCHEMES["channel"]))
        report = replace(report, built={**report.built, **at_load})
    rounded = _AsIntended(checkpoint, report, Deployment(engine.name, None)).weights

    def exact(key: Key, rows: Rows = None) -> Weight:
        weight = rounded.stored(key, rows)
        return replace(weight, scheme=replace(weight.scheme, activations="none"))

    return Roundings(rounded, replace(rounded, read=exact, kv_cache=lambda layer: None))
