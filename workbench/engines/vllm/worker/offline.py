"""By default vLLM reports usage, and opens a socket toward an outside address to learn its own."""

import os

from workbench.engines.worker import offline


def go_offline() -> None:
    """Call before anything imports vLLM."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="WARNING")
    offline.go_offline()
