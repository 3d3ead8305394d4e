"""A conversion from start to end: it is planned, and then carried out."""

import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path

from converters import config as configs
from converters.config import Config
from converters.jobs import cluster, output, processes
from converters.jobs.job import ConversionJob, finish_for_killed_job
from converters.jobs.work import JOBS, Executor
from converters.planning.planner import JobPlanner
from converters.reading.reader import Source
from converters.report import Report
from jaxdata.configuration import ConfigLike
from jaxdata.errors import Error
from jaxdata.store.format.manifest import Manifest
from jaxdata.store.io.location import Location
from jaxdata.store.writing import commit
from jaxdata.urls import scrub


def convert(
    config: ConfigLike, overrides: Iterable[str] = (), *, progress: bool | None = None, folder: Path | None = None
) -> Report:
    """Converts a corpus into a dataset, or derives one dataset from another, as a dict or a YAML file describes it.

    ```python
    report = converters.convert({"source": "shards/*.tar", "output": "data/speech", "tokenizer": "bytes"})
    ```

    It resumes a killed run, appends new source files, waits for another job on the same output, and does nothing
    if nothing has changed. `overrides` are `key.path=value`. By default, progress is a bar on a terminal, and
    elsewhere a line every 30 seconds. A dict's relative paths start at `folder`, by default the current one.
    """
    try:
        return _convert(*configs.load(config, overrides, folder), progress)
    except Error as error:
        error.args = (scrub(str(error)),)  # it may quote a config's value or a row's
        raise


def _convert(config: Config, source: Source, progress: bool | None) -> Report:
    location = Location(config.output)
    previous = output.existing(location, config.overwrite)
    planner = JobPlanner(config, source)
    starts_early = previous is None and not source.encodes_audio
    with _executor(config, planner.origin.source_bytes if starts_early else 0) as executor:
        while (report := _attempt(config, planner, previous, executor, progress)) is None:
            previous = output.existing(location, config.overwrite)
    if report.status != "partial":
        planner.origin.keep_listening_samples()
    return dataclasses.replace(report, warnings=report.warnings + planner.origin.warnings)


def _executor(config: Config, source_bytes: int) -> contextlib.AbstractContextManager[Executor]:
    if config.executor == "ray":
        return contextlib.closing(cluster.RayCluster(config.workers))
    return contextlib.closing(processes.LocalProcesses(config.workers, source_bytes))


def _attempt(
    config: Config, planner: JobPlanner, previous: Manifest | None, executor: Executor, progress: bool | None
) -> Report | None:
    """Plans and runs the job on the dataset that the output holds. None if another job has replaced that meanwhile."""
    location = planner.location
    if previous is not None and not commit.is_complete(location, previous):
        finish_for_killed_job(location, previous, commit.complete)
    plan = planner.plan(previous)
    if plan is not None:
        return ConversionJob(config, plan, previous, executor, progress).run()
    assert previous is not None
    if location.sizes_below(f"{JOBS}/{previous.conversion.job}"):  # the last thing that a job deletes
        finish_for_killed_job(location, previous, output.sweep)
    return Report.of(location, previous, "unchanged")
