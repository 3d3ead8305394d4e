"""Which examples a derivation's shares, such as `split: {val: 0.1}`, are drawn from.

They are drawn from the training examples. A held-out split stays as it is, unless jaxdata drew all of it and the
shares name it again, or its share is now 0.
"""

from collections.abc import Mapping
from typing import NamedTuple

from converters.reading.rows import SPLIT
from converters.reading.splits import is_held_out
from jaxdata.store.format.manifest import Manifest


class SplitChange(NamedTuple):
    """What a derivation does to the parent's splits, and what the new dataset notes of its own."""

    drawn_splits: tuple[str, ...] = ()
    split_seeds: Mapping[str, int] = {}
    redrawn: tuple[str, ...] = ()
    """The parent's held-out splits whose examples are drawn anew, beside those of `train`."""
    kept: tuple[str, ...] = ()
    """The parent's held-out splits whose examples stay in them."""
    seed: int = 0


def split_change(parent: Manifest, split: str | dict[str, float] | None) -> SplitChange:
    """`split` is the config's, or `SPLIT` if the config has none."""
    notes = parent.conversion
    shares_before = notes.config["split"] if isinstance(notes.config.get("split"), dict) else {}
    drawn = set(shares_before if notes.drawn_splits is None else notes.drawn_splits)
    seeds = dict.fromkeys(shares_before, 0) if notes.split_seeds is None else notes.split_seeds
    if not isinstance(split, dict) or not split:
        return SplitChange(tuple(sorted(drawn)), seeds) if split == SPLIT else SplitChange()
    held_out = list(filter(is_held_out, parent.splits))
    redrawn = [name for name in held_out if name in split and (name in drawn or not split[name])]
    kept = [name for name in held_out if name not in redrawn]
    # With the seed of a split that stays, the draw would pick the very examples that are in that split already.
    seed = max([0, *(seeds[name] + (name in kept) for name in held_out if name in seeds)])
    drawn = drawn.intersection(kept) | split.keys() - set(kept)
    seeds = {name: seeds[name] for name in kept if name in seeds} | dict.fromkeys(split, seed)
    return SplitChange(tuple(sorted(drawn)), seeds, tuple(redrawn), tuple(kept), seed)
