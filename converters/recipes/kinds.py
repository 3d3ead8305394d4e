"""The kind of field that a column gives, from a sample of its values."""

import datetime
import decimal
import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from converters.fields.arrays import FLAT, Arrays, gather
from converters.fields.kinds import spec_class
from converters.fields.scalars import is_written_null, parse_number
from converters.fields.spec import Keys
from converters.formats.members import PICKLE_SUFFIXES, container_of
from converters.reading import roles
from converters.reading.rows import Rows
from converters.recipes.sample import Sample

_RAW_SUFFIX = re.compile(r"bin|raw|dat|(u|i|uint|int)(8|16|32|64)", re.I)
_FEATURES = re.compile(r"latent|mel|feat|emb", re.I)
_TOKENS = re.compile(r"token|_ids$", re.I)
_WITH_COMMA = re.compile(r"[+-]?[\d.]*\d,\d+")
_PICKLED = "it is a pickle, which can run code and is never loaded. Save the arrays as .npy or .safetensors"


class LeftOut(NamedTuple):
    """Why a column gives no field."""

    why: str
    stops: bool = False
    """The column is surely meant as a field, so the conversion must not go on without a word from the user."""


def kind_of(column: str, sample: Sample) -> Keys | LeftOut:
    values = sample.values(column)
    if not values:
        is_pickle = column.rpartition(".")[2] in PICKLE_SUFFIXES and "." in column
        return LeftOut(_PICKLED if is_pickle else "the sample holds no value that can be read")
    sorts = Counter(_written_sort(column, value) if sample.untyped else _sort(value) for value in values)
    sort = next((each for each, _ in sorts.most_common() if each != "null"), "string")
    if sample.untyped and sort == "string" and not _is_name(column) and (example := _with_decimal_comma(values)):
        return LeftOut(
            f"its numbers have a comma, as in {example!r}. Save them as 1234.5, or keep them as text with "
            f"fields.{column}=string",
            stops=True,
        )
    # A few bad cells cost their own rows. Names such as 12, 13 and 13b are text.
    if sort == "number" and sorts["string"] and (_is_name(column) or _holds_names(values, sorts)):
        sort = "string"
    found: Keys | LeftOut = {"kind": sort}
    if sort == "bytes":
        found = _kind_of_bytes(column, values)
    elif sort == "array":
        found = _kind_of_arrays(column, values, sample.untyped)
    if (
        isinstance(found, dict)
        and not spec_class(found["kind"]).holds_frames
        and (sorts["null"] or sample.has_nulls(column))
    ):
        found["optional"] = True
    return found


def _sort(value: Any) -> str:
    if isinstance(value, str | datetime.date):
        return "string"
    if isinstance(value, int | float | decimal.Decimal | np.generic) or getattr(value, "ndim", 1) == 0:
        return "number"
    return "bytes" if isinstance(value, bytes) and container_of(value) is None else "array"


def _written_sort(column: str, value: Any) -> str:
    """Of a CSV cell. A transcript or a speaker's name may be all digits, and so may a code such as 007."""
    if not isinstance(value, str):
        return _sort(value)
    if re.fullmatch(r"\[[-+\d\s.,e\[\]]*\]", value):
        return "array"
    is_name = _is_name(column) or re.match(r"0\d|\d{19}", value)
    if is_written_null(value) and not is_name:
        return "null"
    return "string" if is_name or parse_number(value) is None else "number"


def _is_name(column: str) -> bool:
    return roles.find((*roles.TEXT, *roles.SPEAKER, *roles.ID), [column.rpartition(".")[2]]) is not None


def _holds_names(values: list[Any], sorts: Counter[str]) -> bool:
    """Whether the text among a column's numbers is too common to be a fault, or is a code such as 007."""
    has_codes = any(isinstance(value, str) and re.fullmatch(r"0\d+|\d{19,}", value) for value in values)
    return has_codes or (sorts["string"] > 1 and 10 * sorts["string"] > len(values))


def _with_decimal_comma(values: list[Any]) -> str | None:
    """One of the values, if they are numbers with commas. In `1,250`, the comma can be read in two ways."""
    found = [value for value in values if isinstance(value, str) and _WITH_COMMA.fullmatch(value.strip())]
    plain = sum(parse_number(str(value)) is not None for value in values)
    return found[0] if found and 2 * (len(found) + plain) > len(values) else None


def _kind_of_bytes(column: str, values: list[Any]) -> Keys | LeftOut:
    suffix = column.rpartition(".")[2]
    if roles.CODES.search(suffix) or (roles.CODES.search(column) and _RAW_SUFFIX.fullmatch(suffix)):
        return {"kind": "codes", "codebook_size": None}
    if all(isinstance(value, bytes) and _is_text(value) for value in values):
        return {"kind": "string"}
    return LeftOut("its bytes are neither text nor .npy. If they are raw codes, add a codes field with `codebooks`")


def _is_text(data: bytes) -> bool:
    text = data.decode(errors="replace")
    return "\ufffd" not in text and "".join(text.split()).isprintable()


def _kind_of_arrays(column: str, values: list[Any], untyped: bool) -> Keys | LeftOut:
    scratch = Rows({}, range(len(values)), untyped=untyped)
    arrays = gather(values, scratch, column, None)
    sound = scratch.kept & (arrays.sizes > 0)
    if not sound.any():
        if all(isinstance(value, list) and not value for value in values):
            return {"kind": "tokens"}
        pickled = any(reason == "pickled" for reason, _ in scratch.rejected.values())
        return LeftOut(_PICKLED if pickled else "its values are not arrays of numbers")
    flat = 2 * (arrays.outer[sound] == FLAT).sum() > sound.sum()
    if arrays.values.dtype.kind != "f" or _are_ids_as_floats(column, arrays, flat):
        if not flat:
            return {"kind": "codes", "codebook_size": None}
        negative = arrays.values.min() < 0
        return LeftOut("it holds negative numbers, which are no tokens") if negative else {"kind": "tokens"}
    if not flat:
        return {"kind": "latents"}
    same_size = len(set(arrays.sizes[sound].tolist())) == 1
    return {"kind": "vector"} if same_size else LeftOut("its floats vary in number")


def _are_ids_as_floats(column: str, arrays: Arrays, flat: bool) -> bool:
    """Codes or tokens written as 12.0, as `tolist()` of a float array writes them."""
    values = arrays.values
    if _FEATURES.search(column) or not (np.isfinite(values) & (values >= 0) & (values == np.floor(values))).all():
        return False
    return bool(roles.CODES.search(column) or _TOKENS.search(column) or (not flat and values.max() > 1))
