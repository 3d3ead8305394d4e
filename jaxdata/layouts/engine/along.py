"""Fields that run along another, such as a weight for each token: the layout's key `along`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxdata.errors import ConfigError
from jaxdata.fields import ArrayField
from jaxdata.layouts.engine.channels import Channel
from jaxdata.layouts.engine.examples import Slot
from jaxdata.layouts.engine.instructions import CopyRepeated, Instruction, framed
from jaxdata.layouts.engine.requirements import OneForEachUnit
from jaxdata.layouts.engine.schema import need
from jaxdata.layouts.engine.spans import Size, Span

if TYPE_CHECKING:
    from jaxdata.layouts.engine.binder import Binder


def along_spans(binder: "Binder", size: Size, delays: Sequence[int]) -> tuple[Span, ...]:
    """The overlays for a span of this size, one for each field that runs along the span's field and has its loss."""
    if size.slot is None or not binder.has_loss:
        return ()
    followed = binder.reads.slots[size.slot]
    if followed.is_reference:
        return ()
    names = [name for name in binder.layout.along if need(binder.snapshot, name, ArrayField).per == followed.field]
    return tuple(_along_span(binder, name, size.slot, size, delays) for name in names)


def _along_span(binder: "Binder", name: str, followed: int, size: Size, delays: Sequence[int]) -> Span:
    slot = binder.reads.slots[followed]
    if size.units_per_position > 1 or slot.column != binder.snapshot.fields[slot.field].count_column:
        raise ConfigError(
            f"along: {name!r} has a value for each frame of {slot.field!r}, and the layout drops or joins frames. "
            "Remove `drop_repeats` or `patch`, or `along`."
        )
    number, field, stored = binder.read(Slot(name, "along", follows=followed), ArrayField)
    binder.reads.require(OneForEachUnit, number, followed)
    other, width = binder.layout.along[name], stored.gap
    shape: tuple[int, ...] = (field.width,) if field.width else ()
    instructions: list[Instruction]
    if size.per_unit > 1:
        instructions = [CopyRepeated(stored, size.per_unit, width=width)]
    else:
        # Where codebooks have different delays, a position's labels are of different frames, and each gets its value.
        delays = delays if len(set(delays)) > 1 else delays[:1]
        shape = (len(delays), *shape) if len(delays) > 1 else shape
        instructions = [
            each for k, delay in enumerate(delays) for each in framed(stored, k * width, width, delay, 0, other or 0, 0)
        ]
    channel = Channel(name, stored.dtype if stored.dtype.kind == "f" else int, shape, label=True, other_labels=other)
    return binder.over().but(is_target=False).span({channel: instructions}, size._replace(slot=number))
