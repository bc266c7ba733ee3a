import os
import socket


def go_offline() -> None:
    """Call before anything imports the engine."""

    def refuse(self: socket.socket, address: object) -> None:
        raise OSError("this process opens no connections")

    os.environ.update(DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    socket.socket.connect = socket.socket.connect_ex = refuse  # type: ignore[method-assign,assignment]
