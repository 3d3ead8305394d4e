"""Converts a kind that describes and converts its own values, such as one that a config names as `module:Class`."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pydantic

from converters.fields.spec import FieldSpec, Keys, Maker, Target
from converters.reading.rows import Rows, cells
from jaxdata.configuration import validate
from jaxdata.errors import ConfigError
from jaxdata.fields import KINDS, ArrayField, Field, Ragged
from jaxdata.plugins import load_plugin

if TYPE_CHECKING:
    from jaxdata.store.format.tokenizer import LoadedTokenizer


class OwnKindSpec(FieldSpec):
    """A field whose `kind` is a subclass of `jaxdata.extend.Field`. Its other keys are that class's `Options`.

    The class is imported only to convert, so the spec that a dataset holds can be read without it.
    """

    model_config = pydantic.ConfigDict(extra="allow")
    is_trainable = True

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        return data  # the kind's own `Options` check them

    def idle_keys(self) -> dict[str, str]:
        """The kind's own `Options` may have a `sample_rate`."""
        return {key: why for key, why in super().idle_keys().items() if key != "sample_rate"}

    def _kind_and_options(self, name: str) -> tuple[type[Field], Any]:
        kind = KINDS.get(self.kind) or load_plugin(self.kind, f"fields.{name}.kind", Field)
        for method in ("describe", "convert"):
            if getattr(getattr(kind, method), "__func__", None) is getattr(Field, method).__func__:
                raise ConfigError(f"fields.{name}.kind: {self.kind} has no `{method}`, which a kind of your own needs.")
        shared = self.model_dump(include={"sample_rate"} & kind.Options.model_fields.keys(), exclude_none=True)
        return kind, validate(kind.Options, shared | (self.model_extra or {}), f"fields.{name}")

    def describe(self, name: str, tokenizer: "LoadedTokenizer | None") -> Keys:
        kind, options = self._kind_and_options(name)
        return {"kind": self.kind if self.kind in KINDS else ArrayField.name} | kind.describe(options)

    def maker(self, target: Target) -> Maker:
        name, field = target.name, target.field
        kind, options = self._kind_and_options(name)
        nothing = np.zeros((0, field.width) if field.width else 0, field.dtype)

        def convert(rows: Rows, row: int, cell: Any) -> np.ndarray:
            try:
                value = np.asarray(kind.convert(cell, options))
            except ValueError as error:
                rows.reject(row, "bad_value", f"{name}: {error}")
                return nothing
            if value.ndim != nothing.ndim or value.shape[1:] != nothing.shape[1:]:
                expected = ["length", *nothing.shape[1:]]
                raise ConfigError(f"fields.{name}: {self.kind} describes {expected}, and gave {list(value.shape)}.")
            with np.errstate(over="ignore", invalid="ignore"):
                stored = value.astype(field.dtype, copy=False)
            if not (np.isfinite(stored) if stored.dtype.kind == "f" else stored == value).all():
                rows.reject(row, "number_out_of_range", f"{name}: {field.dtype} cannot hold one of its values")
            return stored

        def make(rows: Rows) -> Ragged:
            column = cells(rows.column(self.columns(name)[0]))
            wanted = rows.kept & [cell is not None for cell in column]
            values = [convert(rows, row, cell) if wanted[row] else nothing for row, cell in enumerate(column)]
            return Ragged(np.concatenate([nothing, *values]), np.array(list(map(len, values)), np.int64), wanted)

        return make
