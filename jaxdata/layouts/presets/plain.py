"""Presets without a codec: text for language models, and continuous latents."""

import functools
from typing import Any

from jaxdata.errors import ConfigError
from jaxdata.fields import NumberField, TokensField
from jaxdata.layouts.engine.schema import need
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import REFERENCE, Fim, Latents, Part, Text, Token, Tokens
from jaxdata.rules import NEWEST, Rules
from jaxdata.store.reading.snapshot import Snapshot


def text(
    data: Snapshot,
    text: str = "text",
    eos: Token | None = None,
    special_tokens: bool = False,
    fim: dict[str, Any] | None = None,
    *,
    rules: Rules = NEWEST,
) -> Layout:
    """Documents or chats for a language model, as `inputs` and shifted `targets`.

    Each document ends with `eos`, which defaults to the field's, unless its tokens hold their own. An empty document
    takes no position. In a chat, only the tokens that the conversion marked have loss. `special_tokens` adds what the
    tokenizer puts round a text, such as BOS. `fim` takes the keys of the part `fim`, as in `{rate: 0.5}`. Without a
    field `text`, the preset reads `input_ids`.
    """
    if text == "text" and text not in data.fields and "input_ids" in data.fields:
        text = "input_ids"
    field = need(data, text, TokensField)
    if rules.has("layout_keys_take_effect"):
        if field.holds_eos and isinstance(eos, int) and field.end_token not in (None, eos):
            raise ConfigError(
                f"layout text: `eos` is {eos}, and the documents of {data} end with {field.end_token} already."
            )
        if special_tokens and not field.tokenizer:
            raise ConfigError(
                f"layout text: `special_tokens` has no effect, since {data} has no tokenizer for {text!r}."
            )
    if eos is None and not field.holds_eos:
        eos = field.end_token
        if eos is None and field.tokenizer:
            raise ConfigError(
                f"Each document ends with EOS, and the tokenizer {field.tokenizer.name!r} of {data} names none. "
                "Add `eos: ID` to the layout."
            )
    parts: list[Part] = [Text(text, special_tokens=special_tokens, when=text)]
    if fim is not None:
        for key in fim.keys() & {"fim", "when"}:
            raise ConfigError(f"layout text: the preset sets `fim.{key}` itself. Remove it, or write out the `parts`.")
        around = (field.tokenizer.prefix, field.tokenizer.suffix) if special_tokens and field.tokenizer else ((), ())
        before, after = (Tokens(tokens, when=text, ordinary=True) for tokens in around)
        parts = [before, Fim(text, when=text, **fim), after]
    if eos is not None and not field.holds_eos:
        parts.append(Tokens(eos, when=text, ordinary=True))
    return Layout(parts=tuple(parts), arrays={"inputs": "tokens", "targets": "token_labels"}, labels="shifted")


def preference(data: Snapshot, chosen: str = "chosen", rejected: str = "rejected") -> Layout:
    """Pairs for DPO and its relatives: `input_ids`, unshifted `labels` and `attention_mask`, and each as `rejected_*`.

    Each of the two fields holds the prompt, which has no loss, and then its reply. The dataset's `ref_chosen_logps`
    and `ref_rejected_logps` come with each pair, if it has them.
    """
    if not need(data, chosen, TokensField).has_loss:
        raise ConfigError(
            f"The field {chosen!r} of {data} does not tell its prompt from its reply. Convert rows of `prompt`, "
            "`chosen` and `rejected`, or lay out two plain fields with the key `pair`."
        )
    values = tuple(name for name in ("ref_chosen_logps", "ref_rejected_logps") if name in data.fields)
    return Layout(parts=(Text(chosen, required=True),), pair={chosen: rejected}, values=values)


def latent(
    data: Snapshot,
    latents: str = "latents",
    text: str | None = "text",
    conditions: tuple[str, ...] | None = None,
    timings: bool | str = False,
    pad: int = 0,
) -> Layout:
    """Normalised `latents [dim]` for flow matching, with `text_ids` and `text_mask` laid over the first frames.

    `text: null` is for untranscribed audio, and `pad` follows the text. The `conditions` come with each example, and
    default to all numbers, categories and vectors. With `timings`, `unit_ids` has each frame's unit.
    """
    if conditions is None:
        conditions = tuple(name for name, field in data.fields.items() if field.is_single_value)
    arrays: dict[str, str] = {"latents": "latents"}
    if text:
        arrays |= {"text_ids": "tokens", "text_mask": "text_mask"}
    if timings:
        arrays["unit_ids"] = "units"
    part = Latents(latents, text=text, timings="timings" if timings is True else timings or None, token=pad)
    presence = any(isinstance(data.fields.get(name), NumberField) for name in conditions)
    return Layout(parts=(part,), arrays=arrays, values=conditions, presence=presence, pad=pad)


def voxcpm(
    data: Snapshot, latents: str = "latents", text: str = "text", patch: int = 2, is_prompt: bool = False
) -> Layout:
    """VoxCPM: a position is a token or a patch of `patch` latent frames, which are not normalised.

    The arrays are `text_tokens`, `audio_feats [patch, dim]`, `text_mask`, `audio_mask`, `loss_mask`, and a stop flag as
    `labels`. With `is_prompt`, the audio stands between the markers of a reference, and has no loss.
    """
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
        specials={"prompt_start": 103, "prompt_end": 104}
        | ({} if is_prompt else {"audio_start": 101, "audio_end": 102}),
    )
