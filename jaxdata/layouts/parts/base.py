"""What all kinds of part share. In YAML, a part is a mapping with a key that names its kind."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import pydantic

from jaxdata.configuration import Strict, as_tuple
from jaxdata.errors import suggest
from jaxdata.layouts.engine.copies import BoundPart
from jaxdata.layouts.engine.examples import Slot
from jaxdata.plugins import is_plugin, load_plugin

if TYPE_CHECKING:
    from jaxdata.layouts.engine.binder import Binder

Id = Annotated[int, pydantic.Field(ge=-(2**31), lt=2**31)]
Token = Id | str
"""An id, or a token's name: looked up in the layout's `specials`, then in the dataset's tokenizer."""

Value = pydantic.StrictBool | Annotated[Id, pydantic.Strict()] | pydantic.FiniteFloat | str
"""A literal for any channel: a truth value, a number, or a token's name."""

KINDS: dict[str, type["Part"]] = {}
"""The kinds of part by their key. A subclass of `Part` enters itself, unless its name is private."""


class Part(Strict):
    """The keys that every part takes. A part that holds others passes them on.

    A kind of your own sets `key`, has a field of that name, and implements `bind`. A config names it as
    `{"module:Class": value, ...}`, where the value is that field's.

    ```python
    class Patches(Part):
        key = "patches"
        patches: str

        def bind(self, binder):
            image = binder.read(self.patches, ArrayField)
            channel = Channel("patches", np.float32, (image.field.width,))
            return Spans([binder.span({channel: copy(image.stored)}, Size(image.slot))])
    ```
    """

    key: ClassVar[str]

    loss: bool | None = None
    """Whether the part's positions are labels. By default the part round it decides, or the layout's `loss`."""
    when: Annotated[tuple[str, ...], as_tuple] = ()
    """The part is there only with all of these: `reference`, `reference_text`, or fields that are not empty."""
    unless: str | None = None
    """The part is there only without this: `reference`, `reference_text`, or a field that is not empty."""
    table: pydantic.NonNegativeInt | None = None
    """For a model with several embedding tables, the number of the one that the part's tokens belong to. The channel
    `tables` gives it, and tokens of different tables may share ids. The default is 0."""
    into: str | None = None
    """The channel that gets the part's tokens, in place of `tokens`. The layout declares it under `channels`."""
    write: dict[str, Value | tuple[Value, ...]] = {}
    """Literals for the part's positions, by channel, as in `{codec: 4196, speaker_mask: true}`. Each is a number, a
    truth value or a token's name, and replaces what the part would write there. Literal tokens also take a list with
    a value for each. Where the part has loss, an integer is a label as a token is."""

    def __init__(self, first: Any = None, /, **options: Any) -> None:
        """`first` is the value of `key`. Each kind names this again, or type checkers would assume pydantic's."""
        super().__init__(**({} if first is None else {self.key: first}), **options)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if hasattr(cls, "key") and not cls.__name__.startswith("_"):
            KINDS.setdefault(cls.key, cls)

    def bind(self, binder: "Binder") -> BoundPart:
        """Looks up the part's fields and tokens in the binder's dataset, and gives its spans."""
        raise NotImplementedError

    def slot(self, binder: "Binder") -> Slot | None:
        """The field that it reads, so that a `when` on that field shares it. None for a reference that is not given."""
        return None

    def children(self) -> tuple["Part", ...]:
        """The parts that it holds."""
        return ()

    def names(self) -> tuple[Token | None, ...]:
        """The tokens and strings in it that the layout's `specials` may give ids to. By default, its keys' values."""
        return tuple(
            value for key, value in self if isinstance(value, str) and key not in (self.key, *Part.model_fields)
        )

    def text_field(self) -> str | None:
        """The field whose tokenizer may be the layout's."""
        return None

    def shown_as(self) -> tuple[str, str]:
        """Its kind in views, which is `literal`, `text` or `audio`, and its name there."""
        return "audio", str(getattr(self, self.key))

    @property
    def is_target(self) -> bool:
        """Whether it is the example's own audio, and is to be learnt."""
        return False

    @property
    def is_text(self) -> bool:
        """Whether it is text or literals alone, which may be cut at any position."""
        return False

    @property
    def is_reference(self) -> bool:
        """Whether it reads a field of the reference."""
        return bool(getattr(self, "reference", False))

    def walk(self) -> Iterator["Part"]:
        """This part, and all parts inside it."""
        yield self
        for child in self.children():
            yield from child.walk()


def _as_part(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    if plugin := next(filter(is_plugin, value), None):
        kind = load_plugin(plugin, "layout", Part)
        if getattr(kind, "key", None) not in kind.model_fields:
            raise ValueError(f"expected {plugin} to set `key` to the name of one of its fields, as in `key = 'image'`")
        return kind.model_validate({kind.key if key == plugin else key: each for key, each in value.items()})
    kinds = [kind for key, kind in KINDS.items() if key in value]
    if not kinds:
        first = next(iter(value), "")
        raise ValueError(f"a part needs a key that names its kind, found {first!r}. {suggest(first, KINDS)}")
    # One kind's key can be another's option, as `text` is for latents.
    return max(kinds, key=lambda kind: len(value.keys() & kind.model_fields)).model_validate(value)


def _not_empty(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    if not parts:
        raise ValueError("expected at least one part")
    return parts


AnyPart = Annotated[pydantic.SerializeAsAny[Part], pydantic.BeforeValidator(_as_part)]
Parts = Annotated[tuple[AnyPart, ...], pydantic.AfterValidator(_not_empty)]
