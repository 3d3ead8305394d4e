"""Tests records against a filter, on the index alone."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import FRAME_KINDS, audio_field
from jaxdata.plan import PLAN_VERSION
from jaxdata.plan.conditions import Condition, Conditions, Value, hash_values, values_of
from jaxdata.store.reading.snapshot import Snapshot

Test = Callable[[np.ndarray], np.ndarray]
"""From records to whether each passes."""

_AT_ONCE = 1 << 20


class Filter:
    """`Filter(snapshot, {"score": Condition(min=3)}).passes(records)` is true for the records to keep.

    `audio` names the fields whose seconds add up to `duration`. By default that is the dataset's own audio field.
    """

    def __init__(
        self, snapshot: Snapshot, conditions: Conditions, audio: Sequence[str] = (), plan_version: int = PLAN_VERSION
    ) -> None:
        self._snapshot, self._audio, self._plan_version = snapshot, audio, plan_version
        self._name_tests: list[Test] = []
        self._number_tests: list[Test] = []
        for name, condition in conditions.items():
            kind = column_kind(snapshot, name)
            if kind in ("id", "group", "string", "category"):
                self._name_tests.append(self._name_test(name, kind, condition))
            else:
                self._number_tests.append(self._number_test(name, kind, condition))

    @property
    def tests_names(self) -> bool:
        return bool(self._name_tests)

    def passes(self, records: np.ndarray) -> np.ndarray:
        return _all_pass([*self._name_tests, *self._number_tests], records)

    def passes_by_name(self, records: np.ndarray) -> np.ndarray:
        """Only the tests of ids, groups, strings and categories."""
        return _all_pass(self._name_tests, records)

    def _name_test(self, name: str, kind: str, condition: Condition) -> Test:
        if condition.min is not None or condition.max is not None:
            raise ConfigError(f"filter: {name!r} holds names, so it takes `in` and `not`, not `min` or `max`.")
        encode = functools.partial(self._class_numbers, name) if kind == "category" else hash_values
        lists = {key: np.sort(encode(values_of(listed))) for key, listed in condition.lists.items()}

        def test(records: np.ndarray) -> np.ndarray:
            # An example without a group is nobody's, so leaving some groups out does not touch it.
            passed = np.ones(len(records), bool) if kind in ("id", "group") else present(self._snapshot, name, records)
            return passed & _passes_lists(name_keys(self._snapshot, name, records), lists)

        return test

    def _class_numbers(self, name: str, values: Iterable[Value]) -> np.ndarray:
        numbers = {label: number for number, label in enumerate(self._snapshot.fields[name].classes or ())}
        labels = [str(value) for value in values]
        for label in labels:
            if label not in numbers:
                raise ConfigError(
                    f"filter: {name!r} of {self._snapshot} has no class {label!r}. {suggest(label, numbers)}"
                )
        return np.array([numbers[label] for label in labels], np.uint64)

    def _number_test(self, name: str, kind: str, condition: Condition) -> Test:
        snapshot = self._snapshot
        fields = self._duration_fields() if kind == "duration" else [name]
        aspect = "value" if kind == "number" else "length"
        rate = snapshot.fields[fields[0]].frame_rate if kind == "duration" else None

        def stored(value: Value) -> int | float:
            number = _as_number(name, value)
            is_float = kind == "number" and snapshot.fields[name].dtype != "int64"
            return _as_stored(number, snapshot.column(name, "value")) if is_float and self._plan_version > 1 else number

        low = None if condition.min is None else stored(condition.min)
        high = None if condition.max is None else stored(condition.max)
        lists = {key: np.sort([stored(each) for each in values_of(listed)]) for key, listed in condition.lists.items()}

        def test(records: np.ndarray) -> np.ndarray:
            values = snapshot.column(fields[0], aspect)[records]
            if rate:
                values = sum((snapshot.column(turn)[records] for turn in fields[1:]), values.astype(np.int64)) / rate
            passed = present(snapshot, fields[0], records) & _passes_lists(values, lists)
            if low is not None:
                passed &= values >= low
            if high is not None:
                passed &= values <= high
            return passed

        return test

    def _duration_fields(self) -> list[str]:
        fields = self._snapshot.fields
        timed = [name for name, field in fields.items() if field.kind in FRAME_KINDS and field.frame_rate]
        if not timed:
            raise ConfigError(
                f"filter: {self._snapshot} has no field 'duration', and no frame rate to derive it from. Convert with "
                "`frame_rate` on the audio field, or filter on that field's length in frames."
            )
        if self._plan_version == 1:
            return timed[:1]
        if self._audio and self._audio[0] in timed:
            return list(self._audio)
        return [audio_field({name: fields[name] for name in timed}) or timed[0]]


def column_kind(snapshot: Snapshot, name: str) -> str:
    """The kind of a field, or `id`, `group` or `duration` where the dataset has no field of that name."""
    if name in snapshot.fields:
        return snapshot.fields[name].kind
    if name not in ("id", "group", "duration"):
        raise ConfigError(
            f"{snapshot} has no field {name!r}. {suggest(name, [*snapshot.fields, 'id', 'group'])} If only some "
            "sources have that field, put the key that names it into those sources."
        )
    return name


def name_keys(snapshot: Snapshot, name: str, records: np.ndarray) -> np.ndarray:
    """The uint64 that stand for the records' ids, groups, strings or classes."""
    kind = column_kind(snapshot, name)
    if kind == "id":
        return snapshot.id_hashes(records)
    if kind == "group":
        return snapshot.group_hashes(records)
    return snapshot.column(name, "hash" if kind == "string" else "value")[records].astype(np.uint64)


def present(snapshot: Snapshot, name: str, records: np.ndarray) -> np.ndarray:
    """False where a field is null."""
    field = snapshot.fields[name]
    if field.kind == "category":
        return snapshot.column(name, "value")[records] != len(field.classes or ())
    return snapshot.column(name, "present")[records] != 0 if field.optional else np.ones(len(records), bool)


def is_among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    if not len(ascending):
        return np.zeros(len(values), bool)
    return ascending[np.minimum(np.searchsorted(ascending, values), len(ascending) - 1)] == values


def _all_pass(tests: Sequence[Test], records: np.ndarray) -> np.ndarray:
    passed = np.ones(len(records), bool)
    for test in tests:
        passed &= test(records)
    return passed


def _passes_lists(values: np.ndarray, lists: dict[str, np.ndarray]) -> np.ndarray:
    passed = np.ones(len(values), bool)
    for key, listed in lists.items():
        passed &= is_among(values, listed) == (key == "among")
    return passed


def _as_number(name: str, value: Value) -> int | float:
    if not isinstance(value, str):
        return value
    try:
        return int(value) if value.lstrip("-").isdecimal() else float(value)
    except ValueError:
        raise ConfigError(f"filter: {name!r} is tested as a number, found {value!r}.") from None


def _as_stored(number: int | float, column: np.ndarray) -> int | float:
    """A source's float32 0.7 is stored as 0.699999988, which is then what 0.7 in a filter means."""
    for narrow in (np.float16, np.float32):
        with np.errstate(over="ignore"):
            rounded = narrow(number)
            spells_it = float(rounded) != number and float(str(rounded)) == number
            chunks = (column[first : first + _AT_ONCE] for first in range(0, len(column), _AT_ONCE))
            if spells_it and all((chunk.astype(narrow) == chunk).all() for chunk in chunks):
                return float(rounded)
    return number
