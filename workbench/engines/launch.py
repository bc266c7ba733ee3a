"""A pasted script as commands, words and variables. Nothing in it is run or expanded, and no message repeats it."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from workbench.errors import WorkbenchError

MAX_LINE = 100_000
UNEXPANDED = "$"
ELIDED = "..."  # in place of a value that is not kept
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212"  # what editors make of `-` and `--`
MORE_FLAGS = re.compile(r"(?i)\$\{?(?:[@*].*|\w*(?:ARGS|OPTS|OPTIONS|FLAGS|PARAMS).*|\w+\[.*)")

_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)|`[^`\s][^`\n]*`"
_PLACEHOLDER = r"<[^\s<>&(][^<>\n]{0,200}(?<!\s)(?<!\s\d)>|<\w>"
_PIECE = re.compile(
    rf"""'[^']*'|"(?:\\.|[^"\\])*"|{_SUBSTITUTION}|\$\{{[^}}\n]{{0,200}}\}}|{_PLACEHOLDER}"""
    rf"""|\\[^\s{DASHES}-]|(?<=\w)\\ (?=\w)|\^(?!\s)|[^\s'"`\\;&|<>()^]""",
    re.DOTALL,
)
_WORD = f"(?:{_PIECE.pattern})+"
_TOKEN = re.compile(
    rf"""(?P<skip>```.*?$|\#.*?$|`\#[^`\n]*`|[^\S\n]+"""
    rf"""|[\\`^][^\S\n]*(?:\n|\Z)|[\\`^](?=\s)|\\(?=[{DASHES}-])"""  # continuations: sh, PowerShell and cmd
    rf"""|(?!{_PLACEHOLDER})[\d&]?[<>]+&?[^\S\n]*(?:(?![{DASHES}-]){_WORD})?)"""  # redirections
    rf"""|(?P<word>{_WORD})|(?P<newline>\n[^\S\n]*)|[;&|()]|(?P<open>.)""",
    re.DOTALL | re.MULTILINE,
)
_NAME = r"[A-Z_][A-Z0-9_]*"
_ASSIGNMENT = re.compile(rf"(?:^(?:--env=|--export=|-e|\$[eE]nv:)?|,)({_NAME})=(.*?)(?=,{_NAME}=|\Z)", re.DOTALL)
_NAMED = re.compile(rf"(?<![\w$/<-])(?<!\$\{{)(?:[A-Z]+ENV_)?({_NAME})")  # `$NAME` only reads a variable
_EXPANSION = re.compile(r"\$(?:\(.*\)|\{?\w+\}?)?|`.*`")
_ENV_FILE = re.compile(r"(?i)env(?:ironment)?[-_]?file|dotenv")
_COMMENTED_OUT = re.compile(r"(?m)^ *# *\w.* (?:serve\b|--?\w)")
_SETTERS = ("export", "env", "set", "declare", "eval")
_CONTAINERS = ("docker", "podman", "nerdctl")
_MENTIONS = ("echo", "printf", "pkill", "pgrep", "grep")  # these may name the engine, and do not start it
_TYPOGRAPHY = str.maketrans({"\ufeff": None, "\u200b": None, "\r": None, "“": '"', "”": '"', "‘": "'", "’": "'"})

Words = list[str]
FindStart = Callable[[Words], int | None]  # the word of a command at which an engine's arguments begin


class Command(NamedTuple):
    arguments: Words  # the engine's
    variables: dict[str, str]
    unread: Words  # what may set more variables


def read_command(line: str, *finders: FindStart) -> Command | None:
    """By the first finder that finds a start. None if the line does not start that engine."""
    commands = list(_with_inner(_commands(line)))
    if is_bare(line):
        if _COMMENTED_OUT.search(line) or (line.strip() and not commands):
            raise WorkbenchError("--launch has no command outside a comment. If the `#` is a prompt, leave it out.")
        words = [word for command in commands for word in command]
        start = len(_before_flags(words))
        return _command(line, [words[:start]], words[start:])
    for find in finders:
        starts = [(at, first) for at, words in enumerate(commands) if (first := find(words)) is not None]
        if starts[1:]:
            raise WorkbenchError("--launch starts more than one server. Give one of them at a time.")
        for at, start in starts:
            # In `ab&cd -tp 2` the sign was meant as part of a value, and `cd` as no command.
            cut = re.search(rf"{re.escape(commands[at][-1])}[;&|()]+(?!tee )[^\s;&|()]", line)
            if any(_is_flag(word.lstrip("[")) for words in commands[at + 1 :] for word in words[: None if cut else 1]):
                raise WorkbenchError("--launch has flags after a `;`, `&`, `|` or bracket that ends the command.")
            return _command(line, [*filter(_lasts, commands[:at]), commands[at][:start]], commands[at][start:])
    return None


