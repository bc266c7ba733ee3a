"""Sorts a launch line's flags and variables: followed, known not to matter, or unfollowed.

No message repeats a value, and no secret is kept.
"""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from workbench.checkpoint.parsing import MAX_CONFIG_BYTES, Json, read_limited
from workbench.engines.deployment import Deployment, read_count
from workbench.engines.launch import DASHES, ELIDED, MAX_LINE, MORE_FLAGS, UNEXPANDED, Command, Words, unexpanded_name
from workbench.errors import WorkbenchError
from workbench.paths import located, user_path

_PLAIN_VALUE = re.compile(r"[\w,.-]{1,200}")
_FLAG = re.compile(rf"[{DASHES}-]{{1,3}}[A-Za-z]")
_SECRET = re.compile(r"(?:key|token|secret|password)$")
_NUMBER = re.compile(r"[\d.]{1,9}[kKmM]?")
# The endings of a config's keys that hold text. Any other text may be a secret.
_TEXT_KEYS = (
    "types?|act|activation|func|architectures|method|scheme|fmt|format|strategy|targets|ignore|layers|modules|convert"
)
# In JSON: a secret, an address, or what the shell or the engine's parser would turn into something else.
NOT_A_SETTING = re.compile(
    rf'(?i)(?:key|token|secret|password|auth)":|://|[$<]|"(?![^"]*(?:{_TEXT_KEYS})":)[^"]*": (?:\[[^"\]{{]*)?"'
)

Flags = dict[str, Words]


@dataclass(frozen=True)
class Vocabulary:
    """An engine's flags, without their dashes, and its variables. Whatever is not here is unfollowed."""

    followed: Mapping[str, int]  # with the number of values that each takes
    switches: Collection[str]  # these do not matter, and take no value
    valued: Collection[str]  # one value
    lists: Collection[str]  # any number
    dropped: Mapping[str, int]  # these do not matter, and are not written back since some releases refuse them
    usual: Mapping[str, str]  # these do not matter while their value fits the pattern
    unfollowed: Collection[str]  # only those that would be taken for a longer name cut short
    aliases: Mapping[str, str]  # by the whole word
    model: str  # the flag that may stand in place of the first word
    length: str  # the flag that sets the context length
    lifts_length: str  # the variable that lets it pass the model's own
    own_variables: str  # a pattern for all that the engine reads
    harmless_variables: Collection[str]
    followed_variables: Mapping[str, str] = field(default_factory=dict)  # with a pattern for their values
    negates: bool = False  # whether each switch has its `_opposites`

    @cached_property
    def counts(self) -> dict[str, int | None]:
        """How many values each known flag takes. None is any number."""
        counts: dict[str, int | None] = dict.fromkeys((*self.valued, *self.usual, "config"), 1)
        own = dict.fromkeys(self.switches, 0) | dict(self.followed)
        opposites = {other: 0 for name in own if own[name] == 0 and self.negates for other in _opposites(name)}
        return {**opposites, **counts, **own, **dict.fromkeys(self.lists), **self.dropped}

    def full_name(self, word: str) -> str:
        """As in argparse, a name may be cut short. Underscores stand for dashes. An unknown one keeps its dashes."""
        typed = re.sub(f"[{DASHES}_]", "-", word)
        name = typed.lstrip("-")
        if {*word[:2]} & {*DASHES}:  # it no longer shows how many there were
            typed = f"-{name}" if f"-{name}" in self.aliases else f"--{name}"
        if typed in self.aliases:
            return self.aliases[typed]
        if typed == f"--{name}" and name not in self.unfollowed:
            longer = [flag for flag in self.counts if flag.startswith(name) and len(name) > 5]
            if name in self.counts or len(longer) == 1:
                return name if name in self.counts else longer[0]
        joined = any(name.startswith(flag) for flag in self.counts if _SECRET.search(flag))
        if joined or not re.fullmatch(r"--?[A-Za-z][a-z0-9-]{0,70}", typed):
            raise WorkbenchError("--launch has a flag whose name cannot be read. Look for a missing space.")
        return typed


