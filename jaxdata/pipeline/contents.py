"""Gets what planned examples hold: reads their fields and values, augments them, and runs the user's transform."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.layouts.engine.examples import Allocate
from jaxdata.layouts.engine.renderer import Group
from jaxdata.pipeline.augment import Augmenter, Sounds
from jaxdata.pipeline.damage import DamagedExample, DamagedExamplesError
from jaxdata.pipeline.fetch import Wanted, by_source, fetch, stand_in
from jaxdata.pipeline.stats import timed
from jaxdata.pipeline.transform import Transform, Transformer
from jaxdata.pipeline.values import Values
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.planner import Planner


class Contents(NamedTuple):
    """Some examples as the layouts take them."""

    data: np.ndarray
    """The bytes of their fields."""
    groups: list[Group]
    """Where in `data` each source's examples lie."""
    values: dict[str, np.ndarray]
    """The arrays with an entry for each example."""
    cuts: np.ndarray | None
    """`[examples, 2]`: the first and the end position that a row holds of each. None if all are whole."""
    damaged: dict[int, DamagedExample] = {}
    """The examples whose bytes are made up because they cannot be read, by their place."""


class ContentReader:
    """Reads examples of the sources of one phase. Several threads may use it at once."""

    def __init__(self, planner: Planner, integers: Any, transform: Transform | None, sounds: Sounds) -> None:
        any_source = next(filter(None, planner.sources))
        self.sources = [source or any_source for source in planner.sources]
        """Examples know their source by its number. One that is gone gives none, so any other keeps its place."""
        self.values = Values(self.sources, planner.config.random_key, integers)
        self._augmenter = Augmenter.if_needed(planner.sources, sounds)
        self._transformer = None if transform is None else Transformer(transform, self.sources)
        self.layouts = self._transformer.layouts if self._transformer else [source.layout for source in self.sources]
        """The sources' layouts, bound to the types that the contents have."""

    def read(self, planned: PlannedExamples, cuts: np.ndarray | None, allocate: Allocate = np.empty) -> Contents:
        """Takes `cuts` in a stream. Otherwise they follow from the pieces that are planned."""
        wanted, cuts = self._located(planned, cuts)
        try:
            return self._read(wanted, cuts, allocate)
        except DamagedExamplesError as error:
            return self._read_around(error.examples, planned, cuts)

    def sketch(self, planned: PlannedExamples, cuts: np.ndarray | None) -> Contents:
        """As `read`, with made-up tokens and codes, and without values.

        It reads only if some field tells which of its tokens have loss, and all the records are still there.
        """
        assert self._transformer is None, "made-up values have the stored types"
        has_masks = any(field.has_loss for layout in self.layouts for field in layout.fields.values())
        if has_masks and not any(source.snapshot.manifest.index_only for source in self.sources):
            return self.read(planned, cuts)._replace(values={})
        wanted, cuts = self._located(planned, cuts)
        return Contents(*stand_in(self.sources, wanted), {}, cuts)

    def _located(self, planned: PlannedExamples, cuts: np.ndarray | None) -> tuple[list[Wanted], np.ndarray | None]:
        with timed("plan"):
            wanted = by_source(self.sources, planned)
            if cuts is not None or not any(source.pieces for source in self.sources):
                return wanted, cuts
            firsts = np.zeros(planned.size, np.int64)
            for each in wanted:
                firsts[each.which] = self.sources[each.number].first_positions(each.planned)
            return wanted, np.stack([firsts, firsts + planned.lengths[:, 0]], axis=1)

    def _read(self, wanted: Sequence[Wanted], cuts: np.ndarray | None, allocate: Allocate) -> Contents:
        with timed("read"):
            # A transform sees a text whole, even where a row holds only a piece of it.
            data, groups = fetch(self.sources, wanted, None if self._transformer else cuts, allocate)
            values = self.values.load(sum(each.planned.size for each in wanted), wanted, groups)
        if self._augmenter:
            data, groups = self._augmenter.apply(wanted, data, groups, allocate)
        if self._transformer:
            with timed("transform"):
                data, groups = self._transformer.apply(wanted, groups, values)
        return Contents(data, groups, values, cuts)

    def _read_around(
        self, damaged: dict[int, DamagedExample], planned: PlannedExamples, cuts: np.ndarray | None
    ) -> Contents:
        """Reads again without the examples at these places, and without any others that turn out to be damaged."""
        while True:
            intact = np.delete(np.arange(planned.size), list(damaged))
            wanted = by_source(self.sources, planned.take(intact))
            try:
                read = self._read(wanted, None if cuts is None else cuts[intact], np.empty)
                break
            except DamagedExamplesError as error:
                damaged |= {int(intact[place]): example for place, example in error.examples.items()}
        places = np.array(sorted(damaged))
        data, made_up = stand_in(self.sources, by_source(self.sources, planned.take(places)), after=read.data)
        groups = [Group(source, intact[which], examples.with_data(data)) for source, which, examples in read.groups]
        groups += [Group(source, places[which], examples) for source, which, examples in made_up]
        values = self.values.load(planned.size, [], [])
        for name, column in values.items():
            column[intact] = read.values[name]
        return Contents(data, groups, values, cuts, dict(sorted(damaged.items())))
