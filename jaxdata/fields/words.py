"""The kind `words`."""

from typing import Any

import numpy as np

from jaxdata.fields.field import Field


class WordsField(Field):
    """The tokens of timed words.

    Each unit is a token, its word's start and end in seconds, the speaker's number, and 1 on a word's first token.
    """

    name = "words"
    unit = "tokens"
    stored_with = "tokens"

    def stored_form(self) -> dict[str, Any]:
        return {"dtype": "float64", "width": 5}

    def token_ids(self, value: Any) -> np.ndarray:
        return np.asarray(value).reshape(-1, 5)[:, 0].astype(np.int32)

    def notes(self) -> list[str]:
        return [*self._vocabulary_notes(), "with times and speakers"]
