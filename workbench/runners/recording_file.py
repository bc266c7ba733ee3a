"""A recording as a safetensors file. `docs/releases.md` describes the format."""

import hashlib
import json
import math
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from workbench.checkpoint.folder import CONFIG
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import parse_config
from workbench.checkpoint.sources import RECORDING_FORMAT, is_marked_as_recording
from workbench.errors import WorkbenchError
from workbench.inputs.tokenizer import Tokenizer
from workbench.inputs.tokens import Tokens
from workbench.runners.recording import RECORDED_SCHEMES, Recording

VERSION = "2"
_FILE = "file/"  # leads the name of a tensor that holds one of the reference's files, compressed
_LARGEST_FILE = 1 << 28
_SLACK = 0.01  # in a log-probability, for float32 sums


def recording_bytes(recording: Recording) -> bytes:
    tokens, reference = recording.tokens, recording.reference
    assert reference is not None
    files = {CONFIG: json.dumps(reference.config).encode(), **reference.files}
    tensors = {
        "tokens": torch.tensor([id for ids in tokens.sequences for id in ids], dtype=torch.int32),
        "lengths": torch.tensor(list(map(len, tokens.sequences)), dtype=torch.int32),
        "prompts": torch.tensor(tokens.prompts, dtype=torch.int32),
        "ids": recording.ids.int(),
        **{name: getattr(recording, name).contiguous() for name in ("logprobs", "threshold", "loss")},
        **{
            _FILE + name: torch.frombuffer(bytearray(zlib.compress(raw)), dtype=torch.uint8)
            for name, raw in files.items()
            if raw is not None
        },
    }
    facts = {"format": RECORDING_FORMAT, "version": VERSION, "digest": recording.digest}
    facts |= {name: json.dumps(getattr(recording, name)) for name in ("vocabulary", "scheme_kl", "is_quantized")}
    return save(tensors, facts | {"checksum": _checksum(facts, tensors)})


def _checksum(facts: dict[str, str], tensors: dict[str, Tensor]) -> str:
    checksum = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for name in sorted(tensors):
        checksum.update(name.encode() + tensors[name].numpy().tobytes())
    return checksum.hexdigest()


def is_recording(path: Path) -> bool:
    """Also a damaged one, unless it lies in a checkpoint's folder."""
    return path.is_file() and (is_marked_as_recording(path) or not path.with_name(CONFIG).exists())


def read_recording(path: Path, tokenizer: Tokenizer | None) -> Recording:
    try:
        with safe_open(path, "pt") as file:
            facts, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if facts.get("format") != RECORDING_FORMAT:
            raise ValueError("it is another kind of safetensors file")
        if facts["version"] == "1":
            fp8_kl = float(facts["fp8_kl"])
            scheme_kl, is_quantized, reference = {"block": fp8_kl}, math.isnan(fp8_kl), None
        elif facts["version"] != VERSION:
            raise WorkbenchError(f"{path} is a recording of an unknown version. A newer fp8-workbench may read it.")
        elif facts.pop("checksum") != _checksum(facts, tensors):
            raise ValueError("it is damaged, since its checksum does not match")
        else:
            scheme_kl = {name: kl for name, kl in json.loads(facts["scheme_kl"]).items() if name in RECORDED_SCHEMES}
            is_quantized, reference = json.loads(facts["is_quantized"]), _reference(path, tensors)
        recording = Recording(
            name=str(path),
            tokens=Tokens(
                [ids.tolist() for ids in tensors["tokens"].split(tensors["lengths"].tolist())],
                tokenizer,
                ("The recording sets the tokens, so --tokens has no effect.",),
                tuple(tensors["prompts"].tolist()),
            ),
            ids=tensors["ids"].long(),
            **{name: tensors[name] for name in ("logprobs", "threshold", "loss")},
            vocabulary=int(facts["vocabulary"]),
            digest=facts["digest"],
            scheme_kl=scheme_kl,
            is_quantized=is_quantized,
            reference=reference,
        )
        if not _is_consistent(recording):
            raise ValueError("it is damaged, since its tensors do not fit one another")
        return recording
    except (SafetensorError, OSError, KeyError, ValueError, RuntimeError, TypeError, zlib.error) as error:
        raise WorkbenchError(f"{path} is neither a checkpoint nor a sound file from `record`: {error}.") from None


def _reference(path: Path, tensors: dict[str, Tensor]) -> Checkpoint:
    files = {
        name.removeprefix(_FILE): zlib.decompressobj().decompress(tensor.numpy().tobytes(), _LARGEST_FILE)
        for name, tensor in tensors.items()
        if name.startswith(_FILE)
    }
    return Checkpoint(str(path), parse_config(files.pop(CONFIG), f"{path}: {CONFIG}"), {}, files=files)


def _is_consistent(recording: Recording) -> bool:
    """Version 1 has no checksum, but its tensors say many things twice."""
    tokens, ids, logprobs, loss = recording.tokens, recording.ids, recording.logprobs, recording.loss
    targets = torch.tensor(tokens.targets)
    every = torch.cat([ids.flatten(), torch.tensor([id for sequence in tokens.sequences for id in sequence])])
    if not (
        ids.shape == logprobs.shape
        and len(ids) == len(recording.threshold) == tokens.count
        and (len(loss), len(tokens.prompts)) == (int((targets >= 0).sum()), len(tokens.sequences))
        and 0 <= every.min() <= every.max() < recording.vocabulary
    ):
        return False
    hits = (ids == targets[:, None])[targets >= 0]
    kept, threshold = (logprobs[targets >= 0] * hits).sum(1), recording.threshold[targets >= 0]
    return bool(
        logprobs.isfinite().all()
        and (logprobs.logsumexp(1) < _SLACK).all()
        and (recording.threshold < 0).all()
        and (ids.sort(1).values.diff(dim=1) > 0).all()
        and torch.where(hits.any(1), (kept + loss).abs() < _SLACK, -loss < threshold + _SLACK).all()
    )
