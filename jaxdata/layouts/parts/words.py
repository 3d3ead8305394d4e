"""The part that writes timed words beside their audio, a token to a frame."""

from typing import Annotated

import numpy as np
import pydantic

from jaxdata.errors import ConfigError
from jaxdata.fields import WordsField
from jaxdata.jit import bare_kernel, inner_kernel
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.channels import TEXT_MASK, TOKENS
from jaxdata.layouts.engine.copies import BoundPart, Expansion, new_copies
from jaxdata.layouts.engine.examples import NO_DATA, ExampleSizes, Slot
from jaxdata.layouts.engine.instructions import Stored, copy, fill
from jaxdata.layouts.engine.spans import IdRange, Size, Span, Spans
from jaxdata.layouts.parts.base import Part, Token

_ID, _START, _END, _SPEAKER, _BEGINS_WORD, _COLUMNS = range(6)
"""The columns of a `words` field, which has a row for each token, and their number."""
_ROW_BYTES = 8 * _COLUMNS

_SETTINGS = np.dtype(
    [(name, np.float64) for name in ("frame_rate", "advance")]
    + [(name, np.int64) for name in ("speaker", "queue", "pad", "in_word", "before_word", "turn_start", "turn_end")]
)
_NONE = 1 << 40
"""In the settings, a speaker or a token that is not given."""


class Words(Part):
    """Timed words in the token channel of a `stack`, beside the audio whose frames they follow.

    ```python
    Stack([Words("words", pad=3, before_word=0), Codes("codes", pattern="parallel")])
    ```

    A word's tokens go one to a frame, from frame `floor(start * frame_rate)` on. In a crop or a chunk, times count from
    its start, and words that start before it are left out. A recording whose words are null has the layout's `pad`
    there, and no loss.
    """

    key = "words"
    __init__ = Part.__init__
    words: str
    """The field, of the kind `words`."""
    pad: Token
    """The token on frames without a word."""
    before_word: Token | None = None
    """The token that replaces a pad that comes directly before a word."""
    in_word: Token | None = None
    """The token that replaces the pads from a word's last token to its end."""
    speaker: pydantic.NonNegativeInt | None = 0
    """Whose words to keep. 0 is the main speaker, and `null` keeps everybody's."""
    turn_tokens: tuple[Token, Token] | None = None
    """Two tokens: one before the main speaker's first word of a turn, and one before the next word of another."""
    queue: bool = False
    """A word waits for the tokens of the one before. By default it replaces what is left of them."""
    advance: Annotated[float, pydantic.Field(allow_inf_nan=False)] = 0
    """The seconds by which the text is ahead of the audio. If negative, the text trails, and begins with padding."""

    def names(self) -> tuple[Token | None, ...]:
        return self.pad, self.before_word, self.in_word, *(self.turn_tokens or ())

    def text_field(self) -> str | None:
        return self.words

    def shown_as(self) -> tuple[str, str]:
        return "text", self.words

    def bind(self, binder: Binder) -> BoundPart:
        streams = [slot for slot in binder.streams if binder.snapshot.field(slot.field).holds_frames]
        if not streams:
            raise ConfigError("A `words` part goes into a `stack`, beside the audio whose frames it follows.")
        audio = [binder.number(slot) for slot in streams]
        frame_rate = binder.snapshot.fields[streams[0].field].rate
        if not frame_rate:
            raise ConfigError(
                f"Words are placed by time, and field {streams[0].field!r} of {binder.snapshot} has no frame rate. "
                f"Convert with `fields.{streams[0].field}.frame_rate=N`."
            )
        words, field, _ = binder.read(Slot(self.words, "words"), WordsField)
        pad, before_word, in_word, *turn = (
            None if token is None else binder.vocabulary.token(token) for token in self.names()
        )
        tokens = [pad, pad if in_word is None else in_word, pad if before_word is None else before_word, *turn]
        speaker = _NONE if self.speaker is None else self.speaker
        settings = (frame_rate, self.advance, speaker, self.queue, *tokens, *[_NONE] * (2 - len(turn)))
        ids = [IdRange("text", self.words, 0, field.size)]
        ids += [IdRange("ordinary", "", token, token + 1) for token in tokens if token is not None]
        if field.optional:  # A recording without a transcript differs from one in which nothing is said.
            binder = binder.but(when=(*binder.when, binder.number(Slot(self.words, "words", "present"))))
        span = binder.span({TOKENS: copy(Stored(np.dtype(np.int32))), TEXT_MASK: fill(True)}, Size(extra=1), ids)
        return _AlignedWords(span, words, audio, np.array([settings], _SETTINGS))


