"""A command as `api.py` declares it. Its arguments give the run, the command line that repeats it, and the Python."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from inspect import Parameter, Signature, signature
from typing import Any, get_args, get_origin

from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.finding import OnFinding, ignore_finding
from workbench.jobs.job import Job
from workbench.options import Flag, Options, flag_of, python_type
from workbench.progress import Progress
from workbench.result import JobResult

COMMANDS: dict[str, "Command"] = {}  # filled as `api.py` is imported, which the package does first


class Command:
    def __init__(self, function: Callable[..., Any], shared: list[Parameter], tells_findings: bool) -> None:
        """`function` takes a `Job`, and then the arguments that are its own."""
        self.function, self.name, self.tells_findings = function, function.__name__, tells_findings
        self.own, self.shared = list(signature(function).parameters.values())[1:], shared
        self.gives_result = signature(function).return_annotation is JobResult
        self.parameters = {one.name: one for one in (*self.own, *shared)}
        self.flags = {name: flag for name, one in self.parameters.items() if (flag := flag_of(one))}
        self.checkpoints = [one.name for one in self.own if Checkpoint in get_args(python_type(one))]

    def run(self, options: Options, progress: Progress, on_finding: OnFinding = ignore_finding, **own: Any) -> Any:
        """Of `options`, only those that this command takes count."""
        job = Job(Options(**self._shared(options)), progress, on_finding)
        with closing(job):
            made = self.function(job, **own)
        if not self.gives_result:
            return made
        line = job.reproduce or self.line(job.options, **own)
        return replace(made, reproduce=line, bytes_read=job.bytes_read, commits=job.commits)

    def line(self, options: Options, **own: Any) -> str:
        """For a shell. What has no form there, such as prompts in a list, is left out."""
        shared = self._shared(options)
        if "gpu" in shared and (deployment := options.engines[0].deployment).gpu_source == "present":
            shared["gpu"] = deployment.gpu.name  # another machine may have another
        given = self._changed(own | shared)
        words = (word for name, value in given.items() for word in _words(name, self.flags[name], value))
        return shlex.join(["fp8-workbench", self.name, *words])

    def python(self, options: Options, **own: Any) -> str:
        """Each value goes in by its `repr`, so what a user typed stays text."""
        given = self._changed(own | self._shared(options))
        plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
        call = Signature(list(self.parameters.values())).bind(**plain)
        arguments = *map(repr, call.args), *(f"{name}={value!r}" for name, value in call.kwargs.items())
        return f"workbench.{self.name}({', '.join(arguments)})"

    def _shared(self, options: Options) -> dict[str, Any]:
        return {one.name: getattr(options, one.name) for one in self.shared}

    def _changed(self, given: dict[str, Any]) -> dict[str, Any]:
        """Those that a default does not give, in the order of their declaration."""
        values = ((one, given.get(name, one.default)) for name, one in self.parameters.items() if name in self.flags)
        return {one.name: value for one, value in values if value != one.default or self.flags[one.name].required}


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _words(name: str, flag: Flag, value: Any) -> Iterator[str]:
    value = getattr(value, "checkpoint", value)
    if isinstance(value, bool):
        yield flag_name(name if value else f"no_{name}")
    elif isinstance(value, str | int | float | os.PathLike | Checkpoint):
        text = flag.without_secrets(value.name if isinstance(value, Checkpoint) else str(value))
        yield from [text] if flag.positional else [flag_name(name), text]
    elif get_origin(flag.type) is list:
        yield from (word for one in value or () for word in _words(name, flag, one))
