"""A fix is a record, so that a plan can be shown, saved and replayed."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from workbench.checkpoint.parsing import Json, read_json
from workbench.errors import WorkbenchError

PLAN_FILE = "fp8-workbench-plan.json"
PLAN_VERSION = 1


@dataclass(frozen=True)
class Fix:
    action: str  # a key of `workbench.fixes.actions.ACTIONS`
    title: str
    modules: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    code: str = ""  # of the finding that it repairs
    made_for: str = field(default="", compare=False)  # a digest of the tensors whose values it replaces


def is_guess(fix: Fix) -> bool:
    """Whether it changes what the model computes, in a way that its loading cannot show to be right."""
    moves_values = fix.action.startswith(("turn-", "transpose-", "invert-", "swap-", "reorder-", "fill-"))
    return moves_values or fix.code == "size-mismatch"


def plan_document(fixes: list[Fix]) -> Json:
    return {"schema_version": PLAN_VERSION, "fixes": [asdict(fix) for fix in fixes]}


def read_plan(path: Path) -> list[Fix]:
    from pydantic import TypeAdapter, ValidationError

    document = read_json(path / PLAN_FILE if path.is_dir() else path)
    if document.get("schema_version") != PLAN_VERSION:
        raise WorkbenchError(f"{path} is not a fix plan of version {PLAN_VERSION}. A newer fp8-workbench may read it.")
    try:
        return TypeAdapter(list[Fix]).validate_python(document.get("fixes"))
    except ValidationError as error:
        first = error.errors()[0]
        raise WorkbenchError(f"{path}: fixes{list(first['loc'])}: {first['msg']}.") from None
