"""What a part works with while it is bound to a dataset."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata.fields import FRAME_KINDS, TOKEN_KINDS, Field
from jaxdata.layouts.engine.examples import REFERENCE, REFERENCE_TEXT, Slot
from jaxdata.layouts.engine.instructions import Instruction, Stored
from jaxdata.layouts.engine.runs import BoundPart
from jaxdata.layouts.engine.schema import Vocabulary, need
from jaxdata.layouts.engine.spans import Ids, Span, Spans, chain
from jaxdata.layouts.generation import Output
from jaxdata.store.reading.snapshot import Snapshot

if TYPE_CHECKING:
    from jaxdata.layouts.layout import Layout
    from jaxdata.layouts.parts.base import Part


@dataclasses.dataclass
class Reads:
    """What a layout and its sides read of a dataset. Parts add to it as they are bound."""

    snapshot: Snapshot
    reference: bool | Mapping[str, str]
    wide: bool
    slots: list[Slot] = dataclasses.field(default_factory=list)
    required: set[int] = dataclasses.field(default_factory=set)
    overlays: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    turn_slots: set[int] = dataclasses.field(default_factory=set)
    stream_slots: set[int] = dataclasses.field(default_factory=set)
    random: bool = False

    def number(self, slot: Slot) -> int:
        if slot not in self.slots:
            self.slots.append(slot)
        return self.slots.index(slot)


@dataclasses.dataclass
class Found:
    """What the parts of one sequence have registered so far."""

    spans: list[Span] = dataclasses.field(default_factory=list)
    code_widths: set[int] = dataclasses.field(default_factory=set)
    code_vocab_size: int = 0
    floats: dict[str, list[tuple[tuple[int, ...], np.dtype]]] = dataclasses.field(default_factory=dict)
    """By channel, the shape of a position and the stored type, for each part that writes it."""
    turn_parts: list[BoundPart] = dataclasses.field(default_factory=list)
    outputs: list[Output] = dataclasses.field(default_factory=list)
    """What a model could be asked to generate."""
    past_target: bool = False


@dataclasses.dataclass(frozen=True)
class Binder:
    """The dataset, the layout, and what a part takes over from the parts round it."""

    layout: "Layout"
    reads: Reads
    vocabulary: Vocabulary
    found: Found
    when: tuple[int, ...] = ()
    unless: tuple[int, ...] = ()
    loss: bool | None = None
    table: int = 0
    overlay: bool = False
    column: int | None = None
    """In a stack, the first code channel that is free."""
    in_turn: bool = False
    part: tuple[str, str] = ("", "")

    @property
    def snapshot(self) -> Snapshot:
        return self.reads.snapshot

    @property
    def has_loss(self) -> bool:
        return (self.layout.loss == "all" or self.found.past_target) if self.loss is None else self.loss

    def but(self, **changes: Any) -> "Binder":
        return dataclasses.replace(self, **changes)

    def bind(self, parts: Sequence["Part"]) -> BoundPart:
        """These parts, one after another."""
        return chain([self._bind(part) for part in parts])

    def span(self, writes: Mapping[str, Sequence[Instruction]], ids: Sequence[Ids] = (), **keys: Any) -> Span:
        """Registers a span of the part that is being bound. `keys` are further fields of `Span`."""
        names = ("when", "unless", "table", "overlay", "part")
        inherited: dict[str, Any] = {name: getattr(self, name) for name in names} | {"loss": self.has_loss}
        span = Span(len(self.found.spans), writes, ids=tuple(ids), **inherited | keys)
        self.found.spans.append(span)
        return span

    def read(self, slot: Slot, kinds: tuple[str, ...], required: bool = False) -> tuple[int, Field, Stored]:
        """Has a field read for each example. Gives its slot's number, its description, and how its values will lie."""
        field, number = need(self.snapshot, slot.field, kinds), self._number(slot)
        if required:
            self.reads.required.add(number)
        if self.column is not None and field.kind in FRAME_KINDS and slot.role in ("target", "other"):
            self.reads.stream_slots.add(number)
        return number, field, Stored(value_type(field, self.reads.wide).itemsize, field.width or 1)

    def reference_slot(self, slot: Slot, role: str) -> Slot | None:
        """The slot as the reference has it. None if the config gives no such reference."""
        reference = self.reads.reference
        if isinstance(reference, Mapping):
            return slot._replace(field=reference[role], role=role) if role in reference else None
        return slot._replace(role=role, foreign=True) if reference else None

    def _bind(self, part: "Part") -> BoundPart:
        self.found.past_target |= part.is_target and self.loss is not False
        conditions = [self._condition(name) for name in part.when]
        if part.is_reference:
            conditions += [part.slot(self), self._condition(REFERENCE)]
        if None in conditions:
            return Spans([])
        excluded = self._condition(part.unless) if part.unless else None
        kind, name = part.shown_as()
        inner = self.but(
            when=(*self.when, *(self._number(slot) for slot in conditions if slot)),
            unless=(*self.unless, self._number(excluded)) if excluded else self.unless,
            loss=self.loss if part.loss is None else part.loss,
            table=self.table if part.table is None else part.table,
            part=(f"reference_{kind}" if part.is_reference else kind, name),
        )
        return part.bind(inner)

    def _condition(self, name: str) -> Slot | None:
        """The slot that tells whether an example has this. None for a reference that the config does not give."""
        slots = [slot for part in self.layout.all_parts() if (slot := part.slot(self))]
        if name in (REFERENCE, REFERENCE_TEXT):
            return next((slot for slot in slots if slot.role == name), None)
        need(self.snapshot, name, (*FRAME_KINDS, *TOKEN_KINDS))
        own = (slot for slot in slots if slot.field == name and slot.role not in (REFERENCE, REFERENCE_TEXT))
        return next(own, Slot(name, "other"))

    def _number(self, slot: Slot) -> int:
        number = self.reads.number(slot)
        if self.in_turn:
            self.reads.turn_slots.add(number)
        return number


def value_type(field: Field, wide: bool) -> np.dtype:
    """Of a field's values in the bytes that the kernels get. `wide` ids are int32, as `dataset[i]` gives them."""
    stored = np.dtype(np.float32 if field.kind == "audio" else field.dtype)
    return np.dtype(np.int32) if wide and stored.kind in "iu" else stored
