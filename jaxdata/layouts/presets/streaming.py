"""Presets of models that speak while text arrives, or listen while they speak."""

from typing import Literal

from jaxdata.fields import CodesField
from jaxdata.layouts.engine.schema import need
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import Choice, Codes, Interleave, Part, Stack, Text, Tokens, Words
from jaxdata.layouts.presets.channels import shape_of
from jaxdata.store.reading.snapshot import Snapshot

_TEXT_TABLE, _SPEECH_TABLE, _MARKER_TABLE = range(3)


def moshi(
    data: Snapshot,
    words: str = "words",
    codes: str = "codes",
    user_codes: str | None = None,
    codebooks: int = 8,
    queue: bool = False,
    advance: float = 0,
) -> Layout:
    """Moshi: a word stream beside both sides of a call, as `codes [1 + 2K]`, unshifted `labels [1 + K]` and a mask.

    `codes` is a stereo field with the model on the left, or with `user_codes`, the model's own side. Each side has so
    many `codebooks`. `queue` and `advance` are those of the part `words`. Padding is -1.
    """
    streams = [(codes, None), (user_codes, None)] if user_codes else [(codes, 0), (codes, 1)]
    # Unless a field is known to be stereo, only the expected number of codebooks tells that it is.
    may_have_more = user_codes or need(data, codes, CodesField).channels == 2
    count = {"first_codebooks" if may_have_more else "codebooks": codebooks}
    audio = [
        Codes(field, channel=channel, pattern="parallel", loss=is_model, **count)
        for (field, channel), is_model in zip(streams, (True, False), strict=True)
    ]
    return Layout(
        parts=(Stack([Words(words, pad="pad", before_word="epad", queue=queue, advance=advance), *audio]),),
        arrays={"codes": "tokens+codes", "labels": "token_labels+code_labels", "attention_mask": "attention_mask"},
        pad=-1,
        audio_pad=-1,
        specials={"pad": 3, "epad": 0},
    )


def cosyvoice(
    data: Snapshot,
    text: str = "text",
    codes: str = "codes",
    version: Literal[2, 3] = 2,
    instruction: str | None = None,
    bistream: float = 0.5,
    ratio: tuple[int, int] = (5, 15),
) -> Layout:
    """CosyVoice 2 or 3: `input_ids`, `input_table`, shifted `labels` and `attention_mask`.

    `input_table` is 0 on text, 1 on speech, and 2 on the start and task tokens of version 2. `instruction` is a text
    field that follows the start. An example whose speech outlasts its text is interleaved with the chance `bistream`,
    in rounds of `ratio` text and speech tokens.
    """
    _, size = shape_of(data, codes)
    if version == 2:
        start, task, fill = Tokens(0, table=_MARKER_TABLE), Tokens(1, table=_MARKER_TABLE), size + 2
    else:
        start, task, fill = Tokens(size, table=_SPEECH_TABLE), Tokens(size + 2, table=_SPEECH_TABLE), size + 3
    end = Tokens(size if version == 2 else size + 1, table=_SPEECH_TABLE)
    words, speech = Text(text, table=_TEXT_TABLE), Codes(codes, codebooks=1, table=_SPEECH_TABLE)
    streamed = Interleave([words, speech], ratio=ratio, strict=True, before_rest=[task], round_label=fill)
    opening: list[Part] = [start, Text(instruction, transcript=False)] if instruction else [start]
    return Layout(
        parts=(*opening, Choice([[words, task, speech], [streamed]], weights=(1 - bistream, bistream)), end),
        arrays={
            "input_ids": "tokens",
            "input_table": "tables",
            "labels": "token_labels",
            "attention_mask": "attention_mask",
        },
        labels="shifted",
        loss="audio",
    )
