"""The kind `audio`."""

from typing import Any

import numpy as np

from jaxdata.fields.field import Field, Statistics
from jaxdata.fields.ragged import Ragged


class AudioField(Field):
    """A waveform, which is stored encoded. A `Dataset` gives float32 samples at `sample_rate`.

    Its stored length counts bytes, and its index column `samples` counts the samples.
    """

    name = "audio"
    unit = "stored bytes"
    count_column = "samples"
    in_digest = False
    is_waveform = True
    is_audible = True

    def stored_form(self) -> dict[str, Any]:
        return {"dtype": "uint8"}

    @property
    def index_columns(self) -> tuple[str, ...]:
        return *super().index_columns, "samples", "digest"

    def to_index(self, column: Ragged) -> dict[str, Any]:
        return {"samples": np.asarray(column.samples, np.int64)}

    @property
    def rate(self) -> float | None:
        return self.sample_rate

    @property
    def read_dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def decode(self, units: np.ndarray) -> np.ndarray:
        from jaxdata.audio.stored import decode  # it loads numba

        return decode(units, self.sample_rate)

    def summary(self, statistics: Statistics) -> dict[str, Any]:
        return super().summary(statistics) | {"samples": statistics.distribution("samples")}

    def notes(self) -> list[str]:
        return self._codec_notes()
