"""The part for a codec's codes: as tokens of the text's vocabulary, or in a channel per codebook."""

from typing import Annotated, Literal

import pydantic

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine import instructions
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.examples import REFERENCE, Slot
from jaxdata.layouts.engine.instructions import Stored
from jaxdata.layouts.engine.kernels import IGNORED
from jaxdata.layouts.engine.runs import BoundPart
from jaxdata.layouts.engine.spans import Ids, Size, Spans
from jaxdata.layouts.generation import ChannelOutput, TokenOutput
from jaxdata.layouts.parts.base import Id, Part, Token

_INDEX_COLUMNS = {None: "length", "frame": "changes", "first_code": "coarse_changes"}
_CHANNEL_OPTIONS = {"before", "after", "end", "token", "tail_token"}
_OPTIONS = {
    "interleaved": {"offset", "stride", "drop_repeats"},
    "flat": {"offset", "stride"},
    "parallel": _CHANNEL_OPTIONS,
    "delayed": _CHANNEL_OPTIONS | {"delays"},
}


class Codes(Part):
    """A `codes` field.

    `interleaved` (frame by frame) and `flat` (codebook by codebook) write tokens: `offset + stride * k + code`.
    `parallel` writes a frame per position of the code channels, and `delayed` starts codebook k `delays[k]` late.
    """

    key = "codes"
    __init__ = Part.__init__
    codes: str
    reference: bool = False
    pattern: Literal["interleaved", "flat", "parallel", "delayed"] = "interleaved"
    codebooks: pydantic.PositiveInt | None = None
    """Refuses data with another number."""
    first_codebooks: pydantic.PositiveInt | None = None
    """Uses only so many. Default: the layout's."""
    channel: Literal[0, 1] | None = None
    """Of a stereo field, whose frames hold the left channel's codebooks and then the right's."""

    offset: Token = 0
    stride: pydantic.NonNegativeInt | None = None
    """Default: the codebook size. With 0, all codebooks share one range of tokens."""
    drop_repeats: Literal["frame", "first_code"] | None = None
    """Drops a frame if all of it, or its first code, equals the frame before."""

    delays: tuple[Annotated[int, pydantic.Field(ge=0, le=4096)], ...] | None = None
    """Default: 0, 1, 2, ..."""
    before: Id | None = None
    """Fills a codebook's positions before its first code, and `after` those after. Default: `audio_pad`."""
    after: Id | None = None
    end: Id | None = None
    """One more frame of this value follows the codes, and is a label as they are."""
    token: Token = 0
    """The token channel on the block's first `frames` positions; `tail_token`, by default the same, on the rest."""
    tail_token: Token | None = None

    @property
    def is_target(self) -> bool:
        return not self.reference and self.loss is not False

    @property
    def in_tokens(self) -> bool:
        return self.pattern in ("interleaved", "flat")

    def channels(self) -> tuple[str, ...]:
        return () if self.in_tokens else ("codes",)

    def names(self) -> tuple[Token | None, ...]:
        return self.offset, self.token, self.tail_token

    def slot(self, binder: Binder) -> Slot | None:
        slot = Slot(self.codes, "target" if self.is_target else "other", _INDEX_COLUMNS[self.drop_repeats])
        return binder.reference_slot(slot, REFERENCE) if self.reference else slot

    def bind(self, binder: Binder) -> BoundPart:
        slot = self.slot(binder)
        assert slot is not None
        number, field, stored = binder.read(slot, ("codes",), required=not (self.reference or binder.when))
        size, where = field.size or 0, f"field {slot.field!r} of {binder.snapshot}"
        available = stored.gap
        if self.channel is not None:
            if available % 2:
                raise ConfigError(f"`channel` is for stereo codes, and {where} has {available} codebooks in all.")
            available //= 2
            stored = stored._replace(first=self.channel * available)
        width = self.first_codebooks or binder.layout.first_codebooks or available
        expected = self.codebooks or width
        if self.delays and len(self.delays) != available:
            expected = len(self.delays)
        if expected != width or width > available or 0 < (self.stride or 0) < size:
            raise ConfigError(
                f"The layout is for {expected} codebooks of {self.stride or size}, and {where} has "
                f"{min(width, available)} of {size}. Use the model's own codec, or change the layout."
            )
        if self.drop_repeats and (stored.first or (self.drop_repeats == "frame" and width < stored.gap)):
            raise ConfigError(
                f"The index of {where} counts repeats over all its codebooks, and the layout uses only some. Remove "
                "`drop_repeats`, or convert with only those codebooks."
            )
        write = self._as_tokens if self.in_tokens else self._in_channels
        return write(binder, number, stored, width, size)

    def _as_tokens(self, binder: Binder, slot: int, stored: Stored, width: int, size: int) -> BoundPart:
        offset, stride = binder.vocabulary.token(self.offset), size if self.stride is None else self.stride
        offsets = [offset + stride * k for k in range(width)]
        if offsets[-1] + size > 2**31:
            raise ConfigError(f"With offset {offset} and stride {stride}, the tokens of the codes exceed int32.")
        if self.pattern == "flat":
            copies = [instructions.tokens(stored._replace(first=stored.first + k), [offsets[k]]) for k in range(width)]
        else:
            compared = {None: 0, "frame": width, "first_code": 1}[self.drop_repeats]
            copies = [instructions.tokens(stored, offsets, compared)]
        field = binder.reads.slots[slot].field
        ids = [Ids("codes", field, each, each + size, k if stride else 0) for k, each in enumerate(offsets)]
        spans = [
            binder.span({"tokens": [copy], "audio_mask": [instructions.fill(True)]}, ids, size=Size(slot, copy.width))
            for copy in copies
        ]
        if self.is_target and spans[0].loss:
            binder.found.outputs.append(TokenOutput(spans[0], offsets, size, flat=self.pattern == "flat"))
        return Spans(spans)

    def _in_channels(self, binder: Binder, slot: int, stored: Stored, width: int, size: int) -> BoundPart:
        delays = list(self.delays or (range(width) if self.pattern == "delayed" else [0] * width))[:width]
        blank = binder.layout.audio_pad
        before, after = (blank if value is None else value for value in (self.before, self.after))
        column = binder.column or 0
        writes = {
            "codes": instructions.codes(stored, column, delays, before, self.end, after),
            "code_labels": instructions.codes(stored, column, delays, IGNORED, self.end, IGNORED),
            "audio_mask": [instructions.fill(True)],
        }
        markers = []
        if binder.column is None:
            binder.found.code_widths.add(width)
            tokens = (self.token, self.token if self.tail_token is None else self.tail_token)
            markers = [binder.vocabulary.filler(token) for token in tokens]
            writes["tokens"] = [instructions.fill(markers[0].first, markers[1].first)]
        largest = max(size - 1, before, after, self.end or 0, blank)
        binder.found.code_vocab_size = max(binder.found.code_vocab_size, largest + 1)
        span = binder.span(writes, markers, size=Size(slot, extra=max(delays) + (self.end is not None)))
        if self.is_target and span.loss:
            binder.found.outputs.append(ChannelOutput(span, column, delays, size, before, self.end, after))
        return Spans([span])

    @pydantic.model_validator(mode="after")
    def _options_suit_the_pattern(self) -> "Codes":
        for option in sorted(set().union(*_OPTIONS.values()) - _OPTIONS[self.pattern]):
            if getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(f"`{option}` does not apply to the pattern {self.pattern!r}")
        return self
