"""`trace --server`: hooks need eager mode, so the user's own server is checked beside the trace."""

from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.coverage import ENGINE, Check, ran
from workbench.diagnosis.finding import Finding, extended, with_fix
from workbench.jobs.connect import connect
from workbench.jobs.job import Job
from workbench.result import JobResult, with_checks

_TRACED = {"prefill", "decoding"}  # of the server's kinds of request
_COMPILED = (
    "In eager mode every module of the engine is right, so the fault is in what eager mode turns off: compilation, "
    "with the kernels that it fuses, or CUDA graphs."
)
_EAGER = (
    "serve it in eager mode meanwhile. Then turn CUDA graphs and compilation on one at a time, and report which it is."
)


def checked_server(job: Job, checkpoint: Checkpoint, url: str, launch: str | None) -> JobResult:
    server, options = connect(url, checkpoint.name, replace(job.options, launch=launch, layers=None))
    return Job(options, job.progress).compare(checkpoint, None, server).result


def with_server(traced: JobResult, served: JobResult, is_whole: bool, compiles: bool) -> JobResult:
    """`is_whole` says whether every layer was traced, and `compiles` whether eager mode changes the engine."""
    same_engine = traced.engine and served.engine and traced.engine.name == served.engine.name

    def beside_the_trace(found: Finding) -> Finding:
        alike = _TRACED & {*found.details.get("phases", _TRACED)} and not found.details.get("in_checkpoint")
        if found.severity != "error" or not (traced.ok and is_whole and compiles and same_engine and alike):
            return found
        return with_fix(extended(with_fix(found, ""), _COMPILED), _EAGER, eager_is_right=True)

    def changed(check: Check) -> Check:
        return ran(ENGINE, check.what, map(beside_the_trace, check.findings)) if check.findings else check

    checks = [changed(check) for check in served.coverage.checks if check.name == ENGINE]
    scope = f"{traced.coverage.scope}; the server"
    return with_checks(replace(traced, server=served.server), *checks, scope=scope)
