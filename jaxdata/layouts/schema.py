"""What a layout may ask of a dataset: its fields, and the ids of names and strings."""

import functools
import json
from collections.abc import Iterable
from typing import Any

from jaxdata.errors import ConfigError, suggest
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import Token
from jaxdata.store.fields import Field
from jaxdata.store.snapshot import Snapshot

_RECIPES = {
    "text": "{kind: text, from: COLUMN, tokenizer: NAME}",
    "codes": "{kind: codes, from: COLUMN, codebooks: K, codebook_size: N}",
}


def need(snapshot: Snapshot, name: str, kinds: tuple[str, ...], recipes: dict[str, str] | None = None) -> Field:
    """A field of one of these kinds, or an error that shows the conversion config that makes it."""
    field = snapshot.fields.get(name)
    if field is not None and field.kind in kinds:
        if field.kind == "codes" and field.size is None:
            raise ConfigError(
                f"The layout needs the codebook size of field {name!r}, and {snapshot} was converted without it. "
                f"Convert again with `fields.{name}.codebook_size=N`."
            )
        return field
    found = (
        f"which has no such field. {suggest(name, snapshot.fields)}" if field is None else f"where it is {field.kind}."
    )
    recipes = recipes or {name: _RECIPES.get(kinds[0], f"{{kind: {kinds[0]}, from: COLUMN}}")}
    lines = "".join(f"\n    {key}: {recipe}" for key, recipe in recipes.items())
    raise ConfigError(
        f"The layout reads a {' or '.join(kinds)} field {name!r} from {snapshot}, {found} "
        f"Name another field in the layout, or convert with:\n  fields:{lines}"
    )


def plain_name(name: str) -> str:
    """`<|TTS|>` and `tts` are one name."""
    return name[2:-2].casefold() if name.startswith("<|") and name.endswith("|>") else name.casefold()


class Vocabulary:
    """Resolves a layout's names and strings with the tokenizer of the first text field that it reads."""

    def __init__(self, layout: Layout, snapshot: Snapshot, fields: Iterable[str]) -> None:
        self._layout, self._snapshot = layout, snapshot
        tokenised = [name for name, field in snapshot.fields.items() if field.tokenizer]
        self._field = next((name for name in fields if name in tokenised), None)
        self._specials = {plain_name(name): ids for name, ids in layout.specials.items()}
        self._missing: dict[str, str] = {}

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._field and self._snapshot.tokenizer(self._field)

    def token(self, token: Token) -> int:
        if isinstance(token, int):
            return token
        found: Any = self._specials.get(plain_name(token))
        if found is None:
            found = self._tokenizer.token_to_id(token) if self._field else self._layout.default_specials.get(token)
        if not isinstance(found, int):
            self._missing[token] = "ID"
            return 0
        return found

    def string(self, text: str) -> tuple[int, ...]:
        if (ids := self._layout.specials.get(text)) is not None:
            return ids if isinstance(ids, tuple) else (ids,)
        if not self._field:
            self._missing[text] = "[ID, ...]"
            return ()
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def check(self) -> None:
        """Names at once all that could not be resolved."""
        if self._missing:
            info = self._field and self._snapshot.fields[self._field].tokenizer
            cause = f"its tokenizer {info.name!r} lacks them" if info else "its text was stored without a tokenizer"
            entries = ", ".join(f"{json.dumps(name)}: {form}" for name, form in self._missing.items())
            raise ConfigError(
                f"The layout needs ids that {self._snapshot} cannot give: {cause}. Convert with the model's own "
                f"tokenizer, or add them to the layout:\n  specials: {{{entries}}}"
            )
