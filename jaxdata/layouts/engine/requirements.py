"""What a layout asks of the sizes of each example's fields. The plan checks this on the index, before any read."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np


@dataclasses.dataclass(frozen=True)
class Requirement:
    """A rule about the sizes of some slots. A kind of rule implements `fails` and `fault`."""

    reason: ClassVar[str | None] = None
    """The name under which `too_long: skip` counts the examples that break it. With None, they are always an error."""

    slots: tuple[int, ...]
    fields: tuple[str, ...]
    """The name of each slot's field."""

    def fails(self, *sizes: Any) -> Any:
        """Takes a size for each slot, as integers or as arrays of them."""
        raise NotImplementedError

    def fault(self, *sizes: int) -> str:
        raise NotImplementedError

    def broken(self, sizes: np.ndarray) -> np.ndarray:
        """Which examples break the rule, from their `[examples, slots]` sizes."""
        return self.fails(*(sizes[:, slot].astype(np.int64) for slot in self.slots))

    def describe(self, sizes: Sequence[int] | np.ndarray) -> str:
        """What is wrong with an example of these sizes, and the remedy. It follows the words "Example 'x'"."""
        return self.fault(*(int(sizes[slot]) for slot in self.slots))


class NotEmpty(Requirement):
    """The field has at least one unit."""

    def fails(self, *sizes: Any) -> Any:
        return sizes[0] == 0

    def fault(self, *sizes: int) -> str:
        (field,) = self.fields
        return (
            f"has an empty {field!r}, which the layout needs. "
            f"Leave such examples out with `filter: {{{field}: {{min: 1}}}}`."
        )


class NotNullWhen(Requirement):
    """A field is not null where its part is there. The first slot is its presence, and the others are conditions."""

    def fails(self, *sizes: Any) -> Any:
        return functools.reduce(operator.and_, (size > 0 for size in sizes[1:]), sizes[0] == 0)

    def fault(self, *sizes: int) -> str:
        field, condition = self.fields[:2]
        return (
            f"has {condition!r} and a null in {field!r}, which would be trained as an empty value. Leave such "
            f"examples out with a `filter`, or give the layout's part `when: {field}` if it may be missing."
        )


class TextFitsFrames(Requirement):
    """A text has no more ids than there are frames to lay it over."""

    reason = "text_longer_than_frames"

    def fails(self, *sizes: Any) -> Any:
        return sizes[0] > sizes[1]

    def fault(self, *sizes: int) -> str:
        return (
            f"has {sizes[0]} text ids for {sizes[1]} frames ({self.reason}). "
            "Leave such examples out with `too_long: skip`."
        )


class OneForEachUnit(Requirement):
    """A field that runs along another is as long as that one."""

    def fails(self, *sizes: Any) -> Any:
        return sizes[0] != sizes[1]

    def fault(self, *sizes: int) -> str:
        along, followed = self.fields
        return f"has {sizes[0]} values of {along!r} for the {sizes[1]} of {followed!r}. Expected one for each."


@dataclasses.dataclass(frozen=True)
class EquallyLong(Requirement):
    """Two stacked streams end together, unless one is absent. Codecs round differently, so they may be one apart."""

    positions_per_unit: tuple[float, float]

    def fails(self, *sizes: Any) -> Any:
        one, other = (size * factor for size, factor in zip(sizes, self.positions_per_unit, strict=True))
        return (abs(one - other) > 1) & (one > 0) & (other > 0)

    def fault(self, *sizes: int) -> str:
        return (
            f"has {sizes[0]} frames of {self.fields[0]!r} and {sizes[1]} of {self.fields[1]!r}, and the streams of a "
            "`stack` should be equally long. If the shorter is meant to be padded, give the stack `aligned: false`."
        )


@dataclasses.dataclass(frozen=True)
class ClipFits(Requirement):
    """A clip has no more samples than a model takes."""

    reason = "too_long"
    most: int

    def fails(self, *sizes: Any) -> Any:
        return sizes[0] > self.most

    def fault(self, *sizes: int) -> str:
        return (
            f"has a clip of {sizes[0]} samples in {self.fields[0]!r}, and the layout takes {self.most} at most. "
            "Leave such examples out with `too_long: skip`."
        )
