"""What a layout may ask of a dataset: its fields, and the ids of names and strings."""

import functools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import KINDS, ArrayField, CodesField, Field, TokensField
from jaxdata.layouts.engine.spans import IdRange
from jaxdata.store.reading.snapshot import Snapshot

if TYPE_CHECKING:
    from jaxdata.layouts.layout import Layout

_RECIPES = {
    TokensField: "{kind: text, from: COLUMN, tokenizer: NAME}",
    CodesField: "{kind: codes, from: COLUMN, codebooks: K, codebook_size: N}",
    ArrayField: "{kind: array, from: COLUMN, per: FIELD}",
}


def need(
    snapshot: Snapshot, name: str, kind: type[Field] | tuple[type[Field], ...], recipes: dict[str, str] | None = None
) -> Field:
    """A field of this kind, or an error that shows the conversion config that makes it."""
    field = snapshot.fields.get(name)
    if isinstance(field, kind):
        if isinstance(field, CodesField) and field.size is None:
            raise ConfigError(
                f"The layout needs the codebook size of field {name!r}, and {snapshot} was converted without it. "
                f"Convert again with `fields.{name}.codebook_size=N`."
            )
        return field
    found = (
        f"which has no such field. {suggest(name, snapshot.fields)}" if field is None else f"where it is {field.kind}."
    )
    if kind is Field:
        raise ConfigError(f"The layout tests a field {name!r} of {snapshot}, {found}")
    kinds = kind if isinstance(kind, tuple) else (kind,)
    recipes = recipes or {name: _RECIPES.get(kinds[0], f"{{kind: {kinds[0].name}, from: COLUMN}}")}
    lines = "".join(f"\n    {key}: {recipe}" for key, recipe in recipes.items())
    if kind is CodesField and not any(isinstance(each, CodesField) for each in snapshot.fields.values()):
        lines += (
            "\nTo generate from data without codes, call `prompts(source=PATH)` on a pipeline of the training data."
        )
    names = " or ".join(key for key, each in KINDS.items() if issubclass(each, kinds))
    raise ConfigError(
        f"The layout reads the {names} field {name!r} from {snapshot}, {found} "
        f"Name another field in the layout, or convert with:\n  fields:{lines}"
    )


def plain_name(name: str) -> str:
    """`<|TTS|>` and `tts` are one name."""
    return name[2:-2].casefold() if name.startswith("<|") and name.endswith("|>") else name.casefold()


class UnknownTokens(ConfigError):
    """A layout names tokens, or holds strings, for which neither it nor its dataset has ids."""

    names: list[str]
    strings: list[str]


class Vocabulary:
    """Resolves a layout's names and strings with the tokenizer of the first text field that it reads.

    A layout that reads no text falls back on the dataset's first tokenizer.
    """

    def __init__(self, layout: "Layout", snapshot: Snapshot, fields: Sequence[str]) -> None:
        self._layout, self._snapshot, self._reads_text = layout, snapshot, bool(fields)
        tokenised = [name for name, field in snapshot.fields.items() if field.tokenizer]
        self._field = next((name for name in fields or tokenised if name in tokenised), None)
        self._specials = {plain_name(name): ids for name, ids in layout.specials.items()}
        self._unknown_names: list[str] = []
        self._unknown_strings: list[str] = []

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._field and self._snapshot.tokenizer(self._field)

    def knows(self, name: str) -> bool:
        """Whether the tokenizer has a token of this name."""
        return bool(self._field) and self._tokenizer.token_to_id(name) is not None

    def token(self, token: int | str) -> int:
        return self.marker(token).first

    def marker(self, token: int | str) -> IdRange:
        """A name that the tokenizer knows stands for that very token, whether it is an added one or not."""
        if isinstance(token, int):
            return IdRange("marker", "", token, token + 1)
        found: Any = self._specials.get(plain_name(token))
        if found is None and not (self._field and self._reads_text):
            found = self._layout.default_specials.get(token)
        if found is None and self._field and (known := self._tokenizer.token_to_id(token)) is not None:
            return IdRange("ordinary", token, known, known + 1)
        if not isinstance(found, int):
            self._unknown_names.append(token)
            found = 0
        return IdRange("marker", plain_name(token), found, found + 1)

    def filler(self, token: int | str) -> IdRange:
        """The token beside audio. It is a marker, unless it is 0 or the pad."""
        ids = self.marker(token)
        return ids._replace(meaning="blank") if token in (0, self._layout.pad) else ids

    def string(self, text: str) -> tuple[int, ...]:
        if (ids := self._layout.specials.get(text)) is not None:
            return ids if isinstance(ids, tuple) else (ids,)
        if not self._field:
            self._unknown_strings.append(text)
            return ()
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def check(self) -> None:
        """Names at once all that could not be resolved."""
        forms = dict.fromkeys(self._unknown_names, "ID") | dict.fromkeys(self._unknown_strings, "[ID, ...]")
        if forms:
            info = self._field and self._snapshot.fields[self._field].tokenizer
            cause = f"its tokenizer {info.name!r} lacks them" if info else "it was stored without a tokenizer"
            entries = ", ".join(f"{json.dumps(name)}: {form}" for name, form in forms.items())
            error = UnknownTokens(
                f"The layout needs ids that {self._snapshot} cannot give: {cause}. Convert with the model's own "
                f"tokenizer, or add them to the layout:\n  specials: {{{entries}}}"
            )
            error.names, error.strings = self._unknown_names, self._unknown_strings
            raise error
