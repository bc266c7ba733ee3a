"""One row of a prompt file as a prompt with its response. A row with text or tokens that would be lost is refused."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError

# In each, the first that a row has is read.
_PROMPT_IDS = ("prompt_token_ids", "prompt_ids")
_SEQUENCE_IDS = ("input_ids", "token_ids")  # with the response or without
_PROMPTS = ("messages", "prompt", "text")
_RESPONSE_IDS = tuple(f"{name}_{ids}" for name in ("response", "output", "completion") for ids in ("token_ids", "ids"))
_RESPONSES = ("response", "completion", "output", "generated_text", "answer")
PROMPT_FIELDS = (*_PROMPT_IDS, *_SEQUENCE_IDS, *_PROMPTS)
_KWARGS = "chat_template_kwargs"
JSON_FIELDS = (*_PROMPT_IDS, *_SEQUENCE_IDS, *_RESPONSE_IDS, "messages", _KWARGS)  # a table's cell holds these as JSON

_TURN_FIELDS = ("role", "content", "name", "tool_calls", "function_call", "reasoning", "reasoning_content", "thinking")
_TEXT_NAMES = (*_PROMPTS, *_RESPONSES[:-1], "content", "instruction", "input", "question", "context", "chosen")
_METADATA_NAME = re.compile(
    r"(.*_)?(id|masks?|labels?|logprobs|params|meta|metadata|info|tags?|category|source|date|time|timestamp|at|notes?"
    r"|comments?|title|topic|author|license|url|path|model|stop|reason)|(position|token_type|stop_token)_ids"
)
_LABEL = re.compile(r"[!-~]*|(\S{1,20} ){1,2}\S{1,20}|\S{1,8}|[\W\d]*")  # an identifier, a few words or a number


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    kwargs: dict[str, Any] | None = None  # for the chat template


class Answered(NamedTuple):
    """A prompt and its response, of which only one is token ids."""

    prompt: str | Chat | list[int]
    response: str | list[int]
    maybe_whole: bool  # the prompt's ids may end with the response already


Prompt = str | Chat | list[int] | Answered


def is_ids(value: object) -> bool:
    return bool(value) and isinstance(value, list) and all(type(id) is int and id >= 0 for id in value)


def is_chat(value: object) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) and "\n" in text else ""
        cause = getattr(error, "msg", error)
        raise WorkbenchError(f"{where}{line}: broken JSON ({cause}). Give an array, or one object a line.") from None


def read_row(row: Any, where: str) -> Prompt:
    if not isinstance(row, dict):
        return _prompt(row, where)
    left = {name: value for name, value in row.items() if value not in (None, "", [])}

    def take(names: tuple[str, ...]) -> Any:
        return next((left.pop(name) for name in names if name in left), None)

    ids, sequence, response_ids = take(_PROMPT_IDS), take(_SEQUENCE_IDS), take(_RESPONSE_IDS)
    text, response = take(_PROMPTS), take(_RESPONSES)
    if text is None and "" in (row.get("text"), row.get("prompt")):
        text = ""
    if not all(one is None or is_ids(one) for one in (ids, sequence, response_ids)):
        raise WorkbenchError(f"{where}: token ids must be a list of whole numbers.")
    # Beside a prompt, an engine's `token_ids` and `text` are the response, and a data set's are the whole sequence.
    if ids and sequence:
        rest = sequence[len(ids) :] if sequence[: len(ids)] == ids else sequence
        if rest and response_ids not in (None, rest):
            raise WorkbenchError(f"{where} holds two different responses as token ids. Remove one.")
        response_ids = rest or response_ids
    if isinstance(text, str) and isinstance(left.get("text"), str):
        if text in left["text"] and str(response or "") in left["text"]:
            text, response = left.pop("text"), None
        elif response is None:
            response = left.pop("text")
    prompt = _prompt(ids or sequence or text, where, take(("system",)), take(("tools",)), take((_KWARGS,)))
    _refuse_unread(left, [text, response], where)
    return _with_response(prompt, response_ids or response, bool(sequence and not ids), where)


def _prompt(
    given: Any, where: str, system: Any = None, tools: Any = None, kwargs: Any = None
) -> str | Chat | list[int]:
    if isinstance(given, str) and (system or tools or kwargs):
        given = [{"role": "user", "content": given}]
    if isinstance(given, str) or is_ids(given):
        return given
    if not is_chat(given):
        raise WorkbenchError(
            f"{where}: expected an object with `text`, `prompt`, `input_ids`, or `messages` with a `role` each."
        )
    if isinstance(tools, str):  # as many data sets store them
        tools = parse_json(tools, f"{where}, `tools`")
    if not (isinstance(tools, list | None) and isinstance(kwargs, dict | None)):
        raise WorkbenchError(f"{where}: `tools` must be a list, and `{_KWARGS}` an object.")
    if system and system != given[0].get("content"):
        given = [{"role": "system", "content": system}, *given]
    return Chat([_turn(turn, where) for turn in given], tools, kwargs)


def _turn(turn: dict[str, Any], where: str) -> dict[str, Any]:
    content = turn.get("content")
    parts = content if isinstance(content, list) else [] if content is None else [content]
    if kinds := [part.get("type") for part in parts if isinstance(part, dict) and part.get("text") is None]:
        raise WorkbenchError(f"{where}: a message has a part of type `{kinds[0]}`. Only text can be measured.")
    text = "".join(str(part["text"] if isinstance(part, dict) else part) for part in parts)
    _refuse_unread({name: value for name, value in turn.items() if name not in _TURN_FIELDS}, text, where)
    return turn | {"content": text}


def _with_response(prompt: str | Chat | list[int], response: Any, maybe_whole: bool, where: str) -> Prompt:
    if response is None:
        return prompt
    if isinstance(response, int | float):
        response = str(response)
    if is_ids(response) and isinstance(prompt, list):
        return prompt if maybe_whole and prompt[-len(response) :] == response else prompt + response
    if isinstance(prompt, Chat) and (is_chat(response) or isinstance(response, str)):
        turns = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
        added = [_turn(turn, where) for turn in turns]
        return prompt if prompt.messages[-len(added) :] == added else prompt._replace(messages=prompt.messages + added)
    if isinstance(response, str) and isinstance(prompt, str):
        return prompt + response
    if isinstance(response, str) or is_ids(response):
        return Answered(prompt, response, maybe_whole)
    raise WorkbenchError(f"{where}: a response must be text or token ids, or messages that follow other messages.")


def _refuse_unread(fields: dict[str, Any], read: Any, where: str) -> None:
    for name, value in fields.items():
        for piece in _contents(str(name).lower(), value):
            if not any(str(piece).strip() in text for text in _strings(read)):
                raise WorkbenchError(
                    f"{where}: `{name}` holds text or tokens that would not be measured. "
                    "Move them into `prompt`, `messages` or `response`, or remove the field."
                )


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _strings(inner)


def _contents(name: str, value: Any) -> Iterator[str | list[int]]:
    """The text and token ids in a field, less labels and other facts about the row."""
    if _METADATA_NAME.fullmatch(name.replace(" ", "_")):
        return
    if is_ids(value):
        if name in _TEXT_NAMES or re.search("token|ids$|responses", name):
            yield value
    elif isinstance(value, str):
        if name in _TEXT_NAMES or not _LABEL.fullmatch(value.strip()):
            yield value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _contents(str(key).lower(), inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _contents(name, inner)
