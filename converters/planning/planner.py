"""The one decision that every job begins with: create, append, replace, refuse, or do nothing."""

import dataclasses

from converters.config import Config
from converters.derive.parent import open_parent
from converters.detect import open_reader
from converters.jobs import damage
from converters.jobs.plan import ANEW, JobPlan
from converters.planning.origin import ConflictError, Origin
from converters.planning.parent_dataset import ParentDataset
from converters.planning.source_files import SourceFiles
from converters.reading.reader import Source
from jaxdata.errors import DataError
from jaxdata.store.format.manifest import Manifest
from jaxdata.store.io.location import Location


class JobPlanner:
    """Plans conversions and derivations alike. They differ only in their `origin`."""

    def __init__(self, config: Config, source: Source) -> None:
        self._overwrite, self.location = config.overwrite, Location(config.output)
        self.origin: Origin
        if (parent := open_parent(config, source)) is not None:
            self.origin = ParentDataset(config, source, parent, self.location)
        else:
            self.origin = SourceFiles(config, open_reader(config.source, source, config.format), self.location)

    def plan(self, previous: Manifest | None) -> JobPlan | None:
        """Returns None if `previous`, the dataset at the output, is up to date. Refuses what would lose it."""
        if previous is None:
            return self.origin.create()
        if problem := self._damage(previous):
            if self.origin.is_the_output:
                raise DataError(problem)
            self._require_overwrite(DataError(problem))
            return dataclasses.replace(self.origin.create(), repairs=True)
        try:
            return self.origin.extend(previous)
        except ConflictError as conflict:
            self._require_overwrite(conflict.error)
        return self.origin.replace(previous)

    def _require_overwrite(self, error: Exception) -> None:
        if not self._overwrite:
            raise type(error)(f"{error} {ANEW}") from None

    def _damage(self, previous: Manifest) -> str | None:
        """An overwrite checks every byte, since it is the way to mend a dataset. A plain run checks sizes."""
        deep = self._overwrite and not self.origin.is_the_output
        if self.location.folder is None and not deep:
            return None
        return next(iter(damage.problems(self.location, previous, deep, with_index=deep)), None)