def _command(line: str, before: list[Words], arguments: Words) -> Command:
    """A variable that the text names anywhere has an unknown value, unless the commands `before` settle it."""
    text = _TOKEN.sub(lambda token: "" if re.match(r"`?#(?!SBATCH|PBS|BSUB)", token[0]) else token[0], line)
    variables, unread = _environment(before, {*_NAMED.findall(text)} - {*arguments})
    return Command(arguments, variables, [*unread, f"--env-file {ELIDED}"] if _ENV_FILE.search(text) else unread)


def is_bare(line: str) -> bool:
    """Whether it has only variables and flags, and so names no engine."""
    return all(_only_sets(_before_flags(words)) for words in _commands(line))


def _is_flag(word: str) -> bool:
    return word.startswith(("-", *DASHES))


def _before_flags(words: Words) -> Words:
    return list(takewhile(lambda word: not _is_flag(word), words))


def _only_sets(words: Words) -> bool:
    return all(word in _SETTERS or _ASSIGNMENT.match(word) for word in words)


def _lasts(words: Words) -> bool:
    """Whether what a command sets is still there for the next."""
    return _only_sets(words) or words[0] in (*_SETTERS, "unset", "source", ".") or bool({*words} & {*_CONTAINERS})


def _environment(commands: list[Words], named: Iterable[str] = ()) -> tuple[dict[str, str], Words]:
    variables, unread = dict.fromkeys(named, UNEXPANDED), []
    for words in commands:
        activates = re.search(r"activate|conda\.sh|shell.* hook", " ".join(words))
        if words[:1] in (["source"], ["."]) and not activates:
            raise WorkbenchError("--launch sources a file, which is never run. Write out the variables that it sets.")
        before = ""
        for word in words:
            variables |= (assigned := dict(_ASSIGNMENT.findall(word)))
            if words[0] == "unset" or (before == "-u" and "env" in words):
                variables.pop(word, None)
            elif _supplies(word) or (before in _SETTERS and _EXPANSION.fullmatch(word) and not activates):
                unread.append(unexpanded_name(word))
            before = before if assigned else word
    return variables, unread


def unexpanded_name(word: str) -> str:
    """Of a word that the shell would supply. Anything but a variable's name might be a secret."""
    name = re.fullmatch(r"\$\{?([A-Z_]{1,40})(?:\W.*)?", word)
    return UNEXPANDED + (name[1] if name else "@")


def _with_inner(commands: list[Words]) -> Iterator[Words]:
    """Opens up each `bash -c "…"`. What stands before it applies to all inside."""
    for words in commands:
        script = next((at + 1 for at, word in enumerate(words[:-1]) if re.fullmatch(r"-[a-z]{0,3}c", word)), 0)
        if script and any(re.fullmatch(r"(?:.*[/=])?(?:ba|z|da)?sh", word) for word in words[:script]):
            variables, unread = _environment([words[:script]])
            yield ["env", *map("=".join, variables.items()), *unread]
            yield from _with_inner(_commands(words[script]))
        elif words[0] not in _MENTIONS:
            yield words


def _commands(line: str) -> list[Words]:
    """Pasting loses backslashes, so a line that opens with a flag, or is indented, goes on with the last."""
    if len(line) > MAX_LINE:
        raise WorkbenchError(f"--launch is longer than the limit of {MAX_LINE:,} characters.")
    commands: list[Words] = [[]]
    newline, indent = "", 0
    for token in _TOKEN.finditer("\n" + line.translate(_TYPOGRAPHY)):
        if token["open"]:
            raise WorkbenchError("--launch has a quote that is never closed.")
        if token["newline"]:
            newline = token[0]
        elif token["word"]:
            word = _PIECE.sub(_unquoted, token[0])
            if newline and not (commands[-1] and (_is_flag(word) or len(newline) > indent or _supplies(word))):
                commands.append([])
                indent = len(newline)
            newline = ""
            if commands[-1] or token[0] not in (UNEXPANDED, "!", "do", "then"):  # a prompt, or a keyword
                commands[-1].append(word if commands[-1] else word.removeprefix("!"))
        elif not token["skip"]:
            commands.append([])
    return [words for words in commands if words]


def _supplies(word: str) -> bool:
    return bool(MORE_FLAGS.fullmatch(word)) and not _ASSIGNMENT.match(word)


def _unquoted(piece: re.Match[str]) -> str:
    text = piece[0]
    if text[0] == '"':
        return re.sub(r'\\([$`"\\])', r"\1", text[1:-1])
    if text.startswith(("$(", "`")):
        return UNEXPANDED
    return text[1:-1] if text[0] == "'" else text.removeprefix("\\")
