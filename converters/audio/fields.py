"""The fields of a conversion that are made from audio: codes, latents, and the audio itself.

Every conversion imports this module. What decodes audio is imported on first use, since it loads numba.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import numpy as np
import pydantic

from converters.audio.clip import MAX_CLIP_BYTES, SAMPLE_RATES, Clip, as_clip
from converters.audio.encoders import CodecEncoder, Encoder, RecordEncoder
from converters.reading.rows import BadRow, Rows
from jaxdata.configuration import Strict, validate
from jaxdata.errors import ConfigError
from jaxdata.fields import Field, Ragged

if TYPE_CHECKING:
    from converters.audio.decoding import Decoder
    from converters.audio.encoding import Encoding
    from converters.audio.recording import Recording

Key = TypeVar("Key")
_BATCHES_PER_THREAD = 3
"""The most that are read ahead, however few recordings they hold."""


class _CodecOptions(Strict):
    device: str = "auto"
    max_clip_bytes: Annotated[int, pydantic.Field(gt=0)] = MAX_CLIP_BYTES


class AudioFields:
    """Makes the fields of a conversion that come from audio, given their specs from `converters.fields`.

    A column is decoded once, however many fields are made from it.
    """

    def __init__(self, specs: Mapping[str, Any]) -> None:
        self.specs = dict(specs)
        self.sources = {name: spec.columns(name)[0] for name, spec in self.specs.items()}
        """The column that each field is made from."""
        self.encoders = {name: self._encoder(name) for name in self.specs}
        self._started: dict[Rows, dict[str, Encoding]] = {}

    def field_keys(self, name: str) -> dict[str, Any]:
        """The keys of the dataset's `Field` that follow from the audio."""
        spec, encoder = self.specs[name], self.encoders[name]
        channels = len(spec.channel) if isinstance(spec.channel, tuple) else 1
        if isinstance(encoder, RecordEncoder):
            rate = spec.sample_rate or 0
            if rate not in SAMPLE_RATES:
                expected = f"{SAMPLE_RATES[0]} to {SAMPLE_RATES[-1]} Hz"
                raise ConfigError(f"fields.{name}.sample_rate: expected {expected}, found {rate}.")
            return {"sample_rate": rate, "frame_rate": float(rate), "channels": channels}
        info = encoder.info
        width, size = encoder.shapes[spec.kind]
        if not width:
            raise ConfigError(f"fields.{name}: the codec {spec.codec} gives no {spec.kind}.")
        for key, made in (("codebooks", width), ("dim", width), ("codebook_size", size)):
            if getattr(spec, key, None) not in (None, made):
                raise ConfigError(
                    f"fields.{name}.{key}: the codec {spec.codec} gives {made}, not {getattr(spec, key)}."
                )
        keys = {"width": width * channels, "size": size, "frame_rate": info.frame_rate}
        return keys | {"codec": spec.codec_name or info.name} | ({"channels": channels} if channels > 1 else {})

    def first_rate(self, name: str, sample: Iterable[Rows]) -> int:
        """The sample rate of the first readable clip, for a field that states none."""
        source, faults = self.sources[name], list[str]()
        for rows in sample:
            faults += [f"{rows.place(row)}: {detail}" for row, (_, detail) in rows.rejected.items()]
            for cell in (cell for cell in rows.audio(source) if cell is not None):
                try:
                    with self._open(source, as_clip(cell)) as recording:
                        return recording.rate
                except BadRow as fault:
                    faults.append(fault.detail)
        cause = f"For example, {faults[0]}. Mend that, or give" if faults else "Give"
        raise ConfigError(
            f"fields.{name}: no clip in the first rows of {source!r} tells a rate. {cause} `sample_rate`."
        )

    def identity(self, name: str) -> dict[str, Any]:
        """What replaces a field's written keys to say what decides its values: the weights, and not the device."""
        encoder = self.encoders[name]
        options = {key: value for key, value in self.specs[name].codec_options.items() if key != "device"}
        return {"codec": encoder.info.identity, "codec_options": options} if isinstance(encoder, CodecEncoder) else {}

    def ahead(self, batches: Iterable[tuple[Key, Rows]]) -> Generator[tuple[Key, Rows], None, None]:
        """The same batches. While one of them is encoded, later ones give each thread a recording to decode."""
        if not self.specs:
            yield from batches
            return
        started: collections.deque[tuple[Key, Rows]] = collections.deque()

        def is_enough() -> bool:
            later = [self._started[rows] for _, rows in started][1:]
            recordings = sum(each.recordings for encodings in later for each in encodings.values())
            return recordings >= decoder.threads or len(later) >= _BATCHES_PER_THREAD * decoder.threads

        with _new_decoder() as decoder, contextlib.ExitStack() as stack:
            stack.callback(self._started.clear)
            remaining = iter(batches)
            while True:
                while not is_enough() and (batch := next(remaining, None)):
                    rows = batch[1]
                    self._started[rows] = self._start(decoder, rows, dict.fromkeys(self.specs, rows.kept))
                    started.append(batch)
                if not started:
                    return
                key, rows = started.popleft()
                yield key, rows
                for unused in self._started.pop(rows).values():
                    decoder.waiting.drop(unused)

    def columns(self, rows: Rows, known: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
        """Per field, an array or None for each row. What is `known`, or rejected already, is not encoded."""
        if not self.specs:
            return {}
        columns = {name: list(known.get(name, [None] * len(rows))) for name in self.specs}
        needed = {name: rows.kept & [value is None for value in column] for name, column in columns.items()}
        rows.levels = {name: [None] * len(rows) for name in self.specs}
        with contextlib.ExitStack() as stack:
            encodings = self._started.get(rows) or self._start(stack.enter_context(_new_decoder()), rows, needed)
            for source, encoding in encodings.items():
                encoding.finish(rows.kept)
                for name in self._made_from(source):
                    for row in np.flatnonzero(needed[name] & rows.kept).tolist():
                        result = encoding.results.get((self.encoders[name], row))
                        if isinstance(result, BadRow):
                            rows.reject(row, result.reason, f"{name}: {result.detail}")
                        elif result is not None:
                            columns[name][row] = result[self.specs[name].kind]
                            rows.levels[name][row] = encoding.levels[self.encoders[name], row]
        return columns

    def codec_input(self, name: str, cell: Any) -> tuple[np.ndarray, int]:
        """What a field's codec gets of one cell, as `[samples, channels]`, and its sample rate."""
        from converters.audio.segments import OpenClip

        encoder, clip = self.encoders[name], as_clip(cell)
        assert isinstance(encoder, CodecEncoder)
        with self._open(self.sources[name], clip) as recording:
            return np.stack(encoder.prepare(OpenClip(recording, clip)), axis=1), encoder.info.sample_rate

    def _start(self, decoder: Decoder, rows: Rows, needed: Mapping[str, np.ndarray]) -> dict[str, Encoding]:
        """Begins to decode each column that a field needs."""
        from converters.audio.encoding import Encoding

        encodings = {}
        for source in dict.fromkeys(self.sources.values()):
            wanted: dict[Encoder, np.ndarray] = {}
            for name in self._made_from(source):
                if needed[name].any():
                    wanted[self.encoders[name]] = needed[name] | wanted.get(self.encoders[name], False)
            if wanted:
                encodings[source] = Encoding(decoder, source, rows.audio(source), wanted, self._max_clip_bytes(source))
        return encodings

    def _made_from(self, source: str) -> list[str]:
        return [name for name in self.specs if self.sources[name] == source]

    def _encoder(self, name: str) -> Encoder:
        """Codes and latents of one column and codec take each other's keys, so that they share an encoder."""
        spec = self.specs[name]
        mates = [
            each
            for key, each in self.specs.items()
            if (each.codec, each.channel, self.sources[key]) == (spec.codec, spec.channel, self.sources[name])
        ]
        written = {key: value for each in [*mates, spec] for key, value in each.codec_options.items()}
        options = validate(_CodecOptions, written, f"fields.{name}.codec_options")
        if spec.codec is None:
            if "device" in spec.codec_options:
                raise ConfigError(f"fields.{name}.codec_options.device has no effect, since the field has no codec.")
            return RecordEncoder(spec.channel)
        codebooks = next(filter(None, (getattr(each, "codebooks", None) for each in [spec, *mates])), None)
        return CodecEncoder(spec.codec, codebooks, options.device, spec.channel)

    def _max_clip_bytes(self, source: str) -> int:
        options = [self.specs[name].codec_options for name in self._made_from(source)]
        return min(
            (int(each["max_clip_bytes"]) for each in options if "max_clip_bytes" in each), default=MAX_CLIP_BYTES
        )

    def _open(self, source: str, clip: Clip) -> contextlib.AbstractContextManager[Recording]:
        from converters.audio.segments import open_recording

        return contextlib.closing(open_recording(clip.source, self._max_clip_bytes(source)))


def records_column(field: Field, records: Sequence[np.ndarray | None]) -> Ragged:
    """What `AudioFields.columns` gives for a `kind: audio` field, in the form that the store takes."""
    from jaxdata.audio import stored

    assert field.sample_rate is not None
    present = [record for record in records if record is not None]
    samples = [0 if each is None else stored.Header.parse(each).samples_at(field.sample_rate) for each in records]
    return Ragged(
        np.concatenate([np.zeros(0, np.uint8), *present]),
        np.array([0 if record is None else len(record) for record in records], np.int64),
        np.array([record is not None for record in records], bool),
        np.array(samples, np.int64),
    )


def _new_decoder() -> Decoder:
    from converters.audio.decoding import Decoder

    return Decoder()
