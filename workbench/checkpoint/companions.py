"""The files beside a model's shards. An export keeps all but secrets and stale weights, and names what it leaves."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from workbench.checkpoint.folder import CONSOLIDATED_INDEX, INDEX
from workbench.checkpoint.model import Checkpoint

SECRET = "they may hold secrets"
HIDDEN = "they are hidden files or caches"
STALE = "they hold the model's old weights, or a trainer's state"
LOOP = "they lead back to the checkpoint or its export"
UNREADABLE = "they are broken links, special files or folders that cannot be read"

_HEAD_BYTES = 1 << 20  # of a file, searched for secrets and for tensor names
_SECRET_NAME = re.compile(
    r"\.env.*|\.netrc|.*\.(env|pem|key|p12|pfx|ppk)|id_(rsa|dsa|ecdsa|ed25519)\w*|secrets?|wandb|stored_tokens"
    r"|(((hf|hub|huggingface|access|auth|api|github)[._-]?)?token|(.*[._-])?(secrets?|credentials?|api[_-]?keys?)"
    r"|service[_-]account.*)(\.(txt|json|ya?ml|toml|ini))?",
    re.IGNORECASE,
)
# A real key has both cases or digits, and a README's `hf_xxx…` does not.
_SECRET_TEXT = re.compile(
    rb"\bhf_(?=\w*[a-z])(?=\w*[A-Z])[A-Za-z0-9]{34}\b|\bgh[pousr]_[A-Za-z0-9]{36}\b|\bAKIA[A-Z0-9]{16}\b"
    rb"|\b(sk-|github_pat_)[\w-]{0,80}?(?=[A-Za-z]{0,19}\d)[A-Za-z0-9]{20}|-----BEGIN [A-Z ]*PRIVATE KEY-----\s"
)
# A key's name and its value, which may follow a continued line, a list's dash or the `:-` of a shell's default.
_SECRET_SETTING = re.compile(
    rb"""(?i)(?:--(?:api[_-]key|hf[_-]token) |(?:(?:api|access|secret)[_-]?keys?|secret|password"""
    rb"""|(?:hf|hub|access|auth)[_-]token)["']? *[:=]-?)(?:[ \t\[]|[\\\[]\r?\n|\r?\n *- ){0,80}(["']?)"""
    rb"""(?!(?:empty|none|null|true|false|dummy|[a-z_]*_(?:key|token))\b|(?:sk-|hf_)?(?:your|xxx|not?[_-]))\w[\w/+-]{3}"""
)
_CODE = (".py", ".ipynb", ".js", ".md")  # in these, a value with no quotes is a variable's name
# Vocabularies, code and examples name keys without holding any.
_WORDY = re.compile(
    r"(?i).*(tokenizer|_tokens|tekken|vocab|merges|chat_template).*\.(json|txt|jinja)|.*\.(tiktoken|model(\.v\d+)?)"
    r"|readme.*|(.*(modeling|configuration|tokeniz|processing).*|model)\.py"
)

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|ot|onnx(.data)?)(\.index\.json)?")
_SAVED_WEIGHTS = re.compile(
    r"((pytorch|tf|flax|rust|openvino|ggml)[_-]model|consolidated|optimizer|scheduler|rng_state|training_args)"
    r"([._-].*)?|.*\.gguf"
)
_ROOT_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\..*|model\.safetensors-.*")
_OTHER_FORMATS = ("original", "metal", "onnx", "openvino", "coreml")  # folders, by the hub's custom
_TRAINER_FOLDER = re.compile(r"checkpoint-\d+|global_step_?\d+")
_LAYER_TENSOR = re.compile(rb"[A-Za-z_][\w.]{0,200}\.\d+\.[\w.]{1,200}?\.weight")


def find_companions(
    checkpoint: Checkpoint, written: Collection[str], export: Path
) -> tuple[dict[str, Path], list[str]]:
    """The files to copy from the checkpoint's folder, and notes on the others. The export makes `written` itself."""
    if (source := checkpoint.folder) is None:
        return {}, []
    own = {*written, *checkpoint.shards, CONSOLIDATED_INDEX}
    left: dict[str, set[str]] = defaultdict(set)
    for name, download in checkpoint.hub_files.items():
        if name in own:
            continue
        if found := _left_by_name(name, checkpoint.hub_files):
            left[found[1]].add(found[0])
        else:
            download()

    kept, notes, top = {}, [], {path.name for path in source.iterdir()}
    for name, why in _walk(source, "", {source.resolve(), export}, top):
        if name in own:
            continue
        why = why or _left_by_content(source / name, name, checkpoint)
        needed = name.endswith("config.json") or _WORDY.fullmatch(PurePosixPath(name).name)
        if why == SECRET and needed and not _left_by_name(name, top):
            notes.append(f"`{name}` seems to hold a secret. The model needs it, so it was copied: remove the secret.")
        elif why:
            left[why].add(name)
            continue
        kept[name] = source / name
    for why, names in sorted(left.items()):
        notes.append(f"Left out of the export, since {why}: {', '.join(f'`{name}`' for name in sorted(names))}.")
    return kept, notes


def _walk(folder: Path, prefix: str, around: set[Path], top: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each file to consider, and each file or folder that is left, with the reason. Links are followed."""
    for path in sorted(folder.iterdir()):
        name = prefix + path.name
        if found := _left_by_name(name, top):
            yield found
        elif os.path.isfile(path):  # noqa: PTH113 (never raises)
            yield name, ""
        elif not (os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)):  # noqa: PTH112
            yield name, UNREADABLE
        elif any(place.is_relative_to(path.resolve()) for place in around):
            yield name, LOOP
        else:
            yield from _walk(path, f"{name}/", {*around, path.resolve()}, top)


def _left_by_name(name: str, top: Collection[str]) -> tuple[str, str] | None:
    """The file, or the folder around it, and the reason. `top` names the files in the checkpoint's own folder."""
    parts = name.split("/")
    for depth, part in enumerate(parts, 1):
        place = "/".join(parts[:depth])
        if _SECRET_NAME.fullmatch(part):
            return place, SECRET
        if (part.startswith(".") and part != ".gitattributes") or part == "__pycache__":
            return place, HIDDEN
        if _TRAINER_FOLDER.fullmatch(part):
            return place, STALE
    stale = name.startswith("adapter_") and INDEX not in top  # with no index, an engine takes it for a shard
    if _WEIGHTS.fullmatch(name):
        stale |= bool(_SAVED_WEIGHTS.fullmatch(parts[0]) or _ROOT_WEIGHTS.fullmatch(parts[0]))
        stale |= parts[0] in _OTHER_FORMATS
    return (name, STALE) if stale else None


def _left_by_content(path: Path, name: str, checkpoint: Checkpoint) -> str:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not _WEIGHTS.fullmatch(name):
        quotes = [] if _WORDY.fullmatch(path.name) else _SECRET_SETTING.findall(head)
        secret = _SECRET_TEXT.search(head) or (any(quotes) if name.endswith(_CODE) else quotes)
        return SECRET if secret or _SECRET_NAME.fullmatch(path.resolve().name) else ""
    if any(any(folder.glob("*config.*")) for folder in path.parents[: name.count("/")]):
        return ""  # a model of its own, such as a speech tokenizer or a draft
    # Safetensors and pickles both start with their tensors' names, so nothing need be loaded.
    repeats = any(found.decode() in checkpoint.tensors for found in _LAYER_TENSOR.findall(head))
    return STALE if repeats or _SAVED_WEIGHTS.fullmatch(path.name) else ""
