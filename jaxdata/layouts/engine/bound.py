"""A layout bound to a dataset. This is all that the plan and the pipeline know of layouts."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.fields import CategoryField, Field, NumberField, VectorField
from jaxdata.layouts.engine.channels import TOKENS
from jaxdata.layouts.engine.checks import check_codec, check_keys
from jaxdata.layouts.engine.examples import REFERENCE, ExampleSizes, Slot
from jaxdata.layouts.engine.pair import REJECTED, RejectedSequence, rejected_slots
from jaxdata.layouts.engine.reads import Reads
from jaxdata.layouts.engine.schema import need
from jaxdata.layouts.engine.sequence import BoundSequence
from jaxdata.layouts.layout import Layout
from jaxdata.rules import NEWEST, Rules
from jaxdata.store.reading.snapshot import Snapshot


class BoundLayout:
    """Tells which fields are read, and how long an example is with given sizes of them.

    `reference` is False for none, True for another record, or maps the roles `reference` and `reference_text` to
    fields of the example itself. `stream` is for a mode that runs examples on across rows. `wide` binds for int32
    ids, as `dataset[i]` gives them.
    """

    def __init__(
        self,
        layout: Layout,
        snapshot: Snapshot,
        reference: bool | Mapping[str, str] = False,
        stream: bool = False,
        wide: bool = False,
        rules: Rules = NEWEST,
    ) -> None:
        self.layout, self.snapshot, self.rules = layout, snapshot, rules
        self._reference, self._stream = reference, stream
        reads, layouts = Reads(snapshot, reference, wide, rules), {"": layout, **layout.sides}
        all_parts = [part for each in layouts.values() for part in each.all_parts()]
        self.sequences = {side: BoundSequence(each, all_parts, reads, stream) for side, each in layouts.items()}
        """The main sequence under the name "", and then each side."""
        self.main = self.sequences[""]
        for side, sequence in self.sequences.items():
            check_keys(sequence, reads, is_side=bool(side))
            check_codec(sequence, reads)
        spans = [span for sequence in self.sequences.values() for span in sequence.spans]
        self.conditions = {slot for span in spans for slot in (*span.when, *span.unless)} | reads.nullable_slots
        """The slots that some part tests, as with `when` or `unless`. Only these may be null."""
        self.values = {name: need(snapshot, name, (NumberField, CategoryField, VectorField)) for name in layout.values}
        """The fields that come with each example beside its sequences."""
        self.value_arrays = {name: name for name in layout.values}
        """The field of each array that holds such values, by the array's name."""
        first_half = len(reads.slots)
        if layout.pair:
            self._add_rejected(reads)
        self.rejected_slots = range(first_half, len(reads.slots))
        """The slots that only the second half of a pair reads."""
        for name, field in self.values.items():
            if field.in_record:
                reads.number(Slot(name, "value"))

        self.slots = reads.slots
        """The fields that it reads. They are the columns of every table of sizes."""
        self.requirements = reads.requirements
        """What the sizes of each example must meet."""
        self.turn_slots = sorted(reads.turn_slots)
        """The slots that are read for earlier turns too."""
        self.stream_slots = sorted(reads.stream_slots)
        """The slots of audio that is stacked, and so must be cropped together."""
        bound_parts = [part for sequence in self.sequences.values() for part in sequence.root.walk()]
        self.is_random = any(part.is_random for part in bound_parts)
        """Some part draws on each example's noise."""
        self.has_turns = any(part.has_turns for part in bound_parts)
        self.is_text = not self.sides and all(part.is_text for part in layout.parts)
        """The layout is text and literals alone, so an example may be cut at any position."""
        audio = [*self.with_role("target"), *self.stream_slots]
        self.can_crop = bool(audio) and not (self.with_role("transcript") or reads.whole_slots or layout.pair)
        """A stretch of the audio is as good an example as the whole, and the index tells the stretch's length."""
        self.can_crop &= all(self.slots[slot].column == self.field(slot).count_column for slot in audio)

        if reference and not self.with_role(REFERENCE):
            raise ConfigError("The config has a `reference`, but the layout has no part for one. Remove the key.")
        if not self.slots:
            raise ConfigError("A layout reads at least one field, and this one has only literals.")
        if stream and (len(self.slots) - len(self.with_role("along")) > 1 or layout.values or not self.is_text):
            raise ConfigError("`mode: stream` needs a layout of one text field and literals. Use `mode: pack`.")

    def widened(self) -> "BoundLayout":
        """The same layout, with the same slots, for int32 ids."""
        return BoundLayout(self.layout, self.snapshot, self._reference, self._stream, True, self.rules)

    def check_trainable(self) -> None:
        """Refuses chats without replies, which give prompts and no labels at all."""
        learnt = [
            ids.name for span in self.main.spans if span.output for ids in span.ids if ids.meaning in ("text", "codes")
        ]
        if not learnt or not all(self.snapshot.fields[name].has_loss for name in learnt):
            return
        from jaxdata.text import holds_only_prompts  # it loads the tokenizers library

        if all(holds_only_prompts(self.snapshot, name) for name in learnt):
            raise ConfigError(
                f"The field {learnt[0]!r} of {self.snapshot} holds prompts without replies, so a batch would have no "
                "labels. Use `pipeline.prompts()`, or convert it with its replies, as in "
                f"'fields.{learnt[0]}={{from: [prompt, COLUMN], prompt_only: false}}'."
            )

    def with_role(self, *roles: str) -> list[int]:
        """The numbers of the slots that have one of these roles."""
        return [number for number, slot in enumerate(self.slots) if slot.role in roles]

    def field(self, slot: int) -> Field:
        return self.snapshot.fields[self.slots[slot].field]

    def slot_of_value(self, name: str) -> int:
        return self.slots.index(Slot(name, "value"))

    @property
    def fields(self) -> dict[str, Field]:
        """The fields that the slots read."""
        return {slot.field: self.snapshot.fields[slot.field] for slot in self.slots}

    @property
    def audio_field(self) -> str | None:
        """The example's own audio: the first that is learnt, or else the first that is read and is no reference."""
        slots = self.with_role("target") + self.with_role("other")
        return next((self.slots[slot].field for slot in slots if self.field(slot).runs_in_time), None)

    @property
    def sides(self) -> tuple[str, ...]:
        return tuple(self.sequences)[1:]

    @property
    def side_lengths(self) -> dict[str, int | None]:
        """The positions that each side asks for in a row. None stands for the length of the main sequence."""
        return {side: self.sequences[side].layout.length for side in self.sides}

    def length(self, sizes: np.ndarray) -> np.ndarray:
        """The positions that examples take in the main sequence, from their `[examples, slots]` sizes."""
        return self.main.lengths(ExampleSizes.unread(sizes))

    def lengths(self, sizes: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """`[examples, 1 + sides]`: the positions in the main sequence, and then in each side.

        Without each example's `noise`, a choice counts as its longest option. Earlier turns are not counted.
        """
        examples = ExampleSizes.unread(sizes, noise)
        lengths = [sequence.lengths(examples) for sequence in self.sequences.values()]
        return np.stack(lengths, axis=1) if len(lengths) > 1 else lengths[0][:, None]

    def all_turn_lengths(self, sizes: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """`[examples, 1 + sides]`: the positions that examples add to another, as its earlier turns."""
        turns = ExampleSizes.unread(sizes, noise)
        return np.stack([sequence.root.turn_lengths(turns) for sequence in self.sequences.values()], axis=1)

    @functools.cached_property
    def literal_positions(self) -> int | None:
        """The most positions round the text, in a layout that is one text and literals in order. Otherwise None."""
        if not self.is_text or self.is_random or sum(span.size.slot is not None for span in self.main.spans) != 1:
            return None
        return sum(span.size.extra for span in self.main.spans)

    @property
    def vocab_size(self) -> int | None:
        """One more than the largest token, or without tokens, code. None if a field does not know its vocabulary."""
        sizes = [each.vocab_size(TOKENS.name) for each in self.sequences.values() if TOKENS.name in each.in_arrays]
        return None if None in sizes else max(filter(None, sizes), default=self.code_vocab_size)

    @property
    def code_vocab_size(self) -> int:
        """One more than the largest value in a code channel, or 0 if there is none."""
        return max(
            (each.vocab_size("codes") or 0 for each in self.sequences.values() if "codes" in each.channels), default=0
        )

    def _add_rejected(self, reads: Reads) -> None:
        """Adds the second half of a pair: a side for each sequence, and an array for each value."""
        pair = self.layout.pair
        slots = rejected_slots(pair, reads, self.values)
        for side, sequence in list(self.sequences.items()):
            self.sequences[f"{REJECTED}_{side}" if side else REJECTED] = RejectedSequence(sequence, slots)
        self.conditions |= {int(slots[slot]) for slot in self.conditions}
        self.value_arrays |= {f"{REJECTED}_{name}": pair.get(name, name) for name in self.layout.values}
        self.values = {name: self.snapshot.fields[name] for name in self.value_arrays.values()}


def shared_vocab_size(layouts: Sequence[BoundLayout]) -> int | None:
    """The `vocab_size` of a batch that holds examples of all these layouts."""
    sizes = [layout.vocab_size for layout in layouts]
    return None if None in sizes else max(filter(None, sizes), default=0)
