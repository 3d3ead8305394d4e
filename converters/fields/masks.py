"""The masks of tokenised rows: `attention_mask` removes padding, and `labels` or `loss_mask` say what has loss."""

from typing import Literal

import numpy as np
import pyarrow as pa

from converters.config import FieldSpec
from converters.fields.arrays import Arrays, gather
from converters.reading.rows import Column, Rows
from jaxdata.store.format.examples import Ragged

_NO_LABEL = -100


def columns(spec: FieldSpec) -> list[str]:
    return [column for column in (spec.labels, spec.loss_mask, spec.attention_mask) if column]


def has_loss(spec: FieldSpec) -> bool:
    return bool(spec.labels or spec.loss_mask)


def with_loss(ids: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """As a dataset stores them: a token without loss is `~id`."""
    return np.where(loss, ids, ~ids.astype(np.int32)).astype(np.int32)


def masked(name: str, spec: FieldSpec, tokens: Ragged, rows: Rows) -> Ragged:
    """The tokens without their padding, and marked for loss if the field has that."""
    owners = np.repeat(np.arange(len(rows)), tokens.lengths)
    real = _flags(name, spec.attention_mask, tokens, rows)
    values = tokens.values
    if has_loss(spec):
        loss = real & _flags(name, spec.loss_mask, tokens, rows)
        if spec.labels:
            labels = _beside(name, spec.labels, tokens, rows)
            loss &= labels.values != _NO_LABEL
            expected = f"{name}: expected {spec.labels} to be -100 or the token at the same place (not shifted)"
            labels.reject(rows, loss & (labels.values != values), "labels_mismatch", expected)
        without = np.bincount(owners[loss], minlength=len(rows)) == 0
        rows.reject(without & (tokens.lengths > 0), "no_loss", f"{name}: its masks leave no token with loss")
        values = with_loss(values, loss)
    return Ragged(values[real], np.bincount(owners[real], minlength=len(rows)), tokens.present)


def _flags(name: str, column: str | Literal[False] | None, tokens: Ragged, rows: Rows) -> np.ndarray:
    if not column:
        return np.ones(len(tokens.values), bool)
    mask = _beside(name, column, tokens, rows)
    mask.reject(rows, (mask.values != 0) & (mask.values != 1), "bad_mask", f"{name}: expected 0 or 1 in {column}")
    return mask.values != 0


def _beside(name: str, column: str, tokens: Ragged, rows: Rows) -> Arrays:
    """A value for each token. A row with another number of them is rejected, and gets zeros."""
    mask = gather(_as_numbers(rows.column(column)), rows, column, None)
    fits = mask.sizes == tokens.lengths
    rows.reject(
        ~fits, "bad_mask", lambda row: f"{name}: {tokens.lengths[row]} tokens, but {mask.sizes[row]} in {column}"
    )
    values = np.zeros(len(tokens.values), mask.values.dtype)
    values[np.repeat(fits, tokens.lengths)] = mask.values[np.repeat(fits, mask.sizes)]
    return mask._replace(values=values, sizes=tokens.lengths)


def _as_numbers(column: Column) -> Column:
    """A mask may be of booleans, which other arrays may not."""
    if isinstance(column, list):
        return [np.asarray(cell, np.int8) if _is_of_booleans(cell) else cell for cell in column]
    is_boolean = isinstance(column, pa.Array) and getattr(column.type, "value_type", None) == pa.bool_()
    return column.cast(pa.large_list(pa.int8())) if isinstance(column, pa.Array) and is_boolean else column


def _is_of_booleans(cell: object) -> bool:
    if isinstance(cell, np.ndarray):
        return cell.dtype == bool
    return isinstance(cell, list) and all(type(each) is bool for each in cell)
