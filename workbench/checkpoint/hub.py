"""Checkpoints on the Hugging Face hub: by range requests, or a full download where nothing else will do."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import TypeVar
from urllib.parse import quote, urlsplit

from huggingface_hub import constants, errors, hf_hub_download, hf_hub_url, try_to_load_from_cache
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
from workbench.checkpoint.ranges import Access, RemoteShard, Stream
from workbench.checkpoint.tensors import Stored, Traffic, byte_size
from workbench.errors import FetchFailed, WorkbenchError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.py", "*.md", "LICENSE*"]
_TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "chat_template.*", "generation_config.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "added_tokens.json", "special_tokens_map.json"),
    *("tokenizer.model", "spiece.model", "tiktoken.model", "qwen.tiktoken", "tekken.json"),
]
_TRIES = 3
_FIRST_READ = 1 << 17  # most headers fit, and then take one request
_TIMEOUT_SECONDS = 30
_RETRIED = (408, 429, *range(500, 600))
_CUTS = ("RemoteProtocolError", "ReadError", "ReadTimeout")  # by name: the client's releases differ in HTTP library
T = TypeVar("T")


def open_hub(repo: str, revision: str | None, access: Access, commit: str = "") -> Checkpoint:
    """Every file comes from one commit: the one that is given, or else the one that `revision` names now."""
    name, traffic = f"{repo}@{revision}" if revision else repo, Traffic()
    revision, streams = commit or revision, access not in ("headers", "download")
    try:
        with _explained(name):
            info = _retried(lambda: _model_info(repo, revision, traffic))
            files = {sibling["rfilename"] for sibling in info.get("siblings") or []}
            folder = _fetch_configs(name, repo, info.get("sha") or revision, files, traffic)
            index = read_index(folder, files)
            shards, version = choose_shards(name, files, index), folder.name
            links = {shard: _Link(name, hf_hub_url(repo, shard, revision=version), traffic) for shard in shards}
            small = {"headers": [], "download": _SMALL_FILES}.get(access, _TOKENIZER_FILES)
            with ThreadPoolExecutor(8) as pool:  # file by file, since only those requests are retried

                def download(wanted: Iterable[str]) -> None:
                    list(pool.map(lambda file: _download(repo, file, version, traffic), wanted))

                download(filter_repo_objects(files, allow_patterns=small) if small else ())
                absent = [] if access == "download" else [s for s in shards if not (folder / s).exists()]
                headers = dict(zip(absent, pool.map(lambda s: links[s].header(repo, s), absent), strict=True))
                if streams and not all(link.serves_ranges for link in links.values()):
                    if access == "part":
                        raise WorkbenchError(f"{name}: this hub sends only whole files, so no part can be read alone.")
                    headers = {}
                download(shard for shard in shards if shard not in headers)
            if not headers:  # offline, the cache must know which commit the revision names
                _download(repo, CONFIG, revision, Traffic())
    except _Unreachable as unreachable:
        return _from_cache(name, repo, revision, unreachable)
    if streams:
        stream = Stream(cache_folder(repo) if access == "keep" else None, reads_ahead=access != "part")
        for shard, header in headers.items():
            if last := max(header.values(), key=_end_of, default=None):
                last.shard.remote = RemoteShard(shard, _end_of(last), links[shard].fetch, stream)
    every = {shard: headers[shard] if shard in headers else read_header(folder / shard) for shard in shards}
    hub_files = {file: partial(_download_later, name, repo, file, version, traffic) for file in files}
    checkpoint = assemble(name, folder, files, index, every, traffic)
    return replace(checkpoint, commit=info.get("sha") or "", hub_files=hub_files)


def _end_of(tensor: Stored) -> int:
    return tensor.shard.data_start + tensor.offset + byte_size(tensor.dtype, tensor.shape)


def _fetch_configs(name: str, repo: str, revision: str | None, files: set[str], traffic: Traffic) -> Path:
    """With the index. Gives their folder in the cache, whose name is their commit."""
    if CONFIG not in files:
        choose_shards(name, files, {})  # a GGUF or an adapter is the better explanation
        raise WorkbenchError(f"{name} has no {CONFIG}.")
    folder = Path(_download(repo, CONFIG, revision, traffic)).parent
    for file in files & {SIDE_CONFIG, index_name(files)}:
        _download(repo, file, folder.name, traffic)
    return folder


def _download(repo: str, file: str, revision: str | None, traffic: Traffic) -> str:
    cached = try_to_load_from_cache(repo, file, revision=revision)
    try:
        path = _retried(lambda: hf_hub_download(repo, file, revision=revision))
    except errors.HfHubHTTPError as error:
        if error.response.status_code < 500:
            raise
        # The client gives up on a download's first 5xx. Its own backoff waits until the file is served again.
        _Link(repo, hf_hub_url(repo, file, revision=revision), traffic).fetch(0, 1)
        path = hf_hub_download(repo, file, revision=revision)
    if path != cached and not file.endswith(".safetensors"):  # a shard's bytes count as they are read
        traffic.add(Path(path).stat().st_size)
    return path


def _download_later(name: str, repo: str, file: str, revision: str | None, traffic: Traffic) -> None:
    """For an export, which needs files that no check reads."""
    with _explained(f"{name} ({file})"):
        _download(repo, file, revision, traffic)


def _model_info(repo: str, revision: str | None, traffic: Traffic) -> Json:
    """The client's `model_info` never retries. Nor do we if there is no connection: the cache answers."""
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
    traffic.add(len(response.content))
    return response.json()


def cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


class _Link:
    """One file, read by range requests."""

    def __init__(self, name: str, url: str, traffic: Traffic) -> None:
        self._name, self._url, self._traffic = name, url, traffic
        self._resolved, self._resolving = "", Lock()
        self._size, self.serves_ranges = UNKNOWN_SIZE, True

    def header(self, repo: str, shard: str) -> dict[str, Stored]:
        # The client's header reader misses a cut file, and takes a whole shard from a mirror that ignores ranges.
        first = _retried(lambda: self._request(self._url, 0, _FIRST_READ))

        def read(start: int, count: int) -> bytes:
            held = min(start + count, self._size) <= len(first)
            return (first if held else self._read(0, start + count))[start : start + count]

        return parse_header(read, self._size, f"{repo}/{shard}", shard)

    def fetch(self, start: int, count: int) -> bytes:
        try:
            received = self._read(start, count)
        except Exception as error:
            raise FetchFailed(str(_in_words(self._name, _cause(error)))) from None
        if len(received) < count or (start and not self.serves_ranges):
            raise FetchFailed(f"{self._name}: the hub did not send the part of a file that was asked for.")
        return received

    def _read(self, start: int, count: int) -> bytes:
        try:
            return _retried(lambda: self._request(self._address(), start, count))
        except errors.HfHubHTTPError:  # a signed address expires
            self._resolved = ""
            return _retried(lambda: self._request(self._url, start, count))

    def _address(self) -> str:
        """Where the hub sends us. Going straight there spares its rate limit."""
        with self._resolving:
            if not (address := self._resolved):
                # With no range: an address that is signed for one range serves no other.
                response = http_backoff(
                    "HEAD",
                    self._url,
                    headers=build_hf_headers(),
                    timeout=_TIMEOUT_SECONDS,
                    retry_on_status_codes=_RETRIED,
                )
                hf_raise_for_status(response)
                elsewhere = urlsplit(str(response.url)).netloc != urlsplit(self._url).netloc
                address = self._resolved = str(response.url) if elsewhere else self._url
            return address

    def _request(self, url: str, start: int, count: int) -> bytes:
        headers = {"range": f"bytes={start}-{start + count - 1}", "accept-encoding": "identity"}
        headers |= build_hf_headers() if url == self._url else {}
        with http_stream_backoff(
            "GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, retry_on_status_codes=_RETRIED
        ) as response:
            if response.status_code == 416:  # no range fits an empty file
                self._size = 0
                return b""
            hf_raise_for_status(response)
            received = bytearray()
            for piece in response.iter_bytes():
                received += piece
                if len(received) > count:
                    break
            size = response.headers.get("content-range", response.headers.get("content-length", "")).rpartition("/")[2]
        self._traffic.add(len(received))
        self._size, self.serves_ranges = int(size) if size.isdecimal() else UNKNOWN_SIZE, response.status_code == 206
        if size.isdecimal() and len(received) < min(count, int(size) - start):  # it ended with no error
            raise EOFError
        return bytes(received[:count])


def _retried(request: Callable[[], T]) -> T:
    """The client's backoff does not cover a response that breaks off."""
    for _ in range(_TRIES - 1):
        try:
            return request()
        except Exception as error:
            if not _is_cut(error):
                raise
    return request()


def _is_cut(error: BaseException) -> bool:
    return isinstance(_cause(error), EOFError) or type(_cause(error)).__name__ in _CUTS


def _cause(error: BaseException) -> BaseException:
    """The client wraps the first failure in its own "not in the cache"."""
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error


class _Unreachable(WorkbenchError):
    pass


def _from_cache(name: str, repo: str, revision: str | None, unreachable: _Unreachable) -> Checkpoint:
    try:
        cached = open_folder(Path(hf_hub_download(repo, CONFIG, revision=revision, local_files_only=True)).parent, name)
    except (errors.LocalEntryNotFoundError, WorkbenchError):
        raise unreachable from None
    if cached.absent:  # a partial download is not a fault of the checkpoint
        raise unreachable
    note = f"The hub could not be reached; the cached {name} was used. It may lack files that no check reads."
    return replace(cached, notes=(*cached.notes, note))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:
        raise _in_words(name, _cause(error)) from None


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
    if _is_cut(error):
        return _Unreachable(f"{name}: the hub's response broke off {_TRIES} times. Try again, and check any proxy.")
    transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    if transport or isinstance(error, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError):
        return _Unreachable(
            f"{name} is not a folder here, and the hub cannot be reached (offline). No whole copy is cached."
        )
    return WorkbenchError(f"{name}: could not be read from the hub: {' '.join(str(error).split())}")
