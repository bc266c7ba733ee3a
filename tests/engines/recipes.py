"""The blocks of docs/sync.md, and results in a form that crosses between processes."""

import re
from pathlib import Path

MANUAL = Path(__file__).resolve().parents[2] / "docs/sync.md"


def block(heading, language="python"):
    """The first under this heading."""
    after = MANUAL.read_text().partition(f"# {heading}\n")[2]
    return re.search(rf"```{language}\n(.*?)```", after, re.DOTALL)[1]


def told(result):
    findings = {found.code: sorted(found.modules) for found in result.findings}
    return {"status": result.status, "findings": findings, "verdict": result.verdict, "left": result.not_checked}
