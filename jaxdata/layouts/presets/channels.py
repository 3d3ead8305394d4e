"""Presets with a channel per codebook. Their start, end and pad codes follow the dataset's codebook size."""

import itertools

from jaxdata.fields import CodesField
from jaxdata.layouts.engine.schema import need
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import REFERENCE, REFERENCE_TEXT, Codes, Part, Repeat, Text, Tokens
from jaxdata.rules import NEWEST, Rules
from jaxdata.store.reading.snapshot import Snapshot


def shape_of(data: Snapshot, codes: str) -> tuple[int, int]:
    """The number of codebooks, and their size."""
    field = need(data, codes, CodesField)
    return field.width or 0, field.size or 0


def higgs_v3(data: Snapshot, text: str = "text", codes: str = "codes") -> Layout:
    """Higgs Audio v3: a reference voice and the text, then delayed codebooks.

    The arrays are `text_ids`, `audio_codes [K]`, `audio_mask` and shifted `labels [K]`. With codebooks of N, the start
    code is N and the end code N + 1. The labels are the target's codes and one end code for each codebook.
    """
    _, size = shape_of(data, codes)
    delayed = {"pattern": "delayed", "before": size, "after": size + 1}
    markers = {"tts": 151667, "audio": 151670, "text": 151672, "ref_audio": 151679, "ref_text": 151680}
    return Layout(
        parts=(
            Tokens("<|tts|>"),
            Tokens("<|ref_text|>", when=(REFERENCE, REFERENCE_TEXT)),
            Text(text, reference=True),
            Tokens("<|ref_audio|>", when=REFERENCE),
            Codes(codes, reference=True, **delayed),
            Tokens("<|text|>"),
            Text(text, required=True),
            Tokens("<|audio|>"),
            Codes(codes, end=size + 1, **delayed),
        ),
        arrays={"text_ids": "tokens", "audio_codes": "codes", "audio_mask": "audio_mask", "labels": "code_labels"},
        labels="shifted",
        loss="audio",
        default_specials={f"<|{name}|>": id for name, id in markers.items()},
    )


def _side(text: str, prefix: str = "", transcript: bool = True) -> Layout:
    return Layout(
        parts=(Text(text, special_tokens=True, transcript=transcript),),
        arrays={f"{prefix}input_ids": "tokens", f"{prefix}attention_mask": "attention_mask"},
    )


def musicgen(
    data: Snapshot,
    codes: str = "codes",
    description: str | None = None,
    audio_channels: int = 1,
    *,
    rules: Rules = NEWEST,
) -> Layout:
    """MusicGen: delayed codebooks as `input_ids [K]` and shifted `labels [K]`. The codebook size fills both sides.

    `description` is a text field for `encoder_input_ids` and `encoder_attention_mask`. A field that was encoded in
    stereo is put into the model's order, which is left 0, right 0, left 1 and so on. `audio_channels: 2` is for stereo
    codes that were stored in that order already.
    """
    codebooks, size = shape_of(data, codes)
    stored_channels, order = data.fields[codes].channels or 1, None
    if stored_channels > 1 and rules.has("musicgen_alternates_channels"):
        audio_channels, each = stored_channels, codebooks // stored_channels
        order = [channel * each + k for k in range(each) for channel in range(stored_channels)]
    delays = [1 + k // max(audio_channels, 1) for k in range(codebooks)]
    return Layout(
        parts=(Codes(codes, pattern="delayed", delays=delays, order=order),),
        arrays={"input_ids": "codes", "labels": "code_labels"},
        labels="shifted",
        drop_last=False,
        audio_pad=size,
        sides={"encoder": _side(description, "encoder_", transcript=False)} if description else {},
    )


def _decoder(codes: Codes, audio_pad: int, sides: dict[str, Layout]) -> Layout:
    return Layout(
        parts=(codes,),
        arrays={"decoder_input_ids": "codes", "labels": "code_labels", "decoder_attention_mask": "attention_mask"},
        labels="shifted",
        audio_pad=audio_pad,
        sides=sides,
    )


def parler(data: Snapshot, codes: str = "codes", text: str = "text", description: str = "description") -> Layout:
    """Parler-TTS: `decoder_input_ids [K]`, shifted `labels [K]` and `decoder_attention_mask`, with two sides.

    The transcript is `prompt_input_ids`, and the description is `input_ids`, each with its mask. Either is left out
    where the dataset has no field of the default name. The labels are the codes and one EOS for each codebook.
    """
    codebooks, size = shape_of(data, codes)
    sides = {}
    if text != "text" or text in data.fields:
        sides["prompt"] = _side(text, "prompt_")
    if description != "description" or description in data.fields:
        sides["encoder"] = _side(description, transcript=False)
    delays = range(1, codebooks + 1)
    return _decoder(Codes(codes, pattern="delayed", delays=delays, before=size + 1, end=size), size, sides)


def dia(data: Snapshot, text: str = "text", codes: str = "codes", delays: tuple[int, ...] | None = None) -> Layout:
    """Dia: `decoder_input_ids [K]`, shifted `labels [K]` and `decoder_attention_mask`, with the text as `input_ids`.

    The `delays` default to 0, 8, 9 and so on. The labels are the codes and one EOS for each codebook.
    """
    codebooks, size = shape_of(data, codes)
    late = [1 + delay for delay in delays or (0, *range(8, 7 + codebooks))]
    block = Codes(codes, pattern="delayed", delays=late, before=size + 2, end=size)
    return _decoder(block, size + 1, {"encoder": _side(text)})


def csm(
    data: Snapshot,
    text: str = "text",
    codes: str = "codes",
    turns: tuple[tuple[str, str], ...] | None = None,
    depth_decoder_labels_ratio: float = 1,
) -> Layout:
    """CSM: `input_ids`, `frame_codes [K]` (-1 on text), `audio_mask`, unshifted `labels [K]` and `attention_mask`.

    A reference comes first, as a turn without loss, and then the earlier turns that `context` gives. With
    `depth_decoder_labels_ratio: r`, `int(F * (1 - r))` of an example's F frames keep only their first label.

    `turns` are the (text, codes) fields of later turns in the example itself: by default `text_2` and `codes_2`, and
    so on. One whose codes are null is left out.
    """
    if turns is None:
        numbered = ((f"{text}_{number}", f"{codes}_{number}") for number in itertools.count(2))
        turns = tuple(itertools.takewhile(lambda turn: turn[1] in data.fields, numbered))
    frames = {"pattern": "parallel", "end": 0, "token": 128002, "tail_token": 128003}
    parts: list[Part] = [Text(text, reference=True, special_tokens=True), Codes(codes, reference=True, **frames)]
    parts.append(Repeat([Text(text, special_tokens=True), Codes(codes, **frames)]))
    for words, audio in turns:
        parts += [Text(words, special_tokens=True, when=audio), Codes(audio, when=audio, **frames)]
    return Layout(
        parts=tuple(parts),
        arrays={
            "input_ids": "tokens",
            "frame_codes": "codes",
            "audio_mask": "audio_mask",
            "labels": "code_labels",
            "attention_mask": "attention_mask",
        },
        loss="audio",
        pad=128001,
        audio_pad=-1,
        depth_label_share=min(depth_decoder_labels_ratio, 1),
    )
