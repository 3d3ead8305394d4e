"""Checks what a part's `bind` gives. The kernels trust their instructions, and a user's own part may have erred."""

import math
from typing import TYPE_CHECKING, Any

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.channels import Channel
from jaxdata.layouts.engine.copies import BoundPart
from jaxdata.layouts.engine.instructions import CopyFloats, CopyUnits, Instruction, Spell
from jaxdata.layouts.engine.spans import Size, Spans

if TYPE_CHECKING:
    from jaxdata.layouts.parts.base import Part


def checked(part: "Part", bound: Any) -> BoundPart:
    """The bound part, once each `copy` and `literal` in it is known to fill its span and its channel exactly."""
    name = type(part).__name__
    if not isinstance(bound, BoundPart):
        raise ConfigError(f"Expected `{name}.bind` to return `Spans([...])`, found {type(bound).__name__}.")
    for span in bound.own_spans if isinstance(bound, Spans) else ():
        for channel in span.channels:
            instructions = span.writes[channel.name]
            if len(instructions) == 1 and (fault := _fault(instructions[0], channel, span.size)):
                raise ConfigError(f"In the channel {channel.name!r}, the part {name} {fault}.")
    return bound


def _fault(instruction: Instruction, channel: Channel, size: Size) -> str | None:
    if isinstance(instruction, Spell) and size != Size(extra=len(instruction.values)):
        return f"writes {len(instruction.values)} literals, so expected `Size(extra={len(instruction.values)})`"
    if not isinstance(instruction, CopyUnits | CopyFloats):
        return None
    # Floats are written end to end and then zeros, so a position may hold several units.
    fitting = Size(size.slot) if isinstance(instruction, CopyUnits) else size._replace(per_unit=1)
    if size.slot is None or size != fitting:
        return f"copies a field, so expected the `Size(slot)` of that field, found {size}"
    values = instruction.stored.gap * size.units_per_position
    if math.prod(channel.shape) != values:
        return f"copies {values} values to each position, and the channel has the shape {channel.shape}"
    return None
