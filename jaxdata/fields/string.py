"""The kind `string`."""

from typing import Any

import numpy as np

from jaxdata.fields.field import Field
from jaxdata.fields.ragged import Ragged, as_binary, hash_texts, text_bytes


class StringField(Field):
    """Text that is kept as it is, in UTF-8. The index has its hash, so that filters and references can use it."""

    name = "string"
    unit = "bytes"
    key_column = "hash"
    stored_with = "strings"

    def stored_form(self) -> dict[str, Any]:
        return {"dtype": "uint8"}

    @property
    def index_columns(self) -> tuple[str, ...]:
        return *super().index_columns, "hash"

    def to_units(self, column: Any) -> Ragged:
        return text_bytes(column)

    def from_units(self, units: Ragged) -> Any:
        import pyarrow as pa

        strings = as_binary(units.values, units.lengths).cast(pa.large_string())
        return strings.take(pa.array(np.arange(len(strings)), mask=~np.asarray(units.present)))

    def to_index(self, column: Any) -> dict[str, Any]:
        return {"hash": hash_texts(column)}

    def decode(self, units: np.ndarray) -> str:
        return units.tobytes().decode()
