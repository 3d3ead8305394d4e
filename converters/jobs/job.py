"""Carrying out a plan: doing its tasks under the output's lock, and publishing what they wrote."""

from collections import Counter
from collections.abc import Callable, Sequence

from converters.config import Config
from converters.jobs import output
from converters.jobs.finish import finish
from converters.jobs.lock import Lock, locked, shared
from converters.jobs.plan import ANEW, JobPlan, describe
from converters.jobs.progress import progress_bar
from converters.jobs.tasks import Task
from converters.jobs.work import JOBS, Executor, Outcome
from converters.report import Report
from jaxdata.errors import DataError, printable
from jaxdata.store.format.manifest import Manifest
from jaxdata.store.format.notes import ConversionNotes
from jaxdata.store.io.location import Location
from jaxdata.store.io.remote import Version
from jaxdata.store.writing import commit
from jaxdata.store.writing.commit import Confirm
from jaxdata.store.writing.shard import SCRATCH
from jaxdata.urls import scrub


class ConversionJob:
    """`previous` is the dataset that the output held when the plan was made."""

    def __init__(
        self, config: Config, plan: JobPlan, previous: Manifest | None, executor: Executor, show: bool | None
    ) -> None:
        self._config, self._plan, self._previous, self._show = config, plan, previous, show
        self._location, self._executor = plan.work.location, executor
        self._ran = 0

    def run(self) -> Report | None:
        """None if another job published meanwhile, so that the plan is out of date."""
        tasks = self._plan.tasks
        if self._config.task is not None:
            index, count = map(int, self._config.task.split("/"))
            with shared(self._location):
                if self._overtaken():
                    return None
                own = self._do(tasks[index::count])
                others_are_done = len(self._recorded(tasks)) == len(tasks)
            if not others_are_done:
                return None if self._overtaken() else self._partial_report(own)
        with locked(self._location) as lock:
            version = commit.manifest_version(self._location)
            if self._overtaken():
                return None
            output.remove(self._location, SCRATCH, lock.confirm)
            return self._publish(self._do(tasks, lock), version, lock)

    def _overtaken(self) -> bool:
        return output.existing(self._location, self._config.overwrite) != self._previous

    def _recorded(self, tasks: Sequence[Task]) -> list[Task]:
        keys = self._location.sizes_below(f"{JOBS}/{self._plan.work.name}")
        return [task for task in tasks if self._plan.work.file(task, "json") in keys]

    def _do(self, tasks: Sequence[Task], lock: Lock | None = None) -> list[Outcome]:
        """Runs those of the tasks that no earlier run has finished, and returns the outcomes of all."""
        work = self._plan.work
        if not self._ran and (text := describe(self._plan)):
            print(printable(scrub(text)), flush=True)
        outcomes = {task.key: outcome for task in self._recorded(tasks) if (outcome := work.finished(task))}
        waiting = [task for task in tasks if task.key not in outcomes]
        if waiting:
            with progress_bar(tasks, waiting, self._show) as advance:

                def progress(size: int, rows: int, rejected: int) -> None:
                    if lock is not None and lock.lost:
                        lock.confirm()
                    advance(size, rows, rejected)

                done = self._executor.run(work, waiting, progress)
            outcomes.update(zip((task.key for task in waiting), done, strict=True))
            self._ran += len(waiting)
        return [outcomes[task.key] for task in tasks]

    def _partial_report(self, own: Sequence[Outcome]) -> Report:
        reasons = sum((Counter(each.reasons) for each in own), Counter[str]())
        return Report(str(self._location), "partial", None, sum(each.written for each in own), dict(reasons))

    def _publish(self, outcomes: list[Outcome], version: Version | None, lock: Lock) -> Report:
        location, previous, plan = self._location, self._previous, self._plan
        if previous and not plan.base and not self._config.overwrite:
            return self._compare_iterable(previous, outcomes, lock)
        if plan.repairs:
            output.remove(location, "index", lock.confirm)  # a damaged column would be taken for the same one, and kept
        manifest = finish(plan, outcomes, previous, version, lock, self._executor)
        output.sweep(location, manifest, lock.confirm)
        return Report.of(location, manifest, "appended" if plan.base else "converted", len(plan.tasks) - self._ran)

    def _compare_iterable(self, previous: Manifest, outcomes: list[Outcome], lock: Lock) -> Report:
        """An iterable has no files to compare, so it was converted again, and its fingerprint decides."""
        shards = [shard for each in outcomes for shard in each.shards]
        try:
            same = (
                self._plan.work.build_snapshot(shards, ConversionNotes(), None, outcomes, self._executor).fingerprint
                == previous.fingerprint
            )
        finally:
            output.sweep(self._location, previous, lock.confirm)
        before = previous.conversion.identities
        if not same or before is None or self._plan.identities.settled != before.settled:
            raise DataError(
                f"{self._location} holds a dataset of other rows or another config. "
                f"To add these rows to it, set `append: true`. {ANEW}"
            )
        return Report.of(self._location, previous, "unchanged")


def finish_for_killed_job(
    location: Location, manifest: Manifest, step: Callable[[Location, Manifest, Confirm], None]
) -> None:
    """Does a step that comes after publishing, unless another dataset has replaced this one meanwhile."""
    with locked(location) as lock:
        if output.existing(location, overwrite=True) == manifest:
            step(location, manifest, lock.confirm)
