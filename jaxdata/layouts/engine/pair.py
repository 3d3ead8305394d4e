"""The second half of a pair: the same sequences again, with some fields in place of others."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import Field
from jaxdata.layouts.engine.copies import Expansion
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.reads import Reads
from jaxdata.layouts.engine.schema import need
from jaxdata.layouts.engine.sequence import BoundSequence

REJECTED = "rejected"
"""The name of the second half's side, and with `_`, the prefix of its arrays."""


class RejectedSequence(BoundSequence):
    """A sequence that takes each slot's values from the slot `slots[n]`. It shares the first half's spans.

    So both halves have the same reference, the same earlier turns, and the same option of each choice.
    """

    def __init__(self, first: BoundSequence, slots: np.ndarray) -> None:
        vars(self).update(vars(first))
        self.arrays = {f"{REJECTED}_{name}": channel for name, channel in first.arrays.items()}
        self._slots = slots

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return super().lengths(self._replaced(examples))

    def expand(self, examples: ExampleSizes) -> Expansion:
        return super().expand(self._replaced(examples))

    def _replaced(self, examples: ExampleSizes) -> ExampleSizes:
        return examples._replace(sizes=examples.sizes.take(self._slots, 1), starts=examples.starts.take(self._slots, 1))


def rejected_slots(pair: Mapping[str, str], reads: Reads, values: Mapping[str, Field]) -> np.ndarray:
    """Has the fields of a layout's `pair` read. Returns, for each slot so far, the slot that stands in for it."""
    own = [slot for slot in reads.slots if not slot.is_reference and slot.role != "value"]
    known = list(dict.fromkeys([*(slot.field for slot in own), *values]))
    for first, second in pair.items():
        if first not in known:
            raise ConfigError(f"pair: the layout reads no field {first!r}. {suggest(first, known)}")
        _check_alike(reads, first, second)

    numbers = np.arange(len(reads.slots))
    for slot in own:
        follows = None if slot.follows is None else int(numbers[slot.follows])
        name = pair.get(slot.field, slot.field)
        if follows is not None and (per := reads.snapshot.fields[name].per) != reads.slots[follows].field:
            raise ConfigError(
                f"pair: {name!r} runs along {per!r}, and the second half reads {reads.slots[follows].field!r}. "
                f"Give the pair a field that runs along that one in place of {slot.field!r}."
            )
        if name != slot.field:
            # The rejected audio is no target, so that it does not count towards the example's duration.
            role = "other" if slot.role == "target" else slot.role
            second_slot = dataclasses.replace(slot, field=name, role=role, follows=follows)
            numbers[reads.slots.index(slot)] = reads.number(second_slot)
    for requirement in list(reads.requirements):
        slots = tuple(numbers[list(requirement.slots)].tolist())
        if slots != requirement.slots:
            fields = tuple(reads.slots[slot].field for slot in slots)
            reads.requirements.append(dataclasses.replace(requirement, slots=slots, fields=fields))
    return numbers


def _check_alike(reads: Reads, first: str, second: str) -> None:
    one = reads.snapshot.fields[first]
    other = need(reads.snapshot, second, type(one))
    for (trait, ours), theirs in zip(_traits(one).items(), _traits(other).values(), strict=True):
        is_unknown = trait in ("codec", "rate") and None in (ours, theirs)
        if ours != theirs and not is_unknown:
            raise ConfigError(
                f"pair: {second!r} stands in for {first!r} of {reads.snapshot}, but its {trait} is {theirs} and not "
                f"{ours}. Convert both alike."
            )


def _traits(field: Field) -> dict[str, Any]:
    names = ("width", "size", "has_loss", "holds_eos", "dtype", "classes", "codec", "rate")
    return {name: getattr(field, name) for name in names} | {"tokenizer": field.tokenizer and field.tokenizer.identity}
