"""Calls the user's `function` on the columns of a batch, to get the column that a field is made from."""

import contextlib
import functools
import importlib.util
import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from converters.audio.clip import MAX_CLIP_BYTES, as_clip, is_audio
from converters.fields.scalars import plain
from converters.fields.spec import FieldSpec
from converters.reading.rows import BadRow, Rows
from jaxdata.errors import ConfigError, DataError
from jaxdata.plugins import load_plugin
from jaxdata.store.format.manifest import checksum


def results_of(name: str, spec: FieldSpec, rows: Rows) -> list[Any]:
    """The function's result for each row. It is None for a row that is rejected, or has a null among its columns."""
    columns = [_cells(rows, column) for column in spec.columns(name)]
    wanted = [row for row in np.flatnonzero(rows.kept).tolist() if all(each[row] is not None for each in columns)]
    results: list[Any] = [None] * len(rows)
    for first in range(0, len(wanted), spec.batch_size):
        arguments = {}
        for row in wanted[first : first + spec.batch_size]:
            with rows.rejecting(row, name):
                arguments[row] = [_argument(each[row], spec.sample_rate) for each in columns]
        if arguments:
            found = _call(name, str(spec.function), list(arguments.values()), rows.place(next(iter(arguments))))
            for row, result in zip(arguments, found, strict=True):
                results[row] = result
    return results


def first_rate(name: str, spec: FieldSpec, first: Iterable[Rows]) -> int | None:
    """The sample rate of the first readable clip that the function would get, or None if it gets no audio."""
    from converters.audio.segments import open_recording

    given = (cell for rows in first for column in spec.columns(name) for cell in _cells(rows, column))
    for cell in filter(_holds_audio, given):
        with (
            contextlib.suppress(BadRow),
            contextlib.closing(open_recording(as_clip(cell).source, MAX_CLIP_BYTES)) as file,
        ):
            return file.rate
    return None


def code_identity(name: str) -> str:
    """`module:name` with a checksum of the module's file, so that edited code counts as another config."""
    try:
        found = importlib.util.find_spec(name.partition(":")[0])
    except (ImportError, ValueError):
        found = None  # as for `__main__`
    is_file = found is not None and os.path.isfile(found.origin or "")
    return f"{name} {checksum(Path(str(found.origin)).read_bytes())[:16]}" if found and is_file else name


@functools.cache
def _load(function: str, name: str) -> Callable[..., Any]:
    """A class is made once in each process, so it can load a model when it is made."""
    found = load_plugin(function, f"fields.{name}.function")
    return found() if isinstance(found, type) else found


def _call(name: str, function: str, arguments: list[list[Any]], place: str) -> list[Any]:
    """`arguments` holds the values of each row."""
    call = _load(function, name)
    try:
        results = call(*map(list, zip(*arguments, strict=True)))
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise DataError(f"fields.{name}: {function} failed on {len(arguments)} rows from {place}. {problem}") from error
    results = _as_numpy(results)
    is_list = isinstance(results, Sequence | np.ndarray) and not isinstance(results, str | bytes)
    if not is_list or len(results) != len(arguments):
        found = f"{len(results)} results" if is_list else f"{results!r:.60}"
        raise ConfigError(
            f"fields.{name}: expected {function} to give a list of {len(arguments)} results, found {found}."
        )
    return list(map(_as_numpy, results))


def _as_numpy(value: Any) -> Any:
    """An array of JAX or torch as one of numpy, and one without axes as a Python value."""
    if not hasattr(value, "__array__"):
        return value
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    return array if array.ndim else array.item()


def _cells(rows: Rows, column: str) -> list[Any]:
    return rows.audio(column) if column in rows.clips else Rows({"": plain(rows.column(column))}, rows.keys).audio("")


def _holds_audio(cell: Any) -> bool:
    """Text is never taken for a path here. Only a reader decides which files may be opened."""
    if not isinstance(cell, bytes) or is_audio(cell):
        return not isinstance(cell, str) and is_audio(cell)
    from jaxdata.audio import stored

    return cell.startswith(stored.SIGNATURE)


def _argument(cell: Any, rate: int | None) -> Any:
    if not _holds_audio(cell):
        return cell
    from converters.audio.segments import OpenClip, check_times, open_recording

    clip = as_clip(cell)
    check_times(clip)
    with contextlib.closing(open_recording(clip.source, MAX_CLIP_BYTES)) as recording:
        return OpenClip(recording, clip).waveforms(None, rate or recording.rate, 0, math.inf)[0]
