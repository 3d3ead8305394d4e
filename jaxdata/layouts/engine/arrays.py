"""The arrays of a batch: their names, shapes and types, from the layouts of all its sources."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.layout import Layout

FLOAT_CHANNELS = ("latents", "audio")


class ArraySpec(NamedTuple):
    channel: str
    tail: tuple[int, ...]
    """The shape of one position."""
    dtype: np.dtype


class RowForm(NamedTuple):
    """What a batch mode does with examples."""

    packed: bool
    """A row can hold several."""
    cuts_examples: bool
    """One can run on into the next row."""


def batch_arrays(
    layouts: Sequence[BoundLayout], side: str, form: RowForm | None, integers: Any, source_ids: bool = False
) -> dict[str, ArraySpec]:
    """Those of one sequence. `form` is None for a lone example, which has no segment ids or positions.

    The layout with the most channels names them. A channel that it lacks has the name that another layout gives it.
    """
    _check_agreement(layouts, side)
    packed = form is not None and form.packed
    arrays: dict[str, ArraySpec] = {}
    taken: set[str] = set()
    for layout in sorted(layouts, key=lambda each: _precedence(each.tracks[side].layout), reverse=True):
        for name, channel in layout.tracks[side].layout.channels().items():
            singles = set(channel.split("+"))
            if singles <= taken or (channel == "attention_mask" and packed):
                continue
            if name in arrays or singles & taken:
                raise _mismatch(layouts, f"the array {name!r} of {layout.snapshot} has no place among {list(arrays)}")
            arrays[name] = _spec(channel, layouts, side, integers)
            taken |= singles
    # Beside an unpacked waveform they would take several times its bytes, and tell no more than its mask.
    needs_counters = packed or (form is not None and not (side and {"audio", "audio_mask"} <= taken))
    counters = ["segment_ids", "positions"] if needs_counters else []
    for counter in [*counters, "source_ids"] if source_ids else counters:
        name = f"{side}_{counter}" if side else counter
        if name in arrays:
            raise ConfigError(f"Every batch has an array {name!r} already. Give the layout's another name.")
        arrays[name] = ArraySpec(counter, (), np.dtype(integers))
    return arrays


def _precedence(layout: Layout) -> tuple[bool, int]:
    """The names of the `text` preset are no model's own, so they come last."""
    return list(layout.channels()) != ["inputs", "targets"], len(layout.single_channels())


def _spec(channel: str, layouts: Sequence[BoundLayout], side: str, integers: Any) -> ArraySpec:
    if channel.endswith("_mask"):
        return ArraySpec(channel, (), np.dtype(bool))
    if channel in FLOAT_CHANNELS:
        specs = {_float_spec(channel, layout, side) for layout in layouts if channel in layout.tracks[side].floats}
        if len(specs) != 1:
            raise _mismatch(layouts, f"{channel} are {' and '.join(sorted(f'{s.dtype}{list(s.tail)}' for s in specs))}")
        return specs.pop()
    if "code" not in channel:
        return ArraySpec(channel, (), np.dtype(integers))
    widths = {layout.tracks[side].width for layout in layouts} - {0}
    if not widths:
        raise ConfigError("The layout's `arrays` has code channels, and no `codes` part is parallel or delayed.")
    if len(widths) > 1:
        raise _mismatch(layouts, f"they have {sorted(widths)} code channels")
    label_width = max(layout.tracks[side].label_width for layout in layouts) if "labels" in channel else 0
    return ArraySpec(channel, ((label_width or widths.pop()) + ("+" in channel),), np.dtype(integers))


def _float_spec(channel: str, layout: BoundLayout, side: str) -> ArraySpec:
    track = layout.tracks[side]
    shapes, stored = zip(*track.floats[channel], strict=True)
    if len(set(shapes)) != 1:
        raise ConfigError(f"The layout reads {channel} of the shapes {sorted(set(shapes))} from {layout.snapshot}.")
    if track.layout.dtype == "bfloat16":
        return ArraySpec(channel, shapes[0], np.dtype(ml_dtypes.bfloat16))
    as_stored = track.layout.dtype is None and not track.layout.normalize
    return ArraySpec(channel, shapes[0], np.result_type(*stored) if as_stored else np.dtype(np.float32))


def _check_agreement(layouts: Sequence[BoundLayout], side: str) -> None:
    tracks = [layout.tracks[side] for layout in layouts]
    if len({track.layout.labels for track in tracks}) > 1:
        raise _mismatch(layouts, "some have shifted labels and some unshifted. Give them the same `labels`")
    if len({track.layout.normalize for track in tracks if "latents" in track.floats}) > 1:
        raise _mismatch(layouts, "some have normalised latents and some raw latents")


def _mismatch(layouts: Sequence[BoundLayout], fault: str) -> ConfigError:
    sources = ", ".join(dict.fromkeys(str(layout.snapshot) for layout in layouts))
    return ConfigError(f"Sources can share a batch only if their arrays agree. Among {sources}, {fault}.")
