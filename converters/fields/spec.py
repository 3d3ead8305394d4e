"""The base class of what a conversion's config says about one field, and of how that field is made."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pydantic

from converters.fields.late_columns import LateColumn
from converters.reading.rows import Rows
from jaxdata.configuration import Strict
from jaxdata.fields import Field, Ragged
from jaxdata.plugins import is_plugin

if TYPE_CHECKING:
    from converters.fields.shapes import Shapes
    from converters.recipes.sample import Sample
    from jaxdata.store.format.tokenizer import LoadedTokenizer
    from jaxdata.text.encoder import Encoder

Positive = Annotated[int, pydantic.Field(gt=0, le=1 << 31)]
Keys = dict[str, Any]
"""A field as a config spells it."""
Made: TypeAlias = Ragged | pa.Array
"""A field's values for a batch, with an entry for each row, whether it is rejected or not."""
Maker = Callable[[Rows], Made]
"""Makes a field's values, and rejects the rows that cannot give one."""


class Target(NamedTuple):
    """What a maker needs to know beside its spec."""

    name: str
    field: Field
    guessed: Sequence[str]
    """The keys of the spec that came from a sample, and not from the user."""
    encoder: "Callable[[], Encoder]"
    """Gives the encoder for the field's tokenizer."""
    settings: Any
    """What `FieldSpec.settings` gave."""


