"""Tokenises new text as a dataset's field was tokenised, so that a prompt is what the model saw in training."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from tokenizers import Tokenizer

from jaxdata.errors import DataError
from jaxdata.text.encoder import Encoder
from jaxdata.text.templates import TextForm, TextRenderer, written

if TYPE_CHECKING:
    from jaxdata.store.reading.snapshot import Snapshot


def prompt_encoder(snapshot: "Snapshot", field: str) -> Callable[..., np.ndarray]:
    """A function from a text, or from a mapping of the columns of the field's template, to its ids as int32.

    ```python
    encode = prompt_encoder(snapshot, "text")   # converted with the template "{speaker}: {text}"
    encode({"speaker": "Ann", "text": "Hello"})
    encode("Hello", beside=example)             # takes the speaker from the rest of an example
    ```

    The field must have a tokenizer. For a field of chats, the text is a rendered chat, and keeps its special tokens.
    """
    tokenizer = snapshot.tokenizer(field)
    assert tokenizer is not None
    encoder = Encoder(Tokenizer.from_str(tokenizer.to_str()), fast=False)
    keys = snapshot.manifest.conversion.spec(field)
    form = TextForm(**{key: value for key, value in keys.items() if key in TextForm.model_fields})
    if snapshot.fields[field].has_loss:
        form = TextForm(allow_special=tuple(encoder.specials))
    render = TextRenderer(field, form, field, encoder)
    needed = [column for column in render.columns if column not in form.defaults]
    candidates = needed or render.columns
    main = candidates[0] if len(candidates) == 1 else field
    known = [*render.columns, *filter(None, [form.language_from])]

    def refuse(_: int, cause: str) -> NoReturn:
        raise DataError(f"Cannot tokenise a text for the field {field!r}: {cause}.")

    def encode(value: str | Mapping[str, Any], beside: Mapping[str, Any] | None = None) -> np.ndarray:
        others = {column: each for column, each in (beside or {}).items() if column in known}
        given = others | {main: value} if isinstance(value, str) else value
        if any(given.get(column) is None for column in needed) or not given.keys() <= set(known):
            raise DataError(
                f"The field {field!r} was converted from the columns {', '.join(known)}"
                + (f" with the template {form.template!r:.200}" if form.template else "")
                + f". Expected a mapping of these to their values, found {value!r:.80}."
            )
        columns = {column: [None if given.get(column) is None else written(given[column])] for column in known}
        return encoder.encode(render(columns, 1), refuse).values

    return encode


def holds_only_prompts(snapshot: "Snapshot", field: str) -> bool:
    """Whether a field was converted from prompts without replies, so that none of its tokens has loss."""
    return bool(snapshot.manifest.conversion.spec(field).get("prompt_only"))
