"""References that the data names: another example by its id, or fields of the example itself."""

import functools

import numpy as np

from jaxdata.errors import DataError
from jaxdata.fields import StringField
from jaxdata.layouts.engine.schema import need
from jaxdata.plan.config import Reference
from jaxdata.plan.filters import Filter
from jaxdata.plan.lineage import ancestors, find_in_pages
from jaxdata.plan.pages import SMALL_SOURCE
from jaxdata.rules import Rules
from jaxdata.store.format.manifest import REFERENCE_ONLY
from jaxdata.store.reading.snapshot import Snapshot


class NamedReferences:
    """Looks up the reference that each example names."""

    def __init__(self, snapshot: Snapshot, config: Reference, filter: Filter, rules: Rules) -> None:
        self._snapshot, self._config = snapshot, config
        self._filter = filter if rules.has("named_references_filtered") else None
        """The source's filter. Its tests of ids, groups, strings and categories hold for references too."""
        if config.field:
            need(snapshot, config.field, (StringField,))

    def of(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each example's reference or -1, and whether it goes without the one that it names."""
        named = self._snapshot.column(self._config.codes or self._config.field or "")[records] > 0
        references = np.where(named, records, -1) if self._config.codes else self._by_id(records, named)
        if self._filter is not None and self._config.field:
            found = np.flatnonzero(references >= 0)
            references[found[~self._filter.passes_by_name(references[found])]] = -1
        return references, named & (references < 0)

    def _by_id(self, records: np.ndarray, named: np.ndarray) -> np.ndarray:
        snapshot, field = self._snapshot, self._config.field or ""
        hashes = snapshot.column(field, "hash")[records]
        found = np.full(len(records), -1)
        if snapshot.record_count > SMALL_SOURCE:
            # A reference usually lies near its example, and those pages are open.
            found[named] = find_in_pages(snapshot, hashes[named], np.unique(records // snapshot.page_size))
        elsewhere = named & (found < 0)
        found[elsewhere] = snapshot.find(hashes[elsewhere])
        its_split = snapshot.split_numbers(np.where(found >= 0, found, records))
        missing = named & (found < 0)
        elsewhere = (its_split != snapshot.split_numbers(records)) & (its_split != REFERENCE_ONLY)
        if (missing | elsewhere).any() and self._ancestors:
            # Deriving a dataset removed these references, or put them into another split.
            missing[missing] = ~self._in_an_ancestor(hashes[missing])
            found[elsewhere] = -1
            elsewhere[:] = False
        wrong = missing | elsewhere | (found == records)
        if wrong.any():
            raise self._error(records[wrong.argmax()], found[wrong.argmax()])
        return found

    def _in_an_ancestor(self, hashes: np.ndarray) -> np.ndarray:
        return np.logical_or.reduce([ancestor.find(hashes) >= 0 for ancestor in self._ancestors])

    @functools.cached_property
    def _ancestors(self) -> list[Snapshot]:
        return ancestors(self._snapshot)

    def _error(self, record: int, reference: int) -> DataError:
        snapshot, field = self._snapshot, self._config.field or ""
        example = snapshot.ids(np.array([record]))[0]
        named = snapshot.read([field], np.array([record]))[field].values.tobytes().decode()  # the index has its hash
        if reference < 0:
            fault = "which is not in the dataset"
        elif reference == record:
            fault = "which is the example itself"
        else:
            split = snapshot.split_numbers(np.array([reference]))[0]
            fault = f"which is in split {list(snapshot.manifest.splits)[split]!r}"
        return DataError(
            f"{snapshot}: example {example!r} names in field {field!r} the reference "
            f"{named!r}, {fault}. A reference is another example of the same split: "
            "mend the source and convert again, or leave the example out with a `filter`."
        )
