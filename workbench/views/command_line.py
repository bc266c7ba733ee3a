"""A result's `reproduce` line in parts, for views that give a command of their own."""

import shlex
from itertools import pairwise, takewhile
from typing import NamedTuple

PROGRAM = "fp8-workbench"


class CommandLine(NamedTuple):
    name: str
    arguments: list[str]
    flags: list[tuple[str, str | None]]  # each with its value, if it takes one

    def __str__(self) -> str:
        flags = (word for pair in self.flags for word in pair if word is not None)
        return shlex.join([PROGRAM, self.name, *self.arguments, *flags])

    def has(self, flag: str) -> bool:
        return any(name == flag for name, _ in self.flags)


def command_lines(reproduce: str) -> list[CommandLine]:
    """In the order of running. Empty where the result came from Python that has no command."""
    try:
        words = shlex.split(reproduce)
    except ValueError:
        return []
    ends = [-1, *(at for at, word in enumerate(words) if word == "&&"), len(words)]
    commands = [words[start + 1 : stop] for start, stop in pairwise(ends)]
    if not all(command[1:] and command[0] == PROGRAM for command in commands):
        return []
    return [_parts(name, rest) for _, name, *rest in commands]


def _parts(name: str, words: list[str]) -> CommandLine:
    arguments = list(takewhile(lambda word: not word.startswith("--"), words))
    pairs = pairwise([*words, "--"])
    flags = [(word, None if after.startswith("--") else after) for word, after in pairs if word.startswith("--")]
    return CommandLine(name, arguments, flags)
