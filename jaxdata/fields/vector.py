"""The kind `vector`."""

from typing import Any

import numpy as np

from jaxdata.fields.field import Field, Statistics


class VectorField(Field):
    """One float32 vector for each example, such as a speaker embedding."""

    name = "vector"
    unit = "vectors"
    is_single_value = True

    def stored_form(self) -> dict[str, Any]:
        return {"dtype": "float32"}

    def decode(self, units: np.ndarray) -> np.ndarray:
        return units[0].copy()

    def summary(self, statistics: Statistics) -> dict[str, Any]:
        return {}

    def notes(self) -> list[str]:
        return [f"{self.width} channels", str(self.dtype)]
