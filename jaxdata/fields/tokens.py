"""The kinds `tokens` and `text`, and how a loss mask is stored among their ids."""

from typing import Any

import numpy as np

from jaxdata.fields.field import Field, id_dtype


class TokensField(Field):
    """Token ids that the source holds ready made. A `Dataset` gives them as int32."""

    name = "tokens"
    unit = "tokens"
    stored_with = "tokens"
    holds_tokens = True

    def stored_form(self) -> dict[str, Any]:
        return {"dtype": "int32" if self.has_loss else id_dtype(self.size)}

    def decode(self, units: np.ndarray) -> np.ndarray:
        return units.astype(np.int32)

    def token_ids(self, value: Any) -> np.ndarray:
        return np.asarray(value)

    def notes(self) -> list[str]:
        return self._vocabulary_notes() + (["with a loss mask"] if self.has_loss else [])


class TextField(TokensField):
    """Token ids that the conversion made from text or from a chat."""

    name = "text"


def join_loss(ids: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Tokens and their loss mask as a field with `has_loss` stores them: a token without loss is `~id`, below zero."""
    ids = ids.astype(np.int32, copy=False)
    return np.where(loss, ids, ~ids)


def split_loss(stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `join_loss`: the ids, and whether each has loss."""
    return np.maximum(stored, ~stored), stored >= 0
