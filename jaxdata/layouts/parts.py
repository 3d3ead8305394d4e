"""The parts of which every layout is made. In YAML, a part is a mapping whose first key names its kind."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from jaxdata.configuration import Strict, as_tuple
from jaxdata.errors import suggest

Id = Annotated[int, pydantic.Field(ge=-(2**31), lt=2**31)]
Token = Id | str
"""An id, or a token's name: looked up in the layout's `specials`, then in the dataset's tokenizer."""

REFERENCE = "reference"
REFERENCE_TEXT = "reference_text"


class Part(Strict):
    key: ClassVar[str]

    loss: bool | None = None
    """Whether the part's rows are labels. By default the layout's `loss` decides."""
    when: Annotated[tuple[str, ...], as_tuple] = ()
    """The part is there only if all of these are: `reference`, `reference_text`, or fields."""
    unless: Literal["reference"] | None = None

    def __init__(self, first: Any = None, /, **options: Any) -> None:
        """`first` is the value of `key`. Each kind names this again, or type checkers would assume pydantic's."""
        super().__init__(**({} if first is None else {self.key: first}), **options)


class Tokens(Part):
    """Literal tokens."""

    key = "tokens"
    __init__ = Part.__init__
    tokens: Annotated[tuple[Token, ...], as_tuple]


class String(Part):
    """Literal text, tokenised on its own by the dataset's tokenizer."""

    key = "string"
    __init__ = Part.__init__
    string: str


class Text(Part):
    """A `text` or `tokens` field."""

    key = "text"
    __init__ = Part.__init__
    text: str
    reference: bool = False
    special_tokens: bool = False
    """Adds what the tokenizer would put round the text, such as BOS."""
    required: bool = False
    """An example whose text is empty is an error."""
    transcript: bool = True
    """The text spells out the audio, which therefore cannot be cropped."""


class Codes(Part):
    """A `codes` field.

    `interleaved` (frame by frame) and `flat` (codebook by codebook) write tokens: `offset + stride * k + code`.
    `parallel` writes a frame per row of the code channels, and `delayed` starts codebook k `delays[k]` rows late.
    """

    key = "codes"
    __init__ = Part.__init__
    codes: str
    reference: bool = False
    pattern: Literal["interleaved", "flat", "parallel", "delayed"] = "interleaved"
    codebooks: pydantic.PositiveInt | None = None
    """Refuses data with another number."""

    offset: Token = 0
    stride: pydantic.NonNegativeInt | None = None
    """Default: the codebook size. With 0, all codebooks share one range of tokens."""
    drop_repeats: Literal["frame", "first_code"] | None = None
    """Drops a frame if all of it, or its first code, equals the frame before."""

    delays: tuple[Annotated[int, pydantic.Field(ge=0, le=4096)], ...] | None = None
    """Default: 0, 1, 2, ..."""
    before: Id | None = None
    """Fills a codebook's rows before its first code; `after` fills those after. Default: the layout's `audio_pad`."""
    after: Id | None = None
    end: Id | None = None
    """One more frame of this value follows the codes, and is a label as they are."""
    token: Token = 0
    """The token channel on the block's first `frames` rows; `tail_token`, by default the same, on the rest."""
    tail_token: Token | None = None

    @property
    def is_target(self) -> bool:
        return not self.reference and self.loss is not False

    @property
    def in_tokens(self) -> bool:
        return self.pattern in ("interleaved", "flat")

    @pydantic.model_validator(mode="after")
    def _options_suit_the_pattern(self) -> "Codes":
        rows = {"before", "after", "end", "token", "tail_token"}
        allowed = {
            "interleaved": {"offset", "stride", "drop_repeats"},
            "flat": {"offset", "stride"},
            "parallel": rows,
            "delayed": rows | {"delays"},
        }
        for option in sorted(set().union(*allowed.values()) - allowed[self.pattern]):
            if getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(f"`{option}` does not apply to the pattern {self.pattern!r}")
        return self


class Latents(Part):
    """A `latents` field, a frame per row."""

    key = "latents"
    __init__ = Part.__init__
    latents: str
    token: Token = 0
    """The token channel on these rows."""
    text: str | None = None
    """A text field that is laid over the first of these rows."""
    timings: str | None = None
    """A `timings` field, from which each row gets the number of its unit."""


_KINDS: dict[str, type[Part]] = {kind.key: kind for kind in (Latents, Codes, Text, String, Tokens)}


def _as_part(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    for key, kind in _KINDS.items():
        if key in value:
            return kind.model_validate(value)
    first = next(iter(value), "")
    raise ValueError(f"a part needs a key that names its kind, found {first!r}. {suggest(first, _KINDS)}")


AnyPart = Annotated[pydantic.SerializeAsAny[Part], pydantic.BeforeValidator(_as_part)]