class FieldSpec(Strict):
    """The keys that every field takes in a conversion's config. Each kind has a subclass with keys of its own.

    ```yaml
    fields:
      text: {kind: text, from: json.text, tokenizer: openai-community/gpt2}
      score: number
    ```
    """

    kind: str
    """The kind of the field, or `module:Class` for a kind of your own. It may stand alone, in place of all keys."""
    from_: str | Annotated[tuple[str, ...], pydantic.Field(min_length=1)] | None = pydantic.Field(None, alias="from")
    """The column that the field is made from, which is by default the one with the field's name. Dots reach inside a
    column, as in `json.text`. Codes, chats and a `function` take a list of columns."""
    optional: bool = False
    """Whether the value may be null or absent. Otherwise such a row is rejected."""
    function: str | None = None
    """`module:name` of a function that gives the field's values. It gets a list for each column under `from`, and
    returns a list of as many results. Audio comes as mono float32 arrays, and so does its path if a field is made
    from that file. A row with a null among its columns is not passed, and gets a null. Later fields can name this one
    under `from` to get the results. A class is made once in each process and then called, so it can load a model."""
    batch_size: Positive = 64
    """The most rows that the `function` gets in one call."""
    sample_rate: Positive | None = None
    """The rate in Hz of a field of audio, or of the audio that a `function` gets. Clips are resampled to it. The
    default is the rate of the first clip or, for a function, that of the field which stores the clip."""

    tokenises: ClassVar[bool] = False
    """The field's tokens are made from text, which the dataset keeps."""
    takes_tokenizer: ClassVar[bool] = False
    """The kind has the key `tokenizer`."""
    is_trainable: ClassVar[bool] = False
    """A dataset with only this field can be trained on."""
    holds_frames: ClassVar[bool] = False
    """The field holds a codec's frames."""
    is_label: ClassVar[bool] = False
    """The field holds a name or a number that describes its example, such as a speaker or a score."""
    takes_several_columns: ClassVar[bool] = False
    """`from` may be a list."""
    deliberate: ClassVar[frozenset[str]] = frozenset()
    """The reasons for rejection that the user asked for, which `max_rejected` does not count."""

    @pydantic.model_validator(mode="after")
    def _common_keys_agree(self) -> Self:
        if self.function is not None and not is_plugin(self.function):
            raise ValueError(f"function: expected module:name, found {self.function!r:.80}")
        if isinstance(self.from_, tuple) and not (self.takes_several_columns or self.function):
            raise ValueError(f"a {self.kind} field is made from one column, and `from` lists {len(self.from_)}")
        if self.function and self.from_audio:
            raise ValueError("a field that is made from audio takes no `function`")
        return self

    @classmethod
    def refined_kind(cls, keys: Keys) -> str | None:
        """The kind that an inferred field of this kind turns out to have, once the user gives it these keys."""
        return None

    @classmethod
    def takes_audio(cls, keys: Keys) -> bool:
        """Like `from_audio`, for keys that are not complete yet."""
        return False

    # What the field reads

    @property
    def from_audio(self) -> bool:
        """Whether the field is made by decoding audio, which `converters.audio` does for all such fields at once."""
        return False

    def columns(self, name: str) -> tuple[str, ...]:
        """What `from` names, for the field of this name."""
        return self.from_ if isinstance(self.from_, tuple) else (self.from_ or name,)

    def reads(self, name: str) -> dict[str, bool]:
        """Each column of the source that the field reads, and whether it may be absent."""
        if self.function is None:
            return self.own_columns(name)
        others = {column: absent for column, absent in self.plain.own_columns(name).items() if column != name}
        return dict.fromkeys(self.columns(name), self.optional) | others

    def own_columns(self, name: str) -> dict[str, bool]:
        """Like `reads`, for a spec without a `function`."""
        return dict.fromkeys(self.columns(name), self.optional)

    def offers_results(self, name: str) -> bool:
        """Whether later fields get the function's results under this name. They never hide the function's own input."""
        return self.function is not None and name not in self.columns(name)

    def offered_columns(self, name: str) -> list[str]:
        """The columns that later fields can read, although the source lacks them."""
        return [name] if self.offers_results(name) else []

    def raw_columns(self, name: str) -> list[str]:
        """The columns of the raw text that the dataset keeps for this field."""
        return list(self.plain.own_columns(name)) if self.tokenises else []

    @property
    def plain(self) -> Self:
        """The spec that makes the field from the results of its `function`, which are the column of its name."""
        return self.model_copy(update={"from_": None, "function": None}) if self.function else self

    # Settling its keys

    def idle_keys(self) -> dict[str, str]:
        """The keys that can have no effect beside the others, each with the reason."""
        idle = {} if self.function else {"batch_size": "the field has no `function`"}
        return idle if self.function else idle | {"sample_rate": "the field is neither audio nor has a `function`"}

    def columns_beside(self, name: str, sample: "Callable[[], Sample]", taken: set[str]) -> Keys:
        """Keys that name further columns which belong to the field's own. Other fields keep those that are `taken`."""
        return {}

    def late_columns(self, name: str, sample: "Callable[[], Sample]") -> list[LateColumn]:
        """The columns that would belong to the field's own, if its first rows had used them."""
        return []

    def with_companions(self, name: str, batches: Iterator[Rows]) -> tuple[Self, dict[str, Keys]]:
        """The spec, and the fields that must come with it. `batches` are those of the whole source."""
        return self, {}

    def shapes(self, name: str) -> "Shapes | None":
        """Collects the shapes of the column, if the data must tell something of the field's shape."""
        return None

    def keys_from_rows(self, name: str, first: Sequence[Rows], tokenizer: "LoadedTokenizer | None") -> Keys:
        """Keys that the first rows tell. It may also refuse rows that can be read in two ways."""
        return {}

    def settings(self, name: str, tokenizer: "LoadedTokenizer | None") -> Any:
        """What the maker needs from files, such as a chat template. It is sent to the workers."""
        return None

    def describe(self, name: str, tokenizer: "LoadedTokenizer | None") -> Keys:
        """The keys of the stored `Field`, beside `optional`. Its `kind` is the spec's, unless they name another."""
        return {}

    def written(self) -> Keys:
        """The spec as a config would spell it."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)

    # Making its values

    def add_columns(self, name: str, rows: Rows, file: str) -> None:
        """Adds the columns that its companions are made from to a batch, as soon as that is read from `file`."""

    def maker(self, target: Target) -> Maker:
        raise NotImplementedError

    def check(self, name: str, made: Mapping[str, Made], rows: Rows) -> None:
        """Rejects the rows in which the field does not fit the others."""


def present(made: Made) -> np.ndarray:
    """The mask of the rows that have a value."""
    if not isinstance(made, Ragged):
        return made.is_valid().to_numpy(zero_copy_only=False)
    return np.ones(len(made.lengths), bool) if made.present is None else made.present
