"""The model's vocabulary, chat template and stop tokens against the reference's, by what they do."""

from collections.abc import Iterator

import jinja2

from workbench.checkpoint.folder import TOKENIZER_CONFIG
from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.coverage import TOKENIZER, Check, not_asked, not_run, ran
from workbench.diagnosis.finding import Claim, Finding, claim, counted, finding, quoted
from workbench.errors import LibraryChanged, WorkbenchError
from workbench.inputs.auto_tokenizer import LOADED_FILES, as_transformers_loads
from workbench.inputs.prompt_rows import Chat
from workbench.inputs.prompts import read_prompts
from workbench.inputs.tokenizer import OLD_TEMPLATE, TEMPLATE, Tokenizer, stop_tokens

_TURNS = [{"role": role, "content": f"The {role}'s words."} for role in ("system", "user", "assistant", "user")]
_TOOL = {
    "type": "function",
    "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}},
}
_CHATS = Chat(_TURNS[1:2]), Chat(_TURNS[1:]), Chat(_TURNS), Chat(_TURNS[1:2], [_TOOL])
_AWKWARD_TEXT = "  Mixed CASE, 1234567.89 and naïve e\u0301;\tcamelCase_x\r\n\n中文 🙂 "


# What engines read where there is no `tokenizer.json`. We cannot run these, so only equal bytes settle them.
OTHER_VOCABULARIES = (
    *("vocab.json", "merges.txt", "vocab.txt", "added_tokens.json", "special_tokens_map.json"),
    *("tokenizer.model", "spiece.model", "tiktoken.model", "qwen.tiktoken", "tekken.json"),
)


def check_tokenizer(model: Checkpoint, reference: Checkpoint) -> Iterator[Check]:
    own, wanted = Tokenizer.find(model), Tokenizer.find(reference)
    try:
        findings = list(_changes(model, reference))
    except LibraryChanged as error:
        yield not_run(TOKENIZER, str(error))
        return
    if own and wanted:
        try:
            findings = findings or list(_as_loaded(model, reference, wanted))
        except WorkbenchError as error:
            yield not_run(TOKENIZER, f"its settings differ, and {error}")
        yield ran(TOKENIZER, "The vocabulary, chat template and stop tokens against the reference's.", findings)
        if not findings and wanted.chat_template and _source(own.chat_template) != _source(wanted.chat_template):
            yield not_run(
                TOKENIZER, "it differs from the reference's in what our samples do not reach", "the chat template"
            )
        return
    yield ran(TOKENIZER, "The stop tokens against the reference's.", findings)
    names = (*OTHER_VOCABULARIES, TOKENIZER_CONFIG, TEMPLATE, OLD_TEMPLATE)
    if not own and all(model.read_file(name) is None for name in names):
        yield not_asked(TOKENIZER, "this checkpoint has no tokenizer, so it must be served with another's")
    elif own or wanted:
        yield not_run(TOKENIZER, f"there is no tokenizer.json in {(reference if own else model).name}")
    elif differing := [name for name in names if model.read_file(name) != reference.read_file(name)]:
        yield not_run(TOKENIZER, f"`{differing[0]}` differs, and there is no tokenizer.json to tell if that matters")


def _source(template: str | None) -> list[str]:
    """Less comments, and spaces within tags."""
    try:
        lexed = list(jinja2.Environment(trim_blocks=True, lstrip_blocks=True).lex(template or ""))
    except jinja2.TemplateSyntaxError:
        return [template or ""]
    return [text for _, kind, text in lexed if kind != "whitespace" and not kind.startswith("comment")]


def _as_loaded(model: Checkpoint, reference: Checkpoint, wanted: Tokenizer) -> Iterator[Finding]:
    """Engines load a tokenizer through transformers, whose classes and settings may overrule `tokenizer.json`."""
    if all(model.read_file(name) == reference.read_file(name) for name in LOADED_FILES):
        return
    texts = [*_samples(), wanted.decode(sorted(wanted.added_ids))]
    expected = as_transformers_loads(reference, texts)
    try:
        got = as_transformers_loads(model, texts)
    except WorkbenchError as error:
        yield _mismatch("settings", "error", claim("The tokenizer cannot be loaded", f": {error}."))
        return
    if differing := [what for what in expected if got[what] != expected[what]]:
        opening = claim("The tokenizer differs from the reference's", f" as transformers loads it, in {differing[0]}.")
        yield _mismatch("settings", "error", opening)


