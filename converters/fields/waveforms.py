"""The kind `audio`, and the keys of all fields that are made from audio."""

from typing import Annotated, Any

import pydantic

from converters.audio.fields import records_column
from converters.fields.spec import FieldSpec, Keys, Maker, Target
from converters.reading.rows import cells

_ChannelNumber = Annotated[int, pydantic.Field(ge=0)]


class FromAudioSpec(FieldSpec):
    """The keys of a field that can be made from audio."""

    is_trainable = True

    channel: _ChannelNumber | Annotated[tuple[_ChannelNumber, ...], pydantic.Field(min_length=1)] | None = None
    """The audio channel to take, counted from 0, or a list of those to keep apart. The default is the mean of all."""
    codec_options: dict[str, Any] = {}
    """`device` says where the codec runs. `max_clip_bytes` limits an audio file that is embedded in a shard."""


class AudioSpec(FromAudioSpec):
    """`kind: audio` stores the waveform, which is read back as float32 samples."""

    @classmethod
    def takes_audio(cls, keys: Keys) -> bool:
        return True

    @property
    def from_audio(self) -> bool:
        return True

    @property
    def codec(self) -> None:
        return None

    def idle_keys(self) -> dict[str, str]:
        return {key: why for key, why in super().idle_keys().items() if key != "sample_rate"}

    def maker(self, target: Target) -> Maker:
        return lambda rows: records_column(target.field, cells(rows.column(self.columns(target.name)[0])))
