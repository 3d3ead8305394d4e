"""The kind `array`."""

from typing import Any

from jaxdata.fields.field import Field

_NARROWED = {None: "float32", "float64": "float32", "int64": "int32"}


class ArrayField(Field):
    """Plain numbers, as `[length]` or `[length, width]`. A `Dataset` gives them in their stored type.

    With `per`, it has one number or vector for each token or frame of that field, such as a weight or a teacher's
    logits. Numbers of 64 bits are stored in 32, as a batch would hold them.

    ```python
    field = jaxdata.open("data/weighted").fields["weights"]
    print(field.per, field.dtype)  # text float32
    ```
    """

    name = "array"

    def stored_form(self) -> dict[str, Any]:
        return {"dtype": _NARROWED.get(self.dtype, self.dtype)}

    def notes(self) -> list[str]:
        unit = f"{self.width} x {self.dtype}" if self.width else str(self.dtype)
        return [f"{unit} along {self.per}" if self.per else unit]
