"""Batches of prompts to generate from, for evaluation and for GRPO.

The prompts are planned as a run of their own with one example to a row, so they resume on any number of hosts as
batches do. Generating takes far longer than reading, so each batch is made when it is asked for.
"""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata import configuration
from jaxdata.dataset import Dataset
from jaxdata.errors import ConfigError, DataError, suggest
from jaxdata.fields import Field
from jaxdata.history.resuming import begun, restored
from jaxdata.history.run import Run
from jaxdata.history.sources import OpenSources, with_paths
from jaxdata.hosts.job import Host, Job
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.spans import Size, Spans
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import Part
from jaxdata.pipeline import reports
from jaxdata.pipeline.batchers import batcher_of
from jaxdata.pipeline.checkpointable import CheckpointableDataset, CheckpointableIterator
from jaxdata.pipeline.processes import as_function, call_on_each
from jaxdata.pipeline.prompt_references import OutsideReferences, check_fields_agree, cropped
from jaxdata.pipeline.transform import add_random_keys, seeds_of
from jaxdata.plan.config import MAX_LENGTH, PipelineConfig
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.source import BoundSource
from jaxdata.plan.window import Step, gather
from jaxdata.store.reading.snapshot import Snapshot

if TYPE_CHECKING:
    from jaxdata.pipeline.pipeline import Pipeline

_READ_THREADS = 16


