"""Converts examples as `dataset[i]` gives them into the bytes and tables that parts expand, and back."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import DataError
from jaxdata.fields import join_loss, split_loss
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.engine.examples import Computed, ExampleSizes, Slot
from jaxdata.layouts.engine.reads import value_type
from jaxdata.store.reading.snapshot import Snapshot

Example = Mapping[str, Any]
"""Fields by name. `reference` may hold another example, and `context` a list of earlier turns."""

_ALIGNMENT = 4


class _SlotForm(NamedTuple):
    """How a slot's field stands in an example."""

    number: int
    slot: Slot
    dtype: np.dtype
    shape: tuple[int, ...]
    """The shape of one unit."""
    may_lack: bool
    has_loss: bool


class ExamplePacker:
    """Packs examples into bytes and tables, and unpacks them, for a layout that is bound for int32 ids.

    `planned` examples have met the layout's requirements already, and dropout may have emptied a field since.
    """

    def __init__(self, layout: BoundLayout, planned: bool = False) -> None:
        self._layout, self._forms = layout, []
        for number, slot in enumerate(layout.slots):
            field = layout.field(number)
            may_lack, shape = field.optional or slot.is_reference, (field.width,) if field.width else ()
            self._forms.append(_SlotForm(number, slot, value_type(field, True), shape, may_lack, field.has_loss))
        self._requirements = [] if planned else layout.requirements
        self._own = [form for form in self._forms if form.slot.role != "value"]
        self._of_turns = [form for form in self._own if form.number in layout.turn_slots and not form.slot.is_reference]
        self._encoder = functools.cache(functools.partial(_prompt_encoder, layout.snapshot))

    def without(self, slots: Collection[int]) -> "ExamplePacker":
        """A packer that leaves these slots empty, whatever the examples hold."""
        packer = copy.copy(self)
        packer._own = [form for form in self._own if form.number not in slots]
        packer._of_turns = [form for form in self._of_turns if form.number not in slots]
        return packer

    def pack(self, examples: Sequence[Example], before: int = 0) -> tuple[ExampleSizes, list[Any]]:
        """The examples' tables, and the pieces of bytes that `joined` makes their `data`.

        `before` is the number of bytes that will precede these pieces there.
        """
        pieces: list[Any] = []
        sizes, starts, end = self._pack(examples, self._own, pieces, before)
        packed = ExampleSizes(sizes, starts)
        if self._of_turns and any(example.get("context") for example in examples):
            contexts = [example.get("context") or () for example in examples]
            sizes, starts, _ = self._pack([turn for each in contexts for turn in each], self._of_turns, pieces, end)
            earlier = ExampleSizes(sizes, starts, loss=np.zeros(len(sizes), bool))
            packed = packed._replace(earlier=earlier, earlier_counts=np.array([len(each) for each in contexts]))
        return packed, pieces

    def pack_one(self, example: Example) -> ExampleSizes:
        """One example with its data, ready to be expanded."""
        packed, pieces = self.pack([example])
        data = joined(pieces)
        if packed.earlier is None:  # a tenth of an example's time would go to the two calls below
            return ExampleSizes(packed.sizes, packed.starts, data, None, None, None, Computed(data))
        return packed.with_data(data).with_computed(Computed(data))

    def unpack(self, examples: ExampleSizes, counts: np.ndarray, slots: Sequence[int]) -> list[dict[str, Any]]:
        """Copies of examples whose fields were read as they are stored, with `counts[example, slot]` units each."""
        unpacked: list[dict[str, Any]] = [{} for _ in counts]
        for number in slots:
            _, slot, dtype, shape, _, has_loss = self._forms[number]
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
            if self._forms[number].slot.column == "present":
                for example in itertools.compress(unpacked, counts[:, number] == 0):
                    example[self._forms[number].slot.field] = None
        return unpacked

    def _pack(
        self, examples: Sequence[Example], forms: Sequence[_SlotForm], pieces: list[Any], end: int
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Adds to `pieces`, which end at byte `end` so far. Gives the tables of sizes and starts, and the new end."""
        all_sizes, all_starts = [], []
        for example in examples:
            sizes, starts = [0] * len(self._forms), [0] * len(self._forms)
            for form in forms:
                number, slot, dtype, shape, may_lack, has_loss = form
                owner = (example.get("reference") or {}) if slot.foreign else example
                array = owner.get(slot.field)
                if array is None:
                    if not may_lack:
                        raise _wrong(example, slot.field, "a value", "none")
                    continue
                is_ready = type(array) is np.ndarray and array.dtype is dtype and array.ndim == len(shape) + 1
                if has_loss or not (is_ready and array.shape[1:] == shape and array.flags.c_contiguous):
                    array = self._converted(example, owner, form)
                sizes[number], starts[number] = len(array) if slot.column == "length" else _size(array, slot), end
                pieces.append(array)
                end += array.nbytes
                if end % _ALIGNMENT:
                    pieces.append(bytes(-end % _ALIGNMENT))
                    end += -end % _ALIGNMENT
            for each in self._requirements:
                if each.fails(*map(sizes.__getitem__, each.slots)) and {form.number for form in forms} >= {*each.slots}:
                    name = f"Example {example['id']!r}" if "id" in example else "The example"
                    raise DataError(f"{name} {each.describe(sizes)}")
            all_sizes.append(sizes)
            all_starts.append(starts)
        return np.array(all_sizes, np.int64), np.array(all_starts, np.int64), end

    def _converted(self, example: Example, owner: Example, form: _SlotForm) -> np.ndarray:
        """A field of the example, or of its reference, as the kernels take it. It may be given as text or as a list."""
        _, slot, dtype, shape, _, has_loss = form
        value = owner[slot.field]
        if isinstance(value, str | dict):
            if not self._layout.snapshot.fields[slot.field].tokenizer:
                raise _wrong(example, slot.field, "ids, since the field has no tokenizer", "text")
            value = self._encoder(slot.field)(value, owner)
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


def _prompt_encoder(snapshot: Snapshot, field: str) -> Callable[..., np.ndarray]:
    from jaxdata.text import prompt_encoder  # it loads the tokenizers library

    return prompt_encoder(snapshot, field)


def joined(pieces: Sequence[Any]) -> np.ndarray:
    return np.frombuffer(b"".join(pieces), np.uint8)


def _size(array: np.ndarray, slot: Slot) -> int:
    """What the index would hold for this array in the slot's column."""
    return 1 if slot.column == "present" else len(array) - len(slot.dropped_frames(array))


def _wrong(example: Example, field: str, expected: str, found: str) -> DataError:
    name = f"Example {example['id']!r}, field" if "id" in example else "The example's field"
    return DataError(f"{name} {field!r}: the layout expected {expected}, found {found}.")
