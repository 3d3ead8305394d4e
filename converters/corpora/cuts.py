"""Lhotse's cuts, recordings and supervisions, as its manifests spell them."""

from typing import Any

import pydantic

from converters.corpora.schemas import Name, Schema

_SLACK_SECONDS = 0.01
"""Manifests round their times."""


class Supervision(Schema):
    """What is said in a stretch of a cut. Its times count from the cut's start."""

    model_config = pydantic.ConfigDict(extra="allow")
    start: float = 0
    duration: float | None = None
    text: str | None = None
    speaker: str | int | None = None
    language: str | None = None
    custom: dict[str, Any] | None = None

    @property
    def transcript(self) -> str | None:
        """LibriHeavy has the book's text and a recogniser's under `texts`, the book's first."""
        texts = (self.custom or {}).get("texts")
        return self.text or (texts[0] if isinstance(texts, list) and texts and isinstance(texts[0], str) else None)


class Cut(Schema):
    """A stretch of a recording, with what is said in it."""

    model_config = pydantic.ConfigDict(extra="allow")
    id: Name
    duration: float | None = None
    supervisions: list[Supervision] = []
    custom: dict[str, Any] | None = None

    def columns(self) -> dict[str, Any]:
        """Texts are joined in order of time. A speaker or language is null unless all supervisions agree."""
        spoken = [each.transcript for each in sorted(self.supervisions, key=lambda each: each.start)]
        found: dict[str, Any] = {"duration": self.duration, "text": " ".join(filter(None, spoken)) or None}
        for name in ("speaker", "language"):
            values = {getattr(each, name) for each in self.supervisions}
            found[name] = values.pop() if len(values) == 1 else None
        custom = {name: value for name, value in (self.custom or {}).items() if not isinstance(value, dict)}
        return custom | {name: value for name, value in found.items() if value is not None}

    def text_fault(self) -> tuple[str, str] | None:
        """Cutting into windows keeps a supervision that crosses the edge, with words that the cut does not hold."""
        for each in self.supervisions:
            end = each.start + (each.duration or 0)
            past_the_end = self.duration is not None and end > self.duration + _SLACK_SECONDS
            if each.transcript and (each.start < -_SLACK_SECONDS or past_the_end):
                detail = f"a supervision lasts from {each.start:g} to {end:g} s of a cut of {self.duration} s"
                return "supervision_past_cut", f"{detail}, so its text is not what the audio says"
        return None
