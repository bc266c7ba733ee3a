"""The one thing to do after a result."""

from typing import NamedTuple

from workbench.diagnosis.coverage import (
    ACTIVATIONS,
    CONFIG,
    FAILED,
    LOADING,
    TOKENIZER,
    VALUES,
    WEIGHTS,
    WRONG_REFERENCE,
)
from workbench.result import RECORDING, JobResult
from workbench.views.command_line import CommandLine, command_lines

_OF_THE_CHECKPOINT = {LOADING, VALUES, CONFIG, TOKENIZER, WEIGHTS, ACTIVATIONS}
_NO_EDIT_HELPS = {"block-vs-tp", "out-of-memory", WRONG_REFERENCE}
_ALSO_OF_FIX = {"--engine", "--gpu", "--launch", "--tp", "--hide-modules-to-not-convert", "--prompts", "--tokens"}
_ALSO_OF_FIX |= {"--device", "--memory"}


class NextStep(NamedTuple):
    words: str
    command: str = ""  # to copy as it is


def next_step(result: JobResult) -> NextStep:
    if result.status == "sound":
        return NextStep(_after_sound(result))
    if not result.errors and _has_wrong_reference(result):
        return NextStep("give the model that this one was made from as `--reference`, or give none.")
    if result.status == "undecided":
        return NextStep("settle what is open, or accept it with `--no-strict`.")
    if command := _fix_command(result):
        return NextStep("try the fixes, on a copy:", command)
    if result.traced and result.traced.reproducer:
        return NextStep("attach the reproducer to a bug report for the engine.")
    if result.traced and not any(line.has("--reproducer") for line in command_lines(result.reproduce)):
        return NextStep("add `--reproducer DIR` for what the engine's maintainers need.")
    if result.errors[0].code.startswith("server-"):
        return NextStep("run what its fix names. `--html FILE` writes a report.")
    return NextStep("mend the first error and run this again. `--html FILE` writes a report.")


def _has_wrong_reference(result: JobResult) -> bool:
    return any(found.code == WRONG_REFERENCE for found in result.findings)


def _fix_command(result: JobResult) -> str:
    """For the same deployment, since a fix is only proven for one."""
    lines = command_lines(result.reproduce)
    failed = {check.name for check in result.coverage.checks if check.outcome == FAILED}
    editable = failed & _OF_THE_CHECKPOINT and any(found.code not in _NO_EDIT_HELPS for found in result.errors)
    if not (editable and len(lines) == 1 and result.command in ("audit", "compare")):
        return ""
    reference = [("--reference", result.reference)] if result.reference and result.against != RECORDING else []
    reference = [] if _has_wrong_reference(result) else reference
    deployment = [pair for pair in lines[0].flags if pair[0] in _ALSO_OF_FIX]
    return str(CommandLine("fix", [result.model], [*reference, *deployment, ("--out", "fixed")]))


def _after_sound(result: JobResult) -> str:
    if result.command == "record":
        return "give this file to `compare MODEL --reference`."
    if result.traced:
        return "`compare MODEL --server URL` checks CUDA graphs and batching."
    if result.mismatch:
        return "to narrow the gap, choose among the remedies in the full result."
    if result.command == "verify":
        return "`mismatch` holds the rollouts against the trainer."
    if result.command == "sync":
        return "`workbench.verify` checks a live engine after an update."
    if result.command in ("fix", "plan") and result.fixes and not result.out:
        return "write the checkpoint with `--out DIR`."
    if result.command == "compare" and result.reference and result.output is None:
        return "for KL, run it without `--sample` or `--layers`."
    if result.output is None or not result.outputs_compared or result.identical is not None:
        return "`compare MODEL --reference BF16` measures every weight, and KL."
    if result.server:
        return "if answers are still poor, look at the client's prompts and sampling."
    return "serve it, and check that with `compare MODEL --server URL`."
