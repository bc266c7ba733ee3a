"""Find, explain and fix faults in FP8 mixture-of-experts checkpoints. Only the names below are public."""

from typing import TYPE_CHECKING, Any

from workbench.api import (
    SyncQuantizer,
    audit,
    compare,
    diff,
    digest,
    fix,
    generate,
    matrix,
    mismatch,
    plan,
    quantize,
    record,
    sync,
    trace,
    verify,
)
from workbench.engines import WorkerExtension
from workbench.errors import WorkbenchError
from workbench.model import Model, load_model
from workbench.views.result import Result, load_result

if TYPE_CHECKING:
    from workbench.views.dashboard import Workbench

__all__ = [
    "Model",
    "Result",
    "SyncQuantizer",
    "Workbench",
    "WorkbenchError",
    "WorkerExtension",
    "audit",
    "compare",
    "diff",
    "digest",
    "fix",
    "generate",
    "load_model",
    "load_result",
    "matrix",
    "mismatch",
    "plan",
    "quantize",
    "record",
    "sync",
    "trace",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name != "Workbench":
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    from workbench.views.dashboard import Workbench  # Jupyter and plotly load only for those who ask

    return Workbench
