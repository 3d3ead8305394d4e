"""Presets without a codec: text for language models, and continuous latents."""

import functools

from jaxdata.errors import ConfigError
from jaxdata.fields import TOKEN_KINDS
from jaxdata.layouts.engine.schema import need
from jaxdata.layouts.layout import Channel, Layout
from jaxdata.layouts.parts import REFERENCE, Latents, Text, Token, Tokens
from jaxdata.store.reading.snapshot import Snapshot


def text(data: Snapshot, text: str = "text", eos: Token | None = None, special_tokens: bool = False) -> Layout:
    """An empty document gets no EOS, and so takes no position. Without a field `text`, it reads `input_ids`."""
    if text == "text" and text not in data.fields and "input_ids" in data.fields:
        text = "input_ids"
    field = need(data, text, TOKEN_KINDS)
    if eos is None and field.tokenizer and not field.holds_eos:
        eos = field.tokenizer.eos
        if eos is None:
            raise ConfigError(
                f"Each document ends with EOS, and the tokenizer {field.tokenizer.name!r} of {data} names none. "
                "Add `eos: ID` to the layout."
            )
    end = [] if eos is None or field.holds_eos else [Tokens(eos, when=text, ordinary=True)]
    return Layout(
        parts=(Text(text, special_tokens=special_tokens, when=text), *end),
        arrays={"inputs": "tokens", "targets": "token_labels"},
        labels="shifted",
    )


def latent(
    data: Snapshot,
    latents: str = "latents",
    text: str | None = "text",
    conditions: tuple[str, ...] | None = None,
    timings: bool | str = False,
    pad: int = 0,
) -> Layout:
    """`text: null` is for untranscribed audio. The conditions default to all numbers, categories and vectors."""
    if conditions is None:
        kinds = ("number", "category", "vector")
        conditions = tuple(name for name, field in data.fields.items() if field.kind in kinds)
    arrays: dict[str, Channel] = {"latents": "latents"}
    if text:
        arrays |= {"text_ids": "tokens", "text_mask": "text_mask"}
    if timings:
        arrays["unit_ids"] = "units"
    part = Latents(latents, text=text, timings="timings" if timings is True else timings or None, token=pad)
    return Layout(parts=(part,), arrays=arrays, values=conditions, presence=True, pad=pad)


def voxcpm(
    data: Snapshot, latents: str = "latents", text: str = "text", patch: int = 2, is_prompt: bool = False
) -> Layout:
    """With `is_prompt`, the audio stands between the markers of a reference, and has no loss."""
    start, end = ("prompt_start", "prompt_end") if is_prompt else ("audio_start", "audio_end")
    marker = functools.partial(Tokens, ordinary=True)  # VoxCPM's tokenizer.json need not list them as added tokens
    return Layout(
        parts=(
            marker("prompt_start", when=REFERENCE),
            Latents(latents, reference=True, patch=patch, loss=False),
            marker("prompt_end", when=REFERENCE),
            Text(text),
            marker(start),
            Latents(latents, patch=patch, loss=not is_prompt),
            marker(end),
        ),
        arrays={
            "text_tokens": "tokens",
            "audio_feats": "latents",
            "text_mask": "token_mask",
            "audio_mask": "audio_mask",
            "loss_mask": "loss_mask",
            "labels": "stop_labels",
        },
        normalize=False,
        specials={"audio_start": 101, "audio_end": 102, "prompt_start": 103, "prompt_end": 104},
    )
