"""The questions for vLLM's worker, and what only vLLM's answers hold."""

from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import Json
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import OBSERVED, Advice, LoadReport, unknown_report
from workbench.engines.observed import Observation, refused_whole
from workbench.engines.probe import Probe
from workbench.engines.process import CannotDrive, ProbeError
from workbench.engines.vllm import PACKAGE, options
from workbench.engines.vllm.families import VERSION, Family, family_of
from workbench.engines.vllm.launch import arguments_of
from workbench.engines.vllm.quant_methods import DEPRECATED
from workbench.engines.vllm.rules import predict
from workbench.engines.vllm.selectors import selector_for
from workbench.intent import read_intent
from workbench.intent.kv_cache import cache_dtype
from workbench.progress import Progress

_UNKNOWN_MODEL_TYPE = Advice("This release does not know the config's `model_type`. Try a newer vLLM.")
_MISTRAL_FORMAT = (
    "it finds no class for the text model in config.json, and serves this model only from the files in Mistral's own "
    "format (params.json and consolidated.safetensors), which are not read here"
)


class VllmProbe(Probe):
    def load(self, checkpoint: Checkpoint, progress: Progress, first_layers: int = 0) -> LoadReport:
        selector_for(checkpoint, Family())  # rejects a runaway pattern at once
        try:
            report = super().load(checkpoint, progress, first_layers)
        except ProbeError as error:
            another_release = isinstance(error, CannotDrive) and error.version.partition("+")[0] != VERSION
            if self._deployment.version != "auto" or another_release:
                raise
            why = f"the built-in rules answered instead, since {error.clause}"
            return replace(predict(checkpoint, self._deployment), failed=(("what the installed vLLM builds", why),))
        if not self._deployment.gpu.amd:
            return report
        predicted = predict(checkpoint, self._deployment)
        refusals = [refusal for refusal in report.refusals if not (refusal.of_deployment and refusal.tensors)]
        refusals += [refusal for refusal in predicted.refusals if refusal.of_deployment and refusal.tensors]
        built = {name: module._replace(kernel=predicted.built[name].kernel) for name, module in report.built.items()}
        return replace(report, built=built, refusals=tuple(refusals))

    def _arguments(self, deployment: Deployment) -> list[str]:
        return arguments_of(deployment)

    def _read(self, checkpoint: Checkpoint, deployment: Deployment, answer: Json) -> LoadReport:
        predicted, version = predict(checkpoint, deployment), answer["version"]
        if answer["lacks_text_class"] and checkpoint.model_type == "mistral3":
            return unknown_report(checkpoint, version, OBSERVED, _MISTRAL_FORMAT)
        if answer["refusal"]:
            advice = _UNKNOWN_MODEL_TYPE if answer["unknown_model_type"] else None
            return refused_whole(answer, predicted, PACKAGE.title, advice)
        seen = Observation(checkpoint, answer, predicted, (family_of(checkpoint) or Family()).fuses)
        report = seen.report(deployment, options.scheme_at_load(read_intent(checkpoint), deployment))
        return replace(
            report,
            refusals=(*report.refusals, *(refusal for refusal in predicted.refusals if refusal.when_run)),
            mtp_modules=predicted.mtp_modules if version.partition("+")[0] == VERSION else {},
            notes=tuple(_notes(answer)),
            kv_cache=cache_dtype(answer["kv_cache_dtype"]),
            floors_tiny_scales=Version(version) >= Version(VERSION),
        )


def _notes(answer: Json) -> Iterator[str]:
    if answer["deprecated"]:
        yield DEPRECATED.format(answer["version"], answer["quantization"])
    if any(layer["refusal"] and not layer["method"] for layer in answer["layers"].values()):
        yield "vLLM refused to build some modules, so what it would make of them is predicted by the rules."
