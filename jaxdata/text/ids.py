"""The ids of many texts in one array."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxdata.fields import Ragged


def joined(batches: Sequence[Ragged]) -> Ragged:
    """The texts of one batch after those of the other."""
    if len(batches) == 1:
        return batches[0]
    values = np.concatenate([np.zeros(0, np.int32), *(each.values for each in batches)])
    return Ragged(values, np.concatenate([np.zeros(0, np.int64), *(each.lengths for each in batches)]))


def flattened(lists: Sequence[Sequence[int]]) -> Ragged:
    """From a list of ids for each text."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return Ragged(np.fromiter(itertools.chain.from_iterable(lists), np.int32, lengths.sum()), lengths)


def replaced(tokens: Ragged, places: np.ndarray, replacements: Mapping[int, Sequence[int]]) -> Ragged:
    """Puts any number of ids in the place of each id at `places`, which `replacements` maps to them."""
    if not len(places):
        return tokens
    new = flattened([replacements.get(each, (each,)) for each in tokens.values[places].tolist()])
    values = np.delete(tokens.values, places)
    values = np.insert(values, np.repeat(places - np.arange(len(places)), new.lengths), new.values)
    owners = np.searchsorted(np.cumsum(tokens.lengths), places, side="right")
    growth = np.bincount(owners, new.lengths - 1, len(tokens.lengths)).astype(np.int64)
    return Ragged(values, tokens.lengths + growth)
