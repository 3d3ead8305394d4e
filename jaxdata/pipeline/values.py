"""Gathers what comes with each example beside its sequence: numbers, categories, vectors, and a random key."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.layouts.engine.renderer import Group
from jaxdata.layouts.engine.values import value_specs
from jaxdata.pipeline.description import ArrayDescription
from jaxdata.pipeline.fetch import Wanted
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.source import BoundSource


class Values:
    """Loads the arrays of a batch that have one entry for each example. `arrays` describes them."""

    def __init__(self, sources: Sequence[BoundSource], random_key: bool, integers: Any) -> None:
        self._sources, self._random_key = sources, random_key
        dropped = {
            array
            for source in sources
            for array, name in source.layout.value_arrays.items()
            if source.config.dropout.get(name) or source.config.dropout.get("all")
        }
        self._specs = value_specs([source.layout for source in sources], dropped, integers)
        self.arrays: list[tuple[str, ArrayDescription]] = []
        for name, spec in self._specs.items():
            self.arrays.append((name, ArrayDescription("value", spec.kind, spec.shape, spec.dtype)))
            if spec.masked:
                self.arrays.append((f"{name}_present", ArrayDescription("value", "present", (), np.dtype(bool))))
        if random_key:
            self.arrays.append(("random_key", ArrayDescription("value", "random_key", (2,), np.dtype(np.uint32))))

    def load(self, count: int, wanted: Sequence[Wanted], groups: Sequence[Group]) -> dict[str, np.ndarray]:
        """The values of `count` examples, whose fields have been read."""
        values = {name: np.zeros((count, *array.shape), array.dtype) for name, array in self.arrays}
        for each, group in zip(wanted, groups, strict=True) if values else ():
            source, which = self._sources[each.number], np.arange(count)[each.which]
            for array, spec in self._specs.items():
                name = source.layout.value_arrays[array]
                present = _present(source, name, each.planned)
                values[array][which[~present]] = spec.null
                if source.snapshot.fields[name].in_record:
                    starts = group.examples.starts[present, source.layout.slot_of_value(name)]
                    values[array][which[present]] = _vectors(group.examples.data, starts, spec.shape[0])
                else:
                    values[array][which[present]] = source.snapshot.column(name, "value")[each.planned.record[present]]
                if spec.masked:
                    values[f"{array}_present"][which] = present
            if self._random_key:
                bits = source.example_hashes("random_key", each.planned)
                values["random_key"][which] = bits.view(np.uint32).reshape(-1, 2)
        return values


def _present(source: BoundSource, name: str, planned: PlannedExamples) -> np.ndarray:
    """Whether each example has the value, after dropout."""
    present = np.ones(planned.size, bool)
    if source.snapshot.fields[name].has_presence:
        present = source.snapshot.column(name, "present")[planned.record] != 0
    dropped = source.dropped(name, planned)
    return present if dropped is None else present & ~dropped


def _vectors(data: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    if not len(starts):
        return np.empty((0, size), np.float32)
    return np.lib.stride_tricks.sliding_window_view(data.view(np.float32), size)[starts // 4]
