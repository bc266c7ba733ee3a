"""The selector for each dialect, and those of the dialects that are mostly 4-bit."""

import fnmatch
from functools import cached_property

from workbench.checkpoint.model import Checkpoint
from workbench.engines.vllm import quant_methods
from workbench.engines.vllm.families import Family
from workbench.engines.vllm.quant_methods import EXPERTS, HEAD, Method, PartsDiffer, Selector, Targets, unquantized
from workbench.formats import format_of
from workbench.intent import read_intent
from workbench.intent.quark import layer_scheme
from workbench.intent.record import Settings


class _ByDtype(Selector):
    """Unless it is told, vLLM reads the headers to see which modules are quantized."""

    refines_blocks = True

    @cached_property
    def _stored(self) -> dict[str, bool]:
        """By the engine's name, with an expert's number as `*`."""
        places = self.checkpoint.places.items()
        return {self.family.engine_name(place.pattern): not format_of(each[0]).plain for place, each in places}

    def _is_stored_quantized(self, prefix: str, layer: str) -> bool:
        if layer == EXPERTS:
            return any(quantized for name, quantized in self._stored.items() if name.startswith(f"{prefix}."))
        found = {self._stored[name] for name in (prefix, *self.family.parts_of(prefix)) if name in self._stored}
        if len(found) > 1:
            raise PartsDiffer(f"Some but not all shards of {prefix} are quantized; all must have one precision.")
        return True in found


class _Awq(_ByDtype):
    def _read_config(self) -> None:
        self.entries = self._read_list("modules_to_not_convert")

    def method(self, prefix: str, layer: str) -> Method:
        if layer == HEAD and not self.settings.values.get("lm_head"):
            return unquantized(layer, "`lm_head` is not set in the quantization config")
        if entry := self._covering(prefix, lambda name: next((one for one in self.entries if one in name), None)):
            return self._listed(layer, entry)
        if not self.entries and not self._is_stored_quantized(prefix, layer):
            return unquantized(layer, "it is stored unquantized")
        name = "AutoAWQMoEMethod" if layer == EXPERTS else "AutoAWQMarlinLinearMethod"
        return Method(self.intent.default, name, f"no entry of `{self.key}` is part of its name")


class _Gptq(_ByDtype):
    cuts_groups = True

    def _read_config(self) -> None:
        values = self.settings.values
        self.rules = list(self.settings.section("dynamic").values)
        patterns = [f"re:{rule.removeprefix('-:').removeprefix('+:')}" for rule in self.rules]
        self.by_pattern = dict(zip(patterns, self.rules, strict=True))
        self.patterns = Targets(patterns, self.settings, "dynamic")
        if values.get("desc_act") and values.get("group_size") != -1:
            self.refusal = "GPTQ group activation ordering (desc_act=True) is no longer supported."
        elif values.get("sym") is False:
            self.refusal = f"Unsupported quantization config: bits={values.get('bits')}, sym=False"
        self._require("bits", "group_size", "desc_act", "sym")

    def method(self, prefix: str, layer: str) -> Method:
        rule = self.by_pattern.get(self.patterns.first(prefix) or "")
        if layer == HEAD and not self.settings.values.get("lm_head"):
            return unquantized(layer, "`lm_head` is not set in the quantization config")
        if rule and rule.startswith("-:"):
            return unquantized(layer, f"`{rule}` in `dynamic` covers it")
        if rule or self.settings.values.get("modules_in_block_to_quantize"):
            return Method(None, "", "the rules do not follow GPTQ's settings for single modules")
        if not self._is_stored_quantized(prefix, layer):
            return unquantized(layer, "it is stored unquantized")
        name = "AutoGPTQMoEMethod" if layer == EXPERTS else "AutoGPTQLinearMethod"
        return Method(self.intent.default, name, "it is stored quantized")


class _Quark(Selector):
    def _read_config(self) -> None:
        self.entries = self._read_list("exclude")
        self.exclude = Targets(self.entries, self.settings, self.key)
        self.layers = self.settings.section("layer_quant_config")

    def method(self, prefix: str, layer: str) -> Method:
        if layer == HEAD:
            return unquantized(layer, "it never quantizes the head in this dialect")
        entry = self._covering(prefix, self.exclude.first)
        if layer == EXPERTS:
            entry = entry or next((entry for entry in self.entries if entry.startswith(f"{prefix}.")), None)
        if entry:
            return self._listed(layer, entry)
        names = self.family.listed_parts(prefix) or [prefix]
        schemes = {layer_scheme(self._settings_for(name)) for name in names}
        if len(schemes) > 1:
            raise PartsDiffer(f"Found a different quantization configuration for the parts of {prefix}.")
        scheme, name = schemes.pop(), "QuarkMoEMethod" if layer == EXPERTS else "QuarkLinearMethod"
        if scheme.granularity == "block" and not scheme.storage:  # the name of its scale differs by kind of layer
            return Method(None, "", "the rules do not follow Quark's block FP8")
        return Method(scheme, name, "no entry of `exclude` matches it", "weight_scale")

    def _settings_for(self, name: str) -> Settings:
        globs = (glob for glob in self.layers.values if (fnmatch.fnmatch(name, glob) if "*" in glob else name in glob))
        glob = next(globs, None)
        return self.layers.section(glob) if glob else self.settings.section("global_quant_config")


_SELECTORS: dict[str, type[Selector]] = {
    "fp8": quant_methods.Native,
    "fbgemm_fp8": quant_methods.Fbgemm,
    "modelopt": quant_methods.ModelOpt,
    "mxfp8": quant_methods.ModelOpt,
    "compressed-tensors": quant_methods.CompressedTensors,
    "awq": _Awq,
    "gptq": _Gptq,
    "quark": _Quark,
}


def selector_for(checkpoint: Checkpoint, family: Family) -> Selector:
    return _SELECTORS.get(read_intent(checkpoint).dialect, Selector)(checkpoint, family)
