"""Makes a field of chats: each row is rendered and tokenised as one string, and its replies' tokens get loss."""

import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from converters.fields import scalars
from converters.fields.chat.borders import END, GUARD, START, ChatEncoder, require_borders
from converters.fields.chat.conversation import Completion, column_cells, conversation
from converters.fields.chat.messages import AudioPart, Message, Reply, as_text, options_of, parts_of, tools_of
from converters.fields.chat.settings import ChatSettings
from converters.fields.spec import Target
from converters.reading.rows import BadRow, Rows
from jaxdata.errors import ConfigError
from jaxdata.fields import Ragged, join_loss
from jaxdata.text.encoder import any_of
from jaxdata.text.templates import allowed_specials

if TYPE_CHECKING:
    from converters.fields.chat.content import CheckedTemplate
    from converters.fields.chat.spec import ChatSpec

_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_DEPTH = 64
_BASE64_CLIP = r'("data":\s*"|"data:[\w/+.-]*;base64,)[A-Za-z0-9+/=]{64,}"'
"""The raw text goes without such a clip, which would otherwise stay when its field of audio is dropped."""


class ChatMaker:
    def __init__(self, spec: "ChatSpec", target: Target) -> None:
        self._name, self._spec, encoder = target.name, spec, target.encoder()
        self._settings: ChatSettings = target.settings
        self._encode = ChatEncoder(self._name, encoder)
        self._added_tokens = encoder.added_tokens
        allowed = allowed_specials(self._name, spec.allow_special, encoder)
        spellings = {number: token for token, number in self._encode.specials.items()}
        self._opening = "".join(spellings.get(each, "") for each in self._settings.prefix)
        self._eos = spellings.get(-1 if self._settings.eos is None else self._settings.eos)
        self._spelled = any_of(token for token in self._encode.specials if token not in allowed)
        self._template = functools.cache(self._compile)

    def _compile(self, for_tools: bool) -> "CheckedTemplate":
        # Only workers with chats wait for Jinja to load.
        from converters.fields.chat.content import CheckedTemplate
        from converters.fields.chat.template import ChatTemplate

        templates = self._settings.templates
        source = (for_tools and templates.get("tool_use")) or templates.get("default")
        if not source:
            raise ConfigError(
                f"fields.{self._name}: the tokenizer {self._spec.tokenizer} has no chat template. Name that of an "
                f"instruction-tuned model, or give a template's file: fields.{self._name}.chat_template=FILE."
            )
        tokens = ({"eos_token": self._eos} if self._eos else {}) | self._settings.tokens
        return CheckedTemplate(ChatTemplate(source, tokens, self._added_tokens, self._name))

    def __call__(self, rows: Rows) -> Ragged:
        spec, name = self._spec, self._name
        columns = {column: column_cells(rows.column(column)) for column in spec.own_columns(name)}
        self._reject_bad_replies(rows)
        reply = spec.columns(name)[-1]
        rendered = self._render_all(columns, reply, spec.versus, rows)
        tokens, loss = self._encode(rendered, rows)
        if spec.versus:
            _begin_together(tokens, loss, *self._encode(self._render_all(columns, spec.versus, reply, rows), rows))
        present = np.array([text is not None for text in rendered], bool)
        raw = {column: as_text(values, rows) for column, values in columns.items()}
        if spec.clips:
            raw = {column: pc.replace_substring_regex(each, _BASE64_CLIP, r'\1"') for column, each in raw.items()}
        raw_text = pa.table(raw)
        return Ragged(join_loss(tokens.values, loss), tokens.lengths, present, raw_text=raw_text)

    def _reject_bad_replies(self, rows: Rows) -> None:
        if label := self._spec.label:
            as_written = Rows({}, rows.keys, untyped=True)  # raw text holds a label as `true` or `false`
            as_written.rejected = rows.rejected
            is_bad = [each == 0 for each in scalars.numbers(rows.column(label), as_written, label).to_pylist()]
            rows.reject(np.array(is_bad, bool), "labelled_bad", f"{self._name}: its {label} is false")

    def _render_all(
        self, columns: Mapping[str, list[Any]], reply: str, other: str | None, rows: Rows
    ) -> list[str | None]:
        rendered: list[str | None] = [None] * len(rows)
        for row in np.flatnonzero(rows.kept).tolist():
            with rows.rejecting(row, self._name):
                rendered[row] = self._render({column: values[row] for column, values in columns.items()}, reply, other)
        return rendered

    def _render(self, values: dict[str, Any], reply: str, other: str | None) -> str | None:
        spec = self._spec
        chat = conversation(self._name, spec, values, reply, other)
        if chat is None:
            if not spec.optional:
                named = " or ".join([*spec.columns(self._name)[:-1], reply])
                raise BadRow("null_value", f"{named} is null or absent; `optional: true` admits that")
            return None
        if isinstance(chat, Completion):
            return self._plain(chat)
        if not spec.prompt_only and Reply not in map(type, chat):
            raise BadRow("no_loss", "it has no reply of the assistant that could have loss")
        clips = sum(isinstance(part, AudioPart) for message in chat for part in parts_of(message))
        if clips > spec.clips:
            raise BadRow("wrong_clips", f"it has {clips} clips of audio, and the field's `clips` is {spec.clips}")
        if clips and any(type(each) is Reply and AudioPart in map(type, parts_of(each)) for each in chat):
            raise BadRow("wrong_clips", "a reply holds audio, and only its text could have loss")
        tools = self._guarded(tools_of(values[spec.tools], spec.tools)) if spec.tools else None
        messages = [self._guarded(self._without_stop(each)) for each in chat]
        options = self._guarded(options_of(values[spec.template_options])) if spec.template_options else {}
        text = self._template(tools is not None).render(messages, tools, spec.prompt_only, options)
        return text if spec.prompt_only else require_borders(text)

    def _plain(self, chat: Completion) -> str:
        prompt = self._opening + self._guarded(chat.prompt).removeprefix(self._opening)
        if self._spec.prompt_only:
            return prompt
        if self._eos is None:
            raise ConfigError(f"fields.{self._name}: a completion ends with a special token. Name it under `eos`.")
        return f"{prompt}{START}{self._guarded(chat.completion.removesuffix(self._eos))}{self._eos}{END}"

    def _without_stop(self, message: Message) -> Message:
        """The template ends a reply, so an end token that the reply spells as a token would come twice."""
        if type(message) is Reply and self._eos in (self._spec.allow_special or ()) and type(message["content"]) is str:
            return Reply(message, content=message["content"].removesuffix(self._eos))
        return message

    def _guarded(self, value: Any, depth: int = _MAX_DEPTH) -> Any:
        if isinstance(value, str):
            if not value.isascii() and _SURROGATE.search(value):
                raise BadRow("text_encoding_error", "a message is not valid Unicode")
            return self._spelled.sub(lambda spelled: GUARD.join(spelled[0]), value)
        if not depth:
            raise BadRow("wrong_type", f"a message may nest {_MAX_DEPTH} levels at most")
        if isinstance(value, Mapping):
            guarded = {self._guarded(key): self._guarded(each, depth - 1) for key, each in value.items()}
            return Reply(guarded) if type(value) is Reply else guarded
        return [self._guarded(each, depth - 1) for each in value] if isinstance(value, list) else value


def _begin_together(tokens: Ragged, loss: np.ndarray, other: Ragged, other_loss: np.ndarray) -> None:
    """Gives both halves of a pair one prompt, where its last token merges with only one of the replies."""
    own, theirs = (np.split(each, np.cumsum(ids.lengths)[:-1]) for each, ids in ((loss, tokens), (other_loss, other)))
    for mask, other_mask in zip(own, theirs, strict=True):
        if mask.any() and other_mask.any():
            mask[other_mask.argmax() : mask.argmax()] = True
