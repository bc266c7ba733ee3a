"""vLLM: its real loader in a probe, the rules that predict it, and its fused-MoE kernel."""

from workbench.engines.installs import Package

# These releases set no upper bound on a library that has since broken them.
_UPPER_BOUNDS = (("transformers<4.56", "0.10.2"), ("pydantic<2.12", "0.10.2"), ("transformers<5", "0.12"))
PACKAGE = Package("vllm", "vLLM", "0.35.0", is_default=True, extras=_UPPER_BOUNDS)
