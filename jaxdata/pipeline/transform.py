"""Runs the user's function on each example, between the read and the layout."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import grain
import numpy as np

from jaxdata.errors import DataError
from jaxdata.fields import CodesField
from jaxdata.layouts.engine.bound import shared_vocab_size
from jaxdata.layouts.engine.dicts import ExamplePacker, joined
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.renderer import Group
from jaxdata.pipeline.fetch import Wanted
from jaxdata.pipeline.processes import SEED_WORDS, Function, as_function, call_on_each
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.source import BoundSource
from jaxdata.store.index.columns import look_up

Transform: TypeAlias = Function | grain.transforms.Map | grain.transforms.RandomMap


class Transformer:
    """Turns read examples into dicts for the user's function, and its results back into bytes for the layout.

    The function sees an example as `dataset[i]` gives it, with the fields that the layout reads, after any crop.
    """

    def __init__(self, transform: Transform, sources: Sequence[BoundSource]) -> None:
        self._function, self._sources = as_function(transform), sources
        self.layouts = [source.layout.widened() for source in sources]
        """The sources' layouts, bound to the types of the data that `apply` gives."""
        self._vocab_size = shared_vocab_size(self.layouts)
        self._packers = [ExamplePacker(layout, planned=True) for layout in self.layouts]

    def apply(
        self, wanted: Sequence[Wanted], groups: Sequence[Group], values: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, list[Group]]:
        """The new data, and the examples in it. The examples' `values` are changed in place."""
        pieces: list[Any] = []
        changed = []
        for each, group in zip(wanted, groups, strict=True):
            before = sum(memoryview(piece).nbytes for piece in pieces)
            examples, more = self._apply(each, group.examples, values, before)
            changed.append(group._replace(examples=examples))
            pieces += more
        data = joined(pieces)
        return data, [group._replace(examples=group.examples.with_data(data)) for group in changed]

    def _apply(
        self, wanted: Wanted, read: ExampleSizes, values: Mapping[str, np.ndarray], before: int
    ) -> tuple[ExampleSizes, list[Any]]:
        source, planned = self._sources[wanted.number], wanted.planned
        if not len(planned.record):
            return read, []
        names = list(source.layout.values)
        places = np.arange(len(values[names[0]]))[wanted.which] if names else planned.record
        ids, given, results = source.snapshot.ids(planned.record), self._unpack(wanted, read), []
        for example, id, place in zip(given, ids, places, strict=True):
            example |= {"id": id} | {name: values[name][place] for name in names}
        add_random_keys(given, source, planned)
        changed = call_on_each(self._function, given, seeds_of(source, planned), str(source.snapshot))
        for result, id, place in zip(changed, ids, places, strict=True):
            if not isinstance(result, Mapping):
                raise DataError(f"The transform gave {result!r:.80} for example {id!r}. Expected the example's dict.")
            for name in names:
                values[name][place] = result.get(name, values[name][place])
            results.append({**result, "id": id})

        _check_ids(source, results, self._vocab_size)
        packed, pieces = self._packers[wanted.number].pack(results, before)
        self._check_lengths(source, ids, wanted.examples.sizes, packed.sizes)
        examples = read._replace(sizes=wanted.examples.sizes, starts=packed.starts)
        if read.earlier and read.earlier_counts is not None and len(read.earlier.sizes):
            counts = np.zeros(len(ids)) if packed.earlier_counts is None else packed.earlier_counts
            if packed.earlier is None or (counts != read.earlier_counts).any():
                id = ids[(counts != read.earlier_counts).argmax()]
                raise DataError(f"The transform changed the number of turns in the `context` of example {id!r}.")
            owners, slots = np.repeat(ids, read.earlier_counts).tolist(), source.layout.turn_slots
            planned_sizes = np.zeros_like(read.earlier.sizes)
            planned_sizes[:, slots] = read.earlier.sizes[:, slots]
            self._check_lengths(source, owners, planned_sizes, packed.earlier.sizes)
            examples = examples._replace(earlier=read.earlier._replace(starts=packed.earlier.starts))
        return examples, pieces

    def _unpack(self, wanted: Wanted, read: ExampleSizes) -> list[dict[str, Any]]:
        source, packer, planned = self._sources[wanted.number], self._packers[wanted.number], wanted.planned
        counts = _stored_counts(source, read.sizes, planned.record, planned.reference)
        examples = packer.unpack(read, counts, range(len(source.layout.slots)))
        if wanted.turns and read.earlier:
            counts = _stored_counts(source, read.earlier.sizes, wanted.turns.records, wanted.turns.records)
            turns, first = packer.unpack(read.earlier, counts, source.layout.turn_slots), 0
            for example, count in zip(examples, wanted.turns.counts.tolist(), strict=True):
                example["context"], first = turns[first : first + count], first + count
        return examples

    def _check_lengths(self, source: BoundSource, ids: Sequence[str], planned: np.ndarray, found: np.ndarray) -> None:
        differs = planned != found
        differs[:, source.layout.with_role("value")] = False
        if differs.any():
            example, slot = np.argwhere(differs)[0]
            field = source.layout.slots[slot].field
            counted = " without its repeated frames" if source.layout.slots[slot].drops_repeats else ""
            raise DataError(
                f"The transform changed the length of field {field!r}{counted} in example {ids[example]!r} of "
                f"{source.snapshot}, to {found[example, slot]} where {planned[example, slot]} was planned. Rows "
                "are planned before anything is read, so a transform must keep every length, or state the new ones in "
                "a method `lengths`."
            )


