"""Turns what the probe saw, in the engine's names, into a report in the checkpoint's names."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module, companion_name, owner_of
from workbench.checkpoint.names import EXPERT_NAMES, FUSED_PARTS, PROJECTIONS, Place, locate
from workbench.checkpoint.parsing import Json
from workbench.checkpoint.tensors import dtype_name
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import (
    DEQUANTIZED,
    DRAFT_SKIPPED,
    OBSERVED,
    Advice,
    EngineModule,
    LoadReport,
    Refusal,
    TpMisalignment,
    Unloaded,
    is_cast,
)
from workbench.engines.reasons import Matching
from workbench.engines.tensor_parallel import Partition, Verdict, gather, partition_of, uncut_block
from workbench.formats import format_of, format_of_dtype
from workbench.formats.format import UNKNOWN, UNSUPPORTED, Format
from workbench.formats.scheme import Scheme
from workbench.intent import read_intent
from workbench.intent.kv_cache import cache_scales
from workbench.intent.transforms import matrix_suffixes

_CACHE_SCALE = r"(?:^|[._])(?:q|k|v|kv|prob)_(?:scale|zero_point)$|output_scale$"
_HARMLESS_DROP = re.compile(rf"{_CACHE_SCALE}|inv_freq$|g_idx$|weight_shape$|(?:cos|sin)_cached$")
_HARMLESS_GAP = re.compile(rf"{_CACHE_SCALE}|input_scale_ub|g_idx|weight_shape")  # the last are made from the config
_WEIGHT_LEAVES = ("weight", "weight_packed", "qweight")
_ABOUT_BLOCKS = re.compile(r"block_[nk]|divisible|input size is not aligned")
_OVERRUN = re.compile(r"exceeds dimension size|out of range|\.shape ==")
_EXPERT_PARAMETERS = {"w13_": ("gate", "up", "gate_up"), "w2_": ("down",)}
NO_QUANT_METHOD = "the quantization config has no `quant_method`, so it quantizes nothing"
NOT_QUANTIZED = "there is no quantization config"
DEQUANTIZES = "it dequantizes this module while loading"
TIED = EngineModule(served=False, basis=OBSERVED, reason="the head is tied to the embedding")
NOT_REACHED = EngineModule(served=False, basis=OBSERVED, reason="none of its tensors reaches the model")


class Layer(NamedTuple):
    prefix: str  # the name that ignore lists are matched against
    method: str
    split: str
    block: list[int] | None
    padded: bool
    refusal: str
    parameters: dict[str, tuple[str, list[int], float | None]]  # dtype, shape, fill
    kernel: str = ""
    without_kernel: bool = False  # whether that is why it was refused
    refined: list[int] | None = None
    transposed: bool = False
    in_groups: bool = False

    @property
    def uncut_block(self) -> tuple[int, int] | None:
        return (self.block[0], self.block[1]) if self.block and (self.block[0] > 1 or self.in_groups) else None

    @property
    def weight_leaf(self) -> str:
        return next((leaf for leaf in self.parameters if _plain_leaf(leaf) in _WEIGHT_LEAVES), "")

    @property
    def is_packed(self) -> bool:
        return bool(self.weight_leaf) and self.parameters[self.weight_leaf][0] in ("torch.uint8", "torch.int32")

    def format_of(self, leaf: str) -> Format:
        return format_of_dtype(dtype_name(self.parameters[leaf][0] if leaf in self.parameters else ""))


def refused_whole(answer: Json, predicted: LoadReport, title: str, advice: Advice | None = None) -> LoadReport:
    known = predicted.knows_architecture
    source = f"predicted by the rules for {title} {predicted.version}" if known else "not known"
    note = f"{title} {answer['version']} refused to build the model, so what it would make of each module is {source}."
    refusals, why = (Refusal(answer["refusal"], advice=advice),), "" if known else "it refused to build the model"
    return LoadReport(answer["version"], OBSERVED, predicted.built, known, why, refusals=refusals, notes=(note,))


def merged_refusals(found: Iterable[tuple[str, list[str]]]) -> tuple[Refusal, ...]:
    """Those whose messages differ only in names and numbers are one, with the first one's words."""
    merged: dict[str, tuple[str, list[str]]] = {}
    for message, tensors in found:
        merged.setdefault(re.sub(r"[\w.]*\.\w+|\d+", "", message), (message, []))[1].extend(tensors)
    return tuple(Refusal(message, tuple(tensors)) for message, tensors in merged.values())


