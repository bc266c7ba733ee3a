"""Checkpoints on the Hugging Face hub: headers alone by range requests, or a full download."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download

from workbench.checkpoint.folder import CONFIG, INDEX, SIDE_CONFIG, assemble, choose_shards, open_folder, read_index
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import parse_entries
from workbench.checkpoint.tensors import Shard, Stored
from workbench.errors import WorkbenchError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.py", "*.md", "LICENSE*"]


def fetch_headers(repo: str, revision: str | None) -> Checkpoint:
    name = f"{repo}@{revision}" if revision else repo
    try:
        with _explained(name):
            folder, index, shards = _fetch_listing(name, repo, revision)
            with ThreadPoolExecutor(8) as pool:
                headers = list(pool.map(lambda shard: _fetch_header(repo, revision, shard), shards))
    except _Offline as offline:
        return _from_cache(name, repo, revision, offline)
    return assemble(name, folder, index, shards, headers)


def download(repo: str, revision: str | None) -> Checkpoint:
    name = f"{repo}@{revision}" if revision else repo
    try:
        with _explained(name):
            _, _, shards = _fetch_listing(name, repo, revision)
            folder = snapshot_download(repo, revision=revision, allow_patterns=[*shards, *_SMALL_FILES])
    except _Offline as offline:
        return _from_cache(name, repo, revision, offline)
    return open_folder(Path(folder), name)


def _fetch_listing(name: str, repo: str, revision: str | None) -> tuple[Path, dict[str, str], list[str]]:
    info = HfApi().model_info(repo, revision=revision, timeout=30)
    files = {sibling.rfilename for sibling in info.siblings or []}
    if CONFIG not in files:
        choose_shards(name, files, {})
        raise WorkbenchError(f"{name} has no {CONFIG}.")
    fetched = [hf_hub_download(repo, file, revision=revision) for file in files & {CONFIG, SIDE_CONFIG, INDEX}]
    folder = Path(fetched[0]).parent
    index = read_index(folder)
    return folder, index, choose_shards(name, files, index)


def _fetch_header(repo: str, revision: str | None, shard: str) -> dict[str, Stored]:
    found = HfApi().parse_safetensors_file_metadata(repo, shard, revision=revision).tensors
    header = {name: vars(info) for name, info in found.items()}
    return parse_entries(header, Shard(shard, None, 0, len(header)), f"{repo}/{shard}")[0]


class _Offline(WorkbenchError):
    pass


def _from_cache(name: str, repo: str, revision: str | None, offline: _Offline) -> Checkpoint:
    try:
        cached = open_folder(Path(hf_hub_download(repo, CONFIG, revision=revision, local_files_only=True)).parent, name)
    except (errors.LocalEntryNotFoundError, WorkbenchError):
        raise offline from None
    if cached.absent:  # a partial download is not a fault of the checkpoint
        raise offline
    return replace(cached, notes=(*cached.notes, f"The hub could not be reached; the cached {name} was used."))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:
        # The client wraps the first failure in its own "not in the cache".
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        raise _in_words(name, cause) from None


def _in_words(name: str, error: BaseException) -> WorkbenchError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return WorkbenchError(
            f"{name} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return WorkbenchError(f"{name}: the repository has no such revision.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
        return WorkbenchError(
            f"{name} is not a folder here and was not found on the hub. "
            "Check the name; if it is private, run `hf auth login` or set HF_TOKEN."
        )
    if status == 429:
        return WorkbenchError(
            f"{name}: the hub's rate limit was reached. Wait a few minutes, or log in for a higher one."
        )
    transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    if transport or isinstance(error, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError):
        return _Offline(
            f"{name} is not a folder here, and the hub cannot be reached (offline). No whole copy is cached."
        )
    return WorkbenchError(f"{name}: could not be read from the hub: {error}")
