"""A conversion from start to end."""

import contextlib
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tqdm
import yaml

from converters import config as configs
from converters.audio import listening
from converters.config import Config
from converters.detect import open_reader
from converters.jobs import cluster, output
from converters.jobs.finish import finish
from converters.jobs.interpreter import rare_collections, reuse_buffers
from converters.jobs.lock import locked
from converters.jobs.plan import ANEW, Plan, Planner
from converters.jobs.processes import Processes
from converters.jobs.tasks import Task
from converters.jobs.work import JOBS, Executor, Outcome, Progress
from converters.report import Report, Status
from jaxdata.configuration import ConfigLike
from jaxdata.errors import DataError
from jaxdata.store.location import Location
from jaxdata.store.manifest import Manifest
from jaxdata.store.part import SCRATCH


@rare_collections()
def convert(
    config: ConfigLike, overrides: Iterable[str] = (), *, progress: bool | None = None, folder: Path | None = None
) -> Report:
    """Converts a source into a dataset, as a dict or a YAML file describes it.

    It resumes a killed run, appends new shards, waits for another job on the same output, and does nothing
    if nothing has changed. `overrides` are `key.path=value`. By default, progress is shown on a terminal.
    A dict's relative paths start at `folder`, by default the current one.
    """
    reuse_buffers()
    loaded, source = configs.load(config, overrides, folder)
    location = Location(loaded.output)
    previous = output.existing(location, loaded.overwrite)
    reader = open_reader(loaded.source, source, loaded.format)
    planner = Planner(loaded, reader, location)
    with Processes() as processes:
        audio = any(spec and spec.get("codec") for spec in loaded.fields.values())
        if previous is None and loaded.executor == "local" and not audio:
            processes.expect(planner.size, loaded.workers)
        executor = cluster.run if loaded.executor == "ray" else processes.run
        while True:
            plan = planner.plan(previous)
            if plan is None:
                assert previous is not None
                _tidy(location, previous)
                report: Report | None = Report.of(location, previous, "unchanged")
            else:
                report = _Job(loaded, plan, previous, executor, progress).run()
            if report:
                break
            previous = output.existing(location, loaded.overwrite)
    if report.status != "partial":
        listening.keep(location, loaded, reader)
    return report


def describe(plan: Plan) -> str:
    """The fields that were inferred, and what the user could still tell."""
    recipe, lines = plan.work.recipe, []
    if plan.notes is not None:
        keys = {key: value for key, value in recipe.written().items() if value}
        text = yaml.safe_dump(keys, sort_keys=False, allow_unicode=True, default_flow_style=None, width=200)
        lines += ["Inferred from a sample:", text.rstrip(), *plan.notes]
        if "text" in recipe.fields and recipe.fields["text"].kind == "string":
            lines.append("text stays a string. To tokenise it, as layouts need, name a `tokenizer` (--tokenizer NAME).")
    for name, field in recipe.fields.items():
        if field.kind == "codes" and field.size is None:
            lines.append(
                f"No data tells the size of a codebook, which layouts need. Set fields.{name}.codebook_size=N."
            )
    if left_out := getattr(plan.work.reader, "left_out", None):
        lines.append(f"{len(left_out)} JSON or text files beside the shards are not read, such as {left_out[0]}.")
    return "\n".join(lines)


class _Job:
    def __init__(
        self, config: Config, plan: Plan, previous: Manifest | None, execute: Executor, show: bool | None
    ) -> None:
        self._config, self._plan, self._previous, self._show = config, plan, previous, show
        self._location, self._execute = plan.work.location, execute
        self._outcomes: dict[str, Outcome] = {}
        self._ran = 0

    def run(self) -> Report | None:
        """None if another job published meanwhile, so that the plan is out of date."""
        tasks = self._plan.tasks
        if self._config.task is not None:
            index, count = map(int, self._config.task.split("/"))
            with locked(self._location, shared=True):
                if self._overtaken():
                    return None
                own = self._do(tasks[index::count])
                recorded = set(output.keys_below(self._location, f"{JOBS}/{self._plan.work.name}"))
            if any(self._plan.work.file(task, "json") not in recorded for task in tasks):
                if self._overtaken():
                    return None
                reasons = sum((Counter(each.reasons) for each in own), Counter[str]())
                return Report(self._location.url, "partial", None, sum(each.written for each in own), dict(reasons))
            self._outcomes.clear()
        with locked(self._location):
            if self._overtaken():
                return None
            output.remove(self._location, SCRATCH)
            return self._publish(self._do(tasks))

    def _overtaken(self) -> bool:
        return output.existing(self._location, self._config.overwrite) != self._previous

    def _do(self, tasks: Sequence[Task]) -> list[Outcome]:
        config, work = self._config, self._plan.work
        if not self._ran and (text := describe(self._plan)):
            print(text, flush=True)
        recorded = set(output.keys_below(self._location, f"{JOBS}/{work.name}"))
        for task in tasks:
            if work.file(task, "json") in recorded and (outcome := work.finished(task)):
                self._outcomes[task.key] = outcome
        waiting = [task for task in tasks if task.key not in self._outcomes]
        if waiting:
            # A codec uses every core, or a GPU, by itself.
            alone = config.executor == "local" and work.recipe.encodes_audio
            with _bar(tasks, waiting, self._show) as progress:
                self._outcomes |= self._execute(work, waiting, config.workers or (1 if alone else None), progress)
            self._ran += len(waiting)
        return [self._outcomes[task.key] for task in tasks]

    def _publish(self, outcomes: list[Outcome]) -> Report:
        previous, plan = self._previous, self._plan
        if previous and not plan.base and not self._config.overwrite:
            same = [part.name for each in outcomes for part in each.parts] == [part.name for part in previous.parts]
            output.sweep(self._location, previous)
            if not same or plan.identities["settled"] != previous.conversion["identities"]["settled"]:
                raise DataError(
                    f"{self._location} holds a dataset of other rows or another config. "
                    f"To add these rows to it, set `append: true`. {ANEW}"
                )
            return Report.of(self._location, previous, "unchanged")
        if plan.repairs:
            output.remove(self._location, "index")
        manifest = finish(self._config, plan, outcomes)
        output.sweep(self._location, manifest)
        status: Status = "appended" if plan.base else "converted"
        return Report.of(self._location, manifest, status, len(plan.tasks) - self._ran)


def _tidy(location: Location, manifest: Manifest) -> None:
    """Clears up after a job that was killed between publishing and sweeping."""
    if any(output.keys_below(location, f"{JOBS}/{manifest.conversion['job']}")):
        with locked(location):
            if output.existing(location, overwrite=False) == manifest:
                output.sweep(location, manifest)


@contextlib.contextmanager
def _bar(tasks: Sequence[Task], waiting: Sequence[Task], show: bool | None) -> Iterator[Progress]:
    total, left = (sum(task.size for task in some) for some in (tasks, waiting))
    counts = Counter[str]()
    hidden = None if show is None else not show
    columns, lines = shutil.get_terminal_size()  # tqdm shows nothing on a terminal that states no size
    style: dict[str, Any] = {"unit": "B", "unit_scale": True, "miniters": 0, "ncols": columns, "nrows": lines}
    with _Bar(total=total or None, initial=total - left, disable=hidden, **style) as bar:

        def advance(size: int, rows: int, rejected: int) -> None:
            counts.update(rows=rows, rejected=rejected)
            bar.set_postfix_str(f"{counts['rows']:,} rows, {counts['rejected']:,} rejected", refresh=False)
            bar.update(size)

        yield advance


class _Bar(tqdm.tqdm):
    monitor_interval = 0  # its thread would outlive the conversion
