"""A pasted shell line as words and variables. Nothing in it is run or expanded, and no message repeats it."""

import re
import shlex
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from workbench.errors import WorkbenchError

MAX_LINE = 100_000
UNEXPANDED = "$"
_SUBSTITUTION = re.compile(r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`")
_CONTINUATION = re.compile(r"\\[ \t]*(?:\n|$)|(?<=\s)\\(?=\s)")  # also where pasting has joined the lines
_COMMENT = re.compile(r"""^\s*#.*$|\s#[^'"\n]*$""", re.MULTILINE)
_REDIRECTED = re.compile(r"(?<=\s)\d(?=>)")
_ASSIGNMENT = re.compile(r"(?:--env=|-e)?([A-Z_][A-Z0-9_]*)=(.*)", re.DOTALL)
_TYPOGRAPHY = str.maketrans({"\u00a0": " ", "\ufeff": None, "\r": None, "“": '"', "”": '"', "‘": "'", "’": "'"})


class Command(NamedTuple):
    arguments: list[str]  # the engine's
    variables: dict[str, str]


def read_command(line: str, find_start: Callable[[list[str]], int | None]) -> Command | None:
    """`find_start` says at which word the engine's arguments begin. None if the line does not start that engine."""
    words = _words(line)
    start = find_start(words)
    if start is None:  # it may be inside `bash -c "…"`
        inner = next((at + 1 for at, word in enumerate(words[:-1]) if word in ("-c", "-lc")), 0)
        words[inner : inner + 1] = [*_words(words[inner]), ";"] if inner else words[:1]
        start = find_start(words)
    if start is None and not all(map(_ASSIGNMENT.fullmatch, takewhile(lambda word: word[:1] != "-", words))):
        return None
    if start is None:  # only variables and flags
        start = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
    variables = {match[1]: match[2] for word in words[:start] if (match := _ASSIGNMENT.fullmatch(word))}
    return Command(list(takewhile(lambda word: not re.fullmatch(r"[;&|<>()]+", word), words[start:])), variables)


def _words(line: str) -> list[str]:
    if len(line) > MAX_LINE:
        raise WorkbenchError(f"--launch is longer than the limit of {MAX_LINE:,} characters.")
    text = _COMMENT.sub("", line.translate(_TYPOGRAPHY))
    text = _REDIRECTED.sub("", _SUBSTITUTION.sub(UNEXPANDED, _CONTINUATION.sub(" ", text)))
    lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(lexer)
    except ValueError:
        raise WorkbenchError("--launch has a quote that is never closed.") from None
