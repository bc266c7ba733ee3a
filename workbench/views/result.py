"""The public `Result`: a job's record, with the ways to show it. Each view is imported when it is first used."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from workbench.result import JobResult, read_result

if TYPE_CHECKING:
    import pandas as pd


class Result(JobResult):
    before: Result | None

    def to_html(self, *, quote_prompts: bool = False) -> str:
        """A report in one file, which draws offline. Only with `quote_prompts` does it quote your prompts."""
        from workbench.views.templating import render_report

        return render_report(self, quote_prompts)

    def to_markdown(self, *, quote_prompts: bool = False) -> str:
        """A short summary to paste into a bug report. Only with `quote_prompts` does it quote your prompts."""
        from workbench.views.markdown import render_markdown

        return render_markdown(self, quote_prompts)

    def to_card(self) -> str:
        """A section for a model card, in Markdown."""
        from workbench.views.card import render_card

        return render_card(self)

    def table(self, name: str = "findings") -> pd.DataFrame:
        """Such as findings, modules, layers or experts. A wrong name lists the others."""
        from workbench.views.tables import make_table

        return make_table(self, name)

    def _repr_html_(self) -> str:
        from workbench.views.templating import render_summary

        return render_summary(self)


def as_result(record: JobResult) -> Result:
    fields: dict[str, Any] = vars(record) | {"before": record.before and as_result(record.before)}
    return Result(**fields)


def load_result(path: str | os.PathLike[str]) -> Result:
    """Opens a saved result. No model is needed."""
    return as_result(read_result(path))
