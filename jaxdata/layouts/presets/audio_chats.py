"""Presets of language models that listen: chats with clips in them, and the clips beside the row.

A clip of n samples counts as `ceil(n / 160)` mel frames, as one that is padded does in the models' own processors.
"""

import itertools
from typing import Annotated, Any

import pydantic

from jaxdata.errors import ConfigError
from jaxdata.fields import AudioField, TokensField
from jaxdata.layouts.engine.schema import need
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import AudioChat, Clips, Token
from jaxdata.store.reading.snapshot import Snapshot

_RATE, _HOP = 16_000, 160
_CLIPS_IN_A_ROW = 16
_Seconds = Annotated[float, pydantic.Field(gt=0, le=3600)]
_UpTo30 = Annotated[float, pydantic.Field(gt=0, le=30)]

RULES: dict[str, dict[str, Any]] = {
    "qwen2_audio": {"samples_per_position": 4 * _HOP, "round_up": 2 * _HOP - 1},
    "qwen2_5_omni": {"samples_per_position": 4 * _HOP, "round_up": 2 * _HOP - 1},
    "qwen3_omni": {"samples_per_position": 8 * _HOP, "round_up": 8 * _HOP - 1, "chunk": 100 * _HOP},
    "gemma4": {"samples_per_position": 4 * _HOP, "round_up": 3 * _HOP - 1},
    "ultravox": {"samples_per_position": 16 * _HOP, "round_up": 16 * _HOP - 1, "chunk": 3000 * _HOP},
}
"""For each model, the keys of the part `audio_chat` that tell how many positions a clip takes."""


def qwen2_audio(
    data: Snapshot, text: str = "text", audio: str = "audio", marker: Token = "<|AUDIO|>", seconds: _UpTo30 = 30
) -> Layout:
    """Qwen2-Audio: `input_ids`, unshifted `labels`, `audio_mask` and `attention_mask`, with the side `clips`.

    The clips are the fields `audio`, `audio_2` and so on, of up to so many `seconds`. They come in reading order as
    `audio [rows, clips, samples]` and `audio_lengths [rows, clips]`, and `audio_chat_inputs` turns a batch into the
    model's inputs. A row holds 16 clips, unless `batch.side_lengths.clips` says otherwise.
    """
    return _audio_chat(data, text, audio, seconds, marker=marker, **RULES["qwen2_audio"])


def qwen2_5_omni(
    data: Snapshot, text: str = "text", audio: str = "audio", marker: Token = "<|AUDIO|>", seconds: _Seconds = 30
) -> Layout:
    """The thinker of Qwen2.5-Omni. Its arrays and options are those of `qwen2_audio`, and clips may be longer."""
    return _audio_chat(data, text, audio, seconds, marker=marker, **RULES["qwen2_5_omni"])


def qwen3_omni(
    data: Snapshot, text: str = "text", audio: str = "audio", marker: Token = "<|audio_pad|>", seconds: _Seconds = 30
) -> Layout:
    """The thinker of Qwen3-Omni. Its arrays and options are those of `qwen2_audio`, and clips may be longer."""
    return _audio_chat(data, text, audio, seconds, marker=marker, **RULES["qwen3_omni"])


def gemma4(
    data: Snapshot,
    text: str = "text",
    audio: str = "audio",
    marker: Token = "<|audio|>",
    around: tuple[Token, Token] = ("<|audio>", "<audio|>"),
    seconds: _UpTo30 = 30,
) -> Layout:
    """Gemma 4. Its arrays and options are those of `qwen2_audio`, and each clip stands between the tokens `around`."""
    return _audio_chat(data, text, audio, seconds, marker=marker, around=around, **RULES["gemma4"])


def ultravox(data: Snapshot, text: str = "text", audio: str = "audio", marker: Token = "<|audio|>") -> Layout:
    """Ultravox. Its arrays are those of `qwen2_audio`, and a clip's positions hold the tokenizer's EOS.

    The `marker` must be one token of the tokenizer that the chats were converted with. A clip of any length is cut
    into chunks of 30 seconds, each of which counts as a clip in the row's budget. The preset does not pack.
    """
    eos = need(data, text, TokensField).end_token
    if eos is None:
        raise ConfigError(f"Ultravox writes EOS on a clip's positions, and the field {text!r} of {data} names none.")
    layout = _audio_chat(data, text, audio, 30, chunked=True, marker=marker, token=eos, **RULES["ultravox"])
    return layout.model_copy(update={"packs": False})


def _audio_chat(data: Snapshot, text: str, audio: str, seconds: float, chunked: bool = False, **keys: Any) -> Layout:
    """Chats without any clips have no audio field, and can join a mixture all the same."""
    later = itertools.takewhile(data.fields.__contains__, (f"{audio}_{number}" for number in itertools.count(2)))
    clips = (audio, *later) if audio != "audio" or audio in data.fields else ()
    for name in clips:
        if (rate := need(data, name, AudioField).rate) != _RATE:
            raise ConfigError(
                f"The model hears {_RATE} Hz, and the field {name!r} of {data} has {rate} Hz. "
                f"Convert with `sample_rate: {_RATE}`."
            )
    side = Layout(
        parts=(Clips(clips, samples=round(seconds * _RATE / _HOP) * _HOP or _HOP, chunked=chunked),),
        arrays={"audio": "clips", "audio_lengths": "clip_lengths"},
        length=max(_CLIPS_IN_A_ROW, len(clips)),
    )
    arrays = {
        "input_ids": "tokens",
        "labels": "token_labels",
        "audio_mask": "audio_mask",
        "attention_mask": "attention_mask",
    }
    return Layout(parts=(AudioChat(text, clips=clips, **keys),), arrays=arrays, sides={"clips": side})
