"""Doing one task: its rows become shards, and a record of them is written last."""

import contextlib
import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Protocol

import pyarrow as pa

from converters.audio.levels import Levels
from converters.auditing.levels import with_levels
from converters.fields.scalars import labels
from converters.jobs import audio_files, sources
from converters.jobs.stretches import UnitCursor
from converters.jobs.tasks import Task
from converters.reading.reader import Reader, Unit
from converters.reading.rows import Rows
from converters.recipes.recipe import Recipe, valid_utf8
from jaxdata.configuration import Strict
from jaxdata.errors import Error
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.examples import ExampleColumns
from jaxdata.store.format.manifest import Manifest, ShardInfo, StoreName, checksum
from jaxdata.store.format.notes import ConversionNotes
from jaxdata.store.io.location import Location
from jaxdata.store.writing.publish import build_snapshot
from jaxdata.store.writing.shard import ShardWriter
from jaxdata.urls import scrub

JOBS = "jobs"
"""The folder of unfinished jobs: a record of each finished task, and its rejections."""
SHARD_BYTES = 256 << 20
SHARD_EXAMPLES = 1 << 19

Progress = Callable[[int, int, int], None]
"""Takes the source bytes, rows and rejections since its last call."""
Batches = Generator[tuple[Unit | None, Rows], None, None]
"""Rows with the unit that they come from. A batch without a unit marks the end of a task."""


class Outcome(Strict):
    """The record of a finished task."""

    shards: list[ShardInfo]
    written: int
    references: int
    reasons: dict[str, int]
    accounting: dict[str, Any]
    block_checksums: list[str]
    ledger: str | None
    """The checksum of its rejections, if it has any."""
    classes: dict[str, list[str]] = {}
    """Of a derivation: the values that each remade category has in this task's examples. Under `filter.NAME` are
    those of a condition's names that the task has made."""
    own_splits: list[str] = []
    """Where shares are drawn: the splits that the source itself gives this task's rows."""
    audio_files: str | None = None
    """The key of its table of the audio files that its rows name."""


