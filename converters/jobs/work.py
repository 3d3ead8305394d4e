"""Doing one task: its rows become parts, and a record of them is written last."""

import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import pyarrow as pa

from converters.jobs import sources
from converters.jobs.saver import Saver
from converters.jobs.tasks import Task
from converters.reading.reader import Reader, Unit
from converters.reading.rows import Rows
from converters.recipes.recipe import Recipe, kept, printable
from jaxdata.configuration import Strict
from jaxdata.store.location import Location
from jaxdata.store.manifest import PartInfo, StoreName, checksum
from jaxdata.store.part import PartWriter

JOBS = "jobs"
"""The folder of unfinished jobs: a record of each finished task, and its rejections."""
PART_BYTES = 256 << 20
PART_EXAMPLES = 1 << 19

Progress = Callable[[int, int, int], None]
"""Takes the source bytes, rows and rejections since its last call."""


class Outcome(Strict):
    parts: list[PartInfo]
    written: int
    references: int
    reasons: dict[str, int]
    accounting: dict[str, Any]
    block_checksums: list[str]
    ledger: str | None
    """The checksum of its rejections, if it has any."""


@dataclasses.dataclass(frozen=True)
class Work:
    """What all tasks of a job share. It is sent once to each worker."""

    name: str
    reader: Reader
    recipe: Recipe
    location: Location
    store: StoreName

    def file(self, task: Task, suffix: str) -> str:
        return f"{JOBS}/{self.name}/{task.key}.{suffix}"

    def run(self, task: Task, progress: Progress, saver: Saver) -> Future[Outcome]:
        """Returns when the task is converted. Its outcome follows once its parts and its record are saved."""
        parts, ledger, reasons, origins = [], bytearray(), Counter[str](), Counter[str]()
        accounting: dict[str, Any] = {}
        written = references = reported = 0
        with contextlib.ExitStack() as stack:
            writer = None

            def hand_over(full: PartWriter) -> None:
                parts.append(full.seal(origins))
                origins.clear()
                saver.submit(full.store, stack.pop_all().close)

            for unit, rows in self._batches(task):
                examples, counted = self.recipe.apply(self.reader, unit, rows)
                add_numbers(accounting, counted)
                for rejection in rejections(unit, rows, examples.ids):
                    reasons[rejection["reason"]] += 1
                    ledger += json.dumps(rejection, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
                examples = kept(examples, rows.kept)
                references += examples.splits.null_count
                written += len(examples.ids) - examples.splits.null_count
                if len(examples.ids):
                    writer = writer or stack.enter_context(PartWriter(self.location, self.store, self.recipe.fields))
                    writer.write(examples)
                    origins[printable(unit.files[0] if unit.files else unit.name)] += len(examples.ids)
                    if writer.size >= PART_BYTES or writer.count >= PART_EXAMPLES:
                        hand_over(writer)
                        writer = None
                step = max(0, min(rows.size, task.size - reported))
                reported += step
                progress(step, len(rows), len(rows.rejected))
            if writer:
                hand_over(writer)
        outcome = Outcome(
            parts=parts,
            written=written,
            references=references,
            reasons=reasons,
            accounting=accounting,
            block_checksums=[sources.hash_block(*block) for block in task.blocks],
            ledger=checksum(ledger) if ledger else None,
        )
        progress(task.size - reported, 0, 0)
        return saver.submit(lambda: self._record(task, outcome, bytes(ledger)))

    def _batches(self, task: Task) -> Iterator[tuple[Unit, Rows]]:
        return (
            (unit, rows) for unit in task.units for rows in self.reader.read(unit, self.recipe.columns) if len(rows)
        )

    def _record(self, task: Task, outcome: Outcome, ledger: bytes) -> Outcome:
        if ledger:
            self.location.write(self.file(task, "jsonl"), ledger)
        text = outcome.model_dump_json().encode()
        self.location.write(self.file(task, "json"), checksum(text).encode() + b"\n" + text)
        return outcome

    def finished(self, task: Task) -> Outcome | None:
        """The task's outcome, if an earlier run left it and all its files whole."""
        stated, _, text = (self.location.read(self.file(task, "json")) or b"").partition(b"\n")
        if not task.file or stated != checksum(text).encode():
            return None
        outcome = Outcome.model_validate_json(text)
        if outcome.ledger and outcome.ledger != checksum(self.location.read(self.file(task, "jsonl")) or b""):
            return None
        for key, info in (each for part in outcome.parts for each in part.files.items()):
            if self.location.folder is None:
                if self.location.read(key, slice(0, 0)) is None:
                    return None
            elif not (path := self.location.folder / key).is_file() or path.stat().st_size != info.size:
                return None
        return outcome


Executor = Callable[[Work, Sequence[Task], int | None, Progress], dict[str, Outcome]]
"""Does tasks with at most so many workers, and returns their outcomes by key."""


def rejections(unit: Unit, rows: Rows, ids: pa.Array) -> Iterator[dict[str, Any]]:
    """The ledger's lines for a batch."""
    for row, (reason, detail) in sorted(rows.rejected.items()):
        file = rows.files[row] if rows.files else unit.files[0] if unit.files else unit.name
        known = ids[row].as_py() or f"{unit.name}/{rows.keys[row]}"
        yield {"id": known, "file": file, "place": rows.place(row), "reason": reason, "detail": detail}


def add_numbers(total: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    """Adds nested numbers to `total`, and returns it."""
    for key, value in more.items():
        if isinstance(value, dict):
            add_numbers(total.setdefault(str(key), {}), value)
        else:
            total[str(key)] = total.get(str(key), 0) + (value.item() if hasattr(value, "item") else value)
    return total
