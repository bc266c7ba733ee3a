"""What leaves the machine in a report holds no access token or home path, and the user's prompts only if asked."""

import os
import re
from collections.abc import Callable
from dataclasses import is_dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import Any

from workbench.measure.trace.records import TraceToken
from workbench.resources import DEMO_PROMPT
from workbench.result import JobResult

_SECRET_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "JUPYTER_TOKEN")
_SECRETS = (
    r"hf_[A-Za-z0-9]{16,}",
    r"(?<=://)[^/\s@]{1,500}(?=@)",
    r"(?<=[?&]token=)[^&\s'\"`]+",
    r"(?<=Bearer )[\w.~+/=-]{16,}",
)
# A saved result may come from someone else's machine.
_HOMES = (r"/(?:home|Users)/[^/\s'\"`]+", r"[A-Za-z]:\\Users\\[^\\\s'\"`]+", r"/root(?![\w.-])")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"'"|[^\s'])+""")  # as shlex.join writes them
_UNQUOTED = "The prompts are not quoted. With `--quote-prompts`, the report shows them."


def shareable(result: JobResult, quote_prompts: bool = False) -> JobResult:
    if not quote_prompts and (unquoted := _without_prompts(result)) != result:
        result = replace(unquoted, notes=[*result.notes, _UNQUOTED])
    own = [re.escape(value) for name in _SECRET_VARIABLES if len(value := os.environ.get(name, "").strip()) >= 8]
    secrets = re.compile("|".join([*own, *_SECRETS]))
    home = os.path.expanduser("~")  # noqa: PTH111 (Path.home raises where there is none)
    paths = sorted({home.rstrip("/"), os.path.realpath(home).rstrip("/")} - {"", "~"}, key=len, reverse=True)
    exact = [rf"{re.escape(path)}(?![\w-])" for path in paths]
    # Homes are often mounted deeper, as in /mnt/nfs/home/ada, and the whole prefix goes.
    homes = re.compile(rf"(?<![\w.-])(?:{'|'.join(exact + list(_HOMES))}|(?:/[\w.-]+){{1,4}}?{_HOMES[0]})")
    if result.traced:
        tokens = _without_matches(result.traced.tokens, secrets, homes)
        result = replace(result, traced=replace(result.traced, tokens=tokens))
    clean = with_strings(result, lambda text: homes.sub("~", secrets.sub("[hidden]", text)))
    return replace(clean, reproduce=_SHELL_WORD.sub(_tilde_outside, clean.reproduce))


def _without_matches(tokens: list[TraceToken], *patterns: re.Pattern[str]) -> list[TraceToken]:
    """A trace has every token of a prompt, and a secret that is spread over several matches in none of them."""
    kept = []
    for _, group in groupby(tokens, lambda token: token.prompt):
        prompt = list(group)
        text = "".join(token.text for token in prompt)
        hidden = {at for pattern in patterns for found in pattern.finditer(text) for at in range(*found.span())}
        spans = pairwise(accumulate((len(token.text) for token in prompt), initial=0))
        kept += [
            token if hidden.isdisjoint(range(*span)) else replace(token, text="…")
            for token, span in zip(prompt, spans, strict=True)
        ]
    return kept


def _without_prompts(result: JobResult) -> JobResult:
    """Less their tokens, and what a model answered to them. The figures stay."""
    result = replace(result, before=result.before and _without_prompts(result.before))
    if (traced := result.traced) and not traced.builtin_prompts:
        result = replace(result, traced=replace(traced, tokens=[replace(token, text="") for token in traced.tokens]))
    output, server = result.output, result.server
    if output and output.builtin_prompts:
        return replace(result, generations=[made for made in result.generations if made.prompt == DEMO_PROMPT])
    if output:
        output = replace(output, worst_tokens=[], kl_by_prompt=[replace(one, text="") for one in output.kl_by_prompt])
    if server:
        server = replace(server, by_token=[replace(token, text="") for token in server.by_token])
    layers = [replace(layer, worst_tokens=[]) for layer in result.layers]
    return replace(result, output=output, server=server, layers=layers, generations=[])


def _tilde_outside(word: re.Match[str]) -> str:
    """A shell expands `~/'my model'`, but not `'~/my model'`."""
    return f"~/'{word[0][3:]}" if word[0].startswith("'~/") else word[0]


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return type(value)(item if type(item) is float else with_strings(item, change) for item in value)
    if isinstance(value, dict):
        return {with_strings(key, change): with_strings(item, change) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: with_strings(item, change) for name, item in vars(value).items()})
    return value
