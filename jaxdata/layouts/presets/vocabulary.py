"""Presets whose codes are tokens of a language model's own vocabulary."""

from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import Codes, String, Text, Token, Tokens
from jaxdata.store.reading.snapshot import Snapshot

_SPEECH_START, _SPEECH_END = "<|SPEECH_GENERATION_START|>", "<|SPEECH_GENERATION_END|>"
_LLASA_MARKERS = [
    f"<|{what}_{task}_{edge}|>"
    for what in ("TEXT", "SPEECH")
    for task in ("GENERATION", "UNDERSTANDING")
    for edge in ("START", "END")
]


def kani(
    data: Snapshot,
    text: str = "text",
    codes: str = "codes",
    base: int = 64400,
    end_of_text: int = 2,
    codebooks: int = 4,
    codebook_size: int = 4032,
) -> Layout:
    """Kani-TTS: the text, then NanoCodec's codes as tokens, without repeated frames.

    The arrays are `input_ids`, unshifted `labels`, `attention_mask`, and `speaker_emb` and `encoded_len` if they are
    stored. The markers and the codes follow from `base`.
    """
    return Layout(
        parts=(
            Tokens(base + 3),
            Text(text, special_tokens=True),
            Tokens(end_of_text, ordinary=True),
            Tokens([base + 4, base + 5, base + 1]),
            Codes(codes, codebooks=codebooks, offset=base + 10, stride=codebook_size, drop_repeats="frame"),
            Tokens([base + 2, base + 6]),
        ),
        pad=base + 7,
        codec="nano-codec" if (codebooks, codebook_size) == (4, 4032) else None,
        values=tuple(name for name in ("speaker_emb", "encoded_len") if name in data.fields),
    )


def orpheus(data: Snapshot, text: str = "text", codes: str = "codes") -> Layout:
    """Orpheus: the text, then SNAC's codes as tokens, without the frames that repeat the first code.

    The arrays are `input_ids`, unshifted `labels` and `attention_mask`.
    """
    return Layout(
        parts=(
            Tokens(128259),
            Text(text, special_tokens=True),
            Tokens([128009, 128260, 128261, 128257]),
            Codes(codes, codebooks=7, offset=128266, stride=4096, drop_repeats="first_code"),
            Tokens([128258, 128262]),
        ),
        pad=128263,
        codec="snac",
    )


def llasa(
    data: Snapshot,
    text: str = "text",
    codes: str = "codes",
    speech_base: Token = "<|s_0|>",
    chat: tuple[str, str, str] = ("", "", ""),
) -> Layout:
    """Llasa: the text, then X-Codec 2's codes as tokens from `speech_base` on, which have the loss.

    The arrays are `input_ids`, unshifted `labels` and `attention_mask`. `chat` is the chat template's text before the
    prompt, before the speech, and after it.
    """
    before, between, after = ([String(each)] if each else [] for each in chat)
    return Layout(
        parts=(
            *before,
            Tokens("<|TEXT_UNDERSTANDING_START|>"),
            Text(text),
            Tokens("<|TEXT_UNDERSTANDING_END|>"),
            *between,
            Tokens(_SPEECH_START, loss=True),
            Codes(codes, codebooks=1, offset=speech_base),
            Tokens(_SPEECH_END),
            *after,
        ),
        loss="audio",
        pad=128009,
        codec="xcodec2",
        default_specials={name: 128256 + i for i, name in enumerate([*_LLASA_MARKERS, "<|s_0|>"])},
    )


def neutts(data: Snapshot, text: str = "text", codes: str = "codes", speech_base: Token = "<|speech_0|>") -> Layout:
    """NeuTTS: the text, then NeuCodec's codes as tokens from `speech_base` on. Its arrays are those of `llasa`."""
    return Layout(
        parts=(
            String("user: Convert the text to speech:"),
            Tokens("<|TEXT_PROMPT_START|>"),
            Text(text),
            Tokens("<|TEXT_PROMPT_END|>"),
            String("\nassistant:"),
            Tokens(_SPEECH_START, loss=True),
            Codes(codes, codebooks=1, offset=speech_base),
            Tokens(_SPEECH_END),
        ),
        loss="audio",
        codec="neucodec",
    )
