"""Filters on index columns."""

from collections.abc import Callable

import numpy as np

from jaxdata.errors import ConfigError, suggest
from jaxdata.plan.config import Condition
from jaxdata.store.fields import FRAME_KINDS
from jaxdata.store.index import hash_text
from jaxdata.store.snapshot import Snapshot

Test = Callable[[np.ndarray], np.ndarray]


def compile_filter(snapshot: Snapshot, name: str, condition: Condition) -> Test:
    """Which of some records pass. A field with a length is tested by it; `duration` is in seconds."""
    scale = None
    if name == "duration" and name not in snapshot.fields:
        timed = [key for key, field in snapshot.fields.items() if field.kind in FRAME_KINDS and field.frame_rate]
        if not timed:
            raise ConfigError(
                f"filter: {snapshot} has no field 'duration', and no frame rate to derive it from. Convert with "
                "`frame_rate` on the audio field, or filter on that field's length in frames."
            )
        name, scale = timed[0], snapshot.fields[timed[0]].frame_rate
    field = snapshot.field(name)
    aspect = {"string": "hash", "number": "value", "category": "value"}.get(field.kind, "length")
    textual = field.kind in ("string", "category")
    if textual and (condition.min is not None or condition.max is not None):
        raise ConfigError(f"filter: {name!r} is a {field.kind}, so it takes `in` and `not`, not `min` or `max`.")

    def stored(value: int | float | str) -> int | float:
        if field.kind == "string":
            return hash_text(str(value))
        if field.classes is not None:
            if str(value) not in field.classes:
                raise ConfigError(
                    f"filter: {name!r} of {snapshot} has no class {value!r}. {suggest(value, field.classes)}"
                )
            return field.classes.index(str(value))
        if isinstance(value, str):
            raise ConfigError(f"filter: {name!r} is tested as a number, found {value!r}.")
        return value

    lists = [
        (np.array([stored(value) for value in values], np.uint64 if textual else None), wanted)
        for values, wanted in ((condition.among, True), (condition.excluded, False))
        if values is not None
    ]

    def test(records: np.ndarray) -> np.ndarray:
        values = snapshot.column(name, aspect)[records]
        if field.kind == "category":
            passed = values != len(field.classes or ())
        else:
            passed = snapshot.column(name, "present")[records] != 0 if field.optional else np.ones(len(records), bool)
        if scale:
            values = values / scale
        if condition.min is not None:
            passed &= values >= condition.min
        if condition.max is not None:
            passed &= values <= condition.max
        for listed, wanted in lists:
            passed &= np.isin(values, listed) == wanted
        return passed

    return test
