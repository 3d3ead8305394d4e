"""The base class of all field kinds, and the questions that the rest of jaxdata asks of a field."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
import pydantic

from jaxdata.configuration import Strict
from jaxdata.errors import suggest
from jaxdata.fields.ragged import Ragged

KINDS: dict[str, type["Field"]] = {}
"""The built-in kinds, by the name that a config and a manifest give them."""

Dtype = Literal["int8", "uint8", "int16", "uint16", "int32", "int64", "float16", "float32", "float64"]


class TokenizerInfo(Strict):
    """The tokenizer of a text field. The dataset keeps a copy of it under `file`."""

    name: str
    identity: str
    """The checksum of that copy, which is the same wherever the tokenizer was loaded from."""
    eos: int | None = None
    prefix: tuple[int, ...] = ()
    """With `suffix`, the special tokens that the tokenizer puts round a text. The stored ids are without them."""
    suffix: tuple[int, ...] = ()

    @property
    def file(self) -> str:
        return f"tokenizers/{self.identity}.json"


class Statistics(Protocol):
    """What `inspect` can work out about one field, for `Field.summary` to choose from."""

    def distribution(self, column: str) -> dict[str, Any] | None:
        """The mean, quartiles and histogram of one of the field's index columns."""

    def counts(self, size: int) -> np.ndarray:
        """How often the index column `value` holds each number below `size`."""

    def codebook_usage(self) -> dict[str, Any] | None:
        """How much of each codebook a sample of the records uses."""

    def moments(self) -> dict[str, Any] | None:
        """The mean and the standard deviation of each channel."""


