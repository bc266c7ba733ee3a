"""`--max-kl` and `--baseline`: limits that make a comparison fail."""

import math
from collections.abc import Iterator
from statistics import fmean

from workbench.diagnosis.coverage import KL_LIMIT, WRONG_REFERENCE, not_run, ran
from workbench.diagnosis.finding import Finding, claim, finding
from workbench.errors import WorkbenchError
from workbench.measure.records import OutputMetrics, as_metric
from workbench.measure.regression import change_between
from workbench.options import Options
from workbench.result import JobResult, read_result, with_checks


class Gate:
    def __init__(self, options: Options, has_reference: bool) -> None:
        """Refuses what it can before the work."""
        self._limit, self._path = options.max_kl, options.baseline
        self._is_set = self._limit is not None or self._path is not None
        if self._is_set and (not has_reference or options.reads_part):
            raise WorkbenchError("--max-kl and --baseline need a KL: give --reference, and no --sample or --layers.")
        self._baseline = None if self._path is None else read_result(self._path)
        if self._baseline and (why := _why_unfit(self._baseline)):
            raise WorkbenchError(f"{self._path} cannot be a baseline: {why}. Make it again with `compare --reference`.")

    def applied(self, result: JobResult) -> JobResult:
        if not self._is_set:
            return result
        if result.wrong_reference:
            return with_checks(result, not_run(KL_LIMIT, "the reference is wrong"), needs=[KL_LIMIT])
        if result.output is None or result.output.kl is None:
            unmet = claim("KL is not finite or could not be measured, so its limit is not met")
            found = finding("kl-above-limit", "error", [], unmet)
            return with_checks(result, ran(KL_LIMIT, "That there is a KL.", [found]))
        checks = []
        if self._limit is not None:
            above = _above_limit(result.output.kl, self._limit)
            checks.append(ran(KL_LIMIT, f"KL against the limit of {self._limit:g}.", above))
        if self._baseline and self._baseline.output:
            self._require_same(result, self._baseline)
            risen = _regression(self._baseline.output, result.output)
            checks.append(ran(KL_LIMIT, "KL against the baseline's, token by token.", risen))
        return with_checks(result, *checks, needs=[KL_LIMIT])

    def _require_same(self, result: JobResult, baseline: JobResult) -> None:
        assert result.digests and baseline.digests and result.output and baseline.output
        if (result.digests.tokens, result.output.tokens) != (baseline.digests.tokens, baseline.output.tokens):
            raise WorkbenchError(f"{self._path} was measured on other tokens. Use the same --prompts and --tokens.")
        references = {result.digests.reference, baseline.digests.reference}
        if baseline.reference is None or (len(references) > 1 and "" not in references):
            raise WorkbenchError(f"{self._path} was measured against another reference.")


def _why_unfit(baseline: JobResult) -> str:
    """Any model would pass against a bad one."""
    output = baseline.output
    for found in baseline.findings:
        if found.severity == "error" or found.code in ("kl-out-of-range", WRONG_REFERENCE):
            return f"it is the result of a model with the finding `{found.code}`"
    if not (output and output.token_kl and output.kl is not None and baseline.digests):
        return "it holds no KL by token"
    figures = [kl for kl in output.token_kl if kl is not None and 0 <= kl < math.inf]
    if not len(figures) == len(output.token_kl) == output.tokens:
        return f"it is damaged, since `token_kl` must hold a KL for each of its {output.tokens:,} tokens"
    if not math.isclose(fmean(figures), output.kl, rel_tol=0.01):
        return "it is damaged, since the mean of `token_kl` is not its `kl`"
    return ""


def _above_limit(kl: float, limit: float) -> Iterator[Finding]:
    if kl > limit:
        opening = claim(f"KL is {kl:.3g}, above the limit of {limit:g}")
        yield finding("kl-above-limit", "error", [], opening, kl=kl, limit=limit)


def _regression(before: OutputMetrics, after: OutputMetrics) -> Iterator[Finding]:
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
            deviations=as_metric(change.deviations),
        )
