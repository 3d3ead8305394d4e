"""Refuses the keys of a layout that can have no effect, and codes from another codec than its ids are for."""

import re

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.fields import NumberField
from jaxdata.layouts.engine.reads import Reads
from jaxdata.layouts.engine.schema import plain_name
from jaxdata.layouts.engine.sequence import BoundSequence
from jaxdata.layouts.parts import Codes, Latents

_CODEC_FAMILIES = ("mimi", "encodec", "dac", "xcodec2", "neucodec", "higgs", "snac", "nanocodec")


def check_keys(sequence: BoundSequence, reads: Reads, is_side: bool) -> None:
    layout, parts = sequence.layout, list(sequence.layout.all_parts())
    arrays = [sequence.channels[name] for name in sequence.in_arrays if name in sequence.channels]
    codes = [part for part in parts if isinstance(part, Codes)]
    has_floats = any(np.dtype(each.dtype).kind not in "iub" and each.name not in layout.along for each in arrays)
    has_numbers = any(isinstance(reads.snapshot.fields.get(name), NumberField) for name in layout.values)
    needs = {
        "pad": ("tokens" in sequence.in_arrays, "no array has the channel `tokens`"),
        "audio_pad": (any(not part.in_tokens for part in codes), "no codes are `parallel` or `delayed`"),
        "first_codebooks": (any(not part.first_codebooks for part in codes), "no `codes` part follows it"),
        "normalize": (any(isinstance(part, Latents) for part in parts), "there is no `latents` part"),
        "dtype": (has_floats, "no part writes floats"),
        "presence": (has_numbers, "there is no number among the `values`"),
        "loss": (any(each.label or each.needs_loss for each in arrays), "no array holds labels"),
        "length": (is_side, "only a side has a length of its own, and that of a row is `batch.length`"),
    }
    for key, (has_effect, cause) in needs.items():
        if not has_effect and getattr(layout, key) != type(layout).model_fields[key].default:
            reads.refuse_unused(key, cause)

    known = layout.names()
    for name in layout.specials:
        if plain_name(name) not in map(plain_name, known):
            reads.refuse_unused(f"specials: {name}", f"the layout's names are {known}")
    filled = {ids.channel for span in sequence.spans for ids in span.ids}
    for part in parts:
        if part.into and part.into not in filled and not any(each.is_reference or each.when for each in part.walk()):
            reads.refuse_unused("into", f"the part `{part.key}` writes no tokens")
    written = {(f"write: {name}", name) for part in parts for name in part.write}
    written |= {("timings", "units") for part in parts if isinstance(part, Latents) and part.timings}
    ids = (ids for span in sequence.spans for ids in span.ids)
    written |= {(f"{each.meaning}: {each.name}", each.channel) for each in ids if each.meaning in ("text", "codes")}
    for key, channel in sorted(written):
        if channel not in sequence.in_arrays:
            reads.refuse_unused(key, f"no array has the channel `{channel}`")


def check_codec(sequence: BoundSequence, reads: Reads) -> None:
    """A codec's name must fit the layout's `codec` if it is a published model's, or of a known family."""
    wanted = sequence.layout.codec
    if wanted is None or not reads.rules.has("layouts_know_their_codec"):
        return
    for name in dict.fromkeys(ids.name for span in sequence.spans for ids in span.ids if ids.meaning == "codes"):
        found = reads.snapshot.fields[name].codec or ""
        is_known = "/" in found or any(word in _CODEC_FAMILIES for word in re.split(r"[\W_]+", found.casefold()))
        if is_known and _letters(wanted) not in _letters(found):
            raise ConfigError(
                f"The layout's ids stand for codes of {wanted}, and the field {name!r} of {reads.snapshot} has codes "
                f"of {found}. Convert with the model's own codec. To train a new model on these codes, add "
                f"`codec: {found}` to the layout."
            )


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
