"""What all kinds of part share. In YAML, a part is a mapping with a key that names its kind."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import pydantic

from jaxdata.configuration import Strict, as_tuple
from jaxdata.errors import suggest
from jaxdata.layouts.engine.examples import Slot
from jaxdata.layouts.engine.runs import BoundPart

if TYPE_CHECKING:
    from jaxdata.layouts.engine.binder import Binder

Id = Annotated[int, pydantic.Field(ge=-(2**31), lt=2**31)]
Token = Id | str
"""An id, or a token's name: looked up in the layout's `specials`, then in the dataset's tokenizer."""

KINDS: dict[str, type["Part"]] = {}
"""By key. A subclass of `Part` enters itself."""


class Part(Strict):
    """A kind of part sets `key`, has a field of that name, and implements `bind`. The other methods have defaults."""

    key: ClassVar[str]

    loss: bool | None = None
    """Whether the part's positions are labels. By default the part round it decides, or the layout's `loss`."""
    when: Annotated[tuple[str, ...], as_tuple] = ()
    """The part is there only if all of these are: `reference`, `reference_text`, or fields."""
    unless: Literal["reference"] | None = None
    table: pydantic.NonNegativeInt | None = None
    """For a model with several embedding tables, the one that the part's tokens belong to. Default: 0."""

    def __init__(self, first: Any = None, /, **options: Any) -> None:
        """`first` is the value of `key`. Each kind names this again, or type checkers would assume pydantic's."""
        super().__init__(**({} if first is None else {self.key: first}), **options)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        KINDS.setdefault(cls.key, cls)

    def bind(self, binder: "Binder") -> BoundPart:
        """Looks up the part's fields and tokens in the binder's dataset, and registers its spans."""
        raise NotImplementedError

    def slot(self, binder: "Binder") -> Slot | None:
        """The field that it reads. None also for a reference that the config does not give."""
        return None

    def children(self) -> tuple["Part", ...]:
        return ()

    def channels(self) -> tuple[str, ...]:
        """Those that a batch needs for this part, beside the tokens."""
        return ()

    def names(self) -> tuple[Token | None, ...]:
        """The tokens and strings in it that the layout's `specials` may give ids to."""
        return ()

    def text_field(self) -> str | None:
        """The field whose tokenizer may be the layout's."""
        return None

    def shown_as(self) -> tuple[str, str]:
        """Its kind in views, which is `literal`, `text` or `audio`, and its name there."""
        return "audio", str(getattr(self, self.key))

    @property
    def is_target(self) -> bool:
        """It is the example's own audio, and is to be learnt."""
        return False

    @property
    def is_reference(self) -> bool:
        return bool(getattr(self, "reference", False))

    def walk(self) -> Iterator["Part"]:
        """This part, and all parts inside it."""
        yield self
        for child in self.children():
            yield from child.walk()


def _as_part(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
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
