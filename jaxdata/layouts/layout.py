"""A layout: the description of a model's sequence, from which both lengths and arrays follow."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic

from jaxdata.configuration import Strict, as_tuple
from jaxdata.layouts.parts import Id, Part, Parts, Token, Value


class DeclaredChannel(Strict):
    """A channel of the layout's own, which parts fill with `write` or `into`."""

    dtype: Literal["int", "bool", "float32"] = "int"
    """The type of its values. A channel `x` of integers also gives the channel `x_labels`, which holds its labels."""
    shape: Annotated[tuple[pydantic.PositiveInt, ...], as_tuple] = ()
    """The shape of one position. A literal fills all of it."""
    padding: Value = 0
    """The value on padding, and on the positions of parts that write nothing here."""
    label: bool = False
    """It holds labels. They are padding where a part has no loss, and they move where labels are shifted."""


def _as_mapping(names: Any) -> Any:
    """`along` takes one name, a list of names, or a mapping."""
    names = [names] if isinstance(names, str) else names
    return dict.fromkeys(names) if isinstance(names, list | tuple) else names


class Layout(Strict):
    """A list of parts, which says how an example becomes a model's arrays.

    ```python
    layout = Layout(parts=[Text("text"), Tokens(50257), Codes("codes", offset=50300)], labels="shifted", loss="audio")
    ```

    A config's `layout` takes the same keys. A key that can have no effect on the batches is refused.
    """

    parts: Parts
    """The parts of the sequence, in order."""
    channels: dict[str, DeclaredChannel] = {}
    """Further channels by name, such as a second token channel or a mask. Each takes `dtype` (`int`, `bool` or
    `float32`), `shape`, `padding` and `label`."""
    arrays: dict[str, str] | None = None
    """The channel of each of the batch's arrays, by the array's name.

    The default is `input_ids`, `labels`, `attention_mask`, and an array for each channel that a part or `channels`
    declares. `a+b` puts two channels of integers side by side in one array, as in `tokens+codes`.

    | Channel | Holds at each position |
    |---|---|
    | `tokens`, `token_labels` | the token, and its label |
    | `codes`, `code_labels` | a code for each codebook, and their labels up to the last codebook that has loss |
    | `latents`, `audio` | a latent frame or patch; a sample |
    | `tables` | the number of the token's embedding table |
    | `units` | the number of the frame's unit, from `timings` |
    | `stop_labels` | 1 on the last position of the example's own latents |
    | `audio_mask` | true on codes, latents and samples |
    | `text_mask` | true on the tokens of a text field |
    | `token_mask` | true on all tokens that are no audio, literals included |
    | `loss_mask` | true on latents and samples that have loss |
    | `attention_mask`, `padding_mask` | true on an example; true on padding. Packed batches have neither. |
    """
    labels: Literal["shifted", "unshifted"] = "unshifted"
    """With `shifted`, the label at a position is what the next position holds. Otherwise the model shifts."""
    drop_last: bool | None = None
    """Whether an example's last position is only a label, and no input. By default it is where labels are shifted."""
    loss: Literal["all", "audio"] = "all"
    """Which parts have loss, unless they say otherwise. `audio` runs from the example's own audio to the end, so that
    the model also learns to stop."""
    pad: Token = 0
    """The token on padding."""
    audio_pad: Id = 0
    """The value of the code channels on text and on padding."""
    specials: dict[str, Id | tuple[Id, ...]] = {}
    """The ids of token names and of literal strings. They come before the tokenizer's. `tts` stands for `<|tts|>`."""
    default_specials: dict[str, Id] = {}
    """The ids of token names for a dataset that has no tokenizer."""
    along: Annotated[dict[str, pydantic.FiniteFloat | None], pydantic.BeforeValidator(_as_mapping)] = {}
    """Fields of the kind `array` that have a value for each token or frame of another field, such as weights.

    Each becomes an array of its name, whose value at a position belongs to that position's label. It is 0 on parts
    without loss, and on the labels that the field does not cover, such as an EOS that the layout adds. A mapping, as
    in `along: {weights: 1}`, gives those labels another value. Beside delayed codes, a position has a value for each
    codebook. In a layout without labels, a value belongs to its own position.
    """
    pair: dict[str, str] = {}
    """Lays out each example twice. The second time, it reads these fields in place of those, as in
    `{codes: rejected_codes}`.

    The second sequence is the side `rejected`. It has every array again with the prefix `rejected_`, and the same
    reference, earlier turns and choices. Both halves are in the same row, with the same segment id.
    """
    values: Annotated[tuple[str, ...], as_tuple] = ()
    """Number, category and vector fields that come with each example. One that can be null has a mask
    `<name>_present`, and a null category has the id one past its last class."""
    presence: bool = False
    """Gives every number among the values a mask `<name>_present`, and not only those that can be null."""
    normalize: bool = True
    """Whether latents are normalised with the mean and the deviation of the train split."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The type of latents and samples. The default is float32, or the stored type if latents are not normalised."""
    first_codebooks: pydantic.PositiveInt | None = None
    """Uses only the first so many codebooks of each codes field."""
    codec: Annotated[str | None, pydantic.Field(exclude=True)] = None
    """The codec that the layout's ids stand for, such as `snac`. Codes that record another known codec are refused.
    It only checks, so a run can resume with another value."""
    packs: Annotated[bool, pydantic.Field(exclude=True)] = True
    """Set it to false for a model that may not keep packed examples apart. `mode: pack` is then refused."""
    depth_label_share: Annotated[float, pydantic.Field(ge=0, le=1)] = 1
    """The share of each example's frames that keep their labels beyond the first codebook, for `parallel` codes."""
    counters: bool | None = None
    """Whether the batch has `segment_ids` and `positions`. Set it to false for waveforms, where they would be most of
    the bytes. That needs a row for each example. By default only an unpacked side that is a waveform goes without."""
    length: pydantic.PositiveInt | None = None
    """For a side, its positions in a row, unless `batch.side_lengths` gives them. The default is `batch.length`."""
    sides: dict[str, "Layout"] = {}
    """Further sequences by name, each with a length of its own, such as an encoder's text. A side is any layout
    without `sides`, `values` or `pair`. It adds `<side>_segment_ids`, numbered as the main sequence's, and
    `<side>_positions`."""

    @property
    def shifted(self) -> bool:
        """Whether the label at a position is what the next position holds."""
        return self.labels == "shifted"

    @property
    def drops_last(self) -> bool:
        """The key `drop_last`, with its default filled in."""
        return self.shifted if self.drop_last is None else self.drop_last

    def all_parts(self) -> Iterator[Part]:
        """Its parts in order, with the parts inside others."""
        for part in self.parts:
            yield from part.walk()

    def names(self) -> list[str]:
        """The token names and strings to which `specials` can give ids."""
        names: list[Any] = [*self.default_specials, self.pad, *(channel.padding for channel in self.channels.values())]
        for part in self.all_parts():
            names += part.names()
            for values in part.write.values():
                names += values if isinstance(values, tuple) else [values]
        return [name for name in dict.fromkeys(names) if isinstance(name, str)]

    def single_channels(self) -> list[str]:
        """The channels that `arrays` lists, with those that share an array taken apart."""
        return [each for channel in (self.arrays or {}).values() for each in channel.split("+")]

    @pydantic.model_validator(mode="after")
    def _keys_go_together(self) -> "Layout":
        channels = self.single_channels()
        if len(set(channels)) < len(channels):
            raise ValueError("`arrays` names a channel twice")
        if self.loss == "audio" and not any(part.is_target for part in self.all_parts()):
            raise ValueError("`loss: audio` needs a part with audio")
        for name, side in self.sides.items():
            if side.sides or side.values or side.pair:
                raise ValueError(
                    f"`sides`, `values` and `pair` belong to the whole layout, and not to its side {name!r}"
                )
            if not name or (self.pair and name.split("_")[0] == "rejected"):
                raise ValueError(f"give the side {name!r} another name")
        return self
