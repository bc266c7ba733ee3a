"""A checkpoint in a deployment. Nothing is asked of the engine, or read, until it is needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.in_memory import InMemory
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.sources import in_memory, open_checkpoint
from workbench.checkpoint.writer import check_destination, write_checkpoint
from workbench.diagnosis.coverage import VALUES, ran
from workbench.errors import WorkbenchError
from workbench.fixes.quantizing import worth_quantizing
from workbench.formats import format_of
from workbench.formats.weight import row_tiles
from workbench.inputs.prompts import PromptSource, read_prompts
from workbench.inputs.tokenizer import Tokenizer
from workbench.inputs.tokens import Tokens, tokenize
from workbench.intent import read_intent
from workbench.intent.weights import Weights
from workbench.jobs.audit import Audit
from workbench.jobs.compare import compare_checkpoint
from workbench.jobs.compare_setup import naming
from workbench.jobs.gate import Gate
from workbench.jobs.loaded.activations import Activations, Recorder
from workbench.jobs.loaded.as_stored import as_stored
from workbench.jobs.loaded.inspecting import Inspecting, ModuleInspection
from workbench.jobs.loaded.layer_call import layer_function
from workbench.jobs.loaded.names import matching, other_names, require_text, unknown, weight_names
from workbench.jobs.loaded.tree import Branch, module_tree
from workbench.jobs.loaded.variants import Editor
from workbench.jobs.tasks import TaskRun
from workbench.measure.layer_cache import LayerCache
from workbench.measure.weights.pair import ModelPair
from workbench.options import MAX_TOKENS, SCORING, Options
from workbench.progress import Progress, silent
from workbench.result import JobResult, with_checks
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.emulation.runner import runnable
from workbench.runners.runtime import Runtime

_NOT_LOADABLE = (
    "The engine cannot load this variant, as the findings say. Its figures are of the weights as they are stored."
)
_DEQUANTIZED = "There is no reference, so what was kept in BF16 or requantized comes from the quantized weights."


@dataclass(eq=False)
class Family:
    """What a model shares with its variants."""

    options: Options
    reference: Checkpoint | None
    in_memory: list[InMemory]
    caches: dict[object, WeakSet[LayerCache]] = field(default_factory=dict)


@dataclass(eq=False)
class Loaded:
    checkpoint: Checkpoint
    family: Family
    original: Loaded | None = None  # the one that was loaded, if this is a variant of it
    changes: tuple[str, ...] = ()  # as the calls that made it
    replaced: Mapping[Key, Tensor] = field(default_factory=dict)
    is_reference: bool = False  # so it is run in BF16, by no engine
    other_names: Callable[[], Mapping[str, list[Key]]] = dict  # those of the model whose reference it is
    _caches: dict[object, LayerCache] = field(default_factory=dict)

    @staticmethod
    def open(model: Any, reference: Any, options: Options) -> Loaded:
        memories = {id(one): memory for one in (model, reference) if (memory := in_memory(one))}
        own, other = (
            None if one is None else open_checkpoint(memories.get(id(one), one)) for one in (model, reference)
        )
        if own is None:
            raise WorkbenchError("`load_model` takes a folder, a hub id or a transformers model, and not None.")
        return Loaded(own, Family(options, other, list(memories.values())))

    @property
    def options(self) -> Options:
        return self.family.options

    @cached_property
    def reference(self) -> Loaded | None:
        if self.original:
            return self.original.reference
        checkpoint = self.family.reference
        if checkpoint is None and read_intent(self.checkpoint).dialect == "none":
            checkpoint = self.checkpoint
        family = Family(self.options, None, self.family.in_memory)
        if checkpoint is None:
            return None
        return Loaded(checkpoint, family, is_reference=True, other_names=lambda: self.names)

    @cached_property
    def audit(self) -> Audit:
        return Audit.of(self.checkpoint, self.options, silent)

    @cached_property
    def measured(self) -> Audit:
        """The audit, but holding a variant as it is stored if its changes keep the engine from loading it."""
        return as_stored(self.audit, self.original.audit) if self.original else self.audit

    @cached_property
    def stored(self) -> Weights:
        return Weights.of(self.checkpoint)

    @cached_property
    def weights(self) -> Weights:
        return self.stored.dequantized() if self.is_reference else self.measured.table.loader().weights

    @cached_property
    def runtime(self) -> Runtime:
        """Tensors that users are handed equal those of hooks on transformers."""
        return replace(make_runtime(self.options.device, self.options.memory), fast_bf16=False)

    @cached_property
    def meta_model(self) -> MetaModel:
        with self.runtime.computing(), naming(self.checkpoint):
            return runnable(self.weights, self.runtime)

    @cached_property
    def recorder(self) -> Recorder:
        return Recorder(self.weights, self.meta_model, self.runtime)

    @cached_property
    def names(self) -> dict[str, list[Key]]:
        return weight_names(self.stored.catalog)

    @cached_property
    def every_name(self) -> dict[str, list[Key]]:
        """A name of the model's also works for its reference and its variants, whatever their layout."""
        others = self.original.every_name if self.original else self.other_names()
        fitting = {name: keys for name, keys in others.items() if all(key in self.stored.slots for key in keys)}
        return fitting | other_names(self.stored.catalog) | self.names

    @cached_property
    def tree(self) -> Branch:
        return module_tree(self.stored, self.original.stored if self.original else None)

    def keys(self, name: str) -> list[Key]:
        text = require_text(name)
        if keys := self.names.get(text) or self.every_name.get(text):
            return keys
        raise unknown(text, self.names, self.checkpoint.name)

    def weight(self, name: str, stored: bool) -> Tensor:
        keys, weights = self.keys(name), self.stored if stored or self.is_reference else self.weights
        if not all(map(weights.readable, keys)):
            raise WorkbenchError(f"`{name}` of {self.checkpoint.name} is in a format that is not supported.")
        shape = self._shape(keys)
        if 4 * math.prod(shape) > (budget := self._budget()):
            size = f"{4 * math.prod(shape) / 1e9:,.3g} GB in float32, and the memory budget is {budget / 1e9:,.3g} GB"
            raise WorkbenchError(f"`{name}` takes {size}. Ask for a part of it, or raise `memory`.")
        self.refresh()
        values = torch.empty(len(keys), *weights.slots[keys[0]].shape)
        for own, key in zip(values, keys, strict=True):
            for rows in row_tiles(tuple(own.shape)) if own.ndim == 2 and key.layer is None else [None]:
                own[slice(*rows) if rows else ...] = weights.read(key, rows).served().values()
        return values.view(shape)

    def tokens(self, prompts: PromptSource, most: int | None) -> Tokens:
        limit = Options(tokens=MAX_TOKENS if most is None else most).tokens
        tokenizer = Tokenizer.find(self.checkpoint, *filter(None, [self.family.reference]))
        given, window = read_prompts(prompts), self.checkpoint.size("max_position_embeddings")
        limit = limit if tokenizer or prompts is not None else min(limit, self.options.tokens)
        return tokenize(given, limit, tokenizer, self.meta_model.embedding_shape[0], window)

    def activations(
        self, prompts: PromptSource, patterns: Sequence[str], most: int | None, progress: Progress
    ) -> Activations:
        if not patterns:
            raise WorkbenchError('Say which modules, as in `activations(prompts, "model.layers.*.mlp")`.')
        tokens = self.tokens(prompts, most)
        self.refresh()
        with self.runtime.computing(), naming(self.checkpoint):
            return self.recorder.record(tokens, patterns, self._budget(), progress)

    def inspect(
        self, name: str, prompts: PromptSource, most: int | None, inputs: bool, progress: Progress
    ) -> ModuleInspection:
        text = require_text(name)
        names = self.names if text in self.names else self.every_name
        self.refresh()
        if self.family.in_memory:
            self._inspecting.forget()
        seen = self._inspecting.weight(text, names, progress)
        if not inputs:
            return seen
        return self._inspecting.with_input(seen, names.get(text, []), lambda: self.tokens(prompts, most), progress)

    @cached_property
    def _inspecting(self) -> Inspecting:
        reference = self.reference.checkpoint if self.reference else None
        pair = None if self.is_reference else ModelPair.of(self.measured.table.loader(), reference)
        return Inspecting(self.weights, pair, lambda: self.recorder)

    def layer(self, index: int) -> Callable[..., Tensor]:
        count = len(self.meta_model)
        if not isinstance(index, int) or not -count <= index < count:
            raise WorkbenchError(f"There is no layer {index!r}. Those of {self.checkpoint.name} are 0 to {count - 1}.")

        def loaded() -> Callable[..., Tensor]:
            self.refresh()
            with naming(self.checkpoint):
                return layer_function(self.weights, self.meta_model, self.runtime, index % count)

        first = loaded()

        @wraps(first)
        def run(*args: Any, **kwargs: Any) -> Tensor:
            self.refresh()
            return (loaded() if self.family.in_memory else first)(*args, **kwargs)

        return run

    def keep_bf16(self, patterns: Sequence[str]) -> Loaded:
        if not self.is_reference and any(one.at_load for one in self.audit.table.report.built.values()):
            raise WorkbenchError(
                f"The engine quantizes {self.checkpoint.name} while loading, so it has no quantized module to edit. "
                'Load it without that option, and start from `requantize("*", "tensor")`.'
            )
        keys = self._matching(patterns, lambda key, _: format_of(self.stored.slots[key].module).quantized, "quantized")
        return self._variant(self._editor.keep_bf16(keys), f"keep_bf16({', '.join(map(repr, patterns))})")

    def requantize(self, pattern: str, scheme: str) -> Loaded:
        def fits(key: Key, is_named: bool) -> bool:
            slot = self.stored.slots[key]
            usual = worth_quantizing(slot.module) or format_of(slot.module).quantized
            is_matrix = len(slot.shape) == 2 and slot.module.name in self.checkpoint.modules  # not the experts' biases
            is_rotation = slot.module.name.rpartition(".")[0] in self.checkpoint.modules  # it is inside a linear
            return is_matrix and slot.module.place.is_linear and not is_rotation and (usual or is_named)

        keys = self._matching([pattern], fits, "linear")
        return self._variant(self._editor.requantize(keys, scheme), f"requantize({pattern!r}, {scheme!r})")

    def replace(self, name: str, tensor: Tensor) -> Loaded:
        keys = self.keys(name)
        is_plain = isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.element_size() > 1
        if not is_plain or tuple(tensor.shape) != self._shape(keys):
            got = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
            raise WorkbenchError(f"`{name}` takes unquantized values of shape {list(self._shape(keys))}, not {got}.")
        copy = tensor.detach().to("cpu", torch.float32, copy=True).reshape(len(keys), *self.stored.slots[keys[0]].shape)
        values = dict(zip(keys, copy.contiguous(), strict=True))
        return self._variant(self._editor.replace(values, self.weights), f"replace({name!r}, ...)", values)

    def compare(self, options: Options, progress: Progress) -> JobResult:
        """A variant of a model with no reference is held against that model."""
        reference = self.family.reference or (self.original.checkpoint if self.original else None)
        gate = Gate(options, reference is not None)
        self.refresh()
        tasks = TaskRun.prepare(self.checkpoint, reference, options, progress)
        state = reference is None, *(memory.digest() for memory in self.family.in_memory)
        relatives = self.family.caches.setdefault(state, WeakSet())
        cache = self._caches[state] = LayerCache(list(relatives))
        relatives.add(cache)
        compared = compare_checkpoint(self.measured, reference, options, progress, cache)
        result = tasks.applied(gate.applied(compared.result), compared)
        notes = [f"What-if: `{'.'.join(self.changes)}`."] if self.changes else []
        if self.measured is not self.audit:
            result, notes = replace(result, modules=self.audit.result("audit").modules), [*notes, _NOT_LOADABLE]
        if self.original and not self.reference:
            result = self._with_inherited(result, self.original, options, progress)
            notes += [_DEQUANTIZED] if any(not one.startswith("replace") for one in self.changes) else []
        scoring = {name: getattr(options, name) for name in SCORING} | {"tasks": options.task_names or None}
        more = "".join(f", {name}={value!r}" for name, value in scoring.items() if value is not getattr(Options, name))
        line = ".".join(["model", *self.changes, f"compare(tokens={options.tokens}{more})"])
        return replace(result, notes=[*notes, *result.notes], reproduce=line)

    def _with_inherited(self, result: JobResult, original: Loaded, options: Options, progress: Progress) -> JobResult:
        """A variant has the wrong values of the model that it came from, and agrees with it on them."""
        plain = {name: getattr(Options, name) for name in ("max_kl", "baseline", *SCORING)}
        checks = original.compare(replace(options, **plain), progress).coverage.checks
        told = {(found.code, *found.modules) for found in result.findings}
        inherited = [
            found
            for check in checks
            for found in check.findings
            if check.name == VALUES and (found.code, *found.modules) not in told
            if not all(key in self.replaced for name in found.modules for key in original.stored.catalog.keys_of(name))
        ]
        check = ran(VALUES, "The values of the model that it came from, with no reference.", inherited)
        scope = result.coverage.scope.replace("the reference", "the model that it came from")
        return with_checks(result, check, scope=scope)

    def save(self, out: Path, progress: Progress) -> JobResult:
        """Gives the audit of what was written."""
        check_destination(out, self.checkpoint, self.family.reference)
        self.refresh()
        notes = write_checkpoint(self.checkpoint, out, {}, progress)
        result = Audit.of(open_checkpoint(out), self.options, progress).result("audit")
        return replace(result, out=str(out), notes=[*result.notes, *notes])

    def refresh(self) -> None:
        """A model in memory is read anew, and a folder that was written again is refused."""
        for checkpoint in filter(None, (self.checkpoint, self.family.reference)):
            checkpoint.require_unchanged()
        for memory in self.family.in_memory:
            memory.forget()

    def _budget(self) -> int:
        return make_runtime("cpu", self.options.memory).memory

    def _shape(self, keys: list[Key]) -> tuple[int, ...]:
        """Of several: gate above up, and with all the experts of a fused tensor, one after another."""
        shape, experts = self.stored.slots[keys[0]].shape, len({key.expert for key in keys})
        if len(keys) == 1:
            return shape
        matrix = (shape[0] * len(keys) // experts, *shape[1:])
        return (experts, *matrix) if experts > 1 else matrix

    def _matching(self, patterns: Sequence[str], fits: Callable[[Key, bool], bool], kind: str) -> list[Key]:
        """`fits` is also told whether the pattern ends in the module's own name."""
        keys: dict[Key, None] = {}
        for pattern in patterns or [""]:
            names = matching(self.every_name, pattern, self.checkpoint.name, inside=True)
            leaf = require_text(pattern).rpartition(".")[2].lstrip("*")
            own = [key for name in names for key in self.every_name[name] if fits(key, name.rpartition(".")[2] == leaf)]
            if not own:
                raise WorkbenchError(f"`{pattern}` matches no {kind} module of {self.checkpoint.name}.")
            keys |= dict.fromkeys(own)
        return list(keys)

    @property
    def _editor(self) -> Editor:
        first = self.original or self
        readers = [(type(table.engine), table.report.version) for table in first.audit.tables]
        return Editor(self.stored, self.reference.checkpoint if self.reference else None, self.replaced, readers)

    def _variant(self, checkpoint: Checkpoint, change: str, values: Mapping[Key, Tensor] | None = None) -> Loaded:
        first = self.original or self
        checkpoint = replace(checkpoint, name=f"a variant of {first.checkpoint.name}", in_memory=True)
        return Loaded(checkpoint, self.family, first, (*self.changes, change), {**self.replaced, **(values or {})})
