"""The kind `latents`."""

from typing import Any

from jaxdata.fields.field import Field, Statistics


class LatentsField(Field):
    """Continuous frames, as `[frames, channels]` in float16 or float32."""

    name = "latents"
    unit = "frames"
    holds_frames = True
    has_moments = True

    def stored_form(self) -> dict[str, Any]:
        return {"dtype": self.dtype or "float32"}

    def summary(self, statistics: Statistics) -> dict[str, Any]:
        moments = statistics.moments()
        return super().summary(statistics) | ({"statistics": moments} if moments else {})

    def notes(self) -> list[str]:
        return [f"{self.width} channels", str(self.dtype), *self._codec_notes()]
