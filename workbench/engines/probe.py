"""Asks the real engine, in whichever Python has it."""

import json
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import Json
from workbench.checkpoint.tensors import DTYPES
from workbench.engines.answers import Answers
from workbench.engines.deployment import Deployment
from workbench.engines.gpus import H100, Gpu
from workbench.engines.installs import Package
from workbench.engines.load_report import LoadReport
from workbench.engines.process import EngineProcess, process_for
from workbench.intent import read_intent
from workbench.progress import Progress

_UNLOADED: Json = {"writes": {}, "refusals": []}


def probe_process(package: Package, python: Path, gpu: Gpu) -> EngineProcess:
    """One for each capability, since engines ask about the card while they are imported. Wheels know no AMD card."""
    return process_for(package, python, "probe", json.dumps((H100 if gpu.amd else gpu).capability))


class Probe(ABC):
    def __init__(self, package: Package, python: Path, deployment: Deployment) -> None:
        self.process, self._deployment = probe_process(package, python, deployment.gpu), deployment
        self._answers = Answers(self.process)

    def _arguments(self, deployment: Deployment) -> Any:
        """As the worker takes them, if it takes any."""
        return None

    @abstractmethod
    def _read(self, checkpoint: Checkpoint, deployment: Deployment, answer: Json) -> LoadReport:
        """The answer knows a tensor by its position among the sorted names."""

    def load(self, checkpoint: Checkpoint, progress: Progress, first_layers: int = 0) -> LoadReport:
        """Raises ProbeError if the probe fails. What the engine refuses is part of the report."""
        given = self._deployment
        posed = replace(given, flags=(), variables=()) if given.gpu.amd else given
        plain = Deployment(given.engine, given.version, given.gpu)
        at_load = bool(given.quantization) and read_intent(checkpoint).dialect == "none"
        answer = self._answer(checkpoint, posed, progress, first_layers, load=not at_load)
        if first_layers or not (answer["refusal"] or at_load or given.expert_parallel):
            return self._read(checkpoint, posed, _UNLOADED | answer)
        # A plain start shows every tensor's way, which one rank's experts or a refused flag would hide.
        whole = self._answer(checkpoint, plain, progress)
        report = self._read(checkpoint, plain, whole)
        if whole["refusal"]:
            return report
        answer = _UNLOADED | {"writes": whole.get("writes")} | answer
        deployed = self._read(checkpoint, posed, answer)
        if at_load:  # it loaded nothing, so the way of the cache's scales is not known
            deployed = replace(deployed, dropped_cache_scales=frozenset())
        return _as_deployed(report, deployed, answer)

    def _answer(
        self, checkpoint: Checkpoint, deployment: Deployment, progress: Progress, layers: int = 0, load: bool = True
    ) -> Json:
        question = {
            "arguments": self._arguments(replace(deployment, pp=1)),  # a pipeline's stages hold whole layers
            "variables": dict(deployment.variables),
            "layers": layers,
            "load": load,
            "dtypes": {name: torch_name for name, (_, torch_name) in DTYPES.items()},
            "has_code": "auto_map" in checkpoint.config,
            "ignore_keys": [names.key for names in read_intent(checkpoint).ignore_lists],
        }
        documents = {
            "question.json": question,
            "model/config.json": _without_code(checkpoint.config),
            "model/hf_quant_config.json": checkpoint.side_config,
        }
        files = {name: json.dumps(content).encode() for name, content in documents.items() if content is not None}
        return self._answers.to(files | {"model/model.safetensors": _header(checkpoint)}, progress)


def _as_deployed(whole: LoadReport, deployed: LoadReport, answer: Json) -> LoadReport:
    """Where tensors go comes from `whole`, and all that depends on the deployment from `deployed`."""
    own = [refusal for refusal in whole.refusals if not refusal.of_deployment]
    known = {refusal.message for refusal in own}
    new = [refusal._replace(of_deployment=True) for refusal in deployed.refusals if refusal.message not in known]
    report = replace(whole, refusals=(*new, *own))
    if answer["refusal"]:
        return report
    built = {
        name: module._replace(kernel=other.kernel, at_load=other.at_load, method=other.method or module.method)
        for name, module in whole.built.items()
        for other in [deployed.built[name]]
    }
    taken = {name: getattr(deployed, name) for name in ("misalignments", "failed", "kv_cache", "dropped_cache_scales")}
    return replace(report, built=built, **taken)


def _header(checkpoint: Checkpoint) -> bytes:
    """A safetensors file with no data. An engine may read it too, for instance to see whether there is a head."""
    tensors = sorted(checkpoint.tensors.items())
    entries = {name: {"dtype": t.dtype, "shape": t.shape, "data_offsets": (0, 0)} for name, t in tensors}
    text = json.dumps(entries, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text


def _without_code(config: Any) -> Any:
    """With no `auto_map`, nothing in a config can point at code."""
    if not isinstance(config, dict):
        return config
    return {key: _without_code(value) for key, value in config.items() if key != "auto_map"}
