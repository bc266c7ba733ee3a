"""The command on a model card. It pins what a reader's machine would choose otherwise, and holds no local path."""

import re

from workbench.engines import ENGINES
from workbench.engines.load_report import OBSERVED
from workbench.result import RECORDING, JobResult
from workbench.views.command_line import CommandLine, command_lines

_PATH_FLAGS = {"--prompts", "--out", "--plan", "--rollouts"}
_CHECKPOINT_FLAGS = {"--reference", "--trainer", "--trainer-fp8", "--previous"}
_QUOTED_FOLDERS = re.compile(r"(?<=['\",])[^'\",]*[/\\]")


def last_part(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def public_name(result: JobResult, name: str) -> str:
    """A hub id at the commit that was read, or a folder's or file's own name."""
    if commit := result.commits.get(name):
        return f"{name.partition('@')[0]}@{commit}"
    short = last_part(name)
    if name == result.reference != result.model and short == last_part(result.model):
        return f"reference-{short.strip('.~')}"
    return short if short.strip(".~") else "REFERENCE" if name == result.reference else "MODEL"


def card_command(result: JobResult) -> tuple[str, str]:
    """Its language, and its text."""
    if lines := command_lines(result.reproduce):
        shown = (line if line.name == "demo" else _pinned(result, _without_paths(result, line)) for line in lines)
        return "sh", " && ".join(map(str, shown))
    return "python", _QUOTED_FOLDERS.sub("", result.reproduce)


def _without_paths(result: JobResult, line: CommandLine) -> CommandLine:
    def shown(flag: str, value: str) -> str:
        if flag in _CHECKPOINT_FLAGS:
            return public_name(result, value)
        if flag in _PATH_FLAGS or flag == "--tasks":
            return ",".join(map(last_part, value.split(",")))
        return "URL" if flag == "--server" else value

    flags = [(flag, value and shown(flag, value)) for flag, value in line.flags]
    return CommandLine(line.name, [public_name(result, name) for name in line.arguments], flags)


def _pinned(result: JobResult, line: CommandLine) -> CommandLine:
    """An `--engine` may name a Python, and a reader has no baseline, which changes no figure."""
    flags = [pair for pair in line.flags if pair[0] not in ("--engine", "--baseline")]
    output = result.output
    if output and not (output.builtin_prompts or result.against == RECORDING or line.has("--prompts")):
        flags.append(("--prompts", "PROMPTS"))  # they were given in Python
    for one in result.engines or filter(None, [result.engine]):
        release = ENGINES[one.name].package.choice(one.version) if one.name in ENGINES else one.name
        flags.append(("--engine", release if one.basis == OBSERVED else "rules"))
    if result.deployment:
        flags = [*(pair for pair in flags if pair[0] != "--gpu"), ("--gpu", result.deployment.gpu)]
    return line._replace(flags=flags)
