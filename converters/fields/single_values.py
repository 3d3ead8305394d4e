"""The kinds with one value in each row: numbers, categories and strings."""

import unicodedata
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from converters.fields import scalars
from converters.fields.spec import FieldSpec, Keys, Maker, Target, present
from converters.reading.rows import Rows
from jaxdata.errors import suggest

if TYPE_CHECKING:
    from jaxdata.store.format.tokenizer import LoadedTokenizer


class NumberSpec(FieldSpec):
    """`kind: number` stores an int64 or a float64 in the index, where filters can test it. A boolean is 0 or 1."""

    is_label = True

    def maker(self, target: Target) -> Maker:
        return lambda rows: scalars.numbers(rows.column(self.columns(target.name)[0]), rows, target.name)


class StringSpec(FieldSpec):
    """`kind: string` stores text as it is. Numbers, booleans and dates are written out."""

    is_label = True

    @classmethod
    def refined_kind(cls, keys: Keys) -> str | None:
        return "text" if "tokenizer" in keys else None

    def maker(self, target: Target) -> Maker:
        return lambda rows: scalars.labels(rows.column(self.columns(target.name)[0]), rows, target.name)


class CategorySpec(FieldSpec):
    """`kind: category` stores the number of a row's class. Names are compared in Unicode's NFC form."""

    classes: tuple[str, ...] | None = None
    """The classes, in the order of their numbers. A row with another value is rejected. The default is the sorted
    values, which the first conversion fixes."""

    @pydantic.field_validator("classes", mode="before")
    @classmethod
    def _classes_as_text(cls, classes: Any) -> Any:
        if not isinstance(classes, list | tuple):
            return classes
        labels = [str(each).lower() if isinstance(each, bool) else str(each) for each in classes]
        labels = [unicodedata.normalize("NFC", label) for label in labels]
        if len(set(labels)) != len(labels) or None in classes:
            raise ValueError(f"expected distinct classes and no null, found {classes!r:.200}")
        return labels

    def describe(self, name: str, tokenizer: "LoadedTokenizer | None") -> Keys:
        return {"classes": self.classes}

    def maker(self, target: Target) -> Maker:
        name, classes = target.name, self.classes

        def unknown(label: str) -> str:
            return f"{name}: {label!r:.80} is not among its classes. {suggest(label[:80], classes or ())}"

        def make(rows: Rows) -> pa.Array:
            made = scalars.names(rows.column(self.columns(name)[0]), rows, name)
            if classes is not None:
                known = pc.is_in(made, pa.array(classes, made.type)).to_numpy(zero_copy_only=False)
                rows.reject(present(made) & ~known, "unknown_class", lambda row: unknown(made[row].as_py()))
            return made

        return make
