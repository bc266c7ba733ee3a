"""Which quant method vLLM 0.35.0 gives a module. Each dialect reads the config and matches names in its own way."""

import fnmatch
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from workbench.checkpoint.model import Checkpoint
from workbench.engines.vllm.families import VERSION, Family
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.intent import read_intent
from workbench.intent.compressed_tensors import read_groups
from workbench.intent.matching import MAX_PATTERNS, compile_pattern
from workbench.intent.modelopt import algorithm_scheme
from workbench.intent.native import MXFP4_EXPERTS
from workbench.intent.record import Settings

# The kinds of layer, by vLLM's class names, which compressed-tensors targets are matched against.
LINEAR, EXPERTS, HEAD = "Linear", "RoutedExperts", "ParallelLMHead"
DEPRECATED = "vLLM {} loads `{}` only when started with `--allow-deprecated-quantization`."


class Method(NamedTuple):
    scheme: Scheme | None  # None where the rules cannot tell
    name: str  # vLLM's class
    reason: str
    scale_leaf: str = ""
    ignore_entry: str = ""
    quantizable: bool = False  # at load, where the checkpoint is not quantized
    refusal: str = ""  # why it cannot hold the weights that the config describes


class PartsDiffer(Exception):
    """The config treats a fused module's parts differently, which vLLM refuses."""


def unquantized(layer: str, reason: str) -> Method:
    names = {EXPERTS: "UnquantizedFusedMoEMethod", LINEAR: "UnquantizedLinearMethod"}
    return Method(PLAIN, names.get(layer, "UnquantizedEmbeddingMethod"), reason)


class Selector:
    """With no quantization config, or with one in a format that the rules only name."""

    key = ""  # the ignore list that vLLM reads
    refusal = ""  # why it refuses the config as a whole
    refines_blocks = False  # whether experts may be cut inside a block, and fused linears go unchecked
    cuts_groups = False  # whether a linear's inputs may be cut inside a group
    falls_back = False  # whether it reads another ignore list when that one is absent

    def __init__(self, checkpoint: Checkpoint, family: Family) -> None:
        self.checkpoint, self.family, self.intent = checkpoint, family, read_intent(checkpoint)
        self.settings = Settings(self.intent.settings, f"{checkpoint.name}/config.json")
        self._read_config()

    def _read_config(self) -> None:
        """Sets `key` and `refusal`, and whatever `method` needs."""

    @property
    def unread_lists(self) -> dict[str, str]:
        keys = (names.key for names in self.intent.ignore_lists)
        return {key: self.key if self.falls_back else "" for key in keys if self.key and key != self.key}

    @property
    def notes(self) -> tuple[str, ...]:
        if self.intent.dialect == "fbgemm_fp8":
            return (DEPRECATED.format(VERSION, self.intent.dialect),)
        values = self.settings.values
        if values and "quant_method" not in values and ("quant_algo" not in values or "producer" in values):
            return (
                f"The quantization config has no `quant_method`. The rules read it as `{self.intent.dialect}`, "
                f"but vLLM {VERSION} quantizes nothing until that is added.",
            )
        return ()

    def method(self, prefix: str, layer: str) -> Method:
        if self.intent.dialect == "none":
            return unquantized(layer, "there is no quantization config")._replace(quantizable=layer != HEAD)
        return Method(None, "", f"the rules do not follow `quant_method: {self.intent.dialect}`")

    def _read_list(self, key: str) -> list[str]:
        self.key = key
        return [self.family.renamed(entry) for entry in self.settings.names(key).entries]

    def _listed(self, layer: str, entry: str) -> Method:
        return unquantized(layer, f"`{entry}` in `{self.key}` covers it")._replace(ignore_entry=entry)

    def _require(self, *keys: str) -> None:
        if missing := [key for key in keys if key not in self.settings.values]:
            self.refusal = f"Cannot find any of {missing[:1]} in the model's quantization config."

    def _covering(self, prefix: str, find: Callable[[str], str | None]) -> str | None:
        """The entry that covers a module, by its own name or by those of all its parts."""
        if (entry := find(prefix)) is not None:
            return entry
        found = [find(part) for part in self.family.listed_parts(prefix)]
        if None in found and any(entry is not None for entry in found):
            raise PartsDiffer(f"Some but not all shards of {prefix} are in `{self.key}`; all must have one precision.")
        return found[0] if found else None