class _AlignedWords(BoundPart):
    def __init__(self, span: Span, slot: int, audio: list[int], settings: np.ndarray) -> None:
        self._span, self._slot, self._audio, self._settings = span, slot, audio, settings
        self.own_spans = [span]
        self._there = Spans([span])
        """Its length is 1 where the part's conditions hold, and otherwise 0."""

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return examples.sizes[:, self._audio].max(axis=1) * self._there.lengths(examples)

    def expand(self, examples: ExampleSizes) -> Expansion:
        lengths, counts = self.lengths(examples), examples.sizes[:, self._slot]
        first_frames = np.zeros_like(lengths) if examples.first_frames is None else examples.first_frames
        firsts = np.cumsum(lengths) - lengths
        streams = np.empty(lengths.sum(), np.int32)
        # Records lie at any byte, and the kernel needs its floats aligned.
        byte_ranges = zip(examples.starts[:, self._slot].tolist(), (counts * _ROW_BYTES).tolist(), strict=True)
        joined = np.concatenate([NO_DATA, *(examples.data[start : start + size] for start, size in byte_ranges)])
        tables = joined.view(np.float64).reshape(-1, _COLUMNS)
        waiting = np.empty(2 * counts.max(initial=0), np.int64)
        _align_all(tables, np.cumsum(counts), self._settings, first_frames, waiting, streams, firsts + lengths)

        starts = (examples.computed.add(streams) if examples.computed else 0) + streams.itemsize * firsts
        loss = self._span.loss & (True if examples.loss is None else examples.loss)
        copies = new_copies(np.arange(len(lengths)), span=self._span.number, loss=loss, size=lengths, start=starts)
        # Text that trails the audio leaves the first frames to the stack's padding.
        late = max(int(-self._settings["advance"][0] * self._settings["frame_rate"][0]), 0)
        copies["position"], copies["skip"], copies["count"] = late, late, lengths - late
        return Expansion(copies, lengths)


@bare_kernel
def _align_all(
    tables: np.ndarray,
    table_ends: np.ndarray,
    settings: np.ndarray,
    first_frames: np.ndarray,
    waiting: np.ndarray,
    streams: np.ndarray,
    stream_ends: np.ndarray,
) -> None:
    """The examples' tables lie end to end, and so do their streams."""
    row = frame = 0
    for example in range(len(table_ends)):
        table, stream = tables[row : table_ends[example]], streams[frame : stream_ends[example]]
        _align(table, settings, first_frames[example], waiting, stream)
        row, frame = table_ends[example], stream_ends[example]


@inner_kernel
def _align(table: np.ndarray, settings: np.ndarray, first_frame: int, waiting: np.ndarray, out: np.ndarray) -> None:
    """Fills `out` with the text stream of the frames from `first_frame` on. `waiting` is room for the queue."""
    how = settings[0]
    rate, advance = how["frame_rate"], how["advance"]
    origin = first_frame / rate
    row, head, tail, word_end, main_speaks = 0, 0, 0, -1, False
    for frame in range(len(out)):
        while row < len(table) and (table[row, _START] - origin - advance) * rate < frame + 1:
            token, start, end = table[row], table[row, _START] - origin, table[row, _END] - origin
            row += 1
            if start < 0 or end <= max(start, advance) or how["speaker"] not in (_NONE, int(token[_SPEAKER])):
                continue
            if token[_BEGINS_WORD]:
                word_end = int((end - advance) * rate)
                head = head if how["queue"] else tail
                if how["turn_start"] != _NONE and main_speaks != (token[_SPEAKER] == 0):
                    main_speaks = not main_speaks
                    waiting[tail] = how["turn_start"] if main_speaks else how["turn_end"]
                    tail += 1
            waiting[tail] = token[_ID]
            tail += 1
        if head < tail:
            if frame and out[frame - 1] in (how["pad"], how["in_word"]):
                out[frame - 1] = how["before_word"]
            out[frame] = waiting[head]
            head += 1
        else:
            out[frame] = how["in_word"] if frame <= word_end else how["pad"]
