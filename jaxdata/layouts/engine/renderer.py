"""Turns examples into a batch's arrays: expands them to copies, places those in rows, and has each array written."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine import floats, placing
from jaxdata.layouts.engine.arrays import ArrayForm, RowForm, array_form, batch_channels
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.engine.channels import SOURCE_IDS, Channel
from jaxdata.layouts.engine.collisions import check_ids
from jaxdata.layouts.engine.examples import Allocate, Computed, ExampleSizes
from jaxdata.layouts.engine.instructions import Instruction, fill
from jaxdata.layouts.engine.placing import COPY, SEGMENT, WHOLE
from jaxdata.layouts.engine.spans import Span
from jaxdata.layouts.engine.writer import ArrayWriter, SpanInstructions
from jaxdata.layouts.latents import LatentStats

_ONE_ROW = np.array([0, 1])


class Group(NamedTuple):
    """The examples of one source, among those of several."""

    source: int
    which: np.ndarray | slice
    examples: ExampleSizes


class Expanded(NamedTuple):
    """Examples as the kernels take them."""

    data: np.ndarray
    copies: np.ndarray
    segments: np.ndarray
    copies_before: np.ndarray
    """For each segment and for the end, the number of copies that all the segments before it have."""


class ShownPart(NamedTuple):
    """A stretch of an example that one part has written, for a view."""

    kind: str
    name: str
    positions: int


class _PreparedArray(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    stride: int
    is_labels: bool
    writer: ArrayWriter


class SequenceRenderer:
    """Writes the arrays of one sequence, for the layouts of all sources. `form` is None for a lone example."""

    def __init__(
        self,
        layouts: Sequence[BoundLayout],
        side: str,
        form: RowForm | None,
        statistics: LatentStats | None,
        integers: Any = np.int32,
        source_ids: bool = False,
    ) -> None:
        self.channels = batch_channels(layouts, side, form, source_ids)
        """The channels of each array, by the array's name."""
        self.arrays = {name: array_form(channels, integers) for name, channels in self.channels.items()}
        check_ids(layouts, side)
        self._sequences = [layout.sequences[side] for layout in layouts]
        self._first_spans = np.cumsum([0, *(len(sequence.spans) for sequence in self._sequences)]).tolist()
        self._shift, self._stream = int(self._sequences[0].layout.shifted), form is not None and form.cuts_examples
        self._ignore_first = placing.NEVER
        if not self._shift and not self._stream:
            self._ignore_first = placing.ALWAYS if form and form.packed else placing.IN_LATER_PIECES
        self._prepared = [self._prepare(name, spec, statistics) for name, spec in self.arrays.items()]

    def expand(
        self,
        data: np.ndarray,
        groups: Sequence[Group],
        positions: np.ndarray | None = None,
        skipped: np.ndarray | None = None,
        allocate: Allocate = np.empty,
    ) -> Expanded:
        """Each example has so many `positions`, by default all. With `skipped`, they come after so many others."""
        count = sum(len(group.examples.sizes) for group in groups)
        segments, lists, used = np.zeros(count, SEGMENT), [], 0
        computed = Computed(data)
        for source, which, examples in groups:
            copies, lengths = self._sequences[source].expand(examples.with_computed(computed))
            edges = copies["example"].searchsorted(np.arange(len(lengths) + 1)) + used
            segments["first_copy"][which], segments["end_copy"][which] = edges[:-1], edges[1:]
            segments["first_span"][which] = self._first_spans[source]
            segments["count"][which] = lengths
            lists.append(copies)
            used += len(copies)
        if positions is not None:
            spare = segments["count"] - positions
            if spare.any() if skipped is None else (spare < skipped).any():
                raise AssertionError("An example is not as long as the plan has it.")
            segments["count"], segments["skip"] = positions, 0 if skipped is None else skipped
        if len(lists) == 1:
            return Expanded(computed.data(allocate), lists[0], segments, edges)
        copies = np.concatenate([np.empty(0, np.int64), *(each.view(np.int64) for each in lists)]).view(COPY)
        copies_before = np.append(0, np.cumsum(segments["end_copy"] - segments["first_copy"]))
        return Expanded(computed.data(allocate), copies, segments, copies_before)

    def render(
        self,
        expanded: Expanded,
        row_starts: np.ndarray,
        shape: tuple[int, ...],
        allocate: Allocate = np.empty,
        only: Collection[str] | None = None,
    ) -> dict[str, np.ndarray]:
        """Row r has segments `row_starts[r]` to `row_starts[r + 1]`. `shape` is `(rows, length)`."""
        data, copies, segments, copies_before = expanded
        first, end = row_starts.item(0), row_starts.item(-1)
        room = copies_before.item(end) - copies_before.item(first) + placing.COPIES_PER_SEGMENT * (end - first)
        return self._write(data, copies, segments, row_starts, room + len(row_starts), shape, allocate, only)

    def render_one(self, example: ExampleSizes, length: int | None = None) -> dict[str, np.ndarray]:
        """A lone example of the first source, as a row of its own length or cut to `length`."""
        assert example.computed is not None
        copies, lengths = self._sequences[0].expand(example)
        length = lengths.item() if length is None else length
        segments, room = (
            np.array([(0, len(copies), 0, 0, length)], SEGMENT),
            len(copies) + placing.COPIES_PER_SEGMENT + 1,
        )
        return self._write(example.computed.data(), copies, segments, _ONE_ROW, room, (length,), np.empty, None)

    def parts(self, expanded: Expanded, number: int, positions: int) -> list[ShownPart]:
        """The parts in the first `positions` of a segment, in order."""
        segment, spans = expanded.segments[number], [span for each in self._sequences for span in each.spans]
        copies = expanded.copies[segment["first_copy"] : segment["end_copy"]]
        parts: list[ShownPart] = []
        previous = None
        for copy in copies[np.argsort(copies["position"], kind="stable")]:
            span, first = spans[segment["first_span"] + copy["span"]], copy["position"] - segment["skip"]
            held = int(min(first + copy["count"], positions) - max(first, 0))
            if held > 0 and not span.overlay:
                if span.part is previous:
                    held += parts.pop().positions
                parts.append(ShownPart(span.part[0], span.part[1], held))
                previous = span.part
        return parts

    def _write(
        self,
        data: np.ndarray,
        copies: np.ndarray,
        segments: np.ndarray,
        row_starts: np.ndarray,
        room: int,
        shape: tuple[int, ...],
        allocate: Allocate,
        only: Collection[str] | None,
    ) -> dict[str, np.ndarray]:
        """The copies are placed once for the inputs and once for the labels. `room` is the most that this can give."""
        batch, positions = {}, math.prod(shape)
        placed: list[np.ndarray | None] = [None, None]
        for name, own_shape, dtype, stride, is_labels, writer in self._prepared:
            if only is not None and name not in only:
                continue
            if (own := placed[is_labels]) is None:
                own = np.empty(room, COPY)
                shift, ignore_first = (self._shift, self._ignore_first) if is_labels else (0, placing.NEVER)
                used = placing.place(copies, segments, row_starts, shape[-1], shift, self._stream, ignore_first, own)
                own = placed[is_labels] = own[:used]
            flat = allocate(positions * stride, dtype)
            writer.write(own, data, flat)
            batch[name] = flat if len(shape) == 1 and not own_shape else flat.reshape(shape + own_shape)
        return batch

    def _prepare(self, name: str, spec: ArrayForm, statistics: LatentStats | None) -> _PreparedArray:
        """Collects what every span of every source writes into the array, without loss and with."""
        channels, stride = self.channels[name], math.prod(spec.shape)
        widths = [math.prod(channel.shape) for channel in channels]
        variants = [
            SpanInstructions(
                span.number if span.overlay else 0,
                [
                    dataclasses.replace(each, column=each.column + sum(widths[:k]), width=each.width or widths[k])
                    for k, channel in enumerate(channels)
                    for each in self._instructions(source, span, channel, loss)
                ],
            )
            for source, sequence in enumerate(self._sequences)
            for span in sequence.spans
            for loss in (False, True)
        ]
        scale = _scale(statistics, spec.shape[-1]) if channels[0].normalized else floats.UNSCALED
        writer = ArrayWriter(variants, spec.dtype, stride, scale)
        return _PreparedArray(name, spec.shape, spec.dtype, stride, channels[0].label, writer)

    def _instructions(self, source: int, span: Span, channel: Channel, loss: bool) -> Sequence[Instruction]:
        """What a copy of a source's span, with loss or without, writes into a channel."""
        sequence, loss = self._sequences[source], loss and span.loss
        if channel.per_example and span.number > WHOLE:
            return []
        if channel == SOURCE_IDS and span.number == WHOLE:
            return fill(source)
        if not (channel.label or channel.needs_loss) or (loss and channel.name in sequence.in_arrays):
            own = span.writes.get(channel.name) or span.writes.get(channel.labels_of or "")
            if own:
                return own
        if span.overlay:
            return []
        # A source that lacks the channel takes the padding of those with which it shares the batch.
        channel = sequence.channels.get(channel.name, channel)
        return fill(channel.other_labels if loss and channel.other_labels is not None else channel.padding)


def _scale(statistics: LatentStats | None, dim: int) -> np.ndarray:
    if statistics is None:
        raise ConfigError(
            "Latents are normalised with the statistics of the train split, and the data has no such split. Pass "
            "the training pipeline's as `statistics=`, or set `normalize: false` in the layout."
        )
    if len(statistics.mean) != dim:
        raise ConfigError(f"The latents have {dim} channels, and the statistics are for {len(statistics.mean)}.")
    return statistics.float32