def _samples() -> list[str]:
    return [_AWKWARD_TEXT, *(prompt for prompt in read_prompts(None) if isinstance(prompt, str))]


def _changes(model: Checkpoint, reference: Checkpoint) -> Iterator[Finding]:
    own, wanted = Tokenizer.find(model), Tokenizer.find(reference)
    if own and wanted:
        if found := _vocabulary(own, wanted):
            yield found
            return  # ids now mean other things
        yield from _template(own, wanted)
    if wanted or not own:
        yield from _stops(model, reference, own or wanted, wanted)


def _mismatch(fault: str, severity: str, opening: Claim, *sentences: str) -> Finding:
    fix = "take it from the reference again."
    return finding("tokenizer-mismatch", severity, [], opening, *sentences, fix=fix, fault=fault)


def _vocabulary(own: Tokenizer, wanted: Tokenizer) -> Finding | None:
    """Tokens that were only added, such as one for padding, change nothing."""
    if own.definition == wanted.definition:
        return None
    ids, opening = own.vocabulary, claim("The vocabulary in `tokenizer.json` differs from the reference's", ":")
    if moved := sorted((id, token) for token, id in wanted.vocabulary.items() if ids.get(token) != id):
        id, token = moved[0]
        example = f"{quoted(token)} is {ids.get(token, 'absent')} and should be {id}."
        return _mismatch("vocabulary", "error", opening, f"{counted(len(moved), 'token')} lost or moved.", example)
    for text in _samples():
        if own.encode(text) != wanted.encode(text):
            return _mismatch("vocabulary", "error", opening, f"it gives other ids for {quoted(text, 60)}.")
    return None


def _template(own: Tokenizer, wanted: Tokenizer) -> Iterator[Finding]:
    same = own.chat_template == wanted.chat_template and own.named_tokens == wanted.named_tokens
    if same or wanted.chat_template is None:
        return
    if own.chat_template is None:
        yield _mismatch("template", "error", claim("The reference has a chat template, and this checkpoint has none"))
        return
    for chat in _CHATS:
        got, expected = _rendered(own, chat), _rendered(wanted, chat)
        if expected is not None and got != expected:
            at = next((i for i, (a, b) in enumerate(zip(got or "", expected, strict=False)) if a != b), None)
            start = max((min(len(got or ""), len(expected)) if at is None else at) - 20, 0)
            gives = "fails" if got is None else f"gives {got[start : start + 80]!r}"
            yield _mismatch(
                "template",
                "warning" if chat.tools else "error",
                claim(
                    "The chat template differs from the reference's", " for chats with tools:" if chat.tools else ":"
                ),
                f"it {gives} where that gives {expected[start : start + 80]!r}.",
            )
            return


def _rendered(tokenizer: Tokenizer, chat: Chat) -> str | None:
    try:
        return tokenizer.render(chat, ask=True)
    except LibraryChanged:
        raise
    except WorkbenchError:  # many templates refuse a system turn
        return None


def _stops(
    model: Checkpoint, reference: Checkpoint, own: Tokenizer | None, wanted: Tokenizer | None
) -> Iterator[Finding]:
    got, expected = stop_tokens(model, own), stop_tokens(reference, wanted)
    if got == expected or not expected:
        return
    # Some engines read only the configs' stop tokens, and some only the tokenizer's.
    lost = bool(expected - got or stop_tokens(reference, None) - stop_tokens(model, None))
    lost |= own is not None and wanted is not None and own.end_id() != wanted.end_id()
    ordinary = wanted is not None and not got - expected <= wanted.added_ids
    yield _mismatch(
        "stop-tokens",
        "error" if lost or ordinary else "warning",
        claim("The stop tokens differ from the reference's", f": `eos_token_id` and `eos_token` give {sorted(got)},"),
        f"and should give {sorted(expected)}.",
        "Generation may run on past its end." if lost else "Generation may stop early.",
    )
