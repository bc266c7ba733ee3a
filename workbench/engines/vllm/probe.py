"""Asks the real vLLM, in whichever Python has it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import Json
from workbench.checkpoint.tensors import DTYPES
from workbench.engines.deployment import Gpu
from workbench.engines.load_report import LoadReport
from workbench.engines.process import EngineProcess, process_for
from workbench.engines.vllm import WORKER
from workbench.engines.vllm.observed import read_answer, refusal_of
from workbench.engines.vllm.rules import predict
from workbench.progress import Progress

REMEMBERED = 4  # a fix is tried, chosen and checked, and asking about a large model takes most of a minute


def probe_process(python: Path, gpu: Gpu) -> EngineProcess:
    """One for each card, since vLLM asks about the card while it is imported."""
    return process_for(WORKER, python, "probe", json.dumps(gpu._asdict()))


class Probe:
    def __init__(self, python: Path, gpu: Gpu) -> None:
        self.process = probe_process(python, gpu)
        self._answers: dict[tuple[bytes, ...], Json] = {}

    def load(self, checkpoint: Checkpoint, tp: int, progress: Progress) -> LoadReport:
        """Raises ProbeError if the probe fails. What vLLM refuses is part of the report."""
        predicted = predict(checkpoint, tp)  # first, since it rejects a runaway pattern at once
        names = sorted(checkpoint.tensors)
        dtypes = {name: torch_name for name, (_, torch_name) in DTYPES.items()}
        documents = {
            "question.json": {"tp": tp, "dtypes": dtypes, "has_code": "auto_map" in checkpoint.config},
            "model/config.json": _without_code(checkpoint.config),
            "model/hf_quant_config.json": checkpoint.side_config,
        }
        files = {name: json.dumps(content).encode() for name, content in documents.items() if content is not None}
        files["model/model.safetensors"] = _header(checkpoint, names)
        answer = self._ask(files, progress)
        if not answer["refusal"] or tp == 1:
            return read_answer(checkpoint, names, tp, answer, predicted)
        whole = self.load(checkpoint, 1, progress)  # so that a size it refuses hides no other fault
        return replace(whole, refusals=tuple(dict.fromkeys((refusal_of(answer), *whole.refusals))))

    def _ask(self, files: dict[str, bytes], progress: Progress) -> Json:
        question = tuple(files.values())
        answer = self._answers.get(question) or self.process.ask(files, progress)
        others = [pair for pair in self._answers.items() if pair[0] != question]
        self._answers = dict([*others, (question, answer)][-REMEMBERED:])
        return answer


def _header(checkpoint: Checkpoint, names: list[str]) -> bytes:
    """A safetensors file with no data. vLLM reads it too, for instance to see whether there is a head."""
    tensors = zip(names, map(checkpoint.tensors.__getitem__, names), strict=True)
    entries = {name: {"dtype": t.dtype, "shape": t.shape, "data_offsets": (0, 0)} for name, t in tensors}
    text = json.dumps(entries, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text


def _without_code(config: Any) -> Any:
    """With no `auto_map`, nothing in a config can point at code."""
    if not isinstance(config, dict):
        return config
    return {key: _without_code(value) for key, value in config.items() if key != "auto_map"}
