"""Turns examples into a batch's arrays: expands them to runs, allocates the arrays, and calls the kernels."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine import floats, kernels
from jaxdata.layouts.engine.arrays import FLOAT_CHANNELS, ArraySpec, RowForm, batch_arrays
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.engine.collisions import check_ids
from jaxdata.layouts.engine.examples import Allocate, Computed, ExampleSizes
from jaxdata.layouts.engine.instructions import Instruction, Table, fill
from jaxdata.layouts.engine.kernels import IGNORED, RUN, SEGMENT, WHOLE
from jaxdata.layouts.engine.spans import Span
from jaxdata.layouts.latents import LatentStats

_ONE_ROW = np.array([0, 1])
_LABELS = ("token_labels", "code_labels")
_ONLY_WITH_LOSS = (*_LABELS, "loss_mask")


class Group(NamedTuple):
    """The examples of one source, among those of several."""

    source: int
    which: np.ndarray | slice
    examples: ExampleSizes


class Expanded(NamedTuple):
    """Examples as the kernels take them."""

    data: np.ndarray
    runs: np.ndarray
    segments: np.ndarray
    runs_before: np.ndarray
    """For each segment and for the end, the runs of all the segments before."""


class ShownPart(NamedTuple):
    kind: str
    name: str
    positions: int


class _Array(NamedTuple):
    name: str
    spec: ArraySpec
    stride: int
    is_labels: bool
    write: Callable[[np.ndarray, np.ndarray, np.ndarray], None]
    """Takes the placed runs, the data, and the flat array."""


class TrackRenderer:
    """Writes one sequence of the layouts of all sources."""

    def __init__(
        self,
        layouts: Sequence[BoundLayout],
        side: str,
        form: RowForm | None,
        statistics: LatentStats | None,
        integers: Any = np.int32,
        source_ids: bool = False,
    ) -> None:
        """`form` is None for a lone example."""
        self.arrays = batch_arrays(layouts, side, form, integers, source_ids)
        check_ids(layouts, side)
        self._tracks = [layout.tracks[side] for layout in layouts]
        self._first_spans = np.cumsum([0, *(len(track.spans) for track in self._tracks)]).tolist()
        self._shift, self._stream = int(self._tracks[0].layout.shifted), form is not None and form.cuts_examples
        self._ignore_first = kernels.NEVER
        if not self._shift and not self._stream:
            self._ignore_first = kernels.ALWAYS if form and form.packed else kernels.IN_LATER_PIECES
        self._arrays = [self._prepare(name, spec, statistics) for name, spec in self.arrays.items()]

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
            runs, lengths = self._tracks[source].expand(examples.with_computed(computed))
            edges = runs["example"].searchsorted(np.arange(len(lengths) + 1)) + used
            segments["first_run"][which], segments["end_run"][which] = edges[:-1], edges[1:]
            segments["first_span"][which] = self._first_spans[source]
            segments["count"][which] = lengths
            lists.append(runs)
            used += len(runs)
        if positions is not None:
            spare = segments["count"] - positions
            if spare.any() if skipped is None else (spare < skipped).any():
                raise AssertionError("An example is not as long as the plan has it.")
            segments["count"], segments["skip"] = positions, 0 if skipped is None else skipped
        if len(lists) == 1:
            return Expanded(computed.data(allocate), lists[0], segments, edges)
        runs = np.concatenate([np.empty(0, np.int64), *(each.view(np.int64) for each in lists)]).view(RUN)
        runs_before = np.append(0, np.cumsum(segments["end_run"] - segments["first_run"]))
        return Expanded(computed.data(allocate), runs, segments, runs_before)

    def render(
        self,
        expanded: Expanded,
        row_starts: np.ndarray,
        shape: tuple[int, ...],
        allocate: Allocate = np.empty,
        only: Collection[str] | None = None,
    ) -> dict[str, np.ndarray]:
        """Row r has segments `row_starts[r]` to `row_starts[r + 1]`. `shape` is `(rows, length)`, or `(length,)`."""
        data, runs, segments, runs_before = expanded
        first, end = row_starts.item(0), row_starts.item(-1)
        room = runs_before.item(end) - runs_before.item(first) + kernels.RUNS_PER_SEGMENT * (end - first)
        room += len(row_starts)

        def placed(shift: int, ignore_first: int) -> np.ndarray:
            out = np.empty(room, RUN)
            return out[: kernels.place(runs, segments, row_starts, shape[-1], shift, self._stream, ignore_first, out)]

        inputs, labels = placed(0, kernels.NEVER), None
        batch, positions = {}, math.prod(shape)
        for name, spec, stride, is_labels, write in self._arrays:
            if only is None or name in only:
                if is_labels and labels is None:
                    labels = placed(self._shift, self._ignore_first)
                flat = allocate(positions * stride, spec.dtype)
                write(labels if is_labels and labels is not None else inputs, data, flat)
                batch[name] = flat.reshape(shape + spec.tail)
        return batch

    def render_one(self, example: ExampleSizes, length: int | None = None) -> dict[str, np.ndarray]:
        """A lone example of the first source, as a row of its own length or cut to `length`."""
        computed = Computed(example.data)
        runs, lengths = self._tracks[0].expand(example.with_computed(computed))
        length = lengths.item() if length is None else length
        segments = np.array([(0, len(runs), 0, 0, length)], SEGMENT)
        return self.render(Expanded(computed.data(), runs, segments, np.array([0, len(runs)])), _ONE_ROW, (length,))

    def parts(self, expanded: Expanded, number: int, positions: int) -> list[ShownPart]:
        """The parts in the first `positions` of a segment, in order."""
        segment, spans = expanded.segments[number], [span for track in self._tracks for span in track.spans]
        runs = expanded.runs[segment["first_run"] : segment["end_run"]]
        parts: list[ShownPart] = []
        previous = None
        for run in runs[np.argsort(runs["position"], kind="stable")]:
            span, first = spans[segment["first_span"] + run["span"]], run["position"] - segment["skip"]
            held = int(min(first + run["count"], positions) - max(first, 0))
            if held > 0 and not span.overlay:
                if span.part is previous:
                    held += parts.pop().positions
                parts.append(ShownPart(span.part[0], span.part[1], held))
                previous = span.part
        return parts

    def _prepare(self, name: str, spec: ArraySpec, statistics: LatentStats | None) -> _Array:
        """Collects what every span of every source writes into the array, without loss and with."""
        channels, stride = spec.channel.split("+"), math.prod(spec.tail)
        lists = [
            [
                each._replace(column=each.column + column)
                for column, channel in reversed(list(enumerate(channels)))  # the wide one fetches the memory
                for each in self._instructions(source, span, channel, loss, stride - column)
            ]
            for source, track in enumerate(self._tracks)
            for span in track.spans
            for loss in (False, True)
        ]
        write: Callable[..., None]
        if spec.channel in FLOAT_CHANNELS:
            dim = spec.tail[-1] if spec.tail else 1
            scale = self._scale(statistics, dim) if spec.channel == "latents" else floats.UNSCALED
            write = functools.partial(_write_floats, floats.item_sizes(lists), scale, dim, stride)
        elif spec.dtype == bool:
            write = functools.partial(_write_mask, Table.of(lists))
        else:
            assert all(each.op == kernels.TOKENS or each.column + each.width <= stride for one in lists for each in one)
            write = functools.partial(_write_integers, Table.of(lists), stride)
        return _Array(name, spec, stride, channels[0] in _LABELS, write)

    def _instructions(self, source: int, span: Span, channel: str, loss: bool, room: int) -> Sequence[Instruction]:
        """`room` is the columns of the array from the channel's first on."""
        track = self._tracks[source]
        if channel == "source_ids":
            return {kernels.PADDING: [fill(-1)], WHOLE: [fill(source)]}.get(span.number, [])
        if channel in ("segment_ids", "positions", "attention_mask") and span.number > WHOLE:
            return []
        own = _own_instructions(span, channel)
        if channel in _ONLY_WITH_LOSS and not (loss and span.loss and channel in track.layout.single_channels()):
            own = None
        if own is not None or span.overlay:
            return own or []
        # A source without codes of its own takes the pad code of those with which it shares the batch.
        with_codes = track if track.width else next((each for each in self._tracks if each.width), track)
        blanks = {"tokens": track.pad, "codes": with_codes.layout.audio_pad} | dict.fromkeys(_LABELS, IGNORED)
        return [fill(blanks.get(channel, 0), width=room if channel.startswith("code") else 1)]

    def _scale(self, statistics: LatentStats | None, dim: int) -> np.ndarray:
        if not any(track.layout.normalize for track in self._tracks if "latents" in track.floats):
            return floats.UNSCALED
        if statistics is None:
            raise ConfigError(
                "Latents are normalised with the statistics of the train split, and the data has no such split. Pass "
                "the training pipeline's as `statistics=`, or set `normalize: false` in the layout."
            )
        if len(statistics.mean) != dim:
            raise ConfigError(f"The latents have {dim} channels, and the statistics are for {len(statistics.mean)}.")
        return statistics.float32


def _own_instructions(span: Span, channel: str) -> Sequence[Instruction] | None:
    """What the span names for the channel, or what follows from its tokens."""
    if channel in span.writes or "tokens" not in span.writes:
        return span.writes.get(channel)
    if channel == "token_labels":
        return span.writes["tokens"]
    if channel == "tables":
        return [fill(span.table)]
    return [fill(True)] if channel == "token_mask" and "audio_mask" not in span.writes else None


def _write_integers(table: Table, stride: int, placed: np.ndarray, data: np.ndarray, out: np.ndarray) -> None:
    kernels.write_integers(placed, *table, data, out, stride)


def _write_mask(table: Table, placed: np.ndarray, _data: np.ndarray, out: np.ndarray) -> None:
    kernels.write_mask(placed, table.instructions, table.edges, out)


def _write_floats(
    items: np.ndarray, scale: np.ndarray, dim: int, stride: int, placed: np.ndarray, data: np.ndarray, out: np.ndarray
) -> None:
    floats.write_floats(placed, items, data, scale, out, dim, stride)
