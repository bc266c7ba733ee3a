"""vLLM: its real loader in a probe, the rules that predict it, and its fused-MoE kernel."""

from pathlib import Path

from workbench.engines.process import Worker

TITLE = "vLLM"
WORKER = Worker(TITLE, Path(__file__).with_name("worker"))
