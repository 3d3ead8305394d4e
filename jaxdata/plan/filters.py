"""Tests records against a filter, on the index alone."""

import functools
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import CategoryField, Field, NumberField, audio_field
from jaxdata.plan.conditions import Condition, Conditions, Value, hash_values, values_of
from jaxdata.rules import NEWEST, Rules
from jaxdata.store.reading.snapshot import Snapshot

Test = Callable[[np.ndarray], np.ndarray]
"""Takes some records, and says whether each passes."""

GROUP = ""
"""The example's group, even in a dataset that has a field named `group`."""


class Filter:
    """`Filter(snapshot, {"score": Condition(min=3)}).passes(records)` is true for the records to keep.

    `audio` names the fields whose seconds add up to `duration`. By default that is the dataset's own audio field.
    """

    def __init__(
        self, snapshot: Snapshot, conditions: Conditions, audio: Sequence[str] = (), rules: Rules = NEWEST
    ) -> None:
        self._snapshot, self._audio, self._rules = snapshot, audio, rules
        self._name_tests: list[Test] = []
        self._number_tests: list[Test] = []
        for name, condition in conditions.items():
            field = tested_field(snapshot, name)
            if field.key_column if field else name != "duration":
                self._name_tests.append(self._name_test(name, field, condition))
            else:
                self._number_tests.append(self._number_test(name, field, condition))

    @property
    def tests_names(self) -> bool:
        return bool(self._name_tests)

    def passes(self, records: np.ndarray) -> np.ndarray:
        return _all_pass([*self._name_tests, *self._number_tests], records)

    def passes_by_name(self, records: np.ndarray) -> np.ndarray:
        """Whether each record passes the tests of ids, groups, strings and categories."""
        return _all_pass(self._name_tests, records)

    def _name_test(self, name: str, field: Field | None, condition: Condition) -> Test:
        if condition.min is not None or condition.max is not None:
            raise ConfigError(f"filter: {name!r} holds names, so it takes `in` and `not`, not `min` or `max`.")
        encode = functools.partial(self._class_numbers, name) if isinstance(field, CategoryField) else self._hashes
        lists = {key: np.sort(encode(values_of(listed))) for key, listed in condition.lists.items()}

        def test(records: np.ndarray) -> np.ndarray:
            passed = _passes_lists(name_keys(self._snapshot, name, records), lists)
            return passed if field is None else self._with_nulls(passed, name, condition, records)

        return test

    def _with_nulls(self, passed: np.ndarray, name: str, condition: Condition, records: np.ndarray) -> np.ndarray:
        """A null is none of the values that `not` lists, and it passes no other test."""
        is_present = present(self._snapshot, name, records)
        only_excludes = list(condition.lists) == ["excluded"] and condition.min is None and condition.max is None
        return passed | ~is_present if only_excludes and self._rules.has("not_keeps_nulls") else passed & is_present

    def _spellings(self, value: Value) -> tuple[str, ...]:
        return spellings(value) if self._rules.has("names_normalized") else (str(value),)

    def _hashes(self, values: Iterable[Value]) -> np.ndarray:
        return hash_values(spelling for value in values for spelling in self._spellings(value))

    def _class_numbers(self, name: str, values: Iterable[Value]) -> np.ndarray:
        numbers = {label: number for number, label in enumerate(self._snapshot.fields[name].classes or ())}
        found = []
        for value in values:
            if not (own := [numbers[label] for label in self._spellings(value) if label in numbers]):
                raise ConfigError(
                    f"filter: {name!r} of {self._snapshot} has no class {str(value)!r}. {suggest(str(value), numbers)}"
                )
            found += own
        return np.array(found, np.uint64)

    def _number_test(self, name: str, field: Field | None, condition: Condition) -> Test:
        snapshot = self._snapshot
        fields = [name] if field else self._duration_fields()
        column = "value" if isinstance(field, NumberField) else snapshot.fields[fields[0]].count_column
        if field and field.is_waveform and not self._rules.has("waveforms_filter_by_samples"):
            column = "length"
        rate = None if field else snapshot.fields[fields[0]].rate
        is_float = isinstance(field, NumberField) and field.dtype != "int64" and self._rules.has("narrow_floats_match")

        def stored(value: Value) -> int | float:
            number = _as_number(name, value)
            return _as_stored(number, snapshot.float_type(name)) if is_float else number

        low = None if condition.min is None else stored(condition.min)
        high = None if condition.max is None else stored(condition.max)
        lists = {key: np.sort([stored(each) for each in values_of(listed)]) for key, listed in condition.lists.items()}

        def test(records: np.ndarray) -> np.ndarray:
            values = snapshot.column(fields[0], column)[records]
            if rate:
                later_turns = (snapshot.column(turn, column)[records] for turn in fields[1:])
                values = sum(later_turns, values.astype(np.int64)) / rate
            passed = _passes_lists(values, lists)
            if low is not None:
                passed &= values >= low
            if high is not None:
                passed &= values <= high
            return self._with_nulls(passed, fields[0], condition, records)

        return test

    def _duration_fields(self) -> list[str]:
        with_waveforms = self._rules.has("waveforms_filter_by_samples")
        fields = {name: each for name, each in self._snapshot.fields.items() if with_waveforms or each.holds_frames}
        timed = {name: field for name, field in fields.items() if field.runs_in_time and field.rate}
        if not timed:
            raise ConfigError(
                f"filter: {self._snapshot} has no field 'duration', and no frame rate to derive it from. Convert with "
                "`frame_rate` on the audio field, or filter on that field's length in frames."
            )
        if not self._rules.has("duration_of_layout"):
            return list(timed)[:1]
        if self._audio and self._audio[0] in timed:
            return list(self._audio)
        return [audio_field(timed) or ""]


