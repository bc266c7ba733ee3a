"""While a task is loaded, only the hub is contacted, nothing is reported, and no code is fetched."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit
from urllib.request import getproxies

from huggingface_hub import constants

from workbench.errors import WorkbenchError

_HUB_DOMAINS = (".huggingface.co", ".hf.co")  # the hub sends downloads on to these


@contextmanager
def hub_only() -> Iterator[None]:
    """Some of lm-eval's tasks download from other sites in their own Python, where no config shows it."""
    proxies = (url for scheme, url in getproxies().items() if scheme != "no")
    allowed = {urlsplit(url if "://" in url else f"//{url}").hostname for url in (constants.ENDPOINT, *proxies)}
    look_up, callers = socket.getaddrinfo, set(threading.enumerate()) - {threading.current_thread()}

    def guarded(host: Any, *args: Any, **kwargs: Any) -> Any:
        name = host.decode() if isinstance(host, bytes) else str(host)
        if name in allowed or f".{name}".endswith(_HUB_DOMAINS) or threading.current_thread() in callers:
            return look_up(host, *args, **kwargs)
        raise WorkbenchError(f"it would contact {name}, and only the hub is contacted")

    def no_metric(name: str, *args: Any, **kwargs: Any) -> None:
        raise WorkbenchError(f"it would fetch and run the code of the metric {name}")

    with (
        patch("evaluate.load", no_metric),
        patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False),
        patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True),
        patch.object(socket, "getaddrinfo", guarded),
    ):
        yield
