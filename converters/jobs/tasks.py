"""From units to tasks. A task is what a worker does, and a later run keeps, as a whole."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from converters.jobs.sources import SourceFile
from converters.reading.reader import UNIT_BYTES, Unit
from jaxdata.checksums import digest

SHARED_BYTES = UNIT_BYTES // 4
_SHARED_UNITS = 64
"""Small units share a task, and so a shard, of this size or number on average: tiny shards are slow."""
SMALLEST_STRETCH, _USUAL_STRETCH, _LARGEST_STRETCH = 1 << 18, 1 << 24, 1 << 30
_FEWEST_STRETCHES, _ENOUGH_STRETCHES = 4, 64
"""A source of audio is cut into at least 4 tasks, and into up to 64 where each still gets the usual size."""


class UnitStretch(NamedTuple):
    """The rows of a unit that begin from byte `start` of its size, and before byte `stop` if there is one."""

    start: int
    stop: int | None


class TaskInput(NamedTuple):
    """What a task converts: whole units, or a stretch of a single one."""

    units: tuple[Unit, ...]
    stretch: UnitStretch | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """What one worker converts in one go."""

    units: tuple[Unit, ...]
    key: str
    """The name of its record, which follows from the units and the state of their files."""
    blocks: tuple[tuple[str, int], ...] = ()
    """The blocks of source files that it hashes."""
    stretch: UnitStretch | None = None

    @property
    def size(self) -> int:
        whole = sum(unit.size for unit in self.units)
        return whole if self.stretch is None else (self.stretch.stop or whole) - self.stretch.start

    @property
    def file(self) -> str | None:
        """The first file that it reads. A task with none is never resumed, and stays in the calling process."""
        return next(iter(self.units[0].files), None)


def one_each(units: Sequence[Unit]) -> list[TaskInput]:
    return [TaskInput((unit,)) for unit in units]


def small_ones_together(units: Sequence[Unit]) -> list[TaskInput]:
    """A hash of a unit's name decides whether it ends its task, so a new file leaves most tasks as they were."""
    inputs, together, weight = [], list[Unit](), 0.0
    for unit in units:
        chance = max(unit.size / SHARED_BYTES, 1 / _SHARED_UNITS)
        together.append(unit)
        weight += chance
        if int(digest([unit.name, unit.piece])[:8], 16) < chance * (1 << 32) or weight >= 4:
            inputs.append(TaskInput(tuple(together)))
            together, weight = [], 0.0
    return [*inputs, TaskInput(tuple(together))] if together else inputs


def large_ones_cut(units: Sequence[Unit], with_model: bool) -> list[TaskInput]:
    """A codec or a function makes hours of work of one tar or row group. Without one, small sources stay whole.

    A stretch's size is a power of four, so adding or mending a file seldom changes the tasks of the others.
    """
    total = sum(unit.size for unit in units)
    least = min(max(total / _FEWEST_STRETCHES, SMALLEST_STRETCH), _USUAL_STRETCH) if with_model else _USUAL_STRETCH
    even = max(total / _ENOUGH_STRETCHES, least)
    size = min(4 ** math.floor(math.log2(even) / 2), _LARGEST_STRETCH)
    return [TaskInput((unit,), stretch) for unit in units for stretch in _stretches(unit, size)]


def _stretches(unit: Unit, size: int) -> Iterator[UnitStretch | None]:
    count = unit.size // size if unit.files else 1
    if count < 2:
        yield None
    else:
        starts = range(0, count * size, size)
        yield from itertools.starmap(UnitStretch, zip(starts, [*starts[1:], None], strict=True))


def tasks_for(
    inputs: Sequence[TaskInput], present: Mapping[str, SourceFile], new: Mapping[str, SourceFile]
) -> list[Task]:
    """`present` has every file of the units, and `new` those whose checksums the tasks are to compute."""
    tasks, seen = [], collections.Counter[str]()
    for (units, stretch), blocks in zip(inputs, _blocks_to_hash(inputs, new), strict=True):
        paths = (*(path for unit in units for path in unit.files), *(path for path, _ in blocks))
        states = [(path, present[path].size, present[path].stamp) for path in paths]
        key = digest([[(unit.name, unit.piece) for unit in units], stretch, blocks, states])
        seen[key] += 1
        tasks.append(Task(units, f"{key}-{seen[key]}", tuple(blocks), stretch))
    return tasks


def _blocks_to_hash(inputs: Sequence[TaskInput], new: Mapping[str, SourceFile]) -> list[list[tuple[str, int]]]:
    """The tasks that read a file share its blocks in order, so each hashes about what it has just read."""
    readers: dict[str, list[int]] = {path: [] for path in new}
    for number, task_input in enumerate(inputs):
        for path in (path for unit in task_input.units for path in unit.files if path in readers):
            readers[path].append(number)
    blocks: list[list[tuple[str, int]]] = [[] for _ in inputs]
    for path, numbers in readers.items():
        numbers, count = numbers or [0], len(new[path].blocks)
        for block in range(count):
            blocks[numbers[block * len(numbers) // count]].append((path, block))
    return blocks
