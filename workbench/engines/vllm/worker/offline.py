"""By default vLLM reports usage, and opens a socket toward an outside address to learn its own."""

import os
import socket


def go_offline() -> None:
    """Call before anything imports vLLM."""

    def refuse(self: socket.socket, address: object) -> None:
        raise OSError("this process opens no connections")

    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="WARNING")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    socket.socket.connect = socket.socket.connect_ex = refuse  # type: ignore[method-assign,assignment]
