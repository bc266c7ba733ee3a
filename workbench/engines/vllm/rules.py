"""Predicts what vLLM loads, at once and with no vLLM. Tests hold these rules to the real thing.

A layer's thousands of expert modules are decided together, so a large checkpoint takes a tenth of a second.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import repeat
from operator import attrgetter

from workbench.checkpoint.catalog import weight_shape
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module, companion_name, owner_of
from workbench.checkpoint.names import FUSED_PARTS, GRANITE_EXPERT_NAMES, REPEATED_PREFIX, Place, locate
from workbench.engines import tensor_parallel
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import (
    DRAFT_SKIPPED,
    PREDICTED,
    EngineModule,
    LoadReport,
    Refusal,
    is_cast,
    unknown_report,
)
from workbench.engines.tensor_parallel import Partition, Verdict
from workbench.engines.vllm import options
from workbench.engines.vllm.families import VERSION, Family, family_of
from workbench.engines.vllm.kernels import Kernel, KernelRules
from workbench.engines.vllm.quant_methods import EXPERTS, HEAD, LINEAR, Method, PartsDiffer, unquantized
from workbench.engines.vllm.selectors import selector_for
from workbench.engines.vllm.strays import Fate, fate_beside, fate_of_spare, is_expected
from workbench.formats import format_of, format_of_dtype
from workbench.formats.format import UNKNOWN
from workbench.formats.unquantized import PLAIN
from workbench.intent import read_intent

_FOREIGN = EngineModule(served=False, reason="it has no module of this name")
_UNRECOGNISED = EngineModule(reason="the rules know no module of this name")
_NAME, _WEIGHT, _SCALE, _INPUT_SCALE, _DTYPE = map(attrgetter, ("name", "weight", "scale", "input_scale", "dtype"))


def predict(checkpoint: Checkpoint, deployment: Deployment) -> LoadReport:
    if family := family_of(checkpoint):
        report = _Prediction(checkpoint, family, deployment).report()
    else:
        report = unknown_report(checkpoint, VERSION, PREDICTED)
    cache = options.predicted_cache(read_intent(checkpoint), deployment)
    return replace(report, kv_cache=cache, floors_tiny_scales=True)


class _Prediction:
    def __init__(self, checkpoint: Checkpoint, family: Family, deployment: Deployment) -> None:
        self.checkpoint, self.family, self.deployment = checkpoint, family, deployment
        self.selector = selector_for(checkpoint, family)
        self.at_load = options.scheme_at_load(self.selector.intent, deployment)
        self.kernels = KernelRules(checkpoint, self.selector.intent.dialect, deployment)
        self.without_kernel: dict[Kernel, list[str]] = defaultdict(list)  # weights by refusal
        self.built: dict[Place, EngineModule] = {}
        self.mtp_modules: dict[str, EngineModule] = {}
        self.cast: list[str] = []
        self.dropped: list[str] = []
        self.unknown_tensors: list[str] = []
        self.refused: dict[str, list[str]] = defaultdict(list)  # tensors by message
        self.methods: dict[Place, Method] = {}
        self.reached: set[Place] = set()  # where the loader knows the tensors' names

    def report(self) -> LoadReport:
        flags = options.predicted_refusal(self.checkpoint, self.selector.intent, self.deployment)
        uneven = tensor_parallel.uneven_heads(self.checkpoint, self.deployment.tp)
        if self.selector.refusal:
            self.refused[self.selector.refusal] = []
        for message in filter(None, (flags, uneven)):
            self.without_kernel[Kernel(refusal=message)] = []
        for place, modules in self.checkpoint.places.items():
            self._follow(place, modules)
        self._follow_loose_tensors()
        tp = 1 if uneven else self.deployment.tp
        judged = [(partition, self._slice_verdict(partition, tp)) for partition in self._partitions()]
        self._choose_kernels(judged, tp)
        refusals = [Refusal(message, tuple(tensors)) for message, tensors in self.refused.items()]
        for kernel, weights in self.without_kernel.items():
            refusals.append(Refusal(kernel.refusal, tuple(weights), of_deployment=True, when_run=bool(kernel.name)))
        built: dict[str, EngineModule] = {}
        for place, modules in self.checkpoint.places.items():
            built.update(zip(map(_NAME, modules), repeat(self.built[place])))
        return LoadReport(
            VERSION,
            PREDICTED,
            built,
            cast=tuple(self.cast),
            dropped=tuple(self.dropped),
            refusals=tuple(refusals),
            unknown_tensors=tuple(self.unknown_tensors),
            misalignments=tensor_parallel.gather(self.checkpoint, judged),
            ignore_key=self.selector.key,
            unread_lists=self.selector.unread_lists,
            notes=self.selector.notes,
            mtp_modules=self.mtp_modules,
        )

    def _follow(self, place: Place, modules: list[Module]) -> None:
        prefix = self.family.prefix_of(place)
        if self.family.is_mtp(self.checkpoint, place.pattern, place.layer):
            self.built[place] = DRAFT_SKIPPED
            if self.family.serves_mtp and place.role not in ("head", "embedding"):
                built = _built(self._method(place, prefix)[0], prefix)
                self.mtp_modules.update(dict.fromkeys(map(_NAME, modules), built))
        elif self._is_foreign(place):
            self.built[place] = _FOREIGN
            self._refuse_foreign(place, _tensors_of(modules))
        elif not self.family.recognises(place):
            self.built[place] = _UNRECOGNISED
        else:
            method, conflict = self._method(place, prefix)
            if prefix.endswith(self.family.takes_either) and format_of(modules[0]).plain:
                method = method._replace(scheme=PLAIN, reason="it takes this module as it is stored", scale_leaf="")
            self.built[place] = _built(method, prefix)
            if conflict:
                self.refused[conflict] += map(_WEIGHT, modules)
                return
            self.methods[place] = method
            found = place.role != "expert" or self._reaches_experts(place, modules)
            if found and self._takes_weights(modules, method):
                self.reached.add(place)
                self._note_casts(modules, method)
                if self._spare_scales(modules[0], _scales_of(self.checkpoint.distinct(place))):
                    self._check_scales(modules[0], _scales_of(modules))

    def _choose_kernels(self, judged: list[tuple[Partition, Verdict]], tp: int) -> None:
        # The groups that do not split into whole blocks, and whether they are refused for it.
        misaligned = {cut.modules[0].place.group: (cut, verdict[0]) for cut, verdict in judged if verdict}
        # Only Triton takes refined blocks. For another backend that is asked for, vLLM pads the slices instead.
        refines = self.deployment.flag("moe-backend") in ("auto", "triton")
        for place, method in self.methods.items():
            modules, (partition, refused) = self.checkpoint.places[place], misaligned.get(place.group, (None, False))
            at_load = self.at_load if method.quantizable else None
            scheme = at_load or method.scheme
            if scheme is None or refused:
                continue
            if not scheme.format.quantized:
                kernel = Kernel(method.name if scheme.format.plain else "")
            elif method.refusal:
                kernel = Kernel(refusal=method.refusal)
            elif place.role == "expert":
                side = partition and tensor_parallel.refined_block(partition, tp, self.checkpoint.size("hidden_size"))
                refined = replace(scheme, block=(min(side, scheme.block[0]), side)) if side and refines else None
                kernel = self.kernels.experts(refined or scheme, refined is not None)
            else:
                kernel = self.kernels.linear(scheme, *self._rank_shape(place, tp))
            if kernel.refusal:
                self.without_kernel[kernel] += map(_WEIGHT, modules)
            self.built[place] = self.built[place]._replace(kernel=kernel.name, at_load=at_load)

    def _rank_shape(self, place: Place, tp: int) -> tuple[int, int]:
        prefix = self.family.prefix_of(place)
        fused = prefix.rpartition(".")[2] in FUSED_PARTS
        modules = self.checkpoint.groups[place.group] if fused else self.checkpoint.places[place]
        split, shape = tensor_parallel.split_of(prefix), weight_shape(self.checkpoint, modules[0])
        slices = tensor_parallel.partition_of(self.checkpoint, modules, (1, 1), split).slices(tp)
        return (shape[-2], slices[0]) if split == "input" else (sum(slices), shape[-1])

    def _is_foreign(self, place: Place) -> bool:
        return (
            place.tower == "draft"
            or self.family.misplaces(place)
            or not f"{place.pattern}.".startswith(self.family.roots)
            or bool(REPEATED_PREFIX.search(place.pattern))
        )

    def _refuse_foreign(self, place: Place, tensors: Iterable[str]) -> None:
        root = place.pattern.partition(".")[0]
        if self.family.misplaces(place) and place.pattern.startswith(self.family.roots):
            root = next((part for part in place.pattern.split(".") if locate(part, 0)[0].tower == "vision"), root)
        numbered = place.tower == "draft" and place.pattern.startswith(self.family.roots)
        name = place.pattern.removesuffix(f".{place.part}") if numbered else root
        self.refused[f"There is no module or parameter named {name!r} in {self.checkpoint.architecture}."] += tensors

    def _method(self, place: Place, prefix: str) -> tuple[Method, str]:
        """With the refusal, if a fused module's parts differ: each part is then decided alone."""
        layer = {"expert": EXPERTS, "head": HEAD}.get(place.role, LINEAR)
        if not place.is_linear:
            return Method(PLAIN, "", "it is not a linear layer"), ""
        if place.role == "router" and not self.family.quantizes_router:
            return unquantized(layer, "it never quantizes this family's routers"), ""
        if prefix.endswith(self.family.never_quantized) or (layer == HEAD and not self.family.quantizes_head):
            return unquantized(layer, "it never quantizes this module"), ""
        try:
            return self.selector.method(prefix, layer), ""
        except PartsDiffer as conflict:
            part = self.family.engine_name(place.pattern.replace("*", "0"))
            try:
                return self.selector.method(part, LINEAR), str(conflict)
            except PartsDiffer:
                return Method(None, "", "the config treats its parts differently"), str(conflict)

    def _reaches_experts(self, place: Place, modules: list[Module]) -> bool:
        family, first, leaf = self.family, modules[0], place.pattern.rpartition(".")[2]
        if first.expert is not None:
            known = leaf in family.expert_names or leaf in family.expert_aliases or leaf in family.fused_experts
        elif leaf in GRANITE_EXPERT_NAMES:  # Granite's own names are renamed, but not those of their scales
            if scales := [name for name in (first.scale, first.input_scale) if name]:
                self.refused[f"There is no module or parameter named {leaf!r}: its scales have no such name."] += scales
            if first.weight != first.matrix_name:
                self.unknown_tensors.append(first.weight)
            self._note_casts([first], self._method(place, family.prefix_of(place))[0])
            return False
        else:
            known = leaf in family.fused_experts
            if known and first.weight != first.name:
                message = f"It has no parameter for `experts.{leaf}.weight`; fused experts take no `.weight`."
                self.refused[message] += _tensors_of(modules)
                return False
        if known:
            return True
        if family.drops_unknown_experts:
            self.dropped += _tensors_of(modules)
        else:
            self.refused["It has no parameter for experts of these names."] += _tensors_of(modules)
        return False

    def _takes_weights(self, modules: list[Module], method: Method) -> bool:
        """Packed weights have other names and shapes than any others, so they are never cast."""
        storage, first = method.scheme and method.scheme.storage, modules[0]
        if method.scheme is None or not method.scheme.format.supported:
            return True
        if not (storage or first.packing) and all(
            m.weight == m.matrix_name for m in self.checkpoint.distinct(first.place)
        ):
            return True
        leaf, packing = (storage.weight, storage.packing) if storage else ("weight", None)
        misfits = [m.weight for m in modules if m.packing is not packing or m.weight != companion_name(m, leaf)]
        if misfits:
            self.refused[f"The module that it builds takes a `{leaf}` in {method.scheme}."] += misfits
        return not misfits

    def _note_casts(self, modules: list[Module], method: Method) -> None:
        if method.scheme:
            dtypes = set(map(_DTYPE, self.checkpoint.distinct(modules[0].place)))
            cast = {dtype for dtype in dtypes if is_cast(format_of_dtype(dtype), method.scheme.format)}
            if cast:
                self.cast += [module.weight for module in modules if module.dtype in cast and not module.packing]

    def _check_scales(self, module: Module, scales: Iterable[str | None]) -> None:
        for name in self._spare_scales(module, scales):
            leaf = name.removeprefix(owner_of(name)).lstrip("._")
            self._note_fate(name, leaf, fate_of_spare(module.place, leaf, self.family))

    def _spare_scales(self, module: Module, scales: Iterable[str | None]) -> list[str]:
        """Those that the engine has no parameter for, in this module and others of its place."""
        method = self.methods[module.place]
        if method.scheme is None or not method.scheme.format.supported:
            return []
        endings: tuple[str, ...] = ()
        if storage := method.scheme.storage:
            leaves = (storage.scale, storage.global_scale, storage.zero_point, storage.input_scale)
            endings = tuple(companion_name(module, leaf).removeprefix(module.name) for leaf in leaves if leaf)
        elif method.scheme.format.quantized and module.weight == module.name:
            endings = (f"proj{method.scale_leaf.removeprefix('weight')}",)
        elif method.scheme.format.quantized:
            endings = (f".{method.scale_leaf}",)
            endings += (".input_scale",) if method.scheme.activations == "static" else ()
        return [name for name in scales if name and not name.endswith(endings)]

    def _note_fate(self, name: str, leaf: str, fate: Fate) -> None:
        if fate is Fate.REFUSED:
            self.refused[f"The module that it builds has no parameter named `{leaf}`."].append(name)
        elif fate is Fate.DROPPED:
            self.dropped.append(name)
        elif fate is Fate.UNKNOWN:
            self.unknown_tensors.append(name)

    def _follow_loose_tensors(self) -> None:
        """Norms, biases, a second scale beside a module's first, and whatever else is no module's."""
        checkpoint, family = self.checkpoint, self.family
        loose = set(checkpoint.loose_tensors)
        for place, modules in checkpoint.places.items():
            if any(module.global_scale or module.zero_point for module in checkpoint.distinct(place)):
                loose.update(name for module in modules for name in (module.global_scale, module.zero_point) if name)
        expected: dict[Place, bool] = {}
        for name in sorted(loose):
            place, _ = locate(name, checkpoint.layer_count)
            if family.is_mtp(checkpoint, name, place.layer) or ("rotary_" in name and self._is_foreign(place)):
                continue
            if self._is_foreign(place):
                self._refuse_foreign(place, [name])
                continue
            if place not in expected:
                expected[place] = family.has_vector(checkpoint, name) or is_expected(name, self.selector.intent.dialect)
            if not expected[place]:
                self._follow_stray(name)

    def _follow_stray(self, name: str) -> None:
        parent, _, leaf = name.rpartition(".")
        owner = self.checkpoint.modules.get(owner_of(name))
        module = owner or self.checkpoint.modules.get(parent)
        if module is None or module.place.pattern.endswith(GRANITE_EXPERT_NAMES):
            self.unknown_tensors.append(name)
        elif module.place in self.reached:  # any other has a finding or a gap of its own
            scheme, dialect = self.methods[module.place].scheme, self.selector.intent.dialect
            if owner and "scale" in leaf:
                self._check_scales(module, [name])
            elif scheme and scheme.format.supported:
                self._note_fate(name, leaf, fate_beside(module, leaf, scheme, self.family, dialect))

    def _partitions(self) -> list[Partition]:
        held: dict[str, list[Module]] = defaultdict(list)
        blocks = {}
        for place, method in self.methods.items():
            if method.scheme and (block := tensor_parallel.uncut_block(method.scheme)):
                prefix = self.family.prefix_of(place)
                held[prefix] += self.checkpoint.places[place]
                blocks[prefix] = block
        return [
            tensor_parallel.partition_of(
                self.checkpoint, modules, blocks[prefix], tensor_parallel.split_of(prefix), self.family.fused_transposed
            ).under(self.deployment)
            for prefix, modules in held.items()
        ]

    def _slice_verdict(self, partition: Partition, tp: int) -> Verdict:
        if (size := partition.broken_slice(tp)) is None:
            return None
        if self.selector.refines_blocks and len(partition.sizes) > 1 and not any(map(_SCALE, partition.modules)):
            return None  # unchecked while building; it is loading the scales that fails
        side = tensor_parallel.refined_block(partition, tp, self.checkpoint.size("hidden_size"))
        if side and self.selector.refines_blocks:
            return False, f"it refines the blocks to {min(side, partition.block[0])}x{side} for slices {size} wide"
        if self.selector.cuts_groups and partition.split == "input":
            return False, f"it loads slices {size} wide, though they end inside a block"
        return True, f"A slice of {size} is not divisible by the block size {partition.block[0]}x{partition.block[1]}."


def _built(method: Method, prefix: str) -> EngineModule:
    format = method.scheme.format if method.scheme else UNKNOWN
    built = EngineModule(format, prefix, method.name, method.scale_leaf)
    return built._replace(reason=method.reason, ignore_entry=method.ignore_entry)


def _scales_of(modules: Sequence[Module]) -> list[str | None]:
    return [*map(_SCALE, modules), *map(_INPUT_SCALE, modules)]


def _tensors_of(modules: Sequence[Module]) -> list[str]:
    return [name for module in modules for name in module.tensor_names]
