"""Per-example values: numbers, categories and vectors, and the masks that say where they are null."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.fields import NumberField
from jaxdata.layouts.engine.bound import BoundLayout


class ValueSpec(NamedTuple):
    """The array of one value."""

    kind: str
    shape: tuple[int, ...]
    dtype: np.dtype
    classes: tuple[str, ...] | None
    masked: bool
    """It comes with `<name>_present`."""

    @property
    def null(self) -> int:
        return len(self.classes or ())


def value_specs(
    layouts: Sequence[BoundLayout], dropped: Collection[str] = (), integers: Any = np.int32
) -> dict[str, ValueSpec]:
    """The values that all these layouts give. `dropped` names the arrays that dropout may make null."""
    specs = _specs(layouts[0], integers)
    for layout in layouts[1:]:
        theirs = _specs(layout, integers)
        for name in sorted(specs.keys() | theirs.keys()):
            if name not in specs or name not in theirs or specs[name][:-1] != theirs[name][:-1]:
                raise ConfigError(
                    f"The value {name!r} is {_summary(specs.get(name))} in {layouts[0].snapshot}, and "
                    f"{_summary(theirs.get(name))} in {layout.snapshot}. List the shared ones as the layout's "
                    "`values`, or convert both alike, with the same `classes`."
                )
            specs[name] = specs[name]._replace(masked=specs[name].masked or theirs[name].masked)
    return {
        name: spec._replace(masked=spec.classes is None and (spec.masked or name in dropped))
        for name, spec in specs.items()
    }


def _specs(layout: BoundLayout, integers: Any) -> dict[str, ValueSpec]:
    specs = {}
    for array, name in layout.value_arrays.items():
        field = layout.values[name]
        whole = field.classes is not None or field.dtype == "int64"
        if isinstance(field, NumberField):
            low, high = layout.snapshot.bounds(name, "value")
            limits = np.iinfo(np.int32) if whole else np.finfo(np.float32)
            if low < float(limits.min) or high > float(limits.max):
                raise ConfigError(
                    f"Field {name!r} of {layout.snapshot} runs from {low} to {high}, which {limits.dtype} cannot "
                    "hold. Leave it out of the layout's `values`."
                )
        masked = field.optional or (isinstance(field, NumberField) and layout.layout.presence)
        shape = (field.width,) if field.width else ()
        specs[array] = ValueSpec(field.kind, shape, np.dtype(integers if whole else np.float32), field.classes, masked)
    return specs


def _summary(spec: ValueSpec | None) -> str:
    if spec is None:
        return "absent"
    return (
        f"a {spec.kind} of {list(spec.classes)}" if spec.classes else f"a {spec.kind} ({spec.dtype}{list(spec.shape)})"
    )
