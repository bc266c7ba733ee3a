"""vLLM: its real loader in a probe, the rules that predict it, and its fused-MoE kernel."""

from pathlib import Path

from workbench.engines.process import WorkerPackage

TITLE = "vLLM"
WORKER = WorkerPackage(TITLE, Path(__file__).with_name("worker"))
