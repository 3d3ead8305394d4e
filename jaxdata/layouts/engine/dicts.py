"""Between examples as `dataset[i]` gives them and the tables that parts expand."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import DataError
from jaxdata.fields import join_loss, split_loss
from jaxdata.fields.codes import repeats
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.engine.examples import REFERENCE, REFERENCE_TEXT, ExampleSizes, Slot
from jaxdata.layouts.engine.reads import value_type
from jaxdata.store.reading.snapshot import Snapshot

Example = Mapping[str, Any]
"""Fields by name. `reference` may hold another example, and `context` a list of earlier turns."""

_ALIGNMENT = 4
_REFERENCE_ROLES = (REFERENCE, REFERENCE_TEXT)


class _SlotForm(NamedTuple):
    slot: Slot
    dtype: np.dtype
    shape: tuple[int, ...]
    may_lack: bool
    has_loss: bool


class ExampleCodec:
    """For a layout that is bound for int32 ids. In `planned` examples, dropout may have emptied a required field."""

    def __init__(self, layout: BoundLayout, planned: bool = False) -> None:
        self._layout, self._columns = layout, []
        for number, slot in enumerate(layout.slots):
            field = layout.field(number)
            may_lack = field.optional or slot.role in (*_REFERENCE_ROLES, "value")
            shape = (field.width,) if field.width else ()
            self._columns.append(_SlotForm(slot, value_type(field, True), shape, may_lack, field.has_loss))
        self._requirements = [] if planned else layout.requirements
        self._turn_slots = [slot for slot in layout.turn_slots if layout.slots[slot].role not in _REFERENCE_ROLES]
        self._encoder = functools.cache(functools.partial(_prompt_encoder, layout.snapshot))

    def pack(
        self, examples: Sequence[Example], before: int = 0, without: Collection[int] = ()
    ) -> tuple[ExampleSizes, list[Any]]:
        """The examples without their `data`, and the pieces of it, which will follow so many bytes `before` them.

        The slots `without` are left empty, whatever the examples hold.
        """
        pieces: list[Any] = []
        slots = [slot for slot in range(len(self._columns)) if slot not in without]
        sizes, starts, end = self._pack(examples, slots, pieces, before)
        packed = ExampleSizes(sizes, starts)
        if self._turn_slots and any(example.get("context") for example in examples):
            contexts = [example.get("context") or () for example in examples]
            slots = [slot for slot in self._turn_slots if slot not in without]
            sizes, starts, _ = self._pack([turn for each in contexts for turn in each], slots, pieces, end)
            earlier = ExampleSizes(sizes, starts, loss=np.zeros(len(sizes), bool))
            packed = packed._replace(earlier=earlier, earlier_counts=np.array([len(each) for each in contexts]))
        return packed, pieces

    def unpack(self, examples: ExampleSizes, counts: np.ndarray, slots: Sequence[int]) -> list[dict[str, Any]]:
        """Copies of examples whose fields were read as they are stored, with `counts[example, slot]` units each."""
        unpacked: list[dict[str, Any]] = [{} for _ in counts]
        for number in slots:
            slot, dtype, shape, _, has_loss = self._columns[number]
            if slot.role == "value" or slot.column == "present":
                continue
            stored, width = value_type(self._layout.field(number), wide=False), math.prod(shape)
            places = zip(unpacked, counts[:, number].tolist(), examples.starts[:, number].tolist(), strict=True)
            for example, count, start in places:
                if not count and (slot.foreign or slot.field in example):
                    continue
                owner = example.setdefault("reference", {}) if slot.foreign else example
                values = np.frombuffer(examples.data, stored, count * width, start if count else 0).astype(dtype)
                if has_loss:
                    values, owner[f"{slot.field}_loss"] = split_loss(values)
                owner[slot.field] = values.reshape(-1, *shape)
        for number in slots:
            if self._columns[number].slot.column == "present":
                for example in itertools.compress(unpacked, counts[:, number] == 0):
                    example[self._columns[number].slot.field] = None
        return unpacked

    def _pack(
        self, examples: Sequence[Example], slots: Sequence[int], pieces: list[Any], end: int
    ) -> tuple[np.ndarray, np.ndarray, int]:
        all_sizes, all_starts = [], []
        for example in examples:
            sizes, starts = [0] * len(self._columns), [0] * len(self._columns)
            for number in slots:
                column = self._columns[number]
                array = self._array(example, column)
                if array is not None:
                    sizes[number], starts[number] = _size(array, column.slot), end
                    pieces += [array, bytes(-array.nbytes % _ALIGNMENT)]
                    end += array.nbytes + -array.nbytes % _ALIGNMENT
                elif not column.may_lack:
                    raise _wrong(example, column.slot.field, "a value", "none")
            for each in self._requirements:
                if each.fails(*map(sizes.__getitem__, each.slots)) and set(each.slots) <= set(slots):
                    name = f"Example {example['id']!r}" if "id" in example else "The example"
                    raise DataError(f"{name} {each.describe(sizes)}")
            all_sizes.append(sizes)
            all_starts.append(starts)
        return np.array(all_sizes), np.array(all_starts), end

    def _array(self, example: Example, column: _SlotForm) -> np.ndarray | None:
        slot, dtype, shape, _, has_loss = column
        owner = (example.get("reference") or {}) if slot.foreign else example
        value = None if slot.role == "value" else owner.get(slot.field)
        if value is None:
            return None
        if isinstance(value, str | dict):
            if not self._layout.snapshot.fields[slot.field].tokenizer:
                raise _wrong(example, slot.field, "ids, since the field has no tokenizer", "text")
            value = self._encoder(slot.field)(value)
        array = np.asarray(value)
        is_number = array.dtype.kind in ("fiu" if dtype.kind == "f" else "iu") or not array.size
        if not array.ndim or array.shape[1:] != shape or not is_number:
            raise _wrong(example, slot.field, f"{dtype}{['length', *shape]}", f"{array.dtype}{list(array.shape)}")
        array = np.ascontiguousarray(array, dtype)
        if has_loss and (loss := owner.get(f"{slot.field}_loss")) is not None:
            if np.shape(loss) != array.shape:
                raise _wrong(example, f"{slot.field}_loss", f"{len(array)} flags", str(list(np.shape(loss))))
            return join_loss(array, np.asarray(loss))
        return array


def _prompt_encoder(snapshot: Snapshot, field: str) -> Callable[[Any], np.ndarray]:
    from jaxdata.text import prompt_encoder  # it loads the tokenizers library

    return prompt_encoder(snapshot, field)


def joined(pieces: Sequence[Any]) -> np.ndarray:
    return np.frombuffer(b"".join(pieces), np.uint8)


def _size(array: np.ndarray, slot: Slot) -> int:
    """What the index would hold for this array in the slot's column."""
    if slot.column == "present":
        return 1
    if slot.column in ("changes", "coarse_changes"):
        return len(array) - len(repeats(array, array.shape[1] if slot.column == "changes" else 1))
    return len(array)


def _wrong(example: Example, field: str, expected: str, found: str) -> DataError:
    name = f"Example {example['id']!r}, field" if "id" in example else "The example's field"
    return DataError(f"{name} {field!r}: the layout expected {expected}, found {found}.")