class Field(Strict):
    """One field of a dataset, as its manifest describes it. Each kind of field is a subclass.

    ```python
    field = jaxdata.open("data/speech").fields["codes"]
    print(field.kind, field.width, field.rate)  # codes 8 12.5
    ```

    `Field(kind="codes", ...)` gives an instance of that kind's class. A value is a sequence of *units*, such as tokens
    or frames, and each unit is one number or `width` numbers of type `dtype`.

    A kind of your own is a subclass with `describe` and `convert`, which a conversion's config names as
    `kind: module:Class`. The dataset stores it as a built-in kind, so it opens without your code.
    """

    kind: str
    """The name of the field's kind."""
    optional: bool = False
    """Whether an example may have a null here."""
    dtype: Dtype | None = None
    """The type of the stored numbers."""
    width: int | None = None
    """The numbers in one unit, such as the codebooks of codes or the channels of latents. None is a single number."""
    size: int | None = None
    """The size of the codebook or of the vocabulary, where it is known."""
    classes: tuple[str, ...] | None = None
    """The names of a category's classes, in the order of their numbers."""
    tokenizer: TokenizerInfo | None = None
    """The tokenizer that made the tokens."""
    eos: int | None = None
    """The token that ends a document, for tokens that have no tokenizer to say so."""
    holds_eos: bool = False
    """The tokens carry their own end-of-document ids, so layouts add none."""
    has_loss: bool = False
    """Only some tokens are targets. `split_loss` tells them apart."""
    codec: str | None = None
    """The codec that made the codes or latents."""
    frame_rate: float | None = None
    """The frames in a second."""
    sample_rate: int | None = None
    """The samples in a second, for audio."""
    channels: int | None = None
    """The number of audio channels."""
    per: str | None = None
    """For an array, the field for each of whose tokens or frames it has one unit."""

    name: ClassVar[str]
    """What configs and manifests call a built-in kind."""
    unit: ClassVar[str] = "items"
    """What the stored length counts, in words."""
    count_column: ClassVar[str] = "length"
    """The index column that counts the units as a layout reads them."""
    key_column: ClassVar[str | None] = None
    """For a kind that holds names, the index column in which equal names have equal integers."""
    in_record: ClassVar[bool] = True
    """False for a kind whose values are in the index alone."""
    in_digest: ClassVar[bool] = True
    """Whether the index column `digest` covers the values. Large values have a digest of their own."""
    stored_with: ClassVar[Literal["tokens", "strings"] | None] = None
    """The fields with which it shares a column group. None gives it a column group of its own."""
    holds_tokens: ClassVar[bool] = False
    """The value is a sequence of token ids."""
    holds_frames: ClassVar[bool] = False
    """The value is a sequence of a codec's frames."""
    is_waveform: ClassVar[bool] = False
    """The value is encoded audio, which is decoded when it is read."""
    is_audible: ClassVar[bool] = False
    """`jaxdata listen` can play the value."""
    is_single_value: ClassVar[bool] = False
    """An example has one value, which goes beside its sequence in a batch."""
    has_moments: ClassVar[bool] = False
    """The dataset keeps the mean and the variance of each channel."""

    Options: ClassVar[type[Strict]] = Strict
    """The keys that a kind of your own takes in a conversion's config."""

    @classmethod
    def __pydantic_init_subclass__(cls, **keys: Any) -> None:
        super().__pydantic_init_subclass__(**keys)
        if "name" in vars(cls) and cls.__module__.startswith(f"{__package__}."):
            KINDS[cls.name] = cls

    def __new__(cls, **keys: Any) -> "Field":
        return super().__new__(KINDS.get(keys.get("kind", ""), cls) if cls is Field else cls)

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _as_its_kind(cls, data: Any, validate: Callable[[Any], "Field"]) -> "Field":
        if cls is not Field or not isinstance(data, Mapping):
            return validate(data)
        if (kind := str(data.get("kind"))) not in KINDS:
            raise ValueError(f"unknown kind {kind!r}. {suggest(kind, KINDS)}")
        return KINDS[kind].model_validate(data)

    # Converting

    @classmethod
    def describe(cls, options: Any) -> dict[str, Any]:
        """For a kind of your own: the keys of the stored field, such as `{"dtype": "uint8", "width": 768}`.

        It is stored as an `array`, unless the keys name another `kind`.
        """
        raise NotImplementedError

    @classmethod
    def convert(cls, cell: Any, options: Any) -> np.ndarray:
        """For a kind of your own: one cell of the source as `[length]` or `[length, width]`.

        A `ValueError` rejects the row.
        """
        raise NotImplementedError

    # Storing

    def with_defaults(self) -> Self:
        """The field with the dtype and the width that follow from its kind."""
        return self.model_copy(update=self.stored_form())

    def stored_form(self) -> dict[str, Any]:
        """The `dtype` and `width` that the kind decides."""
        return {}

    @property
    def unit_bytes(self) -> int:
        """The bytes of one stored unit."""
        return np.dtype(self.dtype).itemsize * (self.width or 1)

    @property
    def index_columns(self) -> tuple[str, ...]:
        """The field's columns in the index."""
        return ("length", "present") if self.optional else ("length",)

    @property
    def has_presence(self) -> bool:
        """Whether nulls are marked in the index column `present`."""
        return self.optional

    def to_units(self, column: Any) -> Ragged:
        """The stored units of some examples, from the column that a converter gives."""
        return column

    def from_units(self, units: Ragged) -> Any:
        """The inverse of `to_units`."""
        return units

    def to_index(self, column: Any) -> dict[str, Any]:
        """The kind's own index columns for some examples, from the column that a converter gives."""
        return {}

    def from_index(self, read: Callable[[str], np.ndarray]) -> Any:
        """The inverse of `to_index`, for a kind that is in the index alone. `read` gives an index column's values."""
        raise NotImplementedError

    def definition(self) -> dict[str, Any]:
        """What the fingerprint takes from the field, which is all but the place that its tokenizer came from."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"tokenizer": {"name"}})

    # Reading

    @property
    def rate(self) -> float | None:
        """How many of the units that `count_column` counts make a second. None if that is not known."""
        return self.frame_rate

    @property
    def runs_in_time(self) -> bool:
        """Whether the units follow each other at a steady rate, as frames and samples do."""
        return self.holds_frames or self.is_waveform

    @property
    def read_dtype(self) -> np.dtype:
        """The type of the numbers that a layout reads."""
        return np.dtype(self.dtype)

    @property
    def end_token(self) -> int | None:
        """The token that ends a document, if one is known."""
        return self.tokenizer.eos if self.eos is None and self.tokenizer else self.eos

    def decode(self, units: np.ndarray) -> Any:
        """One example's value as a `Dataset` gives it. `units` is a read-only view of the stored bytes."""
        return units.copy()

    def token_ids(self, value: Any) -> np.ndarray | None:
        """The token ids in a decoded value, if the kind has any."""
        return None

    # Showing

    def plain(self, value: Any) -> Any:
        """A decoded value as JSON can hold it."""
        return value.tolist() if isinstance(value, np.ndarray) else value

    def summary(self, statistics: Statistics) -> dict[str, Any]:
        """What `inspect` says of the field's values."""
        return {"length": statistics.distribution("length")}

    def notes(self) -> list[str]:
        """A few words each about what the field holds, for a table."""
        return []

    def _vocabulary_notes(self) -> list[str]:
        size = [f"vocabulary of {self.size:,}"] if self.size else []
        return size + ([f"tokenizer {self.tokenizer.name}"] if self.tokenizer else [])

    def _codec_notes(self) -> list[str]:
        notes = [
            (self.channels or 1) > 1 and f"{self.channels} audio channels",
            self.sample_rate and f"{self.sample_rate:,} Hz",
            self.holds_frames and self.frame_rate and f"{self.frame_rate:g} frames/s",
            self.codec,
        ]
        return [note for note in notes if note]


def id_dtype(size: int | None) -> Dtype:
    """The type in which tokens or codes below `size` are stored."""
    return "uint16" if size is not None and size <= 1 << 16 else "int32"


def audio_field(fields: Mapping[str, Field]) -> str | None:
    """The field with the example's own audio, as against a reference's.

    That is the one with a usual name (`codes`, `latents` or `audio`), or else the first that is never null. Codes and
    latents come before a waveform.
    """

    def rank(name: str) -> tuple[bool, bool, bool]:
        return name not in ("codes", "latents", "audio"), fields[name].optional, fields[name].is_waveform

    return min((name for name, field in fields.items() if field.runs_in_time), key=rank, default=None)


def column_name(fields: Mapping[str, Field], field: str, column: str) -> str:
    """The full name of a field's index column. It has the field's number, so no name from a source becomes a path."""
    return f"field{list(fields).index(field)}.{column}"
