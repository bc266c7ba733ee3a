"""A checkpoint's tokenizer and chat template."""

from __future__ import annotations

import json
from collections.abc import Sequence

from workbench.checkpoint import transformers_private
from workbench.checkpoint.folder import GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from workbench.checkpoint.model import Checkpoint
from workbench.errors import WorkbenchError
from workbench.inputs.prompt_rows import Answered, Chat, Prompt

TEMPLATE, OLD_TEMPLATE = "chat_template.jinja", "chat_template.json"
_SPARE_TOKENS = 256  # where text is cut, its last few tokens may differ from the whole text's


class Tokenizer:
    """Built from `tokenizer.json` alone, so that no code of the checkpoint's can run."""

    def __init__(self, checkpoint: Checkpoint, definition: bytes) -> None:
        import tokenizers

        self._name, self.definition = checkpoint.name, definition
        self._settings = checkpoint.read_settings(TOKENIZER_CONFIG)
        try:
            self._inner = tokenizers.Tokenizer.from_str(definition.decode(json.detect_encoding(definition)))
        except Exception as error:  # the library raises the bare class
            raise WorkbenchError(f"{self._name}/{TOKENIZER} is not a readable tokenizer: {error}.") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        template = (checkpoint.read_settings(OLD_TEMPLATE) or self._settings).get("chat_template")
        if (raw := checkpoint.read_file(TEMPLATE)) is not None:
            template = raw.decode("utf-8-sig", errors="replace")
        if isinstance(template, list):  # several, by name
            template = next(
                (t.get("template") for t in template if isinstance(t, dict) and t.get("name") == "default"), None
            )
        self.chat_template = template if isinstance(template, str) else None

    @staticmethod
    def find(*checkpoints: Checkpoint) -> Tokenizer | None:
        return next((Tokenizer(one, raw) for one in checkpoints if (raw := one.read_file(TOKENIZER)) is not None), None)

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._inner.get_vocab()

    @property
    def added_ids(self) -> set[int]:
        """Of the markers that are no ordinary text."""
        return set(self._inner.get_added_tokens_decoder())

    def encode(self, prompt: Prompt, ask: bool = False, most: int | None = None) -> list[int]:
        """With `most`, only as much of the text is tokenized as gives that many ids."""
        if isinstance(prompt, list):
            return prompt[:most]
        if isinstance(prompt, Answered):
            ids, response = self.encode(prompt.prompt, ask=True, most=most), prompt.response
            if isinstance(response, str):
                held = prompt.maybe_whole and response.strip() in self.decode(ids)
                response = [] if held else self._encode_text(response, False, most)
            return (ids + response)[:most]
        templated = isinstance(prompt, Chat) and self.chat_template is not None
        if isinstance(prompt, Chat):
            prompt = self.render(prompt, ask) if templated else "\n".join(turn["content"] for turn in prompt.messages)
        return self._encode_text(prompt, not templated, most)

    def _encode_text(self, prompt: str, special: bool, most: int | None) -> list[int]:
        length = len(prompt) if most is None else 4 * (most + _SPARE_TOKENS)
        while True:
            text = prompt[:length].encode(errors="replace").decode()
            ids = self._inner.encode(text, add_special_tokens=special).ids
            if most is None or length >= len(prompt) or len(ids) >= most + _SPARE_TOKENS:
                return ids[:most]
            length *= 2

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def single_id(self, text: str) -> int | None:
        """Of the one token that is this text."""
        ids = self._inner.encode(text, add_special_tokens=False).ids
        return ids[0] if len(ids) == 1 else None

    def end_id(self) -> int | None:
        return self._inner.token_to_id(self.named_tokens.get("eos_token", ""))

    @property
    def named_tokens(self) -> dict[str, str]:
        named = {key: value for key, value in self._settings.items() if key.endswith("_token")}
        texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        return {key: value for key, value in texts.items() if isinstance(value, str)}

    def render(self, chat: Chat, ask: bool) -> str:
        variables = self.named_tokens | (chat.kwargs or {})
        try:
            return transformers_private.render_chat(
                self.chat_template, chat.messages, chat.tools, add_generation_prompt=ask, **variables
            )
        except Exception as error:  # a template may raise anything
            transformers_private.require_chat_rendering()
            raise WorkbenchError(f"The chat template in {self._name} fails on these messages: {error}") from None


def stop_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> set[int]:
    """The ids that end a generation. The generation config overrules the model's config."""
    configs = checkpoint.read_settings(GENERATION_CONFIG), checkpoint.config, checkpoint.text_config
    configured = next((ids for config in configs if (ids := config.get("eos_token_id")) is not None), None)
    stated = configured, tokenizer.end_id() if tokenizer else None
    return {id for ids in stated for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)}