@dataclass
class Launch:
    """The followed flags and variables, and what became of the others."""

    flags: Flags = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    other_words: Words = field(default_factory=list)
    unfollowed: Words = field(default_factory=list)
    length: int = 0

    def value(self, flag: str) -> str:
        (value,) = self.flags[flag]
        if UNEXPANDED in value:
            raise WorkbenchError(f"--launch: --{flag} is set from the shell, which is never run. Write its value out.")
        if not _PLAIN_VALUE.fullmatch(value):
            raise WorkbenchError(f"--launch: --{flag} needs a plain value.")
        return value

    def number(self, flag: str) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", value := self.value(flag)):
            raise WorkbenchError(f"--launch: --{flag} needs a whole number.")
        return int(value)

    def settings(self, flag: str) -> Json:
        """Of a flag that takes JSON."""
        (text,) = self.flags.get(flag, ["{}"])
        if isinstance(settings := _json_value(text or "{}"), dict):
            return settings
        if UNEXPANDED not in text:
            raise WorkbenchError(f"--launch: --{flag} is not a JSON object.")
        self.unfollowed.append(f"--{flag} {ELIDED}")
        return {}

    def fields(self, sizes: Mapping[str, str], named: Mapping[str, str], kernels: Words, overrides: str) -> Json:
        """A `Deployment`'s. `sizes` and `named` give the field of each flag."""
        text = json.dumps(self.settings(overrides), sort_keys=True)
        if withheld := NOT_A_SETTING.search(text):
            self.unfollowed.append(f"--{overrides} {ELIDED}")
        return {
            **{name: self.number(flag) for flag, name in sizes.items() if flag in self.flags},
            **{name: self.value(flag) for flag, name in named.items() if self.flags.get(flag, ["None"]) != ["None"]},
            "flags": tuple((flag, self.value(flag).lower()) for flag in kernels if flag in self.flags),
            "variables": tuple(sorted(self.variables.items())),
            "overrides": "" if withheld or text == "{}" else text,
            "length": self.length,
            "other_words": tuple(self.other_words),
            "unfollowed": tuple(sorted(set(self.unfollowed))),
        }


def given_flags(command: Command, known: Vocabulary, unread: Words) -> Flags:
    """Secrets too. The line's overrule those of `--config FILE`. What the shell supplies is added to `unread`."""
    given = _by_name(_split(command.arguments, known, unread), known)
    if given.get("config", [ELIDED]) != [ELIDED]:
        given = _by_name([*_by_name(_of_file(given.pop("config")[0], known), known).items(), *given.items()], known)
    return given


def read_flags(command: Command, known: Vocabulary) -> Launch:
    launch = Launch(unfollowed=list(command.unread))
    given = given_flags(command, known, launch.unfollowed)
    for name, values in given.items():
        flag = name if name[0] == "-" else f"--{name}"
        if name in known.followed and values != [ELIDED]:
            launch.flags[name] = values
        elif name in known.usual:
            if not re.fullmatch(known.usual[name], values[0]):
                launch.unfollowed.append(f"{flag} {values[0] if _PLAIN_VALUE.fullmatch(values[0]) else ELIDED}")
        elif name not in known.counts or name in (*known.followed, "config"):
            launch.unfollowed.append(f"{flag} {ELIDED}" if values else flag)
        elif _is_written_back(name, values, known):
            launch.other_words += [flag, *values]
    if command.variables.get(known.lifts_length, "").lower() in ("1", "true"):
        launch.other_words.insert(0, f"{known.lifts_length}=1")
    else:
        launch.length = read_count(given.get(known.length, [""])[0]) or 0
    for name, value in command.variables.items():
        if name in known.followed_variables and re.fullmatch(known.followed_variables[name], value):
            launch.variables[name] = value
        elif re.match(known.own_variables, name) and name not in known.harmless_variables:
            launch.unfollowed.append(f"{name}={ELIDED}")
    return launch


def write_line(deployment: Deployment, command: Words) -> str:
    """Adds the variables, and what is not followed, so that the line reads back the same."""
    variables = [f"{name}={value}" for name, value in deployment.variables]
    others = [*deployment.other_words, *(word for entry in deployment.unfollowed for word in entry.split())]
    variables += [word for word in others if "=" in word]
    return shlex.join([*variables, *command, *(word for word in others if "=" not in word)])


def _opposites(name: str) -> set[str]:
    """`--no-enable-x` and `--disable-x` both undo `--enable-x`."""
    if name.startswith("no-"):
        return {name[3:]}
    verb, _, rest = name.partition("-")
    other = {"enable": "disable", "disable": "enable"}.get(verb)
    return {f"no-{name}", f"{other}-{rest}"} if other else {f"no-{name}"}


def _is_written_back(name: str, values: Words, known: Vocabulary) -> bool:
    """Switches and numbers can hold no secret."""
    if name in (*known.dropped, known.model) or _opposites(name) & known.followed.keys() or _SECRET.search(name):
        return False
    return bool(values or known.counts[name] == 0) and all(map(_NUMBER.fullmatch, values))