class Prompts(CheckpointableDataset):
    """One host's rows of each batch of prompts. `Pipeline.prompts` makes it, and describes the batches."""

    def __init__(
        self,
        pipeline: "Pipeline",
        repeats: int,
        keep: Sequence[str],
        source: Any,
        length: int | None,
        host: Host,
        job: Job,
    ) -> None:
        super().__init__()
        rows = pipeline.config.batch.rows
        if not isinstance(repeats, int | np.integer) or repeats < 1 or rows % repeats:
            raise ConfigError(f"Expected `repeats` to divide the {rows} rows of `batch.rows`, found {repeats!r}.")
        if length is not None and (not isinstance(length, int | np.integer) or length < 1):
            raise ConfigError(f"Expected `length` to be a number of positions above 0, found {length!r}.")
        host.check(rows)
        self._pipeline, self._repeats, self._rows, self._job = pipeline, repeats, host(rows), job
        self._keep = [keep] if isinstance(keep, str) else [name for name in keep if name != "id"]
        self._length = pipeline.config.batch.length if length is None else length
        self._dataset = functools.cache(Dataset)
        self._tokenizer = functools.cache(Snapshot.tokenizer)

        own_config = _one_to_a_row(pipeline.config, rows // repeats)
        self._run = begun(OpenSources(own_config), pipeline.statistics)
        batcher = batcher_of(self._run)
        self._description = batcher.description
        self._blank = batcher.render(batcher.blank(1), 0, 1, self._length)
        self._outside, self._trained = None, next(filter(None, self._run.planner.sources))
        if source is not None:
            self._run = begun(OpenSources(_with_only(own_config, source, self._trained)), None)
            snapshot = self._run.newest(0).snapshot
            check_fields_agree(snapshot, self._trained)
            self._outside = OutsideReferences(snapshot, self._trained, self._dataset)
        for each in filter(None, self._run.planner.sources):
            self._check_keep(each.snapshot)
        job.join(self._run.state(self._run.planner.first))

    def __iter__(self) -> "PromptIterator":
        return PromptIterator(self, self._run, self._job)

    def batch(self, run: Run, step: Step) -> dict[str, Any]:
        """This host's rows of a planned step."""
        planned, counts, _ = gather([step], [np.arange(step.rows)])
        segments = [segment for row in reports.segments(run.planner, step) for segment in row]
        # For each of the host's rows, the number of its example in the step, or -1 for padding.
        numbers = np.where(counts > 0, np.cumsum(counts) - 1, -1)[self._rows // self._repeats]
        own = np.unique(numbers[numbers >= 0]).tolist() or [0]  # a host with only padding must know the arrays too
        with ThreadPoolExecutor(_READ_THREADS, "jaxdata-prompts") as pool:
            made = pool.map(lambda number: self._prompt(run, planned.take(np.array([number])), segments[number]), own)
            by_number = dict(zip(own, made, strict=True))

        names = [name for name in by_number[own[0]][0] if name in self._blank]
        batch: dict[str, Any] = {name: self._blank[name].repeat(len(numbers), axis=0) for name in names}
        lengths, lists = np.zeros(len(numbers), np.int32), {name: [None] * len(numbers) for name in ("id", *self._keep)}
        for row, number in enumerate(numbers.tolist()):
            if number in by_number:
                arrays, kept = by_number[number]
                lengths[row] = self._length_of(arrays)
                for name in names:
                    batch[name][row, self._place(name, arrays[name])] = arrays[name]
                for name, value in kept.items():
                    lists[name][row] = value
        positions = np.arange(self._length, dtype=np.int32) - (self._length - lengths)[:, None]
        # The layout's own `attention_mask` stays. In Dia and Parler it is the encoder's.
        return {"attention_mask": positions >= 0, "positions": positions.clip(0)} | batch | lists

    def _prompt(
        self, run: Run, planned: PlannedExamples, segment: reports.Segment
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """One example's arrays, and what is kept of it."""
        source = run.newest(segment.source)
        dataset = self._dataset(source.snapshot)
        example = dataset.by_id(segment.id)
        kept = {"id": segment.id} | {name: self._kept(source.snapshot, name, example[name]) for name in self._keep}
        example["context"] = [dataset.by_id(id) for id in segment.context]
        if self._outside:
            trained = self._trained
            references = self._outside.candidates(example, planned, source.example_hashes("reference", planned))
        else:
            trained = source
            is_other = segment.reference not in (None, segment.id)
            references = iter([dataset.by_id(segment.reference) if segment.reference and is_other else None])
        layout = self._pipeline.layouts[trained.number]
        assert layout is not None

        for reference in references:
            whole = cropped(example | ({"reference": reference} if reference else {}), trained)
            if (transform := self._pipeline.run.sources.transform) is not None:
                add_random_keys([whole], source, planned)
                [whole] = call_on_each(as_function(transform), [whole], seeds_of(source, planned), str(source.snapshot))
            # The planned turns may not all fit: `length` can be shorter than a row, and a choice takes its audio here.
            turns = whole.get("context") or []
            for first in range(len(turns) + 1):
                arrays = layout.prompt({**whole, "context": turns[first:]})
                if not (excess := self._excess(arrays)):
                    return arrays, kept
        raise DataError(f"The prompt of example {segment.id!r} of {source.snapshot} {excess}.")

    def _length_of(self, arrays: Mapping[str, np.ndarray]) -> int:
        return next(len(arrays[name]) for name in self._description.sequences if name in arrays)

    def _excess(self, arrays: Mapping[str, np.ndarray]) -> str:
        """Says what does not fit a row. It is empty if everything does."""
        for name in (*self._description.sequences, *self._description.sides):
            if name in arrays and len(arrays[name]) > (room := self._blank[name].shape[1]):
                key = "batch.side_lengths" if self._description.arrays[name].side else "length"
                return f"has {len(arrays[name])} positions in {name!r}, and a row has {room}. Raise `{key}`"
        return ""

    def _place(self, name: str, array: np.ndarray) -> Any:
        """Where in a row the array goes. Only the main sequence is padded on the left."""
        description = self._description.arrays[name]
        if description.kind == "value":
            return np.s_[...]
        return np.s_[: len(array)] if description.side else np.s_[self._length - len(array) :]

    def _kept(self, snapshot: Snapshot, name: str, value: Any) -> Any:
        """A reward function wants a text as a string, and a class by its name."""
        field = snapshot.fields[name]
        if value is not None and field.holds_tokens and (tokenizer := self._tokenizer(snapshot, name)):
            return tokenizer.decode(value.tolist(), skip_special_tokens=False)
        return field.plain(value) if field.classes else value

    def _check_keep(self, snapshot: Snapshot) -> None:
        for name in self._keep:
            if name not in snapshot.fields:
                raise ConfigError(f"keep: {snapshot} has no field {name!r}. {suggest(name, snapshot.fields)}")
            if name in (*self._description.sequences, *self._description.sides, "attention_mask", "positions"):
                raise ConfigError(f"keep: the layout has an array {name!r} too. Give the layout's another name.")


class PromptIterator(CheckpointableIterator):
    """Iterates over batches of prompts. Its state is that after the last batch taken, and is equal on all hosts."""

    def __init__(self, prompts: Prompts, run: Run, job: Job) -> None:
        super().__init__()
        self._prompts, self._run, self._cursor, self._job = prompts, run, run.planner.first, job
        self._steps: Iterator[Step] | None = None
        self._checked = False

    def __next__(self) -> dict[str, Any]:
        self._checked = self._checked or self._job.check(self.get_state)
        steps, self._steps = self._steps or self._run.steps(self._cursor), None  # after an error, they begin anew
        step = next(steps)
        batch = self._prompts.batch(self._run, step)
        self._steps, self._cursor = steps, step.after
        return batch

    def get_state(self) -> dict[str, Any]:
        return self._run.state(self._cursor)

    def set_state(self, state: dict[str, Any]) -> None:
        self._run, self._cursor = restored(self._run, state)
        self._steps, self._checked = None, False


class _Planned(Part):
    """Takes a position for each unit of a field of any kind. It is only planned, so it writes nothing."""

    key = "field"
    field: str

    def bind(self, binder: Binder) -> Spans:
        return Spans([binder.span({}, Size(binder.read(self.field, Field).slot))])


def _one_to_a_row(config: PipelineConfig, rows: int) -> PipelineConfig:
    """The config in pad mode, without its stages and without what only training wants."""

    def for_prompts(choice: Any) -> Any:
        is_cut = choice.too_long == "split" or config.batch.mode == "stream"  # a record gives one prompt
        return choice.model_copy(update={"dropout": {}, "augment": None} | ({"too_long": "truncate"} if is_cut else {}))

    batch = type(config.batch)(
        mode="pad", rows=rows, length=config.batch.length, side_lengths=config.batch.side_lengths
    )
    sources = tuple(map(for_prompts, config.sources))
    return for_prompts(config).model_copy(update={"batch": batch, "sources": sources, "stages": ()})


def _with_only(config: PipelineConfig, source: Any, trained: BoundSource) -> PipelineConfig:
    """One epoch of another source, in this config's order. Its layout is a single field, so it needs no target."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise ConfigError(f"source: expected a path, or a dict such as {{'split': 'test'}}, found {source!r:.80}.")
    keys = {"path": config.sources[trained.number].path, **source} if isinstance(source, Mapping) else {"path": source}
    if unknown := keys.keys() - {"path", "split", "filter", "subset", "epochs"}:
        raise ConfigError(f"source: expected the keys path, split, filter, subset and epochs, found {sorted(unknown)}.")
    keys["path"] = str(keys["path"])
    snapshot = Snapshot(keys["path"])
    read = [name for name, field in trained.layout.fields.items() if not field.is_single_value]
    shared = [name for name in read if name in snapshot.fields]
    if not shared:
        raise ConfigError(f"{snapshot} has none of the fields that the layout reads: {read}.")
    field = max(shared, key=lambda name: snapshot.fields[name].holds_tokens)
    batch = {"mode": "pad", "rows": config.batch.rows, "length": MAX_LENGTH}
    data = {"sources": [keys], "layout": Layout(parts=(_Planned(field=field),)), "batch": batch}
    checked = with_paths(configuration.validate(PipelineConfig, data, "prompts"), Path.cwd())
    return checked.model_copy(update={"seed": config.seed, "shuffle": config.shuffle})
