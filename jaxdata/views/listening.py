"""What an example of a dataset, or a row of a batch, sounds like."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxdata.audio.resampling import resample
from jaxdata.audio.waveforms import Waveform, decode_codes
from jaxdata.configuration import ConfigLike
from jaxdata.dataset import Dataset
from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import CodesField, audio_field
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.views.contents import as_text

if TYPE_CHECKING:
    from jaxdata.layouts.engine.bound import BoundLayout
    from jaxdata.layouts.engine.examples import Slot
    from jaxdata.pipeline.pipeline import Pipeline

_PAUSE_SECONDS = 0.5


class Heard(NamedTuple):
    """One stretch of a recording, and the text that goes with it."""

    label: str
    start: float
    end: float
    texts: dict[str, str]


class Listening(NamedTuple):
    """A recording to play, and what is heard when."""

    waveform: Waveform
    stretches: list[Heard]


class _Piece(NamedTuple):
    label: str
    waveform: Waveform | None
    texts: dict[str, str]


def of_example(
    path: str | os.PathLike[str], id: str, field: str | None = None, codec: str | None = None, device: str = "auto"
) -> Listening:
    """The example's codes through their codec, or else its stored audio. `field` names another field."""
    snapshot = Snapshot(path)
    audible = {name: each for name, each in snapshot.fields.items() if each.is_audible}
    name = field or audio_field(audible)
    if name is None:
        raise ConfigError(f"{snapshot} has no field of codes or audio, so there is nothing to hear.")
    if name not in audible:
        raise ConfigError(f"{snapshot} has no field {name!r} of codes or audio. {suggest(name, audible)}")
    example = Dataset(snapshot).by_id(id)
    if example[name] is None:
        raise ConfigError(f"The example {id!r} has no {name}: that field is null.")
    waveform = _sound(example[name], snapshot, name, codec, device)
    return _joined([_Piece(f"{id} ({name})", waveform, _texts(example, snapshot, snapshot.fields))])


def of_row(
    config: "Pipeline | ConfigLike",
    step: int,
    row: int = 0,
    overrides: Iterable[str] = (),
    codec: str | None = None,
    device: str = "auto",
) -> Listening:
    """All that a row of a global batch holds, with pauses between: earlier turns, references and examples.

    They are read as the run reads them, so crops and dropout apply. A `transform` does not.
    """
    from jaxdata.pipeline.preview import examples_of_row, opened

    examples = examples_of_row(opened(config, overrides), step, row)
    pieces = [piece for example, layout in examples for piece in _pieces(example, layout, codec, device)]
    if not any(piece.waveform for piece in pieces):
        raise ConfigError(f"Row {row} of step {step} holds no codes and no audio, so there is nothing to hear.")
    return _joined(pieces)


def _pieces(example: dict[str, Any], layout: "BoundLayout", codec: str | None, device: str) -> Iterator[_Piece]:
    owners = [(f"earlier turn of {example['id']}", turn, False) for turn in example.get("context", ())]
    owners += [(f"reference of {example['id']}", example["reference"], True)] if "reference" in example else []
    for label, owner, is_reference in (*owners, (example["id"], example, False)):
        slots = {slot.field: slot for slot in layout.slots if slot.foreign == is_reference and slot.column != "present"}
        held = {name: slot for name, slot in slots.items() if owner.get(name) is not None and len(owner[name])}
        texts = _texts(owner, layout.snapshot, held)
        audible = [name for name in held if layout.fields[name].is_audible]
        for name in audible:
            values = _as_laid_out(owner[name], held[name], layout)
            yield _Piece(f"{label} ({name})", _sound(values, layout.snapshot, name, codec, device), texts)
            texts = {}
        if not audible:
            yield _Piece(label, None, texts)


def _as_laid_out(values: np.ndarray, slot: "Slot", layout: "BoundLayout") -> np.ndarray:
    """The values without the repeated frames and the later codebooks that the layout leaves out."""
    values, field = np.delete(values, slot.dropped_frames(values), axis=0), layout.fields[slot.field]
    is_mono_codes = isinstance(field, CodesField) and (field.channels or 1) == 1
    return values[:, : layout.layout.first_codebooks] if is_mono_codes else values


def _sound(values: np.ndarray, snapshot: Snapshot, name: str, codec: str | None, device: str) -> Waveform:
    if rate := snapshot.fields[name].sample_rate:
        return Waveform(values, rate)
    return decode_codes(values, snapshot, name, codec, device)


def _texts(example: Mapping[str, Any], snapshot: Snapshot, names: Iterable[str]) -> dict[str, str]:
    texts = {}
    for name in names:
        value = example.get(name)
        if (text := value if name == "text" and isinstance(value, str) else as_text(snapshot, name, value)) is not None:
            texts[name] = text
    return texts


def _joined(pieces: list[_Piece]) -> Listening:
    """One recording at the highest rate, and with the most channels, of any piece."""
    sounds = [piece.waveform for piece in pieces if piece.waveform]
    rate, channels = max(sound.sample_rate for sound in sounds), max(len(_channels(sound)) for sound in sounds)
    blocks, stretches, length = list[np.ndarray](), [], 0
    for label, sound, texts in pieces:
        if sound and blocks:
            blocks.append(np.zeros((channels, int(_PAUSE_SECONDS * rate)), np.float32))
            length += blocks[-1].shape[1]
        start = length
        if sound:
            own = np.stack([resample(each, sound.sample_rate, rate) for each in _channels(sound)])
            blocks.append(own[np.arange(channels) % len(own)])
            length += own.shape[1]
        stretches.append(Heard(label, start / rate, length / rate, texts))
    samples = np.concatenate(blocks, axis=1)
    return Listening(Waveform(samples[0] if channels == 1 else samples.T, rate), stretches)


def _channels(sound: Waveform) -> np.ndarray:
    return np.atleast_2d(sound.samples.T)