def is_harmless_drop(checkpoint: Checkpoint, name: str) -> bool:
    module = checkpoint.modules.get(owner_of(name))
    if module and name == module.zero_point:  # GPTQ stores them for a symmetric scheme too
        return read_intent(checkpoint).quantized_scheme(module).symmetric
    return bool(_HARMLESS_DROP.search(name)) or locate(name, checkpoint.layer_count)[0].tower == "draft"


class Observation:
    """Of an engine that fuses q/k/v, gate/up and a layer's experts, and whose layers each have a quant method."""

    def __init__(self, checkpoint: Checkpoint, answer: Json, predicted: LoadReport, fuses: Collection[str]) -> None:
        """`fuses` are the engine's modules that the checkpoint holds in parts."""
        names = sorted(checkpoint.tensors)
        self.checkpoint, self.names, self.answer, self.predicted = checkpoint, names, answer, predicted
        self.fuses, self.matching = fuses, Matching(answer)
        self.intent = read_intent(checkpoint)
        self.lacks_quant_method = not answer["quantization"] and self.intent.dialect != "none"
        self.layers = {path: Layer(**layer) for path, layer in answer["layers"].items()}
        self.prefixes = {path: layer.prefix or path for path, layer in self.layers.items()}
        self.by_prefix = {name: path for path, prefix in self.prefixes.items() for name in (prefix, _bare(path))}
        self.went_to: dict[str, str] = {}  # tensor to parameter
        self.blended: set[str] = set()  # tensors that were combined with another on the way, as in dequantizing
        for parameter, writes in answer["writes"].items():
            for _, _, *origins in writes:
                self.went_to.update((names[at], parameter) for at in origins)
                if len(origins) > 1:
                    self.blended.update(names[at] for at in origins)
        self.refused = {names[at]: message for message, tensors in answer["refusals"] for at in tensors}
        self.unused = set(names).difference(self.went_to, self.refused)
        self.paths = {place: self._path_of(place, modules) for place, modules in checkpoint.places.items()}
        self.not_started: dict[str, str] = answer["post_load"]["refused"] | {
            path: layer.refusal for path, layer in self.layers.items() if layer.without_kernel
        }
        self.held: dict[str, list[Module]] = defaultdict(list)
        for place, path in self.paths.items():
            if path is not None:
                self.held[path] += checkpoint.places[place]
        for path, (first, *_) in self.held.items():  # the engine's packed layers do not state their groups
            if first.packing and path in self.layers:
                groups = uncut_block(self.intent.quantized_scheme(first))
                self.layers[path] = self.layers[path]._replace(block=groups and list(groups), in_groups=bool(groups))

    def report(self, deployment: Deployment, at_load: Scheme | None = None) -> LoadReport:
        built: dict[str, EngineModule] = {}
        for place, modules in self.checkpoint.places.items():
            module, path = self._built(place, modules[0]), self.paths[place] or ""
            started = path in self.layers and path not in self.not_started
            kernel = DEQUANTIZED if module.kernel == DEQUANTIZED else self.layers[path].kernel if started else ""
            quantized = module.method and not module.method.startswith("Unquantized")
            module = module._replace(kernel=kernel, at_load=at_load if quantized else None)
            built.update(dict.fromkeys((module.name for module in modules), module))
        slices = self._misalignments(deployment)
        stored_cache_scales = (name for scales in cache_scales(self.checkpoint).values() for name in scales.values())
        return LoadReport(
            self.answer["version"],
            OBSERVED,
            built,
            cast=tuple(self._cast()),
            dropped=tuple(self._dropped()),
            regrouped=frozenset(self._regrouped(deployment.tp)),
            unloaded=tuple(self._unloaded()),
            refusals=(*self._refusals(slices), *self._kernel_refusals()),
            misalignments=slices,
            lacks_quant_method=self.lacks_quant_method,
            failed=tuple(self._failed()),
            dropped_cache_scales=frozenset(self.unused.intersection(stored_cache_scales)),
            ignore_key=self.matching.ignore_key(self.intent.ignore_lists),
            unread_lists=self.matching.unread_lists(self.intent.ignore_lists),
        )

    def _failed(self) -> Iterator[tuple[str, str]]:
        if failed := self.answer["post_load"]["failed"]:
            why = f"the probe could not run it ({next(iter(failed.values()))[:100]})"
            yield f"the step after loading, for {len(failed):,} of the engine's modules", why

    def _kernel_refusals(self) -> Iterator[Refusal]:
        """For the formats that are checked. The others' kernels ask more of a GPU than the probe can fake."""
        weights: dict[str, list[str]] = defaultdict(list)
        for path, message in self.not_started.items():
            if all(self.intent.stored_format(module).supported for module in self.held.get(path, ())):
                weights[message] += (module.weight for module in self.held.get(path, ()))
        yield from (Refusal(message, tuple(names), of_deployment=True) for message, names in weights.items())

    def _path_of(self, place: Place, modules: list[Module]) -> str | None:
        """The layer that a place's tensors went to, or that they were meant for."""
        if reached := next((module.weight for module in modules if module.weight in self.went_to), None):
            return self.went_to[reached].rpartition(".")[0]
        stems = (self._renamed(name, self._renames) for name in (place.group, place.pattern))
        return next((self.by_prefix[stem] for stem in stems if stem in self.by_prefix), None)

    @cached_property
    def _renames(self) -> list[tuple[str, str]]:
        """The checkpoint's prefixes and the engine's, learnt from the tensors whose names differ in nothing else."""
        pairs: Counter[tuple[str, str]] = Counter()
        for name, parameter in self.went_to.items():
            if ".experts." not in name:
                ours, theirs = name.split("."), parameter.split(".")
                shared = 0
                while shared < min(len(ours), len(theirs)) - 1 and ours[-1 - shared] == theirs[-1 - shared]:
                    shared += 1
                if shared > 1:
                    pairs[".".join(ours[:-shared]) + ".", ".".join(theirs[:-shared]) + "."] += 1
        return [pair for pair, _ in pairs.most_common(20)]

    @staticmethod
    def _renamed(name: str, renames: list[tuple[str, str]]) -> str:
        return next((new + name.removeprefix(old) for old, new in renames if name.startswith(old)), name)

    def _checkpoint_name(self, path: str) -> str:
        return self._renamed(_bare(path), [(new, old) for old, new in self._renames])

    def _built(self, place: Place, module: Module) -> EngineModule:
        path, predicted = self.paths[place], self.predicted.built[module.name]
        if self._is_tied(module.weight):
            return TIED
        if place.tower == "draft" and module.weight in self.unused:
            return DRAFT_SKIPPED._replace(basis=OBSERVED)
        if path is None or path not in self.layers:
            return NOT_REACHED if predicted.served else predicted._replace(basis=OBSERVED)
        layer, prefix = self.layers[path], self.prefixes[path]
        if layer.refusal:  # never built, so it stays a prediction
            if not layer.method and predicted.served:
                return predicted._replace(prefix=prefix)
            format = self.intent.quantized_scheme(module).format if layer.block or module.packing else UNKNOWN
            wanted = predicted._replace(format=format, prefix=prefix, method=layer.method, served=True)
            return wanted.explained(self.matching.why(path, quantized=True))

        formats = {_plain_leaf(leaf): layer.format_of(leaf) for leaf in layer.parameters}
        reached = self.went_to.get(module.weight, "").rpartition(".")[2]
        format, stored = formats.get("weight") or layer.format_of(reached), format_of(module)
        if layer.is_packed:  # a parameter's dtype does not say what is packed in it
            declared = self.intent.quantized_scheme(module).format
            format = declared if declared.packings else UNSUPPORTED
        elif module.packing and format.packings:  # signed bytes may hold two codes each
            format = UNSUPPORTED
        seen = EngineModule(format, prefix, layer.method, basis=OBSERVED)
        if format.plain and stored.quantized and module.weight in self.blended:
            leaf = (module.scale or "").rpartition(".")[2]
            return seen._replace(format=stored, scale_leaf=leaf, reason=DEQUANTIZES, kernel=DEQUANTIZED)
        if format.quantized and not (layer.is_packed and module.fused_experts):
            leaves = (leaf for leaf in ("weight_scale_inv", "weight_scale") if leaf in formats)
            seen = seen._replace(scale_leaf=next(leaves, ""))
        if not self.answer["quantization"]:
            return seen._replace(reason=NO_QUANT_METHOD if self.lacks_quant_method else NOT_QUANTIZED)
        return seen.explained(self.matching.why(path, not format.plain))

    def _regrouped(self, tp: int) -> Iterator[str]:
        written: Counter[int] = Counter()
        for writes in self.answer["writes"].values():
            for _, count, *origins in writes:
                written.update(dict.fromkeys(origins, count))
        scales = {module.scale for module in self.checkpoint.modules.values() if module.place.role != "expert"}
        for at, count in written.items():
            name = self.names[at]
            if name in scales and (
                name in self.blended or count * tp >= math.prod(self.checkpoint.tensors[name].shape)
            ):
                yield name

    def _is_tied(self, name: str) -> bool:
        """Told by the head having no weight of its own, since a silent config takes its class's default."""
        return owner_of(name).endswith("lm_head") and not any(path.endswith("lm_head") for path in self.layers)

    def _in_refused_layer(self, name: str) -> bool:
        module = self.checkpoint.modules.get(owner_of(name))
        layer = self.layers.get(self.paths[module.place] or "") if module else None
        return bool(layer and layer.refusal)

    def _cast(self) -> Iterator[str]:
        for path, modules in self.held.items():
            if (layer := self.layers.get(path)) is None or layer.refusal:
                continue
            for module in modules:
                if module.weight in self.went_to and module.weight not in self.blended:
                    built = layer.format_of(self.went_to[module.weight].rpartition(".")[2])
                    if is_cast(format_of(module), built) and not (module.packing and built.packings):
                        yield module.weight

    def _dropped(self) -> list[str]:
        shared = matrix_suffixes(self.checkpoint)  # these are kept outside the parameters, where we cannot watch
        return [
            name
            for name in sorted(self.unused)
            if not (owner_of(name).endswith(shared) or is_harmless_drop(self.checkpoint, name))
            if not (self._is_tied(name) or self._in_refused_layer(name))
        ]

    def _refusals(self, slices: tuple[TpMisalignment, ...]) -> tuple[Refusal, ...]:
        found = [
            (layer.refusal, [module.weight for module in self.held.get(path, ())])
            for path, layer in self.layers.items()
            if layer.refusal and not layer.without_kernel and not _refuses_blocks(layer)
        ]
        sliced = {name for record in slices if record.refused for name in record.modules}
        for message, positions in self.answer["refusals"]:
            tensors = [self.names[at] for at in positions]
            overruns = tensors and owner_of(tensors[0]) in sliced and _OVERRUN.search(message)
            if not (overruns or tensors and self._in_refused_layer(tensors[0])):
                found.append((message, tensors))
        return merged_refusals(found)

    def _unloaded(self) -> Iterator[Unloaded]:
        for path, layer in self.layers.items():
            unscaled = layer.format_of("weight").plain  # a few layers take either dtype
            for leaf, (_, shape, fill) in layer.parameters.items():
                parameter = f"{path}.{leaf}".lstrip(".")
                writes = self.answer["writes"].get(parameter, ())
                written = sum({offset: count for offset, count, *_ in writes}.values())
                if layer.refusal or written >= math.prod(shape) or _HARMLESS_GAP.search(leaf):
                    continue
                if layer.is_packed and self._is_optional(path, _plain_leaf(leaf), fill):
                    continue
                if unscaled and leaf.startswith(("weight_scale", "input_scale")):
                    continue
                counts: Counter[str] = Counter()
                for _, count, *origins in writes:
                    counts.update(dict.fromkeys((self.names[at] for at in origins), count))
                expected = self._expected(path, leaf, shape)
                missing = [name for name in expected if name not in counts]
                if written and not missing and not layer.padded:  # all arrived, but some were too small
                    missing = [name for name in expected if counts[name] * len(expected) < math.prod(shape)]
                # A tensor that was refused is told as that, and the rest of its module could not follow it.
                missing = [name for name in missing if name not in self.refused]
                if missing:
                    yield Unloaded(parameter, tuple(missing), fill)

    @cached_property
    def _experts_have_biases(self) -> bool:
        return any(name.endswith("bias") and ".experts." in name for name in self.names)

    def _is_optional(self, path: str, leaf: str, fill: float | None) -> bool:
        """Packed layers are made with room for all that their format may have."""
        schemes = [self.intent.quantized_scheme(module) for module in self.held.get(path, [])[:1]]
        if leaf.startswith("input_"):
            return all(scheme.activations != "static" for scheme in schemes)
        if leaf.endswith(("zeros", "zero_point")):
            return all(scheme.symmetric for scheme in schemes)
        return leaf == "bias" and fill == 0 and self.layers[path].split == "experts" and not self._experts_have_biases

    def _expected(self, path: str, leaf: str, shape: list[int]) -> list[str]:
        """The checkpoint's names for the tensors that would fill a parameter."""
        modules, wanted = self.held.get(path, []), _plain_leaf(leaf)
        if self.layers[path].split == "experts" and wanted != leaf:
            return self._expected_of_experts(path, leaf, shape[0] if shape else 0)
        parent, _, fused = self._checkpoint_name(path).rpartition(".")
        owners = [module.name for module in modules]
        if owners and any(owner.rpartition(".")[2] in FUSED_PARTS.get(fused, ()) for owner in owners):
            owners = [f"{owners[0].rpartition('.')[0]}.{part}" for part in FUSED_PARTS[fused]]
        elif not owners:
            parts = FUSED_PARTS.get(fused, ()) if fused in self.fuses else ()
            owners = [f"{parent}.{part}".lstrip(".") for part in parts or (fused,)]
        return [f"{owner}.{wanted}" for owner in owners]

    def _expected_of_experts(self, path: str, leaf: str, count: int) -> list[str]:
        projections = next(names for prefix, names in _EXPERT_PARAMETERS.items() if leaf.startswith(prefix))
        modules, wanted = self.held.get(path, []), _plain_leaf(leaf)
        if fused := [module for module in modules if module.fused_experts and module.place.projection in projections]:
            return [module.weight if wanted == "weight" else companion_name(module, wanted) for module in fused]
        patterns = {module.place.projection: module.place.pattern for module in modules if not module.fused_experts}
        if "gate_up" in patterns and "gate_up" in projections:
            projections = ("gate_up",)
        else:
            numbered = any(pattern.endswith(EXPERT_NAMES["w1"]) for pattern in patterns.values())
            leaves = EXPERT_NAMES["w1" if numbered else "gate_proj"]
            group = modules[0].place.group if modules else self._checkpoint_name(path)
            usual = dict(zip(PROJECTIONS, (f"{group}.*.{name}" for name in leaves), strict=True))
            patterns, projections = usual | patterns, projections[:2]
        owners = (patterns[name].replace("*", str(expert)) for expert in range(count) for name in projections)
        return [f"{owner}.{wanted}" for owner in owners]

    def _misalignments(self, deployment: Deployment) -> tuple[TpMisalignment, ...]:
        judged = []
        for path, modules in self.held.items():
            if (layer := self.layers.get(path)) and (block := layer.uncut_block):
                partition = partition_of(self.checkpoint, modules, block, layer.split, layer.transposed)
                partition = partition.under(deployment)
                judged.append((partition, self._slice_verdict(layer, partition, deployment.tp)))
        return gather(self.checkpoint, judged)

    def _slice_verdict(self, layer: Layer, partition: Partition, tp: int) -> Verdict:
        if _refuses_blocks(layer):
            return True, layer.refusal
        if (size := partition.broken_slice(tp)) is None:
            return None
        messages = (self.refused.get(module.scale or "", "") for module in partition.modules)
        if overrun := next(filter(_OVERRUN.search, messages), ""):
            return True, overrun
        if layer.split == "experts":
            refines = layer.refined and "refines the blocks to {}x{} for".format(*layer.refined)
            otherwise = "refines the groups for" if layer.in_groups else "pads"
            return False, f"it {refines or otherwise} slices {size} wide"
        loaded = any(module.scale in self.went_to for module in partition.modules)
        return (False, f"it loads slices {size} wide, though they end inside a block") if loaded else None


def _refuses_blocks(layer: Layer) -> bool:
    return bool(layer.uncut_block and _ABOUT_BLOCKS.search(layer.refusal))


def _bare(path: str) -> str:
    """A layer's path, less the wrappers that are put around experts."""
    return path.removesuffix(".routed_experts")


def _plain_leaf(leaf: str) -> str:
    """`w13_weight_scale` is the experts' `weight_scale`."""
    return leaf.removeprefix("w13_").removeprefix("w2_")
