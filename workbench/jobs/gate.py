"""`--max-kl` and `--baseline`: limits that make a comparison fail."""

from collections.abc import Iterator
from dataclasses import replace

from workbench.diagnosis.finding import Finding, claim, finding, worst_first
from workbench.errors import WorkbenchError
from workbench.jobs.options import Options
from workbench.numerics.records import OutputFigures, figure
from workbench.numerics.regression import change_between
from workbench.result import JobResult, covering, read_result


class Gate:
    def __init__(self, options: Options, has_reference: bool) -> None:
        """Refuses what it can before the work."""
        self._limit, self._path = options.max_kl, options.baseline
        self._is_set = self._limit is not None or self._path is not None
        if self._is_set and (not has_reference or options.reads_part):
            raise WorkbenchError("--max-kl and --baseline need a KL: give --reference, and no --sample or --layers.")
        self._baseline = None if self._path is None else read_result(self._path)
        output = self._baseline and self._baseline.output
        if self._baseline and not (output and output.token_kl and output.kl is not None and self._baseline.digests):
            raise WorkbenchError(f"{self._path} holds no KL by token. Make it again with `compare --reference`.")

    def applied(self, result: JobResult) -> JobResult:
        if not self._is_set:
            return result
        if result.output is None or result.output.kl is None:
            unmet = claim("KL is not finite or could not be measured, so its limit is not met")
            return replace(
                result, findings=worst_first([*result.findings, finding("kl-above-limit", "error", [], unmet)])
            )
        findings, checked = list(self._above_limit(result.output.kl)), []
        checked += [] if self._limit is None else [f"KL against the limit of {self._limit:g}."]
        if self._baseline and self._baseline.output:
            self._require_same(result, self._baseline)
            findings += _regression(self._baseline.output, result.output)
            checked.append("KL against the baseline's, token by token.")
        return covering(replace(result, findings=worst_first([*result.findings, *findings])), checked)

    def _above_limit(self, kl: float) -> Iterator[Finding]:
        if self._limit is not None and kl > self._limit:
            opening = claim(f"KL is {kl:.3g}, above the limit of {self._limit:g}")
            yield finding("kl-above-limit", "error", [], opening, kl=kl, limit=self._limit)

    def _require_same(self, result: JobResult, baseline: JobResult) -> None:
        assert result.digests and baseline.digests
        if result.digests.tokens != baseline.digests.tokens:
            raise WorkbenchError(f"{self._path} was measured on other tokens. Use the same --prompts and --tokens.")
        references = {result.digests.reference, baseline.digests.reference}
        if baseline.reference is None or (len(references) > 1 and "" not in references):
            raise WorkbenchError(f"{self._path} was measured against another reference.")


def _regression(before: OutputFigures, after: OutputFigures) -> Iterator[Finding]:
    change = change_between(before.token_kl, after.token_kl)
    if change.deviations > 0 and not change.is_noise:
        yield finding(
            "kl-regression",
            "error",
            [],
            claim(f"KL is {after.kl:.3g}, and the baseline has {before.kl:.3g}"),
            f"A typical token's KL changed by {change.typical:+.0%}, and the mean by {change.mean:+.0%}.",
            f"That is {change.deviations:.1f} standard errors.",
            kl=after.kl,
            baseline=before.kl,
            deviations=figure(change.deviations),
        )
