"""What a part works with while it is bound to a dataset."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxdata.errors import ConfigError
from jaxdata.fields import KINDS, ArrayField, Field
from jaxdata.layouts.engine.along import along_spans
from jaxdata.layouts.engine.channels import AUDIO_MASK, TABLES, TOKEN_LABELS, TOKEN_MASK, TOKENS, Channel
from jaxdata.layouts.engine.copies import BoundPart
from jaxdata.layouts.engine.examples import REFERENCE, REFERENCE_TEXT, Slot
from jaxdata.layouts.engine.fit import checked
from jaxdata.layouts.engine.instructions import Instruction, Stored, fill, literal
from jaxdata.layouts.engine.reads import FieldRead, Reads, value_type
from jaxdata.layouts.engine.requirements import NotEmpty, NotNullWhen
from jaxdata.layouts.engine.schema import Vocabulary, need
from jaxdata.layouts.engine.spans import IdRange, Size, Span, Spans, chain
from jaxdata.store.reading.snapshot import Snapshot

if TYPE_CHECKING:
    from jaxdata.layouts.layout import Layout
    from jaxdata.layouts.outputs import Output
    from jaxdata.layouts.parts.base import Part

_NO_SIZE = Size()


class SpanNumbers:
    """Numbers the spans of one sequence in the order in which they are made."""

    def __init__(self) -> None:
        self.next = 0

    def new(self) -> int:
        self.next += 1
        return self.next - 1


@dataclasses.dataclass(frozen=True)
class Binder:
    """What `Part.bind` is given. It looks up fields with `read`, makes spans with `span`, and binds inner parts.

    ```python
    def bind(self, binder):
        image = binder.read(self.patches, ArrayField)
        channel = Channel("patches", np.float32, (image.field.width,))
        return Spans([binder.span({channel: copy(image.stored)}, Size(image.slot), token=self.token)])
    ```

    A binder never changes. It holds what a part takes over from the parts round it and before it, such as `loss` and
    `when`, and `span` applies all that.
    """

    layout: "Layout"
    """The layout of the sequence, which may be a side."""
    all_parts: Sequence["Part"]
    """The parts of all the layout's sequences."""
    reads: Reads
    vocabulary: Vocabulary
    numbers: SpanNumbers = dataclasses.field(default_factory=SpanNumbers)

    # The keys of `Part`, from the part that is being bound and those round it. The conditions are slots by now.
    when: tuple[int, ...] = ()
    unless: tuple[int, ...] = ()
    loss: bool | None = None
    table: int = 0
    into: str = TOKENS.name
    literals: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    part: tuple[str, str] = ("", "")
    """The part's kind and name in views."""
    is_target: bool = False
    """The part is the example's own audio, and is to be learnt."""
    past_target: bool = False
    """The example's own audio has begun."""
    overlay: bool = False
    """The part is written over another."""
    column: int | None = None
    """In a stack, the first code channel that is free."""
    streams: tuple[Slot, ...] = ()
    """In a stack, the audio whose frames its positions are."""
    in_turn: bool = False
    """The part is laid out for earlier turns too."""
    in_own_turn: bool = True
    """The part is laid out for the example itself."""
    interleaved: bool = False
    """Another part's positions come between this one's."""
    choices: int = 0
    """The number of choices round the part."""

    @property
    def snapshot(self) -> Snapshot:
        """The dataset, whose `fields` a part may look at."""
        return self.reads.snapshot

    @property
    def has_loss(self) -> bool:
        """Whether the spans that are made now have labels."""
        return (self.layout.loss == "all" or self.past_target) if self.loss is None else self.loss

    def but(self, **changes: Any) -> "Binder":
        """A copy with some keys changed, as in `binder.but(loss=False)`."""
        return dataclasses.replace(self, **changes)

    def after(self, bound: BoundPart) -> "Binder":
        """The binder for what follows a bound part."""
        return self.but(past_target=True) if bound.holds_target() else self

    def over(self) -> "Binder":
        """The binder for spans that are written over others. Those others have the part's literals."""
        return self.but(overlay=True, literals={})

    def bind(self, parts: Sequence["Part"]) -> BoundPart:
        """Binds these parts, one after another."""
        binder, bound = self, []
        for part in parts:
            is_target = part.is_target and self.loss is not False
            binder = binder.but(past_target=binder.past_target or is_target)
            inner = binder._inside(part)
            bound.append(checked(part, part.bind(inner.but(is_target=is_target))) if inner else Spans([]))
            binder = binder.after(bound[-1])
        return chain(bound)

    def read(self, field: str | Slot, kind: type[Field] | tuple[type[Field], ...], required: bool = False) -> FieldRead:
        """Has a field of this kind read for each example. An example with an empty `required` field is an error.

        The result has the `slot` for a `Size`, the `field` itself, and `stored` for `copy`. A kind of your own stands
        for the built-in kind that it is stored as.
        """
        if isinstance(kind, type) and kind is not Field:
            kind = next((each for each in kind.__mro__ if each in KINDS.values()), ArrayField)
        found = need(self.snapshot, field if isinstance(field, str) else field.field, kind)
        slot = Slot(field, column=found.count_column) if isinstance(field, str) else field
        number = self.number(slot)
        if required:
            self.reads.require(NotEmpty, number)
        if found.optional and found.holds_tokens and self.when and number not in self.when:
            self._allow_nulls_where_absent(slot)
        if self.column is not None and found.holds_frames and slot.role in ("target", "other"):
            self.reads.stream_slots.add(number)
        return FieldRead(number, found, Stored(value_type(found, self.reads.wide), found.width or 1))

    def number(self, slot: Slot) -> int:
        """The number of a slot, which is read from now on."""
        number = self.reads.number(slot)
        if self.in_turn:
            self.reads.turn_slots.add(number)
        return number

    def reference_slot(self, slot: Slot, role: str) -> Slot | None:
        """The slot as the reference has it. None if the config gives no such reference."""
        reference = self.reads.reference
        if isinstance(reference, Mapping):
            return Slot(reference[role], role, slot.column) if role in reference else None
        return Slot(slot.field, role, slot.column, foreign=True) if reference else None

    def span(
        self,
        writes: Mapping[Channel, Sequence[Instruction]],
        size: Size = _NO_SIZE,
        ids: Sequence[IdRange] = (),
        token: int | str | None = None,
        output: "Output | None" = None,
        delays: Sequence[int] = (0,),
    ) -> Span:
        """A stretch of positions of this `size`, which declares the channels that it `writes`.

        `token` is an id or a name that fills the token channel. `ids` tells which other ids it writes, so that they can
        be kept apart from those of other parts. `delays` are those of the columns, if the field's units are delayed.
        """
        if token is not None and self.column is None:
            marker = self.vocabulary.filler(token)
            writes, ids = {**writes, TOKENS: fill(marker.first)}, [*ids, marker]
        elif token:
            self.reads.refuse_unused("token", "the part is in a `stack`, whose `write` can fill the token channel")

        renamed = {} if self.into == TOKENS.name else {TOKENS.name: self.into, TOKEN_LABELS.name: f"{self.into}_labels"}
        named = {renamed.get(channel.name, channel.name): instructions for channel, instructions in writes.items()}
        ids = [each._replace(channel=renamed.get(each.channel, each.channel)) for each in ids]
        for name, values in self.literals.items():
            named[name], literal_ids = self._literal(name, values, size)
            ids = [each for each in ids if each.channel != name] + literal_ids
        if TOKENS.name in named:
            named.setdefault(TABLES.name, fill(self.table))
            if AUDIO_MASK.name not in named:
                named.setdefault(TOKEN_MASK.name, fill(True))

        channels = tuple(channel for channel in writes if channel.name not in renamed)
        inherited = (self.has_loss, self.overlay, self.when, self.unless)
        span = Span(self.numbers.new(), named, channels, size, *inherited, tuple(ids), self.table, self.part)
        output = output if self.has_loss and self.in_own_turn else None
        return dataclasses.replace(
            span, is_target=self.is_target, output=output, beside=along_spans(self, size, delays)
        )

    def _allow_nulls_where_absent(self, slot: Slot) -> None:
        """A null text does no harm in an example that fails the part's `when`, unless that asks for a reference."""
        asks_for_reference = slot.is_reference or any(self.reads.slots[each].is_reference for each in self.when)
        if self.reads.rules.has("nulls_need_a_condition") and not asks_for_reference:
            present = self.number(Slot(slot.field, slot.role, "present"))
            self.reads.nullable_slots.add(present)
            self.reads.require(NotNullWhen, present, *self.when)

    def _literal(self, channel: str, values: Any, size: Size) -> tuple[list[Instruction], list[IdRange]]:
        """The instructions for one entry of a part's `write`, and the ids that they write."""
        if isinstance(values, tuple) and size != Size(extra=len(values)):
            raise ConfigError(
                f"The part {self.part[1]!r} writes a list of {len(values)} into {channel!r}. A list needs a part with "
                "as many literal tokens. Give any other part one value."
            )
        numbers, ids = [], []
        for value in values if isinstance(values, tuple) else (values,):
            if not isinstance(value, bool | float):
                ids.append(self.vocabulary.filler(value)._replace(channel=channel))
                value = ids[-1].first
            numbers.append(value)
        return literal(numbers), ids

    def _inside(self, part: "Part") -> "Binder | None":
        """The binder with a part's own keys. None if the part needs a reference, and the config gives none."""
        conditions = [self._condition(name) for name in part.when]
        if part.is_reference:
            conditions += [part.slot(self), self._condition(REFERENCE)]
        if None in conditions:
            return None
        excluded = self._condition(part.unless) if part.unless else None
        kind, name = part.shown_as()
        return self.but(
            when=(*self.when, *(self.number(slot) for slot in conditions if slot)),
            unless=(*self.unless, self.number(excluded)) if excluded else self.unless,
            loss=self.loss if part.loss is None else part.loss,
            table=self.table if part.table is None else part.table,
            into=part.into or self.into,
            literals={**self.literals, **part.write},
            part=(f"reference_{kind}" if part.is_reference else kind, name),
        )

    def _condition(self, name: str) -> Slot | None:
        """The slot that tells whether an example has this. None for a reference that the config does not give."""
        slots = [slot for part in self.all_parts if (slot := part.slot(self))]
        if name in (REFERENCE, REFERENCE_TEXT):
            return next((slot for slot in slots if slot.role == name), None)
        field = need(self.snapshot, name, Field)
        if field.is_single_value or field.key_column:
            raise ConfigError(
                f"`when` and `unless` ask whether a sequence is empty, and {name!r} of {self.snapshot} is a "
                f"{field.kind}. Give each case a source of its own, with a `filter` and a layout."
            )
        own = (slot for slot in slots if slot.field == name and not slot.is_reference)
        return next(own, Slot(name, column=field.count_column))
