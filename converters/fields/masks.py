"""The masks of tokenised rows: `attention_mask` removes padding, and `labels` or `loss_mask` say what has loss."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from converters.fields.arrays import Arrays, as_numbers, gather
from converters.reading.rows import Rows
from jaxdata.fields import Ragged, join_loss

if TYPE_CHECKING:
    from converters.fields.tokens import TokensSpec

_NO_LABEL = -100


def masked(name: str, spec: "TokensSpec", tokens: Ragged, rows: Rows) -> Ragged:
    """The tokens without their padding, and marked for loss if the field has that."""
    owners = np.repeat(np.arange(len(rows)), tokens.lengths)
    real = _flags(name, spec.attention_mask, tokens, rows)
    values = tokens.values
    if spec.has_loss:
        loss = real & _flags(name, spec.loss_mask, tokens, rows)
        if spec.labels:
            labels = _beside(name, spec.labels, tokens, rows)
            loss &= labels.values != _NO_LABEL
            expected = f"{name}: expected {spec.labels} to be -100 or the token at the same place (not shifted)"
            labels.reject(rows, loss & (labels.values != values), "labels_mismatch", expected)
        without = np.bincount(owners[loss], minlength=len(rows)) == 0
        rows.reject(without & (tokens.lengths > 0), "no_loss", f"{name}: its masks leave no token with loss")
        values = join_loss(values, loss)
    return Ragged(values[real], np.bincount(owners[real], minlength=len(rows)), tokens.present)


def _flags(name: str, column: str | Literal[False] | None, tokens: Ragged, rows: Rows) -> np.ndarray:
    if not column:
        return np.ones(len(tokens.values), bool)
    mask = _beside(name, column, tokens, rows)
    mask.reject(rows, (mask.values != 0) & (mask.values != 1), "bad_mask", f"{name}: expected 0 or 1 in {column}")
    return mask.values != 0


def _beside(name: str, column: str, tokens: Ragged, rows: Rows) -> Arrays:
    """A value for each token. A row with another number of them is rejected, and gets zeros."""
    mask = gather(as_numbers(rows.column(column), rows.untyped), rows, column, None)
    fits = mask.sizes == tokens.lengths
    rows.reject(
        ~fits, "bad_mask", lambda row: f"{name}: {tokens.lengths[row]} tokens, but {mask.sizes[row]} in {column}"
    )
    values = np.zeros(len(tokens.values), mask.values.dtype)
    values[np.repeat(fits, tokens.lengths)] = mask.values[np.repeat(fits, mask.sizes)]
    return mask._replace(values=values, sizes=tokens.lengths)