def tested_field(snapshot: Snapshot, name: str) -> Field | None:
    """The field that a filter means by a name. None for `id`, `group` or `duration`, where no field has that name."""
    if name not in snapshot.fields and name not in ("id", "group", "duration", GROUP):
        raise ConfigError(
            f"{snapshot} has no field {name!r}. {suggest(name, [*snapshot.fields, 'id', 'group'])} If only some "
            "sources have that field, put the key that names it into those sources."
        )
    return snapshot.fields.get(name)


def is_group(snapshot: Snapshot, name: str) -> bool:
    """Whether a name means the example's group."""
    return name in ("group", GROUP) and name not in snapshot.fields


def names_records(field: Field) -> bool:
    """Whether a field can say which records belong together."""
    return bool(field.key_column) or isinstance(field, NumberField)


def check_names_records(snapshot: Snapshot, name: str, key: str) -> None:
    """Refuses the value of a config's key unless it is `group`, or a field that `names_records`."""
    field = tested_field(snapshot, name)
    if is_group(snapshot, name):
        if not snapshot.has_groups:
            raise ConfigError(f"`{key}: group` needs groups. Convert {snapshot} with `group: COLUMN`.")
    elif field is None or not names_records(field):
        raise ConfigError(
            f"{key}: expected `group`, or a string, category or number field, and {name!r} of {snapshot} is "
            f"{field.kind if field else 'none of them'}."
        )


def spellings(value: Value) -> tuple[str, ...]:
    """A name as it was typed, and with each accent as one character or, as macOS writes it, as two."""
    text = str(value)
    return (text,) if text.isascii() else (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))


def name_keys(snapshot: Snapshot, name: str, records: np.ndarray) -> np.ndarray:
    """The uint64 that stand for the records' ids, groups, strings, classes or numbers."""
    field = tested_field(snapshot, name)
    if field is None:
        return snapshot.id_hashes(records) if name == "id" else snapshot.group_hashes(records)
    values = snapshot.column(name, field.key_column or "value")[records]
    return values.astype(np.float64).view(np.uint64) if values.dtype.kind == "f" else values.astype(np.uint64)


def present(snapshot: Snapshot, name: str, records: np.ndarray) -> np.ndarray:
    """Whether each record has a value in a field, and not a null."""
    field = snapshot.fields[name]
    if isinstance(field, CategoryField):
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


def _as_stored(number: int | float, float_type: np.typing.DTypeLike) -> int | float:
    """A source's float32 0.7 is stored as 0.699999988, which is then what 0.7 in a filter means.

    `float_type` is the narrowest type that holds all values of the field.
    """
    for narrow in (np.float16, np.float32):
        with np.errstate(over="ignore"):
            rounded = narrow(number)
        if np.can_cast(float_type, narrow) and float(rounded) != number and float(str(rounded)) == number:
            return float(rounded)
    return number
