"""Checkpoints on the Hugging Face hub: headers alone by range requests, or a full download."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from huggingface_hub import constants, errors, hf_hub_download, hf_hub_url
from huggingface_hub.utils import (
    build_hf_headers,
    filter_repo_objects,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
    validate_repo_id,
)

from workbench.checkpoint.folder import (
    CONFIG,
    SIDE_CONFIG,
    assemble,
    choose_shards,
    index_name,
    open_folder,
    read_index,
)
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import UNKNOWN_SIZE, Json, parse_header, read_header
from workbench.checkpoint.tensors import Stored
from workbench.errors import WorkbenchError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.py", "*.md", "LICENSE*"]
_FIRST_READ = 1 << 17  # most headers fit, and then take one request
_TIMEOUT_SECONDS = 30
_RETRIED = (408, 429, *range(500, 600))


class _Listing(NamedTuple):
    folder: Path  # in the cache, with the configs and the index
    commit: str | None
    files: set[str]
    weight_map: dict[str, str]
    shards: list[str]


def fetch_headers(repo: str, revision: str | None) -> Checkpoint:
    name = f"{repo}@{revision}" if revision else repo
    try:
        with _explained(name):
            folder, commit, files, index, shards = _fetch_listing(name, repo, revision)
            with ThreadPoolExecutor(8) as pool:
                fetched = pool.map(lambda shard: _fetch_header(repo, commit or revision, shard), shards)
                headers = dict(zip(shards, fetched, strict=True))
    except _Offline as offline:
        return _from_cache(name, repo, revision, offline)
    return assemble(name, folder, files, index, headers)


def download(repo: str, revision: str | None) -> Checkpoint:
    name = f"{repo}@{revision}" if revision else repo
    try:
        with _explained(name):
            listing = _fetch_listing(name, repo, revision)
            wanted = filter_repo_objects(listing.files, allow_patterns=[*listing.shards, *_SMALL_FILES])
            with ThreadPoolExecutor(8) as pool:  # file by file, since only those requests are retried
                list(pool.map(lambda file: _download(repo, file, listing.commit or revision), wanted))
    except _Offline as offline:
        return _from_cache(name, repo, revision, offline)
    headers = {shard: read_header(listing.folder / shard) for shard in listing.shards}
    return assemble(name, listing.folder, listing.files, listing.weight_map, headers)


def _fetch_listing(name: str, repo: str, revision: str | None) -> _Listing:
    info = _model_info(repo, revision)
    files = {sibling["rfilename"] for sibling in info.get("siblings") or []}
    if CONFIG not in files:
        choose_shards(name, files, {})  # a GGUF or an adapter is the better explanation
        raise WorkbenchError(f"{name} has no {CONFIG}.")
    fetched = [_download(repo, file, revision) for file in files & {CONFIG, SIDE_CONFIG, index_name(files)}]
    folder = Path(fetched[0]).parent
    index = read_index(folder, files)
    return _Listing(folder, info.get("sha"), files, index, choose_shards(name, files, index))


def _download(repo: str, file: str, revision: str | None) -> str:
    try:
        return hf_hub_download(repo, file, revision=revision)
    except errors.HfHubHTTPError as error:
        if error.response.status_code < 500:
            raise
    # The client gives up on a download's first 5xx. Its own backoff waits until the file is served again.
    _fetch_start(hf_hub_url(repo, file, revision=revision), 1)
    return hf_hub_download(repo, file, revision=revision)


def _model_info(repo: str, revision: str | None) -> Json:
    """The client's `model_info` never retries. A lost connection is not retried here either: the cache answers."""
    validate_repo_id(repo)
    url = f"{constants.ENDPOINT}/api/models/{repo}" + (f"/revision/{quote(revision, safe='')}" if revision else "")
    response = http_backoff(
        "GET",
        url,
        headers=build_hf_headers(),
        timeout=_TIMEOUT_SECONDS,
        retry_on_exceptions=(),
        retry_on_status_codes=_RETRIED,
    )
    hf_raise_for_status(response)
    return response.json()


def cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def _fetch_header(repo: str, revision: str | None, shard: str) -> dict[str, Stored]:
    # The client's own header reader misses a cut file, and takes in a whole shard from a mirror that ignores ranges.
    url = hf_hub_url(repo, shard, revision=revision)
    first, size = _fetch_start(url, _FIRST_READ)

    def read(start: int, count: int) -> bytes:
        held = min(start + count, size) <= len(first)
        return (first if held else _fetch_start(url, start + count)[0])[start : start + count]

    return parse_header(read, size, f"{repo}/{shard}", shard)


def _fetch_start(url: str, count: int) -> tuple[bytes, int]:
    """A file's first bytes, and its whole size."""
    headers = build_hf_headers() | {"range": f"bytes=0-{count - 1}", "accept-encoding": "identity"}
    with http_stream_backoff(
        "GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, retry_on_status_codes=_RETRIED
    ) as response:
        if response.status_code == 416:  # no range fits an empty file
            return b"", 0
        hf_raise_for_status(response)
        received = bytearray()
        for piece in response.iter_bytes():
            received += piece
            if len(received) > count:
                break
        size = response.headers.get("content-range", response.headers.get("content-length", "")).rpartition("/")[2]
    return bytes(received[:count]), int(size) if size.isdecimal() else UNKNOWN_SIZE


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
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        return WorkbenchError(
            f"{name} is not a folder here and was not found on the hub. "
            "Check the name; if it is private, run `hf auth login` or set HF_TOKEN."
        )
    if status in (401, 403):
        return WorkbenchError(
            f"{name}: the hub refused access (HTTP {status}). Check HF_TOKEN, or run `hf auth login`."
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
    return WorkbenchError(f"{name}: could not be read from the hub: {' '.join(str(error).split())}")
