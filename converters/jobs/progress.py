"""The progress bar of a job."""

import contextlib
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import tqdm

from converters.jobs.tasks import Task
from converters.jobs.work import Progress

LOG_SECONDS = 30.0


@contextlib.contextmanager
def progress_bar(tasks: Sequence[Task], waiting: Sequence[Task], show: bool | None) -> Iterator[Progress]:
    """Shows how far all tasks have come, of which some are still `waiting`.

    With `show` None, it is a bar on a terminal, and a log gets a line now and then.
    """
    total, left = (sum(task.size for task in some) for some in (tasks, waiting))
    counts = Counter[str]()
    to_a_log = show is None and not sys.stderr.isatty()
    columns, lines = shutil.get_terminal_size()  # tqdm shows nothing on a terminal that states no size
    style: dict[str, Any] = {"unit": "B", "unit_scale": True, "miniters": 0, "ncols": columns, "nrows": lines}
    if to_a_log:
        style |= {"file": _Lines(), "delay": LOG_SECONDS, "mininterval": LOG_SECONDS, "ncols": 0}
    with _Bar(total=total or None, initial=total - left, disable=show is False, **style) as bar:

        def advance(size: int, rows: int, rejected: int) -> None:
            counts.update(rows=rows, rejected=rejected)
            bar.set_postfix_str(f"{counts['rows']:,} rows, {counts['rejected']:,} rejected", refresh=False)
            bar.update(size)

        yield advance


class _Bar(tqdm.tqdm):
    monitor_interval = 0  # its thread would outlive the conversion


class _Lines:
    """Takes what tqdm would draw over the last line, and prints it as a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass
