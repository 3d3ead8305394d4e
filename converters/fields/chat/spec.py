"""The kind `chat`, which is stored as a text field with a loss mask."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic

from converters.fields.chat.clips import add_clips, clip_columns, clip_fields, written_clips
from converters.fields.chat.conversation import HISTORY, PROMPT_COLUMNS, SYSTEM, column_cells, role_of
from converters.fields.chat.maker import ChatMaker
from converters.fields.chat.messages import is_chat, messages_of, text_of
from converters.fields.chat.settings import ChatSettings, load_settings
from converters.fields.late_columns import LateColumn
from converters.fields.spec import Keys, Target
from converters.fields.vocabulary import VocabularySpec, end_token, refuse_spelled_specials, vocabulary_keys
from converters.reading import roles
from converters.reading.rows import BadRow, Rows
from jaxdata.errors import ConfigError
from jaxdata.fields import TextField
from jaxdata.store.format.tokenizer import LoadedTokenizer
from jaxdata.text.templates import TokenId

if TYPE_CHECKING:
    from converters.recipes.sample import Sample

_LABELS = ("label", "kto_tag")
_SELDOM_FILLED = (*PROMPT_COLUMNS[SYSTEM], "tools", "functions", "audios")
"""These columns may first be filled long after the rows that inference sees."""
MAX_CLIPS = 256
SEARCHED_ROWS = 1000


class ChatSpec(VocabularySpec):
    """`kind: chat` renders a row with the model's chat template, and gives loss to the assistant's replies.

    `from` names the column of messages, or lists the columns of a prompt and then that of its completion. Among those
    of the prompt, `system` or `system_prompt` is a system prompt, `history` holds earlier `[question, answer]` pairs,
    and `input` or `context` goes on a line after the instruction. A row may lack these three.

    Each reply ends with one stop token, which has loss. Where a template ends a turn with none, the special token that
    follows is the stop, and the last reply gets one added. A row is rejected if the template leaves out any of its
    content, other than the reasoning of earlier replies.
    """

    tokenises = True
    takes_several_columns = True
    deliberate = frozenset({"labelled_bad"})

    chat_template: str | None = None
    """A Jinja file, or the template itself, in place of the model's. It runs in a sandbox, and its date is always
    26 July 2024. If it has `{% generation %}` blocks, they mark the loss. Otherwise the loss is on what its loop writes
    for a reply, after the header that a generation prompt gives. A token across the border of a reply has loss."""
    tools: str | None = None
    """The column of the tools' schemas. A row that has some uses the model's `tool_use` template, if there is one."""
    template_options: str | None = None
    """The column of a mapping with further variables for the template, such as `{"enable_thinking": false}`."""
    as_messages: bool = False
    """Whether a prompt and a completion that are strings go through the template, as messages of the user and the
    assistant. They also do with a `chat_template`, `tools`, `system` or `history`. Otherwise they are joined as they
    are, and the end token follows."""
    prompt_only: bool = False
    """The rows are prompts to generate from. They end with the header of a reply, and no token has loss."""
    versus: str | None = None
    """For one half of a preference pair, the column of the other half. What the two share at their start is the
    prompt, which has no loss."""
    label: str | Literal[False] | None = None
    """The column that says whether a reply is good. Rows in which it is false are left out. `false` keeps them all, as
    KTO needs. If a column `label` or `kto_tag` holds a false and this key is not set, the conversion stops to ask."""
    ignored: tuple[str, ...] = ()
    """Columns such as `system` and `tools` that stay out of the chat. By default they are those that the first rows
    have and the field does not read. The conversion stops at any other that a later row fills."""
    audios: str | None = None
    """The column that lists a row's clips, each of which takes the place of the next `<audio>` in its messages."""
    clips: Annotated[int, pydantic.Field(ge=0, le=MAX_CLIPS)] = 0
    """The most clips of audio that a row may have, up to 256. They are stored as the fields `audio`, `audio_2` and so
    on, at 16 kHz unless `sample_rate` says otherwise. If one of the first 1,000 rows has audio, the default is found by
    reading all chats once. Their paths start at the file of the chats."""
    allow_special: tuple[str, ...] | None = None
    """The special tokens that become tokens where a message spells them. All others stay plain text. If most rows
    begin or end with one and this key is not set, the conversion stops to ask. `[]` keeps them as text."""
    eos: TokenId | str | None = None
    """The token that a template writes as `eos_token` and that ends a plain completion, if not the tokenizer's own."""

    @pydantic.model_validator(mode="after")
    def _chat_keys_agree(self) -> Self:
        if self.prompt_only and (self.versus or self.label):
            raise ValueError("`versus` and `label` judge a reply, and a row that is `prompt_only` has none")
        return self

    def uses_template(self, name: str) -> bool:
        """Whether even strings go through the template."""
        has_messages = any(role_of(column) in (SYSTEM, HISTORY) for column in self.columns(name)[:-1])
        return bool(
            self.as_messages or self.chat_template or self.tools or self.template_options or self.audios or has_messages
        )

    def own_columns(self, name: str) -> dict[str, bool]:
        *prompts, last = self.columns(name)
        columns = {column: self.optional or role_of(column) is not None for column in prompts}
        columns |= dict.fromkeys(filter(None, [last, self.versus]), self.optional)
        return columns | {
            column: True for column in (self.tools, self.template_options, self.label, self.audios) if column
        }

    def columns_beside(self, name: str, sample: "Callable[[], Sample]", taken: set[str]) -> Keys:
        keys: Keys = {}
        if not self.ignored and not self.function:
            keys["ignored"] = tuple(sorted(each for each in self._unread(name) if any(sample().values(each))))
        for column in sample().columns if self._may_be_labelled else ():
            is_label = roles.find(_LABELS, [column.split(".")[-1]])
            marks = _marks(sample().values(column)) if is_label else None
            if marks == {"true"}:
                return keys | {"label": column}
            if marks:
                raise ConfigError(
                    f"fields.{name}: the column {column} may mark replies as bad. {_label_remedy(name, column)}"
                )
        return keys

    def late_columns(self, name: str, sample: "Callable[[], Sample]") -> list[LateColumn]:
        late = []
        for column in self._unread(name):
            listed = f"from=[{', '.join([column, *self.columns(name)])}]"
            reading = listed if role_of(column) else f"{'audios' if column == 'audios' else 'tools'}={column}"
            remedy = (
                f"To put it into the chats, set 'fields.{name}.{reading}'. "
                f"To go without it, set 'fields.{name}.ignored=[{column}]'."
            )
            late.append(LateColumn(column, bool, remedy))
        for column in _LABELS if self._may_be_labelled else ():
            if _marks(sample().values(column)) is not None:
                late.append(LateColumn(column, _is_bad_mark, _label_remedy(name, column)))
        return late

    def _unread(self, name: str) -> list[str]:
        """The usual columns of a system prompt, tools and clips that the field neither reads nor ignores."""
        return [each for each in _SELDOM_FILLED if each not in {*self.own_columns(name), *self.ignored}]

    @property
    def _may_be_labelled(self) -> bool:
        return self.label is None and not self.prompt_only and not self.versus

    def offered_columns(self, name: str) -> list[str]:
        return [*super().offered_columns(name), *clip_columns(name, self.clips)]

    def idle_keys(self) -> dict[str, str]:
        idle = {key: why for key, why in super().idle_keys().items() if key != "sample_rate" or not self.clips}
        takes_strings = isinstance(self.from_, tuple) or self.prompt_only
        return idle if takes_strings else idle | {"as_messages": "`from` lists no prompt and completion"}

    def with_companions(self, name: str, batches: Iterator[Rows]) -> tuple[Self, dict[str, Keys]]:
        spec = self
        if "clips" not in self.model_fields_set and not self.function:
            counts = (len(each) for rows in batches for each in written_clips(name, self, rows))
            if most := max(itertools.islice(counts, SEARCHED_ROWS), default=0):
                spec = self.model_copy(update={"clips": min(max(most, max(counts, default=0)), MAX_CLIPS)})
        return spec, clip_fields(name, spec)

    def add_columns(self, name: str, rows: Rows, file: str) -> None:
        add_clips(name, self, rows, file)

    def keys_from_rows(self, name: str, first: Sequence[Rows], tokenizer: LoadedTokenizer | None) -> Keys:
        assert tokenizer is not None
        if self.allow_special is None and first:
            eos = end_token(name, self.eos, tokenizer)
            ending = "" if eos is None else tokenizer.tokenizer.id_to_token(eos) or ""
            columns = [column_cells(first[0].slice(0, 256).column(column)) for column in self.columns(name)]
            columns[-1] = [each.removesuffix(ending) if isinstance(each, str) else each for each in columns[-1]]
            texts = ["".join(map(all_text, values)) for values in zip(*columns, strict=True)]
            refuse_spelled_specials(name, texts, tokenizer)
        return {}

    def settings(self, name: str, tokenizer: LoadedTokenizer | None) -> ChatSettings:
        assert tokenizer is not None
        return load_settings(tokenizer, end_token(name, self.eos, tokenizer), self.chat_template, bool(self.tools))

    def describe(self, name: str, tokenizer: LoadedTokenizer | None) -> Keys:
        assert tokenizer is not None
        keys = vocabulary_keys(tokenizer, end_token(name, self.eos, tokenizer))
        # A template writes all of a chat's special tokens, so a layout must put none round it.
        keys["tokenizer"] = keys["tokenizer"].model_copy(update={"prefix": (), "suffix": ()})
        return keys | {"kind": TextField.name, "has_loss": True, "holds_eos": True}

    def maker(self, target: Target) -> ChatMaker:
        return ChatMaker(self, target)


def _marks(values: Iterable[Any]) -> set[str] | None:
    """The spellings of true and false among these values, or None if there are others, as among classes."""
    written = {str(value).lower() for value in values}
    return written if written <= {"true", "false", "0", "1"} else None


def _is_bad_mark(cell: Any) -> bool:
    return str(cell).lower() in ("false", "0")


def _label_remedy(name: str, column: str) -> str:
    return (
        f"To leave bad replies out, set fields.{name}.label={column}. "
        f"To give them loss too, as KTO needs, set fields.{name}.label=false."
    )


def all_text(cell: Any) -> str:
    """The text of a string or of all the messages of a chat. It is empty for any other cell."""
    try:
        return "".join(map(text_of, messages_of(cell))) if is_chat(cell) else cell if isinstance(cell, str) else ""
    except BadRow:
        return ""
