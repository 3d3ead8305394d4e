"""The first step of building an index: finding the splits, the classes and the types of numbers in all shards.

Pages hold splits and classes as numbers, so these must be settled before any page is written.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.errors import DataError, suggest
from jaxdata.fields import CategoryField, Field, NumberField, column_name
from jaxdata.store.format.manifest import REFERENCE_ONLY, Manifest
from jaxdata.store.format.moments import Moments
from jaxdata.store.format.shard_table import moments_of, read_table
from jaxdata.store.io.location import Location
from jaxdata.store.writing.rows import RowSources, classes_of, splits_of


class Survey(NamedTuple):
    """What some slices hold."""

    splits: set[str]
    found: dict[str, set[str]]
    """The classes of each category, and the types of each number."""
    moments: list[dict[str, Moments]]
    """The moments of each shard that begins among the slices."""


def survey(task: tuple[RowSources, dict[str, Field]]) -> Survey:
    sources, fields = task
    result = Survey(set(), {name: set() for name, field in fields.items() if not field.in_record}, [])
    for batch in sources.batches():
        result.splits.update(_in_use(*splits_of(batch, sources.parent)))
        for name, found in result.found.items():
            if isinstance(fields[name], CategoryField):
                found.update(_in_use(*classes_of(batch, sources.parent, fields, name)))
            elif (stored := column_name(fields, name, "value")) in batch.table.column_names:
                found.add(np.dtype(batch.table[stored].type.to_pandas_dtype()).name)
            elif sources.parent is not None:
                found.add(str(sources.parent.fields[name].dtype))
    if any(field.has_moments for field in fields.values()):
        shards = [each.shard for each in sources.slices if not each.first]
        result.moments.extend(moments_of(read_table(sources.location, shard)) for shard in shards)
    return result


def _in_use(numbers: np.ndarray, labels: Sequence[str | None]) -> list[str]:
    used = np.zeros(len(labels), bool)
    used[numbers] = True
    return [label for label, is_used in zip(labels, used, strict=True) if is_used and label is not None]


def settled_splits(location: Location, surveys: Sequence[Survey], previous: Manifest | None) -> list[str]:
    """The splits in the order of their numbers. An append keeps the numbers that the stored pages have."""
    found = sorted(set().union(*(each.splits for each in surveys)))
    names = list(dict.fromkeys([*(previous.splits if previous else ()), *found]))
    if not names:
        raise DataError(f"No example is left to write to {location}.")
    if len(names) > REFERENCE_ONLY:
        raise DataError(f"Found {len(names)} splits, such as {names[:3]}; a dataset has 255 at most.")
    return names


def settled_fields(fields: Mapping[str, Field], surveys: Sequence[Survey]) -> dict[str, Field]:
    """The fields with the classes of each category, and the type of each number."""
    settled = dict(fields)
    for name, field in fields.items():
        found = set().union(*(each.found.get(name, ()) for each in surveys))
        if isinstance(field, CategoryField):
            settled[name] = field.model_copy(update={"classes": _classes(name, field, found)})
        elif isinstance(field, NumberField):
            settled[name] = field.model_copy(update={"dtype": field.dtype or np.result_type(*found).name})
    return settled


def _classes(name: str, field: Field, found: set[str]) -> tuple[str, ...]:
    if field.classes is None:
        numeric = all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in found)
        return tuple(sorted(found, key=lambda label: (int(label) if numeric else 0, label)))
    if unknown := sorted(found.difference(field.classes)):
        raise DataError(
            f"Field {name!r} has the value {unknown[0]!r}, which is not among its classes; these are fixed at the "
            f"first conversion. {suggest(unknown[0], field.classes)} Convert anew with all `classes` declared."
        )
    return field.classes


def merged_moments(
    fields: Mapping[str, Field], surveys: Sequence[Survey], previous: Manifest | None
) -> dict[str, Moments]:
    before = previous.moments if previous else {}
    moments = {name: before.get(name, Moments()) for name, field in fields.items() if field.has_moments}
    for own in (own for each in surveys for own in each.moments):
        moments = {name: each.merge(own[name]) for name, each in moments.items()}
    return {name: each for name, each in moments.items() if each.count}
