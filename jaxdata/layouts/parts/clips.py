"""The parts for audio in chats: the chat with positions for each clip, and the clips in a side."""

from typing import Annotated

import numpy as np
import pydantic

from jaxdata.configuration import as_tuple
from jaxdata.errors import DataError
from jaxdata.fields import AudioField, TokensField, split_loss
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.channels import AUDIO_MASK, Channel
from jaxdata.layouts.engine.copies import BoundPart, Expansion, between, merged, new_copies
from jaxdata.layouts.engine.examples import ExampleSizes, Slot
from jaxdata.layouts.engine.instructions import Count, copy, fill
from jaxdata.layouts.engine.reads import FieldRead
from jaxdata.layouts.engine.requirements import ClipFits
from jaxdata.layouts.engine.spans import Size, Span, Spans
from jaxdata.layouts.parts.audio import float_type, read_mono
from jaxdata.layouts.parts.base import Part, Token
from jaxdata.layouts.parts.literal import ordinary_span
from jaxdata.layouts.parts.text import Text
from jaxdata.store.format.records import ranges

_Fields = Annotated[tuple[str, ...], as_tuple]
_CLIP_LENGTHS = Channel("clip_lengths", array="audio_lengths")


class AudioChat(Part):
    """A chat in which each clip's marker becomes as many positions as the model's encoder gives for that clip.

    ```python
    AudioChat("text", clips=["audio", "audio_2"], marker="<|AUDIO|>", samples_per_position=640, round_up=319)
    ```

    A clip of n samples takes `(n + round_up) // samples_per_position` positions. They have no loss, and `audio_mask`
    is true on them. The part `clips` puts the waveforms beside the row.
    """

    key = "audio_chat"
    __init__ = Part.__init__
    audio_chat: str
    """The field of the chat, which has the marker once for each clip."""
    clips: _Fields
    """The audio fields, in reading order. Those that are null in an example are passed over."""
    marker: Token
    """The token that stands for a clip in the stored chat."""
    samples_per_position: pydantic.PositiveInt
    """The samples for which the encoder gives one output."""
    round_up: pydantic.NonNegativeInt = 0
    """The samples that are added to a clip's length before the division."""
    chunk: pydantic.PositiveInt | None = None
    """The encoder works on chunks of so many samples, and the rule holds for each chunk."""
    token: Token | None = None
    """The token on a clip's positions. The default is the marker."""
    around: tuple[Token, Token] | None = None
    """Two tokens that come before and after each clip's positions, where the chat's template does not write them."""

    def names(self) -> tuple[Token | None, ...]:
        return self.marker, self.token, *(self.around or ())

    def text_field(self) -> str | None:
        return self.audio_chat

    def shown_as(self) -> tuple[str, str]:
        return "text", self.audio_chat

    def positions(self, samples: np.ndarray) -> np.ndarray:
        """The positions of clips of these lengths, without the tokens `around` them."""
        chunks, rest = np.divmod(samples, self.chunk) if self.chunk else (0, samples)
        in_chunk = ((self.chunk or 0) + self.round_up) // self.samples_per_position
        return chunks * in_chunk + (rest + self.round_up) // self.samples_per_position * (rest > 0)

    def bind(self, binder: Binder) -> BoundPart:
        chat = binder.read(Slot(self.audio_chat, "transcript"), TokensField)
        slots = [_read_clip(binder, name).slot for name in self.clips]
        heard = binder.but(loss=False, column=None, part=("audio", " + ".join(self.clips)))
        token = self.marker if self.token is None else self.token
        clip = heard.span({AUDIO_MASK: fill(True)}, token=token)
        around = [ordinary_span(heard, [binder.vocabulary.token(each)]) for each in self.around or ()]
        # The text is bound last, since the first literal after it is taken for the token that ends it.
        text = binder.bind([Text(self.audio_chat, required=True)])
        return _ChatWithClips(self, text, chat, slots, binder.vocabulary.token(self.marker), [clip, *around])


