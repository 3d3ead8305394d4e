"""How much each stream of epochs gives to a window."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import numpy as np

from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.cursor import CREDIT, Place
from jaxdata.plan.examples import DrawnExamples
from jaxdata.plan.modes import Mode
from jaxdata.plan.order import Stream
from jaxdata.plan.threads import plan_threads

_WEIGHT_SUM = 1 << 32
_FEW_STREAMS, _THREADS = 4, 32

Item = TypeVar("Item")
Result = TypeVar("Result")


def for_each(function: Callable[[Item], Result], streams: Sequence[Item]) -> list[Result]:
    """Calls a function for each stream. Many go on threads, since each may have to wait for pages from a bucket."""
    if len(streams) <= _FEW_STREAMS:
        return list(map(function, streams))
    with plan_threads(_THREADS) as submit:
        return [call.result() for call in [submit(function, stream) for stream in streams]]


class Mixture:
    """Each window credits every stream with its share. A stream gives what it is owed, and keeps the remainder.

    The streams whose numbers are in `gone` give nothing.
    """

    def __init__(self, config: PipelineConfig, streams: Sequence[Stream], mode: Mode, gone: Collection[int]) -> None:
        self._config, self._streams, self._mode, self._gone = config, streams, mode, gone
        self._by_positions = config.mix.by == "positions"
        schedules = [source.weight for source in config.sources if isinstance(source.weight, dict)]
        self._boundaries = sorted({step for schedule in schedules for step in schedule})
        """The steps at which a weight changes."""

    def fill(
        self, step: int, column: int, places: Sequence[Place]
    ) -> tuple[list[DrawnExamples], tuple[Place, ...]] | None:
        """The examples of the window that begins at this step and column, and where each stream stands after it.

        A stream that gives no example is left out of the list. None means that the run is over.
        """
        weights = self._weights(step, places)
        if weights is None:
            return None
        budget, total = self._budget(step, column, weights) * CREDIT, sum(weights)

        def take(number: int) -> tuple[DrawnExamples | None, Place]:
            place, weight = places[number], weights[number]
            credited = place._replace(credit=place.credit + budget * weight // total)
            return self._take(self._streams[number], credited) if weight else (None, place)

        drawn, after = zip(*for_each(take, range(len(places))), strict=True)
        return [each for each in drawn if each and each.examples.size], after

    def place_after(self, stream: Stream, place: Place, drawn: DrawnExamples) -> Place:
        """Where a stream stands once it has given these examples. In stream mode, that may be inside the last."""
        unread = int(drawn.lengths.sum()) - place.skip - drawn.tokens if self._mode.cuts_examples else 0
        if unread and drawn.examples.size:
            at_last = stream.advance(place, drawn.offset(drawn.examples.size - 1))
            return at_last._replace(skip=int(drawn.lengths[-1]) - unread)
        return stream.advance(place, drawn.places)

    def _weights(self, step: int, places: Sequence[Place]) -> list[int] | None:
        """The streams' weights as integers, with 0 for one that has finished. None means that the run is over."""
        temperature = self._config.mix.temperature or 1
        pairs = enumerate(zip(self._streams, places, strict=True))
        going_on = [
            number for number, (stream, place) in pairs if number not in self._gone and not stream.finished(place)
        ]
        # Where all that still have a weight have finished, the run goes on with the next weights of the schedule.
        for when in (step, *(boundary for boundary in self._boundaries if boundary > step)):
            weights = np.zeros(len(places))
            weights[going_on] = self._given_weights(going_on, when)
            if most := weights.max():
                powers = [(weight / float(most)) ** (1 / temperature) for weight in weights.tolist()]
                total = math.fsum(powers)
                return [max(round(power / total * _WEIGHT_SUM), int(power > 0)) for power in powers]
        return None

    def _given_weights(self, numbers: list[int], step: int) -> list[float]:
        """The weights of some streams as the config has them. Where it has none, they are the streams' sizes."""
        if self._config.sources[0].weight is not None:
            return [self._config.sources[number].weight_at(step) or 0 for number in numbers]
        if len(numbers) == 1:
            return [1]
        streams = [self._streams[number] for number in numbers]
        return for_each(lambda stream: stream.size * (stream.mean_length if self._by_positions else 1), streams)

    def _budget(self, step: int, column: int, weights: list[int]) -> int:
        """The window's size, in what the weights count."""
        config, rows = self._config, self._config.batch.rows
        weighted, total = [number for number, weight in enumerate(weights) if weight], sum(weights)
        shares = for_each(lambda number: (weights[number] / total, self._streams[number].mean_length), weighted)
        if self._by_positions:
            mean_length = 1 / math.fsum(share / length for share, length in shares)
        else:
            mean_length = math.fsum(share * length for share, length in shares)
        to_boundaries = [max(each - step - column / rows, 1) for each in self._boundaries if each > step]
        steps = min([self._mode.window_steps(mean_length), *to_boundaries])
        examples = steps * self._mode.examples_per_step(mean_length)
        if self._by_positions:
            return math.ceil(examples * mean_length)
        multiple = (config.shuffle.window or rows) if config.shuffle.order == "id_hash" else 1
        return math.ceil(examples / multiple) * multiple

    def _take(self, stream: Stream, place: Place) -> tuple[DrawnExamples | None, Place]:
        """What a stream gives for its credit, and where it then stands."""
        owed = (place.credit + CREDIT // 2) // CREDIT
        if owed < 1:
            return None, place
        drawn, left = self._draw_what_is_owed(stream, place, owed)
        if drawn is None:
            return None, stream.advance(place, 0)
        most_positions = owed if self._by_positions else None
        drawn, positions = self._mode.trim(drawn, place.skip, most_positions, is_last=drawn.places == left)
        if not drawn.places:
            return None, place
        drawn = drawn._replace(skip=place.skip, tokens=positions if self._mode.cuts_examples else 0)
        after = self.place_after(stream, place, drawn)
        unfinished = bool(drawn.examples.size and after.skip)
        given = positions if self._by_positions else drawn.examples.size - unfinished
        return drawn, after._replace(
            credit=0 if drawn.places == left and not unfinished else place.credit - CREDIT * given
        )

    def _draw_what_is_owed(self, stream: Stream, place: Place, owed: int) -> tuple[DrawnExamples | None, int]:
        """The fewest next examples that make up so many examples or positions, or else all that are left.

        The second result is the number of places that the stream had left. It is counted only far enough to tell
        whether the examples are its last.
        """
        wanted = math.ceil(owed / stream.mean_length * 1.05) + 8 if self._by_positions else owed
        alone = len(self._streams) == 1
        left = stream.places_left(place, alone, wanted + 1)
        if not left:
            return None, 0
        drawn = stream.draw(place, min(wanted, left), self._mode.shapes)
        while self._amount(drawn, place) < owed and drawn.places < left:
            left = stream.places_left(place, alone, 2 * drawn.places + 1)
            more = min(drawn.places, left - drawn.places)
            drawn = DrawnExamples.joined(
                [drawn, stream.draw(stream.advance(place, drawn.places), more, self._mode.shapes)]
            )
        if self._by_positions:
            return drawn.first(int(np.searchsorted(np.cumsum(drawn.lengths) - place.skip, owed)) + 1), left
        return drawn.first(owed), left

    def _amount(self, drawn: DrawnExamples, place: Place) -> int:
        return int(drawn.lengths.sum()) - place.skip if self._by_positions else drawn.examples.size