def add_random_keys(examples: Sequence[dict[str, Any]], source: BoundSource, planned: PlannedExamples) -> None:
    """Gives the examples the keys from which a transform's `lengths` has worked out their new lengths."""
    keys = source.example_hashes("random_key", planned).view(np.uint32).reshape(-1, 2)
    for example, key in zip(examples, keys, strict=True):
        example["random_key"] = key


def seeds_of(source: BoundSource, planned: PlannedExamples) -> np.ndarray:
    """The words from which each example's generator starts."""
    words = [source.example_hashes(f"transform {word}", planned) for word in range(SEED_WORDS)]
    return np.stack(words, axis=1).view(np.uint64)


def _check_ids(source: BoundSource, examples: Sequence[Mapping[str, Any]], vocab_size: int | None) -> None:
    """Refuses a code beyond its codebook, which would become another codebook's, and a token beyond the vocabulary."""
    for number, slot in enumerate(source.layout.slots):
        field = source.layout.field(number)
        if not (field.holds_tokens or isinstance(field, CodesField)):
            continue
        limit = (vocab_size if field.holds_tokens else field.size) or 2**31
        found = [
            (example["id"], values.ravel())
            for example in examples
            for owner in (example, example.get("reference") or {}, *(example.get("context") or ()))
            if (values := np.asarray(owner.get(slot.field))).dtype.kind in "iu" and values.size
        ]
        if found and ((every := np.concatenate([values for _, values in found])).min() < 0 or every.max() >= limit):
            id, values = next((id, values) for id, values in found if values.min() < 0 or values.max() >= limit)
            raise DataError(
                f"The transform gave field {slot.field!r} of example {id!r} values from {values.min()} to "
                f"{values.max()}. Expected 0 to {limit - 1}. To make room for an id of your own, such as a mask, "
                "convert the field with a larger `codebook_size` or `vocab_size`."
            )


def _stored_counts(source: BoundSource, sizes: np.ndarray, records: np.ndarray, references: np.ndarray) -> np.ndarray:
    """The sizes with the frames that `drop_repeats` leaves out."""
    counts = sizes.copy()
    for number, slot in enumerate(source.layout.slots):
        if slot.drops_repeats:
            stored = look_up(source.snapshot.column(slot.field), references if slot.foreign else records)
            counts[:, number] = np.where(sizes[:, number], stored, 0)
    return counts