class _ChatWithClips(BoundPart):
    """`own_spans` are a clip's positions, and perhaps the tokens before and after them."""

    def __init__(
        self, part: AudioChat, text: BoundPart, chat: FieldRead, slots: list[int], marker: int, spans: list[Span]
    ) -> None:
        self._part, self._chat, self._slots, self._marker = part, chat, slots, marker
        self.inner, self.own_spans = [text], spans

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        lengths, samples = self.inner[0].lengths(examples), examples.sizes[:, self._slots]
        return (lengths + (self._growth(samples) * (samples > 0)).sum(axis=1)) * (lengths > 0)

    def expand(self, examples: ExampleSizes) -> Expansion:
        text, lengths = self.inner[0].expand(examples)
        samples = examples.sizes[:, self._slots] * (lengths > 0)[:, None]
        owners, clip_counts = samples.nonzero()[0], (samples > 0).sum(axis=1)
        growth, markers = self._growth(samples[samples > 0]), self._markers(examples, lengths, owners)
        first_clips = np.cumsum(clip_counts) - clip_counts
        grown = np.append(0, np.cumsum(growth))

        # The text is cut at its markers, and each piece moves by what the clips before it have added.
        pieces = clip_counts[text["example"]] + 1
        copies, next_clip = np.repeat(text, pieces), ranges(first_clips[text["example"]], pieces)
        first_clip, borders = first_clips[copies["example"]], np.append(markers, 0)
        begin = np.where(next_clip > first_clip, borders[next_clip - 1] + 1, 0)
        is_last = next_clip == first_clip + clip_counts[copies["example"]]
        copies = between(copies, begin, np.where(is_last, lengths[copies["example"]], borders[next_clip]))
        copies["position"] += grown[next_clip] - grown[first_clip]

        at, (clip, *around) = markers + grown[:-1] - grown[first_clips[owners]], self.own_spans
        count = growth + 1 - len(around)
        lists = [copies, new_copies(owners, span=clip.number, position=at + bool(around), count=count)]
        for span, position in zip(around, (at, at + growth), strict=False):
            lists.append(new_copies(owners, span=span.number, position=position, count=1))
        return Expansion(merged(lists), lengths + grown[first_clips + clip_counts] - grown[first_clips])

    def _growth(self, samples: np.ndarray) -> np.ndarray:
        """The positions that clips take beyond that of their marker."""
        return self._part.positions(samples) + len(self.own_spans[1:]) - 1

    def _markers(self, examples: ExampleSizes, lengths: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """The place of each marker in its chat. `owners` has the number of each clip's example."""
        if examples.made_up:
            return np.arange(len(owners)) - np.searchsorted(owners, owners)
        slot, field, stored = self._chat
        tokens = examples.data.view(stored.dtype)[ranges(examples.starts[:, slot] // stored.dtype.itemsize, lengths)]
        found = np.flatnonzero((split_loss(tokens)[0] if field.has_loss else tokens) == self._marker)
        ends = np.cumsum(lengths)
        found_owners = np.searchsorted(ends, found, side="right")
        if not np.array_equal(found_owners, owners):
            markers, clips = (np.bincount(each, minlength=len(lengths)) for each in (found_owners, owners))
            wrong = (markers != clips).argmax()
            raise DataError(
                f"A chat in the field {self._part.audio_chat!r} has the marker {self._part.marker!r} {markers[wrong]} "
                f"times, and {clips[wrong]} clips. Give the layout the `marker` that the chat's template writes."
            )
        return found - (ends - lengths)[owners]


class Clips(Part):
    """Waveforms with a position for each, as a side holds the clips of a chat. The side's length is a row's budget.

    ```python
    Layout(parts=[Clips(["audio", "audio_2"], samples=480_000)], length=16)
    ```

    The channel `clips` has the samples, padded with zeros, and `clip_lengths` has their number. By default their
    arrays are `audio [rows, clips, samples]` and `audio_lengths [rows, clips]`.
    """

    key = "clips"
    __init__ = Part.__init__
    clips: _Fields
    """The audio fields, in order. Those that are null in an example take no position."""
    samples: pydantic.PositiveInt
    """The samples of one position. An example with a longer clip is too long."""
    chunked: bool = False
    """A longer clip takes several positions."""

    def shown_as(self) -> tuple[str, str]:
        return "audio", " + ".join(self.clips)

    def bind(self, binder: Binder) -> BoundPart:
        if self.loss is not None:
            binder.reads.refuse_unused("loss", "the part `clips` has no labels")
        channel, spans = Channel("clips", float_type(binder), (self.samples,), array="audio"), []
        for name in self.clips:
            slot, _, stored = _read_clip(binder, name)
            if not self.chunked:
                binder.reads.require(ClipFits, slot, most=self.samples)
            spans.append(binder.span({channel: copy(stored)}, Size(slot, units_per_position=self.samples)))
        # The overlay declares both channels, so that a dataset without any clips has them too.
        lengths = binder.over().span({_CLIP_LENGTHS: [Count(step=0)], channel: []})
        return _WithLengths(Spans(spans), lengths, self.samples)


class _WithLengths(BoundPart):
    """Clips, and on each of their positions the number of its samples."""

    def __init__(self, clips: Spans, lengths: Span, samples: int) -> None:
        self.inner, self.own_spans, self._samples = [clips], [lengths], samples

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return self.inner[0].lengths(examples)

    def expand(self, examples: ExampleSizes) -> Expansion:
        copies, lengths = self.inner[0].expand(examples)
        chunks, number = np.repeat(copies, copies["count"]), ranges(0 * copies["count"], copies["count"])
        samples = np.minimum(chunks["size"] - number * self._samples, self._samples)
        position, span = chunks["position"] + number, self.own_spans[0].number
        marks = new_copies(chunks["example"], span=span, position=position, count=1, start=samples)
        return Expansion(merged([copies, marks]), lengths)


def _read_clip(binder: Binder, name: str) -> FieldRead:
    read = read_mono(binder, Slot(name, column=AudioField.count_column))
    binder.reads.whole_slots.add(read.slot)
    binder.reads.nullable_slots.add(read.slot)
    return read