class ByFullName(Selector):
    """vLLM's `is_layer_skipped`."""

    def _read_names(self, entries: Iterable[str]) -> None:
        self.names = dict.fromkeys(entries)
        self.expert_entries = "\n".join(entry for entry in self.names if "experts" in entry)

    def _skipped(self, prefix: str) -> str | None:
        if "experts" in prefix and not self.family.listed_parts(prefix):
            # Any entry that contains the name will do, so one expert's projection skips the whole layer's.
            start = self.expert_entries.find(prefix)
            return self.expert_entries[start:].partition("\n")[0] if start >= 0 else None
        return self._covering(prefix, lambda name: name if name in self.names else None)

    @property
    def _unlisted(self) -> str:
        if not self.names:
            return "it finds no ignore list"
        return f"it reads `{self.key}`, and no entry there is its full name"


class Native(ByFullName):
    refines_blocks = falls_back = True

    def _read_config(self) -> None:
        self._read_names(self._read_list("ignored_layers") or self._read_list("modules_to_not_convert"))
        if not self.names:
            self.key = ""
        activations = self.settings.values.get("activation_scheme")
        if activations not in ("static", "dynamic"):
            self.refusal = f"Unsupported activation scheme {activations}"
        elif activations == "static" and self.intent.default.granularity != "tensor":
            self.refusal = "The block-wise quantization only supports dynamic activation scheme."
        self._require("activation_scheme")

    def method(self, prefix: str, layer: str) -> Method:
        if layer == HEAD:
            return unquantized(layer, "it never quantizes the head in this dialect")
        if (entry := self._skipped(prefix)) is not None:
            return self._listed(layer, entry)
        values = self.settings.values
        if layer == EXPERTS and values.get("store_dtype", values.get("expert_dtype")) == "mxfp4":
            return Method(MXFP4_EXPERTS, "Mxfp4MoEMethod", "the config says that the experts are MXFP4")
        name = "Fp8MoEMethod" if layer == EXPERTS else "Fp8LinearMethod"
        return Method(self.intent.default, name, self._unlisted, self.intent.scale_leaf)


class Fbgemm(ByFullName):
    def _read_config(self) -> None:
        self.key = "modules_to_not_convert"
        self._read_names(self.settings.names(self.key).entries)  # the one list that is never renamed
        self._require("modules_to_not_convert", "activation_scale_ub")

    def method(self, prefix: str, layer: str) -> Method:
        if layer != LINEAR:
            return unquantized(layer, "it quantizes only dense linear layers in this dialect")
        if (entry := self._skipped(prefix)) is not None:
            return self._listed(layer, entry)
        return Method(self.intent.default, "FBGEMMFp8LinearMethod", self._unlisted, "weight_scale")


class ModelOpt(ByFullName):
    """Also `mxfp8`, which vLLM reads with the same class."""

    def _read_config(self) -> None:
        family, settings = self.family, self.settings
        native = self.intent.dialect == "mxfp8"
        self.algorithm = "MXFP8" if native else settings.get("quant_algo", str, "").upper()
        entries = self._read_list(
            "ignored_layers" if native else "ignore" if "ignore" in settings.values else "exclude_modules"
        )
        if family.prefixes:  # renaming also turns `name*` into `name` and `name.*`
            stems = [entry[:-1] for entry in entries if entry.endswith("*") and not entry.endswith(".*")]
            entries = [entry for entry in entries if entry[:-1] not in stems or not entry.endswith("*")]
            entries += [family.renamed(stem + ending) for stem in stems for ending in ("", ".*")]
        self._read_names(entries)
        globs = [entry for entry in self.names if not {"*", "?", "["}.isdisjoint(entry)]
        self.globs = _compiled(((entry, fnmatch.translate(entry)) for entry in globs), settings, self.key)
        layers = settings.section("quantized_layers")
        self.layers = {
            family.renamed(name): layers.section(name).get("quant_algo", str, "").upper() for name in layers.values
        }

    def method(self, prefix: str, layer: str) -> Method:
        entry = self._skipped(prefix)
        if entry is None:
            entry = next((entry for entry in self.names if entry in prefix), None)
        if entry is None:
            entry = next((entry for entry, matches in self.globs if matches(prefix)), None)
        if entry is not None:
            return self._listed(layer, entry)
        mixed = self.algorithm == "MIXED_PRECISION"
        algorithm = self._listed_algorithm(prefix, layer) if mixed else self.algorithm
        if not algorithm:
            return unquantized(layer, "it is not in `quantized_layers`")
        scheme = algorithm_scheme(algorithm)
        reason = "it is in `quantized_layers`" if mixed else f"no entry of `{self.key}` covers it"
        if layer == EXPERTS and mixed and algorithm in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):
            return Method(scheme, "Fp8MoEMethod", reason, "weight_scale_inv")
        name = "ModelOptMoEMethod" if layer == EXPERTS else "ModelOptLinearMethod"
        method = Method(scheme, name, reason, "weight_scale" if scheme.format.quantized else "")
        per_tensor = layer == EXPERTS and scheme.format.quantized and not (mixed or scheme.storage)
        if per_tensor and algorithm not in ("FP8", "MXFP8"):
            return method._replace(refusal=f"It builds experts with per-tensor scales, which {algorithm}'s do not fit.")
        return method

    def _listed_algorithm(self, prefix: str, layer: str) -> str:
        if found := self.layers.get(prefix) or (layer == HEAD and self.layers.get("lm_head")):
            return found
        parts = self.family.parts_of(prefix)
        algorithms = {self.layers[part] for part in parts if part in self.layers}
        if len(algorithms) > 1:
            raise PartsDiffer(f"Mixed quant_algo within fused layer {prefix}. All shards must use the same.")
        if algorithms or layer != EXPERTS:
            return next(iter(algorithms), "")
        parents = (f"{prefix}.", prefix.removesuffix("experts"))
        return next((self.layers[name] for parent in parents for name in self.layers if name.startswith(parent)), "")


