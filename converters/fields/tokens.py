"""The kind `tokens`, for rows that are tokenised already."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from converters.fields import masks, numeric
from converters.fields.arrays import gather, refuse_idle_dtype
from converters.fields.frames import IntegerDtype
from converters.fields.late_columns import LateColumn
from converters.fields.spec import Keys, Maker, Positive, Target
from converters.fields.vocabulary import VocabularySpec, end_token, vocabulary_keys, with_one_end
from converters.reading import roles
from converters.reading.rows import Rows
from jaxdata.errors import ConfigError
from jaxdata.fields import Ragged
from jaxdata.store.format.tokenizer import LoadedTokenizer
from jaxdata.text.templates import TokenId

if TYPE_CHECKING:
    from converters.recipes.sample import Sample

INPUT_IDS = "input_ids"
ID_COLUMNS = (INPUT_IDS, "tokens", "token_ids")
"""The names of the column of ids in tokenised rows, in order of preference."""
MASK_COLUMNS = {"labels": "labels", "attention_mask": "attention_mask"} | dict.fromkeys(
    ("loss_mask", "completion_mask", "assistant_masks", "label_mask", "labels_mask"), "loss_mask"
)
"""The columns that tokenised rows have beside their ids, each with the key of the field that names it."""


class TokensSpec(VocabularySpec):
    """`kind: tokens` stores ids that the source holds ready made. Its `tokenizer` only records what made them.

    For the column `input_ids`, `tokens` or `token_ids`, the masks beside it are applied. Set a mask's key to name
    another column, or to false.
    """

    vocab_size: Positive | None = None
    """A row with an id that is not below it is rejected. The default is the size of the tokenizer."""
    eos: TokenId | str | None = None
    """The id or the token that ends a document, if it is not the tokenizer's own or there is no tokenizer."""
    holds_eos: bool = False
    """`true` stores the rows as they are, and layouts add no end token. Without the key, each document ends with
    exactly one end token in training, whether or not its row has it."""
    dtype: IntegerDtype | None = None
    """The type of the ids in raw little-endian bytes."""
    labels: str | Literal[False] | None = None
    """The column in which -100 marks the tokens without loss. Every other label must equal its token, so labels must
    not be shifted. Layouts add no end token to rows with labels or a loss mask."""
    loss_mask: str | Literal[False] | None = None
    """The column in which 0 marks the tokens without loss. The default is `loss_mask`, `completion_mask`,
    `assistant_masks`, `label_mask` or `labels_mask`."""
    attention_mask: str | Literal[False] | None = None
    """The column in which 0 marks padding, which is not stored."""

    @classmethod
    def refined_kind(cls, keys: Keys) -> str | None:
        """A flat list of integers does not tell whether it holds tokens or codes."""
        return "codes" if keys.keys() & {"codebooks", "codebook_size"} else None

    @property
    def has_loss(self) -> bool:
        return bool(self.labels or self.loss_mask)

    @property
    def mask_columns(self) -> list[str]:
        return [column for column in (self.labels, self.loss_mask, self.attention_mask) if column]

    def own_columns(self, name: str) -> dict[str, bool]:
        return dict.fromkeys([*self.columns(name), *self.mask_columns], self.optional)

    def columns_beside(self, name: str, sample: "Callable[[], Sample]", taken: set[str]) -> Keys:
        found = masks_in(sample()) if self._takes_masks(name, sample) else {}
        return {key: column for key, column in found.items() if getattr(self, key) is None and column not in taken}

    def late_columns(self, name: str, sample: "Callable[[], Sample]") -> list[LateColumn]:
        remedy = "Convert the rows that have this mask by themselves, and mix both datasets. To go without it, set"
        return [
            LateColumn(column, _is_list, f"{remedy} fields.{name}.{key}=false.")
            for column, key in MASK_COLUMNS.items()
            if getattr(self, key) is None and self._takes_masks(name, sample)
        ]

    def _takes_masks(self, name: str, sample: "Callable[[], Sample]") -> bool:
        own = self.columns(name)[0]
        return bool(roles.find(ID_COLUMNS, [own])) and own == ids_column(sample())

    def keys_from_rows(self, name: str, first: Sequence[Rows], tokenizer: LoadedTokenizer | None) -> Keys:
        if self.dtype and first:
            refuse_idle_dtype(name, first[0].column(self.columns(name)[0]))
        eos = end_token(name, self.eos, tokenizer)
        if eos is None or self.has_loss or "holds_eos" in self.model_fields_set or not first:
            return {}
        scratch = Rows({}, first[0].keys, untyped=first[0].untyped)
        arrays = gather(first[0].column(self.columns(name)[0]), scratch, name, self.dtype)
        last = arrays.values[np.cumsum(arrays.sizes)[arrays.sizes > 0] - 1]
        return {"holds_eos": True} if 2 * (last == eos).sum() > len(last) else {}

    def describe(self, name: str, tokenizer: LoadedTokenizer | None) -> Keys:
        eos = end_token(name, self.eos, tokenizer)
        if self.eos is not None and eos is not None and eos >= (self.vocab_size or np.inf):
            raise ConfigError(f"fields.{name}.eos: expected an id below the vocab_size {self.vocab_size}, found {eos}.")
        keys = vocabulary_keys(tokenizer, eos) if tokenizer else {"eos": eos}
        # A row with labels is whole as it is, so an end token after it would be a wrong target.
        keys |= {"has_loss": self.has_loss, "holds_eos": self.holds_eos or self.has_loss}
        return keys | ({"size": self.vocab_size} if self.vocab_size else {})

    def maker(self, target: Target) -> Maker:
        name = target.name

        def make(rows: Rows) -> Ragged:
            arrays = gather(rows.column(self.columns(name)[0]), rows, name, self.dtype)
            numeric.require_one_dimension(name, arrays, rows)
            values = numeric.integers(name, target.field, arrays, rows, "token_out_of_range")
            tokens = Ragged(values, arrays.sizes, arrays.present)
            return with_one_end(masks.masked(name, self, tokens, rows) if self.mask_columns else tokens, target)

        return make


def ids_column(sample: "Sample") -> str | None:
    """The column that the masks of a tokenised row belong to."""
    return roles.find(ID_COLUMNS, sample.columns)


def masks_in(sample: "Sample") -> dict[str, str]:
    """The keys for the masks beside the ids. A `labels` of one number to a row is a class, and no mask."""
    found = ((key, roles.find([name], sample.columns)) for name, key in reversed(MASK_COLUMNS.items()))
    return {key: column for key, column in found if column and any(map(_is_list, sample.values(column)[:1]))}


def _is_list(cell: object) -> bool:
    return cell.startswith("[") if isinstance(cell, str) else isinstance(cell, list) or getattr(cell, "ndim", 0) > 0
