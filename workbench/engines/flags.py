"""The flags of a launch line. No message repeats a value, and no secret is kept."""

import re
from collections.abc import Collection, Mapping

from workbench.checkpoint.parsing import MAX_CONFIG_BYTES, read_limited
from workbench.engines.launch import UNEXPANDED
from workbench.errors import WorkbenchError
from workbench.paths import user_path

_PLAIN_VALUE = re.compile(r"[\w,.-]{0,200}")
_SECRET = re.compile(r"key|token$|secret|password")
_NUMBER = re.compile(r"[\d.]{1,9}[kKmM]?")

Flags = dict[str, list[str]]


def read_flags(arguments: list[str], known: Collection[str], aliases: Mapping[str, str]) -> Flags:
    """By full name, with those of `--config FILE`."""
    flags = _flags(arguments, known, aliases)
    if "config" in flags:
        flags = _flags(_words_of_file(" ".join(flags.pop("config"))), known, aliases) | flags
    return flags


def _flags(arguments: list[str], known: Collection[str], aliases: Mapping[str, str]) -> Flags:
    """As in argparse, a name may be cut short and the last one wins. Underscores stand for dashes."""
    flags: Flags = {}
    values: list[str] = []
    for word in arguments:
        if not re.match(r"--?[A-Za-z]", word):
            values.append(word)
            continue
        name, equals, value = word.partition("=")
        head, dot, rest = name.removeprefix("--").partition(".")
        head, values = head.replace("_", "-"), [value] if equals else []
        head = aliases.get(head, head)
        longer = [flag for flag in (*known, "config") if flag.startswith(head)]
        head = longer[0] if len(longer) == 1 and len(head) > 5 else head
        if head.startswith("no-") and head[3:] in known:
            flags[head[3:]] = ["false"]
        else:
            flags[head + dot + rest] = values
    return flags


def _words_of_file(name: str) -> list[str]:
    import yaml

    path = user_path(name)
    try:
        document = yaml.safe_load(read_limited(path, MAX_CONFIG_BYTES // 50)) or {}
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # its own message would quote the file
        mark = getattr(error, "problem_mark", None)
        raise WorkbenchError(f"{path}{f', line {mark.line + 1}' if mark else ''}: broken YAML.") from None
    if not isinstance(document, dict):
        raise WorkbenchError(f"{path}: expected a mapping of flags to values.")
    words: list[str] = []
    for key, value in document.items():
        for name, leaf in ((f".{k}", v) for k, v in value.items()) if isinstance(value, dict) else [("", value)]:
            if leaf is not None and leaf is not False:
                scalar = isinstance(leaf, str | int | float)
                words.append(f"--{key}{name}" + ("" if leaf is True else f"={leaf if scalar else UNEXPANDED}"))
    return words


def plain_value(name: str, values: list[str]) -> str:
    if values and UNEXPANDED in values[0]:
        raise WorkbenchError(f"--launch: {name} is set from the shell, which is never run. Write its value out.")
    if not values or not _PLAIN_VALUE.fullmatch(values[0]):
        raise WorkbenchError(f"--launch: {name} needs a plain value.")
    return values[0]


def whole_number(flag: str, flags: Flags) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", value := plain_value(f"--{flag}", flags[flag])):
        raise WorkbenchError(f"--launch: --{flag} needs a whole number.")
    return int(value)


def harmless_words(flags: Flags, known: Collection[str]) -> tuple[str, ...]:
    """The other flags that can hold no secret."""
    plain = (flag for flag in flags if re.fullmatch(r"[a-z][a-z0-9-]*", flag) and not _SECRET.search(flag))
    kept = [flag for flag in plain if flag not in known and len(flags[flag]) <= 1]
    return tuple(
        word for flag in kept if all(map(_NUMBER.fullmatch, flags[flag])) for word in (f"--{flag}", *flags[flag])
    )
