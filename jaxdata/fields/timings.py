"""The kind `timings`."""

from typing import Any

from jaxdata.fields.field import Field


class TimingsField(Field):
    """Where spans of the text begin in the audio. Each span is its first token, its end token and its first frame."""

    name = "timings"
    unit = "spans"
    stored_with = "tokens"

    def stored_form(self) -> dict[str, Any]:
        return {"dtype": "int32", "width": 3}
