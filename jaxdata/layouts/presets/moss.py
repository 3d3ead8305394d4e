"""The MOSS presets: a chat in the token channel, beside a channel per codebook.

Text between two special tokens is tokenised as one string, so the user's turn is stored in two forms: `text` is the
whole of it without a reference, and `text_after_reference` is what follows a reference.
"""

import json

from jaxdata.fields import TokensField
from jaxdata.layouts.engine.schema import need
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import REFERENCE, Codes, Part, String, Text, Tokens
from jaxdata.layouts.presets.channels import shape_of
from jaxdata.moss_prompt import OPENING, request, without_reference
from jaxdata.store.reading.snapshot import Snapshot

_IDS = {"endoftext": 151643, "im_start": 151644, "im_end": 151645, "user_slot": 151654, "gen_slot": 151656}


def moss_local(
    data: Snapshot,
    text: str = "text",
    text_after_reference: str = "text_after_reference",
    codes: str = "codes",
    more_references: tuple[str, ...] = (),
) -> Layout:
    """MOSS-TTS local: `input_ids [1 + K]`, shifted `labels [1 + K]` and `attention_mask`, a frame to a position.

    `text` is the user's whole turn without a reference, and `text_after_reference` is what follows one.
    `more_references` are codes fields of the example. The labels begin with the assistant's audio.
    """
    ids = {"audio_start": 151669, "audio_end": 151670}
    return _moss(data, text, text_after_reference, codes, more_references, ids, delayed=False)


def moss_delay(
    data: Snapshot,
    text: str = "text",
    text_after_reference: str = "text_after_reference",
    codes: str = "codes",
    more_references: tuple[str, ...] = (),
) -> Layout:
    """MOSS-TTS with delayed codebooks. Its arrays and options are those of `moss_local`."""
    ids = {"audio_start": 151652, "audio_end": 151653, "delay_slot": 151662}
    return _moss(data, text, text_after_reference, codes, more_references, ids, delayed=True)


def _moss(
    data: Snapshot, text: str, after: str, codes: str, more: tuple[str, ...], ids: dict[str, int], delayed: bool
) -> Layout:
    # Both fields are asked for even without references: a plain transcript in `text` would be a wrong prompt.
    templates = {text: without_reference(request()), after: request()}
    recipes = {
        name: f"{{kind: text, tokenizer: NAME, template: {json.dumps(each)}}}" for name, each in templates.items()
    }
    for name in templates:
        need(data, name, TokensField, recipes)
    pattern = "delayed" if delayed else "parallel"
    parts: list[Part] = [Tokens("im_start"), Text(text, unless=REFERENCE)]
    for number, field in enumerate([codes, *more]):
        when = (REFERENCE, field) if number else (REFERENCE,)
        parts += [
            String(("\n" if number else OPENING) + (f"[S{number + 1}]:\n" if delayed else ""), when=when),
            Tokens("audio_start", when=when),
            Codes(field, reference=not number, pattern=pattern, token="user_slot", when=when, loss=False),
            Tokens("audio_end", when=when),
        ]
    parts += [
        Text(after, when=REFERENCE),
        Tokens("im_end"),
        String("\n"),
        Tokens("im_start"),
        String("assistant\n"),
        Tokens("audio_start", loss=delayed),
        Codes(codes, pattern=pattern, token="gen_slot", tail_token="delay_slot" if delayed else None),
        Tokens(["audio_end", "im_end"]),
        String("\n"),
    ]
    return Layout(
        parts=tuple(parts),
        arrays={"input_ids": "tokens+codes", "labels": "token_labels+code_labels", "attention_mask": "attention_mask"},
        labels="shifted",
        loss="audio",
        pad="endoftext",
        audio_pad=shape_of(data, codes)[1],
        specials=_IDS | ids,
    )
