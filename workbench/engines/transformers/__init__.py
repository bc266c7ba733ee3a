"""transformers as an engine: its real `from_pretrained` in a probe."""

from workbench.engines.installs import Package

_EXTRAS = (("accelerate", ""), ("compressed-tensors", ""))
PACKAGE = Package("transformers", "transformers", "5.27.1", extras=_EXTRAS)
