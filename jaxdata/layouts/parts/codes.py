"""The part for a codec's codes: as tokens of a vocabulary, or in a channel per codebook."""

from typing import Annotated, Literal

import pydantic

from jaxdata.errors import ConfigError
from jaxdata.fields import CodesField
from jaxdata.layouts.engine import instructions
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.channels import AUDIO_MASK, IGNORED, TOKENS, Channel
from jaxdata.layouts.engine.copies import BoundPart
from jaxdata.layouts.engine.examples import REFERENCE, Slot
from jaxdata.layouts.engine.instructions import CopyAsTokens, Stored, fill
from jaxdata.layouts.engine.spans import IdRange, Size, Spans
from jaxdata.layouts.outputs import ChannelOutput, TokenOutput
from jaxdata.layouts.parts.base import Id, Part, Token

_INDEX_COLUMNS = {None: "length", "frame": "changes", "first_code": "coarse_changes"}
_CHANNEL_OPTIONS = {"order", "before", "after", "end", "token", "tail_token"}
_OPTIONS = {
    "interleaved": {"offset", "stride", "drop_repeats"},
    "flat": {"offset", "stride"},
    "parallel": _CHANNEL_OPTIONS,
    "delayed": _CHANNEL_OPTIONS | {"delays"},
}


class Codes(Part):
    """A codec's codes, as tokens or in a channel per codebook.

    ```python
    Codes("codes", offset=50300)
    Codes("codes", pattern="delayed", before=1024, end=1025)
    ```

    Here are three delayed frames with `before: B`, `end: E`, `after: A`, `token: T` and `tail_token: t`:

    ```text
    token        T    T    T    t    t    t
    codebook 0   c0   c1   c2   E    A    A
    codebook 1   B    c0   c1   c2   E    A
    codebook 2   B    B    c0   c1   c2   E
    ```
    """

    key = "codes"
    __init__ = Part.__init__
    codes: str
    """The field, of the kind `codes`."""
    reference: bool = False
    """Reads the reference's codes."""
    pattern: Literal["interleaved", "flat", "parallel", "delayed"] = "interleaved"
    """`interleaved` (frame by frame) and `flat` (codebook by codebook) write tokens. `parallel` writes a frame to each
    position of the code channels, and `delayed` starts each codebook some positions late."""
    codebooks: pydantic.PositiveInt | None = None
    """Refuses data with another number of codebooks."""
    first_codebooks: pydantic.PositiveInt | None = None
    """Uses only the first so many codebooks. The default is the layout's."""
    channel: Literal[0, 1] | None = None
    """Uses only the left (0) or the right (1) half of a stereo field, whose frames hold the left codebooks first."""

    offset: Token = 0
    """As a token, code c of codebook k is `offset + stride * k + c`. The offset is an id or a token's name."""
    stride: pydantic.NonNegativeInt | None = None
    """The default is the codebook size. With 0, all codebooks share one range of tokens."""
    drop_repeats: Literal["frame", "first_code"] | None = None
    """For `interleaved`, drops a frame if all of it, or its first code, equals the frame before."""

    order: tuple[pydantic.NonNegativeInt, ...] | None = None
    """The stored codebook that each code channel gets. The default is 0, 1, 2 and so on."""
    delays: tuple[Annotated[int, pydantic.Field(ge=0, le=4096)], ...] | None = None
    """For `delayed`, the positions by which each code channel starts late. The default is 0, 1, 2 and so on."""
    before: Id | None = None
    """The value before a delayed codebook's first code, which is never a label. The default is `audio_pad`."""
    after: Id | None = None
    """The value after a delayed codebook's codes and `end`, which is never a label. The default is `audio_pad`."""
    end: Id | None = None
    """One more frame of this value follows the codes, and is a label as they are."""
    token: Token = 0
    """The token beside code channels, on as many positions as there are frames."""
    tail_token: Token | None = None
    """The token on the positions that delays and `end` add. The default is `token`."""

    @property
    def is_target(self) -> bool:
        return not self.reference and self.loss is not False

    @property
    def in_tokens(self) -> bool:
        """Whether the codes become tokens, and not code channels."""
        return self.pattern in ("interleaved", "flat")

    def names(self) -> tuple[Token | None, ...]:
        return self.offset, self.token, self.tail_token

    def slot(self, binder: Binder) -> Slot | None:
        slot = Slot(self.codes, "target" if self.is_target else "other", _INDEX_COLUMNS[self.drop_repeats])
        return binder.reference_slot(slot, REFERENCE) if self.reference else slot

    def bind(self, binder: Binder) -> BoundPart:
        slot = self.slot(binder)
        assert slot is not None
        number, field, stored = binder.read(slot, CodesField, required=not (self.reference or binder.when))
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
        if self.order and sorted(self.order) != list(range(available)):
            raise ConfigError(f"`order` must have each of the {available} codebooks of {where} once.")
        if self.drop_repeats and (stored.first or (self.drop_repeats == "frame" and width < stored.gap)):
            raise ConfigError(
                f"The index of {where} counts repeats over all its codebooks, and the layout uses only some. Remove "
                "`drop_repeats`, or convert with only those codebooks."
            )
        write = self._as_tokens if self.in_tokens else self._in_channels
        return write(binder, number, stored, width, size)

    def _as_tokens(self, binder: Binder, slot: int, stored: Stored, width: int, size: int) -> BoundPart:
        offset, stride = binder.vocabulary.token(self.offset), size if self.stride is None else self.stride
        offsets, flat = tuple(offset + stride * k for k in range(width)), self.pattern == "flat"
        if offsets[-1] + size > 2**31:
            raise ConfigError(f"With offset {offset} and stride {stride}, the tokens of the codes exceed int32.")
        if flat:
            copies = [
                CopyAsTokens(stored._replace(first=stored.first + k), 1, offsets[k : k + 1]) for k in range(width)
            ]
        else:
            compared = {None: 0, "frame": width, "first_code": 1}[self.drop_repeats]
            copies = [CopyAsTokens(stored, width, offsets, compared)]
        field = binder.reads.slots[slot].field
        ids = [IdRange("codes", field, each, each + size, k if stride else 0) for k, each in enumerate(offsets)]
        output = (
            TokenOutput(binder.into, offset, stride, width, size, flat, binder.interleaved) if self.is_target else None
        )
        return Spans(
            [
                binder.span({TOKENS: [copy], AUDIO_MASK: fill(True)}, Size(slot, copy.codebooks), ids, output=output)
                for copy in copies
            ]
        )

    def _in_channels(self, binder: Binder, slot: int, stored: Stored, width: int, size: int) -> BoundPart:
        delays = list(self.delays or (range(width) if self.pattern == "delayed" else [0] * width))[:width]
        self._check_cells(binder)
        order, blank, column = (self.order or range(width))[:width], binder.layout.audio_pad, binder.column or 0
        before, after = (blank if value is None else value for value in (self.before, self.after))
        codes = Channel("codes", int, (column + width,), blank, array="audio_codes")
        labels = codes.labels("code_labels", array="audio_labels")
        writes = {
            codes: instructions.codes(stored, column, order, delays, before, self.end, after),
            labels: instructions.codes(stored, column, order, delays, IGNORED, self.end, IGNORED),
            AUDIO_MASK: fill(True),
        }
        largest = max(size - 1, before, after, self.end or 0)
        ids = [IdRange("codes", binder.reads.slots[slot].field, 0, largest + 1, channel=codes.name)]
        if binder.column is None:
            tail_token = self.token if self.tail_token is None else self.tail_token
            head, tail = (binder.vocabulary.filler(token) for token in (self.token, tail_token))
            writes[TOKENS], ids = instructions.fill_units(head.first, tail.first), [*ids, head, tail]
        output = ChannelOutput(column, order, delays, size, before, self.end, after) if self.is_target else None
        positions = Size(slot, extra=max(delays) + (self.end is not None))
        return Spans([binder.span(writes, positions, ids, output=output, delays=delays)])

    def _check_cells(self, binder: Binder) -> None:
        """Refuses values for cells that this block does not have."""
        if binder.column is not None and (self.token or self.tail_token):
            key = "token" if self.token else "tail_token"
            binder.reads.refuse_unused(key, "the part is in a `stack`, whose `write` can fill the token channel")
        if self.pattern == "parallel":
            for key in ("before", "after", *["tail_token"] * (self.end is None)):
                if getattr(self, key) is not None:
                    binder.reads.refuse_unused(key, "`parallel` codes leave no position for it")

    @pydantic.model_validator(mode="after")
    def _options_suit_the_pattern(self) -> "Codes":
        for option in sorted(set().union(*_OPTIONS.values()) - _OPTIONS[self.pattern]):
            if getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(f"`{option}` does not apply to the pattern {self.pattern!r}")
        return self
