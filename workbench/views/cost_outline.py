"""Whether a KL is good, in words: what a correct quantization gives, and what the format costs in perplexity."""

from workbench.diagnosis.coverage import NOT_RUN, WEIGHTS
from workbench.diagnosis.module_table import ModuleRow
from workbench.formats import bits_of, format_of_dtype
from workbench.measure.records import Interval, Metric, OutputMetrics
from workbench.result import RECORDING, SAME_VALUES, STORED_WEIGHTS, JobResult
from workbench.thresholds import GAP_CONFIDENCE
from workbench.views.words import number


def quantized_at_load(row: ModuleRow, result: JobResult) -> bool:
    return format_of_dtype(row.stored).plain and result.against == STORED_WEIGHTS and bits_of(row.engine) in (4, 8)


def with_error_bar(kl: Metric, standard_error: Metric) -> str:
    return number(kl) if standard_error is None else f"{number(kl)} ± {standard_error:.2g}"


def change_words(change: Interval) -> str:
    return f"{_signed(change.value)} ({GAP_CONFIDENCE:.0%} interval {_signed(change.low)} to {_signed(change.high)})"


def _signed(share: float) -> str:
    return f"{share:+.2%}" if abs(share) < 0.01 else f"{share:+.1%}" if share < 10 else f"{number(1 + share)}×"


def format_cost(result: JobResult) -> str:
    """Empty where there is no output, or where it is not held against an original."""
    output, formats = result.output, _formats(result)
    if output is None or not formats or result.identical is not None:
        return ""
    if not result.outputs_compared:
        return "" if result.server else f"What {formats} costs is not known without a reference."
    if result.against == SAME_VALUES or any(
        (check.name, check.outcome) == (WEIGHTS, NOT_RUN) for check in result.coverage.checks
    ):
        return f"What {formats} costs is not known from this reference."
    if result.against == RECORDING:
        return _against_recording(output, formats)
    if not _has_correct_run(result, output):
        return f"What a correct {formats} quantization gives was not measured."
    kl = with_error_bar(output.kl_expected, output.kl_expected_standard_error)
    if output.kl_expected == output.kl:  # the control is the model itself
        words = f"These weights are a correct {formats} quantization, which gives KL {kl}."
    else:
        words = f"A correct {formats} quantization gives KL {kl}."
    if cost := output.perplexity_change_expected:
        cache = " with its KV cache" if result.deployment and result.deployment.kv_cache else ""
        words += f" The format{cache} costs {change_words(cost)} in perplexity."
    return words


def _formats(result: JobResult) -> str:
    labels = {row.engine if quantized_at_load(row, result) else row.stored for row in result.modules}
    return " and ".join(sorted({label.partition(",")[0] for label in labels if bits_of(label) in (4, 8)}))


def _has_correct_run(result: JobResult, output: OutputMetrics) -> bool:
    """A wrong kernel runs the control too, and a model whose KL is out of range is no control for itself."""
    codes = {found.code for found in result.findings}
    doubted = "kernel-mismatch" in codes or ("kl-out-of-range" in codes and output.kl_expected == output.kl)
    return output.kl_expected is not None and not doubted


def _against_recording(output: OutputMetrics, formats: str) -> str:
    """It has no weights to quantize, so a cost cannot be put down to the format."""
    words = f"The recording does not say what a correct {formats} quantization gives."
    if output.kl_expected is not None:
        words = (
            f"By the recording's estimate, a correct {formats} quantization gives KL about {output.kl_expected:.2g}."
        )
    change = output.perplexity_change
    return f"{words} This model costs {change_words(change)} in perplexity." if change else words
