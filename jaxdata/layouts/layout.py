"""A layout: the description of a model's sequence, from which both lengths and arrays follow."""

from typing import Annotated, Literal

import pydantic

from jaxdata.configuration import Strict, as_tuple
from jaxdata.layouts.parts import AnyPart, Codes, Id, Latents, Part, Token

Channel = Literal[
    "tokens",
    "token_labels",
    "codes",
    "code_labels",
    "tokens+codes",
    "token_labels+code_labels",
    "latents",
    "units",
    "audio_mask",
    "text_mask",
    "attention_mask",
]


class Layout(Strict):
    """A sequence of parts. Each row of it has one token, and one code per codebook."""

    parts: tuple[AnyPart, ...] = pydantic.Field(min_length=1)
    arrays: dict[str, Channel] | None = None
    """The batch's arrays by name. Default: see `channels`."""
    labels: Literal["shifted", "unshifted"] = "unshifted"
    """Shifted: the label at a position is the next row."""
    drop_last: bool | None = None
    """The last row is only a label. Default: where labels are shifted."""
    loss: Literal["all", "audio"] = "all"
    """`audio`: from the example's own audio to the end, so that the model learns to stop."""
    pad: Token = 0
    audio_pad: Id = 0
    """The code channels on text rows and padding."""
    specials: dict[str, Id | tuple[Id, ...]] = {}
    """Ids of token names and literal strings. `tts` may stand for `<|tts|>`."""
    default_specials: dict[str, Id] = {}
    """Ids of token names where the dataset has no tokenizer."""
    values: Annotated[tuple[str, ...], as_tuple] = ()
    """Number, category and vector fields that come with each example."""
    presence: bool = False
    """Every number among the values has a `<name>_present` mask, not only those that can be null."""
    normalize: bool = True
    dtype: Literal["float32", "bfloat16"] | None = None
    """Of latents. Default: float32, or as stored when they are not normalised."""
    sides: dict[str, "Layout"] = {}
    """Sequences with a length of their own, such as an encoder's text."""

    @property
    def shifted(self) -> bool:
        return self.labels == "shifted"

    @property
    def target(self) -> int | None:
        """The number of the first part with audio to be learnt: no reference, and not marked `loss: false`."""
        for number, part in enumerate(self.parts):
            if isinstance(part, Latents) or (isinstance(part, Codes) and part.is_target):
                return number
        return None

    def has_loss(self, number: int) -> bool:
        if (chosen := self.parts[number].loss) is not None:
            return chosen
        return self.loss == "all" or (self.target is not None and number >= self.target)

    def channels(self) -> dict[str, Channel]:
        if self.arrays is not None:
            return self.arrays
        arrays: dict[str, Channel] = {"input_ids": "tokens", "labels": "token_labels"}
        if any(map(_writes_codes, self.parts)):
            arrays |= {"audio_codes": "codes", "audio_labels": "code_labels", "audio_mask": "audio_mask"}
        if any(isinstance(part, Latents) for part in self.parts):
            arrays |= {"latents": "latents", "audio_mask": "audio_mask"}
        return arrays | {"attention_mask": "attention_mask"}

    @pydantic.model_validator(mode="after")
    def _arrays_suit_the_parts(self) -> "Layout":
        channels = [each for channel in self.channels().values() for each in channel.split("+")]
        latents = [part for part in self.parts if isinstance(part, Latents)]
        has_codes = any(map(_writes_codes, self.parts))
        faults = {
            "`arrays` names a channel twice": len(set(channels)) < len(channels),
            "`arrays` has code channels if, and only if, a `codes` part is parallel or delayed": (
                has_codes != ("codes" in channels) or ("code_labels" in channels and not has_codes)
            ),
            "`arrays` has `latents` if, and only if, a part has": bool(latents) != ("latents" in channels),
            "`units` needs a `latents` part with `timings`": (
                "units" in channels and not any(part.timings for part in latents)
            ),
            "`token_labels` needs `tokens` among the arrays": "token_labels" in channels and "tokens" not in channels,
            "a layout with latents needs `drop_last: false`": bool(latents) and self.drops_last,
            "`loss: audio` needs a part with audio": self.loss == "audio" and self.target is None,
            "a side holds only the example's own text and literals": any(
                side.sides or side.values or not all(map(_suits_a_side, side.parts)) for side in self.sides.values()
            ),
        }
        for message, found in faults.items():
            if found:
                raise ValueError(message)
        return self

    @property
    def drops_last(self) -> bool:
        return self.shifted if self.drop_last is None else self.drop_last


def _writes_codes(part: Part) -> bool:
    return isinstance(part, Codes) and not part.in_tokens


def _suits_a_side(part: Part) -> bool:
    return not (isinstance(part, Codes | Latents) or getattr(part, "reference", False) or part.when or part.unless)