def _split(arguments: Words, known: Vocabulary, unfollowed: Words) -> Iterator[tuple[str, Words]]:
    """Each flag with its values. Of the words that are left over, one may be the model."""
    groups: list[tuple[str, Words]] = [("", [])]
    for word in arguments:
        if _FLAG.match(word):
            _require_value(*groups[-1], known)  # first, since this word may be the secret that was meant
            name, equals, value = word.partition("=")
            head, dot, path = name.partition(".")
            flag, last = known.full_name(head), groups[-1][0]
            if last in known.lists and _SECRET.search(last) and not re.fullmatch(r"\w.*|-\w{1,3}|--[a-z-]+", flag):
                raise WorkbenchError(f"--launch has a word after --{last} that may be a flag or a secret. Move it.")
            groups.append((flag + dot + path, [value] if equals else []))
        else:
            groups[-1][1].append(word)
    needs_model = all(name != known.model for name, _ in groups)
    for name, words in groups:
        count = 1 if "." in name else known.counts.get(name) if name else 0
        if count is None:
            count = next((at for at, word in enumerate(words) if at and _ends_list(word, known)), len(words))
        for word in words[count:]:
            if word.startswith(UNEXPANDED) and (name or not needs_model or MORE_FLAGS.fullmatch(word)):
                unfollowed.append(unexpanded_name(word))
            elif needs_model and not re.search(rf"=|\s[{DASHES}-]|(?i:^(?:true|false|\d+)$)", word):
                needs_model = False
            else:
                where = f"--{name.partition('.')[0].lstrip('-')}" if name else "the model"
                raise WorkbenchError(f"--launch has a word after {where} that is neither a flag nor a flag's value.")
        if name:
            yield name, words[:count]


def _ends_list(word: str, known: Vocabulary) -> bool:
    """The shell might add flags here, or it is a flag that has lost its dashes."""
    name = word.partition("=")[0].replace("_", "-")
    return word.startswith(UNEXPANDED) or known.aliases.get(f"-{name}", name) in known.followed


def _require_value(name: str, values: Words, known: Vocabulary) -> None:
    head = name.partition(".")[0]
    if not values and (head != name or known.counts.get(name) == 1 or (name in known.lists and name.endswith("key"))):
        raise WorkbenchError(f"--launch: --{head.lstrip('-')} needs a value.")


def _by_name(given: Iterable[tuple[str, Words]], known: Vocabulary) -> Flags:
    """The last one wins. `--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`."""
    flags: Flags = {}
    dotted: Json = {}
    for name, values in given:
        _require_value(name, values, known)
        *path, leaf = name.split(".")
        if not path:
            for other in _opposites(name):
                flags.pop(other, None)
            flags[name] = values
            continue
        place = dotted
        for key in path[:20]:
            place[key] = place[key] if isinstance(place.get(key), dict) else {}
            place = place[key]
        place[leaf.removesuffix("+")] = values[0].split(",") if leaf.endswith("+") else _json_value(values[0])
    return flags | {name: [json.dumps(settings)] for name, settings in dotted.items()}


def _json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _of_file(name: str, known: Vocabulary) -> Iterator[tuple[str, Words]]:
    import yaml

    path = user_path(located(name))
    try:
        document = yaml.safe_load(read_limited(path, MAX_CONFIG_BYTES // 50)) or {}
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # its own message would quote the file
        mark = getattr(error, "problem_mark", None)
        raise WorkbenchError(f"{path}{f', line {mark.line + 1}' if mark else ''}: broken YAML.") from None
    if not isinstance(document, dict):
        raise WorkbenchError(f"{path}: expected a mapping of flags to values.")
    for key, value in document.items():
        head, dot, rest = str(key).partition(".")
        flag = known.full_name(f"--{head}")
        if value is None or value == [] or (value is False and (flag in known.switches or not known.negates)):
            continue
        if isinstance(value, bool) and not dot:
            yield flag if value else known.full_name(f"--no-{flag.lstrip('-')}"), []
            continue
        values = [_text(item) for item in (value[:100] if isinstance(value, list) else [value])]
        if known.counts.get(flag) not in (None, len(values)):
            raise WorkbenchError(f"{path}: `{flag}` takes {'one value' if known.counts[flag] else 'true or false'}.")
        yield flag + dot + rest, values


def _text(value: Any) -> str:
    """Written piece by piece, since YAML's aliases can make a small file stand for a huge value."""
    if isinstance(value, str):
        return value
    text = ""
    try:
        for piece in json.JSONEncoder(default=str).iterencode(value):
            if len(text := text + piece) > MAX_LINE:
                return ELIDED
    except (ValueError, TypeError, RecursionError):
        return ELIDED
    return text
