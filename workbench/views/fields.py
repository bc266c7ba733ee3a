"""The dashboard's fields, in place of flags. Messages are written for a terminal, and reworded as they are drawn."""

import re

from markupsafe import escape

_PAGE = {
    "--reference": "BF16 reference",
    "--server": "Server",
    "--engine": "Engines",
    "--gpu": "GPU",
    "--device": "Device",
    "--tokens": "Tokens",
    "--launch": "Launch line",
}
# By the command that a tab runs. Its own fields stand in for the page's.
FIELDS = {
    "": _PAGE,
    "trace": _PAGE
    | {
        "--launch": "Engine to start",
        "--dump": "Or a dump",
        "--layers": "Layers to trace",
        "--tokens": "Tokens to trace",
    },
    "plan": _PAGE | {"--extra": "Extra size"},
    "sync": _PAGE
    | {"--trainer": "Trainer's BF16 checkpoint", "--trainer-fp8": "Its own FP8 codes", "--sender": "Sender"},
    "mismatch": _PAGE
    | {
        "--trainer": "Trainer's BF16 checkpoint",
        "--rollouts": "Rollouts",
        "--previous": "An earlier step",
        "--temperature": "Temperature",
        "--tokens": "Tokens to run",
    },
}
_KEYWORDS = ("--memory", "--prompts", "--tp")  # of `Workbench(…)`, with no field
_FLAG = r"--[a-z][a-z0-9-]*"
# A flag is ours if it stands alone. Longer spans are commands, and after these words it is one of the engine's line.
_MENTION = re.compile(
    rf"(?<!effect of )`(?:compare )?(?P<quoted>{_FLAG})(?: [A-Z]+| (?P<value>[^\s`]+))?`|`[^`]+`"
    rf"|(?<![\w-])(?<!--launch: )(?<!word after )(?P<bare>{_FLAG})"
)


def with_fields(html: str, command: str) -> str:
    """`html` is a message once it is escaped, with its backticks still in it."""

    def reworded(found: re.Match[str]) -> str:
        flag, value = found["quoted"] or found["bare"], found["value"]
        if flag in _KEYWORDS:
            return f"`{flag.removeprefix('--')}={value or ''}`"
        if label := FIELDS[command].get(flag):
            hint = ' title="A field under More options"' if label in _PAGE.values() else ""
            return f'<span class="field-name"{hint}>{escape(label)}</span>' + (f" `{value}`" if value else "")
        return found[0]

    return _MENTION.sub(reworded, html)