class Targets:
    """Names and `re:` patterns, of which the first listed wins."""

    def __init__(self, entries: Sequence[str], settings: Settings, key: str) -> None:
        self.position = {entry: at for at, entry in reversed(list(enumerate(entries)))}
        self.patterns = _compiled(((entry, entry[3:]) for entry in entries if entry.startswith("re:")), settings, key)

    def first(self, name: str) -> str | None:
        found = [entry for entry, matches in self.patterns if matches(name)]
        found += [name] if name in self.position else []
        return min(found, key=self.position.__getitem__, default=None)


class CompressedTensors(Selector):
    def _read_config(self) -> None:
        settings = self.settings
        self.key = "ignore"
        self.ignore = Targets([self._renamed(entry) for entry in settings.names("ignore").entries], settings, "ignore")
        groups = read_groups(settings)
        self.schemes = {self._renamed(target): scheme for _, targets, scheme in groups for target in targets.entries}
        if LINEAR in self.schemes:
            self.schemes.setdefault(EXPERTS, self.schemes[LINEAR])
        self.targets = Targets(list(self.schemes), settings, "targets")

    def method(self, prefix: str, layer: str) -> Method:
        if layer != EXPERTS:
            return self._method(prefix, layer)
        methods = [self._method(f"{prefix}.0.{name}", layer) for name in self.family.expert_names]
        if len({method.scheme for method in methods}) > 1:
            raise PartsDiffer(f"All MoE projections of {prefix} need to have the same quantization scheme.")
        return methods[0]

    def _method(self, name: str, layer: str) -> Method:
        if (entry := self._covering(name, self.ignore.first)) is not None:
            return self._listed(layer, entry)
        parts = [self.targets.first(part) for part in self.family.listed_parts(name)]
        target = (
            self.targets.first(name)
            or (parts[0] if parts and all(parts) else None)
            or next((target for target in self.schemes if target.lower() in layer.lower()), None)
        )
        if not target or self.schemes[target].format.plain:
            return unquantized(layer, "no group in `config_groups` targets it")
        scheme = self.schemes[target]
        method = "CompressedTensorsMoEMethod" if layer == EXPERTS else "CompressedTensorsLinearMethod"
        reason = f"no entry of `ignore` matches `{name}`" if layer == EXPERTS else "no entry of `ignore` matches it"
        return Method(scheme, method, reason, "weight_scale" if scheme.format.quantized else "")

    def _renamed(self, entry: str) -> str:
        if not entry.startswith("re:"):
            return self.family.renamed(entry)
        anchor = "re:^" if entry.startswith("re:^") else "re:"
        body = entry.removeprefix(anchor)
        for old, new in self.family.prefixes.items():
            for dot in (".", r"\."):
                if body.startswith(pattern := old.replace(".", dot)):
                    body = new.replace(".", dot) + body.removeprefix(pattern)
        return anchor + body


def _compiled(
    expressions: Iterable[tuple[str, str]], settings: Settings, key: str
) -> list[tuple[str, Callable[[str], bool]]]:
    listed = list(expressions)
    if len(listed) > MAX_PATTERNS:
        raise settings.error(key, f"is past the limit of {MAX_PATTERNS} patterns")
    return [(entry, compile_pattern(entry, expression, f"{settings.origin}, `{key}`")) for entry, expression in listed]
