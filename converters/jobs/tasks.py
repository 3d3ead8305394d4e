"""From units to tasks. A task is what a worker does, and a later run keeps, as a whole."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from converters.jobs.sources import SourceFile
from converters.reading.reader import UNIT_BYTES, Unit
from jaxdata.store.manifest import digest

SHARED_BYTES = UNIT_BYTES // 4
_SHARED_UNITS = 64
"""Small units share a task, and so a part, of this size or number on average: tiny parts are slow."""


@dataclasses.dataclass(frozen=True)
class Task:
    units: tuple[Unit, ...]
    key: str
    """Names its record. It follows from the units and the state of their files."""
    blocks: tuple[tuple[str, int], ...]
    """The blocks of source files that it hashes."""

    @property
    def size(self) -> int:
        return sum(unit.size for unit in self.units)

    @property
    def file(self) -> str | None:
        """The first that it reads. A task with none is never resumed, and stays in the calling process."""
        return next(iter(self.units[0].files), None)


def tasks_for(
    units: Sequence[Unit], present: Mapping[str, SourceFile], new: Mapping[str, SourceFile], sharing: bool
) -> list[Task]:
    """The tasks that read a file share its blocks in order, so each hashes about what it has just read."""
    groups = list(_shared(units)) if sharing else [(unit,) for unit in units]
    readers: dict[str, list[int]] = {path: [] for path in new}
    for number, group in enumerate(groups):
        for path in (path for unit in group for path in unit.files):
            readers.get(path, []).append(number)
    blocks: list[list[tuple[str, int]]] = [[] for _ in groups]
    for path, numbers in readers.items():
        numbers, count = numbers or [0], len(new[path].blocks)
        for block in range(count):
            blocks[numbers[block * len(numbers) // count]].append((path, block))
    tasks, seen = [], collections.Counter[str]()
    for group, own in zip(groups, blocks, strict=True):
        paths = (*(path for unit in group for path in unit.files), *(path for path, _ in own))
        states = [(path, present[path].size, present[path].stamp) for path in paths]
        key = digest([[(unit.name, unit.piece) for unit in group], own, states])
        seen[key] += 1
        tasks.append(Task(group, f"{key}-{seen[key]}", tuple(own)))
    return tasks


def _shared(units: Sequence[Unit]) -> Iterator[tuple[Unit, ...]]:
    """A unit ends its task by a draw from its name, so mending or adding a file leaves most tasks as they were."""
    group, weight = [], 0.0
    for unit in units:
        share = max(unit.size / SHARED_BYTES, 1 / _SHARED_UNITS)
        group.append(unit)
        weight += share
        if int(digest([unit.name, unit.piece])[:8], 16) < share * (1 << 32) or weight >= 4:
            yield tuple(group)
            group, weight = [], 0.0
    if group:
        yield tuple(group)
