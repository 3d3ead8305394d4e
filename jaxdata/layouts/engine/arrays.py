"""The arrays of a batch: their names, shapes and types, from the layouts of all its sources."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import ConfigError, suggest
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.engine.channels import ATTENTION_MASK, PADDING_MASK, POSITIONS, SEGMENT_IDS, SOURCE_IDS, Channel
from jaxdata.layouts.engine.sequence import BoundSequence, summary
from jaxdata.layouts.engine.spans import learnt_columns


class ArrayForm(NamedTuple):
    """One array of a sequence."""

    channel: str
    """The name of its channel. A `+` joins the names of several."""
    shape: tuple[int, ...]
    """The shape of one position."""
    dtype: np.dtype


class RowForm(NamedTuple):
    """What a batch mode does with examples."""

    packed: bool
    """A row can hold several examples."""
    cuts_examples: bool
    """An example can run on into the next row."""


def batch_channels(
    layouts: Sequence[BoundLayout], side: str, form: RowForm | None, source_ids: bool = False
) -> dict[str, list[Channel]]:
    """The channels of each array of one sequence. `form` is None for a lone example, which has no segment ids.

    The layout with the most channels names the arrays. A channel that it lacks has the name that another gives it.
    """
    sequences = [layout.sequences[side] for layout in layouts]
    if len({sequence.layout.labels for sequence in sequences}) > 1:
        raise _mismatch(layouts, "some have shifted labels and some unshifted. Give them the same `labels`")
    packed = form is not None and form.packed
    if packed and not all(sequence.layout.packs for sequence in sequences):
        raise ConfigError(
            "The layout's model is not known to keep packed examples apart. Use `mode: pad` or `mode: bucket`, or if "
            "you have checked that it does, add `packs: true` to the layout."
        )
    arrays: dict[str, list[Channel]] = {}
    taken: set[str] = set()
    for layout in sorted(layouts, key=lambda each: _precedence(each.sequences[side]), reverse=True):
        for name, joined in layout.sequences[side].arrays.items():
            names = joined.split("+")
            if taken.issuperset(names) or (packed and joined in (ATTENTION_MASK.name, PADDING_MASK.name)):
                continue
            if name in arrays or taken.intersection(names):
                raise _mismatch(layouts, f"the array {name!r} of {layout.snapshot} has no place among {list(arrays)}")
            arrays[name] = [_shared_channel(each, layouts, side) for each in names]
            taken.update(names)

    counters = [SEGMENT_IDS, POSITIONS] if form and _has_counters(sequences, side, packed, taken) else []
    for counter in [*counters, SOURCE_IDS] if source_ids else counters:
        name = f"{side}_{counter.name}" if side else counter.name
        if name in arrays:
            raise ConfigError(f"Every batch has an array {name!r} already. Give the layout's another name.")
        arrays[name] = [counter]
    return arrays


def array_form(channels: Sequence[Channel], integers: Any) -> ArrayForm:
    """The array that holds these channels side by side. `integers` is the pipeline's type for them."""
    name, first = "+".join(channel.name for channel in channels), channels[0]
    dtype = np.dtype(integers if first.dtype is int else first.dtype)
    if len(channels) == 1:
        return ArrayForm(name, first.shape, dtype)
    if any(each.dtype is not int or len(each.shape) > 1 or each.label != first.label for each in channels):
        found = ", ".join(f"`{each.name}` is {summary(each)}" for each in channels)
        raise ConfigError(f"`{name}` joins channels of integers that are all labels or all inputs, but {found}.")
    return ArrayForm(name, (sum(math.prod(each.shape) for each in channels),), dtype)


def _precedence(sequence: BoundSequence) -> tuple[bool, int]:
    """The names of the `text` preset are no model's own, so they come last."""
    return list(sequence.layout.arrays or ()) != ["inputs", "targets"], len(sequence.in_arrays)


def _has_counters(sequences: Sequence[BoundSequence], side: str, packed: bool, channels: set[str]) -> bool:
    wishes = {sequence.layout.counters for sequence in sequences} - {None}
    if packed and False in wishes:
        raise ConfigError(
            "`counters: false` is for rows of one example, since only `segment_ids` tell packed examples apart. "
            "Use `mode: pad` or `mode: bucket`."
        )
    # Beside an unpacked waveform they would take several times its bytes, and tell no more than its mask.
    return any(wishes) if wishes else packed or not (side and {"audio", "audio_mask"} <= channels)


def _shared_channel(name: str, layouts: Sequence[BoundLayout], side: str) -> Channel:
    """A channel as all the layouts that have it declare it. Each of them keeps its own padding."""
    sequences = [layout.sequences[side] for layout in layouts]
    declared = [sequence.channels[name] for sequence in sequences if name in sequence.channels]
    if not declared:
        known = [name for sequence in sequences for name in sequence.channels]
        raise ConfigError(f"The layout's `arrays` has `{name}`, and no part has that channel. {suggest(name, known)}")
    if len(forms := sorted(set(map(summary, declared)))) > 1:
        raise _mismatch(layouts, f"`{name}` is {' and '.join(forms)}")
    channel = declared[0]
    is_along = any(name in sequence.layout.along for sequence in sequences)
    if is_along and len(declared) < len(sequences) and channel.other_labels is None:
        raise _mismatch(
            layouts, f"only some have {name!r} along. Give the others a value, as in `along: {{{name}: 1}}`"
        )
    if channel.labels_of and len(channel.shape) == 1:
        spans = [span for sequence in sequences for span in sequence.spans]
        channel = dataclasses.replace(channel, shape=(learnt_columns(spans, name) or channel.shape[0],))
    return channel


def _mismatch(layouts: Sequence[BoundLayout], fault: str) -> ConfigError:
    sources = ", ".join(dict.fromkeys(str(layout.snapshot) for layout in layouts))
    return ConfigError(f"Sources can share a batch only if their arrays agree. Among {sources}, {fault}.")
