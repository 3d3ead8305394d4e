"""Presets for models that hear the waveform itself."""

from typing import Literal

from jaxdata.errors import ConfigError
from jaxdata.fields import AudioField
from jaxdata.layouts.engine.schema import need
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import Audio, Part, Text, Tokens
from jaxdata.store.reading.snapshot import Snapshot

_WHISPER_RATE, _WHISPER_SECONDS = 16_000, 30
_END = "<|endoftext|>"


def waveform(data: Snapshot, audio: str = "audio", text: str | None = None) -> Layout:
    """Whole clips or crops, as `audio` and `attention_mask`. `counters: false` leaves out ids and positions.

    With `text`, the transcript comes beside them as `text_ids` and `text_mask`, as CTC needs it.
    """
    sides = {}
    if text:
        sides["text"] = Layout(
            parts=(Text(text),), arrays={"text_ids": "tokens", "text_mask": "text_mask"}, length=1024
        )
    return Layout(parts=(Audio(audio),), arrays={"audio": "audio", "attention_mask": "attention_mask"}, sides=sides)


def whisper(
    data: Snapshot,
    audio: str = "audio",
    text: str = "text",
    language: str | None = None,
    task: Literal["transcribe", "translate"] | None = None,
    timestamps: bool = False,
    previous_text: str | None = None,
) -> Layout:
    """Whisper: `decoder_input_ids` and shifted `labels`, with 30 seconds of waveform beside them as `audio`.

    As in its tokenizer, `language` and `task` are left out unless they are set. `previous_text` is a text field that
    comes first, without loss.
    """
    recipe = f"{{kind: audio, from: COLUMN, sample_rate: {_WHISPER_RATE}}}"
    rate = need(data, audio, AudioField, {audio: recipe}).sample_rate
    if rate != _WHISPER_RATE:
        raise ConfigError(
            f"Whisper hears {_WHISPER_RATE} Hz, and the field {audio!r} of {data} has {rate} Hz. "
            f"Convert with:\n  fields:\n    {audio}: {recipe}"
        )
    earlier: tuple[Part, ...] = ()
    if previous_text:
        earlier = (
            Tokens("<|startofprev|>", when=previous_text, loss=False),
            Text(previous_text, when=previous_text, loss=False, transcript=False),
        )
    header = [f"<|{name}|>" for name in (language, task, None if timestamps else "notimestamps") if name]
    heard = Layout(
        parts=(Audio(audio),),
        arrays={"audio": "audio", "audio_mask": "audio_mask"},
        length=_WHISPER_SECONDS * _WHISPER_RATE,
    )
    return Layout(
        parts=(*earlier, Tokens("<|startoftranscript|>", loss=False), Tokens(header), Text(text), Tokens(_END)),
        arrays={"decoder_input_ids": "tokens", "labels": "token_labels", "decoder_attention_mask": "attention_mask"},
        labels="shifted",
        pad=_END,
        sides={"audio": heard},
    )
