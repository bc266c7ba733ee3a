"""A result in which every name, prompt and piece of config text tries to be markup."""

from dataclasses import is_dataclass, replace

MARKUP = (
    "</script><img src=x onerror=window.hacked=1>\"'><a href=//x.invalid>`<u>` `` [a](//x.invalid) *b* "
    "@someone #12 %{x} {{ 7*7 }} <!--plotly--> &lt;\n\n# h\n```\n\u202e\x1b[31m"
)
# Fields that the views branch on. A saved result may hold anything in them too, so they are tried apart.
KEYWORDS = {"severity", "status", "role", "tower", "label", "basis", "command"}


def with_markup(value, kept=KEYWORDS):
    if isinstance(value, str):
        return value + MARKUP
    if isinstance(value, list):
        return [with_markup(item, kept) for item in value]
    if isinstance(value, dict):
        return {with_markup(key): with_markup(item, kept) for key, item in value.items()}
    if is_dataclass(value):
        return replace(value, **{name: with_markup(it, kept) for name, it in vars(value).items() if name not in kept})
    return value