class TaskTally:
    """What a task has counted so far."""

    def __init__(self, task: Task, progress: Progress) -> None:
        self.written = self.references = 0
        self.reasons = Counter[str]()
        self.accounting: dict[str, Any] = {}
        self.ledger = bytearray()
        self.own_splits: set[str] = set()
        self.classes: dict[str, set[str]] = {}
        self.audio_files = audio_files.AudioFiles()
        self._progress, self._unreported = progress, task.size

    def add(self, unit: Unit, rows: Rows, examples: ExampleColumns) -> ExampleColumns:
        """Takes a batch with an example for each row, and returns the examples that are not rejected."""
        for rejection in rejections(unit, rows, examples.ids):
            self.reasons[rejection["reason"]] += 1
            self.ledger += json.dumps(rejection, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        examples = examples.select(rows.kept) if rows.rejected else examples
        self.references += examples.splits.null_count
        self.written += len(examples.ids) - examples.splits.null_count
        self.advance(rows.size, len(rows), len(rows.rejected))
        return examples

    def advance(self, size: int, rows: int = 0, rejected: int = 0) -> None:
        size = max(0, min(size, self._unreported))
        self._unreported -= size
        self._progress(size, rows, rejected)


@dataclasses.dataclass
class Work:
    """What all tasks of a job share. It is sent once to each worker."""

    name: str
    reader: Reader
    recipe: Recipe
    location: Location
    store: StoreName
    column_groups: tuple[ColumnGroup, ...] | None = None
    """The column groups of the dataset that the shards are to join, or None for the default ones."""

    def __post_init__(self) -> None:
        self._cursor: UnitCursor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cursor": None}

    @property
    def devices(self) -> set[str]:
        """The devices that the fields ask their codecs to run on. A function that has imported torch takes any."""
        devices = {each.device for each in self.recipe.audio.encoders.values() if hasattr(each, "device")}
        return devices | ({"auto"} if self.recipe.calls_functions and "torch" in sys.modules else set())

    @property
    def runs_the_callers_script(self) -> bool:
        """Whether a field names code as `__main__:name`, which no other process can import."""
        names = (name for spec in self.recipe.specs.values() for name in (spec.kind, spec.function or ""))
        return any(name.startswith("__main__:") for name in names)

    @property
    def deliberate(self) -> frozenset[str]:
        """The reasons for rejection that the user asked for, which `max_rejected` does not count."""
        return self.reader.deliberate | self.recipe.deliberate

    def prepare(self) -> None:
        """Loads the tokenizers, before a worker says that it is ready."""
        self.recipe.prepare()

    def remarks(self) -> list[str]:
        """Sentences for the user on how the source was understood."""
        return self.reader.notes()

    def file(self, task: Task, suffix: str) -> str:
        return f"{JOBS}/{self.name}/{task.key}.{suffix}"

    def run(self, tasks: Sequence[Task], progress: Progress) -> list[Outcome]:
        """Does the tasks in order. Each is stored, with its record, as soon as it is finished."""
        tallies = [TaskTally(task, progress) for task in tasks]
        with contextlib.closing(self.make_shards(tasks, tallies)) as shards:
            return list(map(self._record, tasks, tallies, shards))

    def _record(self, task: Task, tally: TaskTally, shards: list[ShardInfo]) -> Outcome:
        outcome = Outcome(
            shards=shards,
            written=tally.written,
            references=tally.references,
            reasons=tally.reasons,
            accounting=tally.accounting,
            block_checksums=[sources.hash_block(*block) for block in task.blocks],
            ledger=checksum(tally.ledger) if tally.ledger else None,
            classes={name: sorted(found) for name, found in tally.classes.items()},
            own_splits=sorted(tally.own_splits),
            audio_files=tally.audio_files.save(self.location),
        )
        if tally.ledger:
            self.location.write(self.file(task, "jsonl"), bytes(tally.ledger))
        text = outcome.model_dump_json().encode()
        self.location.write(self.file(task, "json"), checksum(text).encode() + b"\n" + text)
        tally.advance(task.size)
        return outcome

    def finished(self, task: Task) -> Outcome | None:
        """The task's outcome, if an earlier run left it and all its files whole, and its audio files are unchanged."""
        stated, _, text = (self.location.read(self.file(task, "json")) or b"").partition(b"\n")
        if not task.file or stated != checksum(text).encode():
            return None
        outcome = Outcome.model_validate_json(text)
        if outcome.ledger and outcome.ledger != checksum(self.location.read(self.file(task, "jsonl")) or b""):
            return None
        if any(
            self.location.size_of(key) != info.size for shard in outcome.shards for key, info in shard.files.items()
        ):
            return None
        if (table := outcome.audio_files) is None:
            return outcome
        if self.location.size_of(table) is None:
            return None
        audio = audio_files.compare(self.location, [table])
        return None if audio.changed or audio.gone else outcome

    def make_shards(
        self, tasks: Sequence[Task], tallies: Sequence[TaskTally]
    ) -> Generator[list[ShardInfo], None, None]:
        """Yields the shards of one task after another. Audio is decoded ahead, also past the end of a task."""

        def read() -> Batches:
            for task, tally in zip(tasks, tallies, strict=True):
                yield from self._batches(task, tally)
                yield None, Rows({}, ())  # the task ends

        def converted(tally: TaskTally) -> Iterator[tuple[str, ExampleColumns]]:
            for unit, rows in batches:
                if unit is None:
                    return
                yield _origin(unit), self._convert(unit, rows, tally)

        batches = self._decoded_ahead(read())
        with contextlib.closing(batches):
            for tally in tallies:
                yield write_shards(
                    converted(tally),
                    lambda: ShardWriter(self.location, self.store, self.recipe.fields, self.column_groups),
                )

    def build_snapshot(
        self,
        shards: Sequence[ShardInfo],
        notes: ConversionNotes,
        base: Manifest | None,
        outcomes: Sequence[Outcome],
        executor: "Executor",
    ) -> Manifest:
        """Writes the index of all tasks' shards, and returns the manifest that would publish them."""
        fields, crossing = self.recipe.fields, self.recipe.groups_cross_splits
        return build_snapshot(
            self.location, self.store, fields, shards, notes, base, groups_cross_splits=crossing, run=executor.map
        )

    def _batches(self, task: Task, tally: TaskTally) -> Iterator[tuple[Unit, Rows]]:
        for unit in task.units:
            if task.stretch is None:
                batches = self.recipe.read(self.reader, unit)
            else:
                if self._cursor is None or not self._cursor.reaches(unit, task.stretch):
                    whole = self.recipe.read(self.reader, unit)
                    self._cursor = UnitCursor(unit, whole, self.recipe.audio_files)
                batches = self._cursor.read(task.stretch)
            for rows in filter(len, batches):
                tally.audio_files.add(self.recipe.audio_files(rows), named_by=unit.files[0] if unit.files else "")
                yield unit, rows

    def _convert(self, unit: Unit, rows: Rows, tally: TaskTally) -> ExampleColumns:
        try:
            examples, counted = self._apply_recipe(unit, rows)
        except Error as error:
            error.args = (f"{_origin(unit)}: {error}",)  # a field knows a row's place, but not its file
            raise
        add_numbers(tally.accounting, counted)
        if column := self.recipe.own_split:
            tally.own_splits.update(labels(rows.column(column), rows, column).drop_null().unique().to_pylist())
        return tally.add(unit, rows, examples)

    def _decoded_ahead(self, batches: Batches) -> Batches:
        return self.recipe.audio.ahead(batches)

    def _apply_recipe(self, unit: Unit, rows: Rows) -> tuple[ExampleColumns, dict[str, Any]]:
        examples, counted = self.recipe.apply(self.reader, unit, rows)
        return with_levels(examples, self._levels_of(rows)), counted

    def _levels_of(self, rows: Rows) -> dict[str, list[Levels | None]]:
        """What was measured while the rows' audio was decoded, for each field that is made from audio."""
        return {name: rows.levels.get(name) or [None] * len(rows) for name in self.recipe.audio.specs}


class Executor(Protocol):
    """Where a job's work is done: on this machine's processes, or on Ray."""

    def run(self, work: Work, tasks: Sequence[Task], progress: Progress) -> list[Outcome]:
        """Does the tasks, and returns their outcomes in order. Nothing is written once it has returned or raised."""

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Calls a picklable function on each item, and returns the results in order. The index is built that way."""


@dataclasses.dataclass
class Calls:
    """What a worker gets in place of a `Work`, when it is only to call a function on some items."""

    function: Callable[[Any], Any]

    def prepare(self) -> None:
        pass

    def run(self, items: Sequence[Any], progress: Progress) -> list[Any]:
        return list(map(self.function, items))


def write_shards(
    batches: Iterable[tuple[str, ExampleColumns]], open_writer: Callable[[], ShardWriter]
) -> list[ShardInfo]:
    """Stores batches of examples, each with the name of its source, in as many shards as they need."""
    shards, origins = [], Counter[str]()
    writer: ShardWriter | None = None
    with contextlib.ExitStack() as scratch:

        def finish(full: ShardWriter) -> None:
            shards.append(full.finish(origins))
            origins.clear()
            scratch.close()

        for origin, examples in batches:
            if len(examples.ids):
                writer = writer or scratch.enter_context(open_writer())
                writer.write(examples)
                origins[origin] += len(examples.ids)
                if writer.size >= SHARD_BYTES or writer.count >= SHARD_EXAMPLES:
                    finish(writer)
                    writer = None
        if writer:
            finish(writer)
    return shards


def _origin(unit: Unit) -> str:
    return valid_utf8(unit.files[0] if unit.files else unit.name)


def rejections(unit: Unit, rows: Rows, ids: pa.Array) -> Iterator[dict[str, Any]]:
    """The ledger's lines for a batch. A row may name a signed URL, so its secrets are taken out."""
    for row, (reason, detail) in sorted(rows.rejected.items()):
        file = rows.files[row] if rows.files else unit.files[0] if unit.files else unit.name
        known = ids[row].as_py() or f"{unit.name}/{rows.keys[row]}"
        yield {"id": known, "file": scrub(file), "place": rows.place(row), "reason": reason, "detail": scrub(detail)}


def add_numbers(total: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    """Adds nested numbers to `total`, and returns it."""
    for key, value in more.items():
        if isinstance(value, dict):
            add_numbers(total.setdefault(str(key), {}), value)
        else:
            total[str(key)] = total.get(str(key), 0) + (value.item() if hasattr(value, "item") else value)
    return total
