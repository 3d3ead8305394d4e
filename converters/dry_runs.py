"""A dry run: a sample from across the source goes through the recipe, and nothing is written."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import yaml

from converters import config as configs
from converters.jobs import output
from converters.jobs.plan import JobPlan, describe
from converters.jobs.work import rejections
from converters.planning.planner import JobPlanner
from converters.reading.rows import Rows
from converters.recipes.recipe import Recipe
from converters.report import listed
from jaxdata.configuration import ConfigLike
from jaxdata.errors import Error, printable
from jaxdata.fields import Ragged
from jaxdata.store.format.column_groups import padded
from jaxdata.store.format.examples import ExampleColumns

SUSPECT_UNKNOWN_RATE = 0.05
_UNITS = 16
_ROWS = 20_000
_SLOW_ROWS = 8
"""The rows that are tried of each unit, where a codec or a function has to take them."""
_OVERHEAD = {"array_record": 85, "tensorstore": 25}
"""Bytes that the index and the store add to an example, beside its id."""


@dataclasses.dataclass
class DryRun:
    """What `dry_run` found. Printing it gives a summary."""

    config: dict[str, Any]
    """The id, group, split and fields, with all that was inferred."""
    sampled: int = 0
    reasons: Counter[str] = dataclasses.field(default_factory=Counter)
    examples: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """The first rejection for each reason."""
    texts: dict[str, Counter[str]] = dataclasses.field(default_factory=dict)
    """Per text field: its `empty` documents, `characters`, `tokens` and `unknown` tokens."""
    expected_examples: int | None = None
    expected_bytes: int | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    """Why the conversion would fail."""

    def __str__(self) -> str:
        rejected = f": {listed(dict(self.reasons))}" if self.reasons else ""
        lines = [f"Dry run: sampled {self.sampled:,} rows, rejected {self.reasons.total():,}{rejected}"]
        lines += [
            f"  {each['reason']}: {each['file']}, {each['place']}: {each['detail']}" for each in self.examples.values()
        ]
        for name, counts in self.texts.items():
            rate = counts["unknown"] / max(counts["tokens"], 1)
            lines.append(
                f"{name}: {counts['empty']:,} empty documents, {counts['characters'] / max(counts['tokens'], 1):.2f} "
                f"characters per token, unknown tokens {rate:.1%}"
                + (" (suspect: does the tokenizer suit this text?)" if rate > SUSPECT_UNKNOWN_RATE else "")
            )
        if self.expected_bytes is not None:
            lines.append(
                f"Expect about {self.expected_examples:,} examples and a size of {self.expected_bytes / 1e6:,.2f} MB."
            )
        return printable("\n".join([*self.notes, *lines]))


def dry_run(config: ConfigLike, overrides: Iterable[str] = ()) -> DryRun:
    """Tries a conversion on a sample from across its source, and writes nothing.

    ```python
    print(converters.dry_run("speech.yaml"))
    ```

    The result has the inferred fields, the rejections and an estimate of the size. Its `problems` say why the
    conversion would fail, such as a dataset of another config at the output.
    """
    loaded, source = configs.load(config, overrides)
    planner = JobPlanner(loaded, source)
    location, plan = planner.location, planner.origin.create()
    result = DryRun(plan.work.recipe.written())
    if plan.notes is None:
        result.notes.append(
            yaml.safe_dump({"fields": result.config["fields"]}, sort_keys=False, default_flow_style=None).rstrip()
        )
    result.notes += describe(plan).splitlines()
    _sample(plan, result)
    faults = sum(count for reason, count in result.reasons.items() if reason not in plan.work.deliberate)
    if faults > plan.config["max_rejected"] * result.sampled:
        result.problems.append(f"{faults / result.sampled:.1%} of the sample is rejected, more than `max_rejected`.")
    try:
        if (previous := output.existing(location, loaded.overwrite)) is not None:
            then = planner.plan(previous)
            if then is None:
                result.notes.append(f"{location} is up to date.")
            else:
                result.notes.append(f"{location} would be {'appended to' if then.base else 'written anew'}.")
    except Error as error:
        result.problems.append(str(error))
    return result


def _sample(plan: JobPlan, result: DryRun) -> None:
    work, units = plan.work, plan.units
    chosen = [units[i] for i in np.unique(np.linspace(0, len(units) - 1, _UNITS).astype(int))]
    is_slow = work.recipe.encodes_audio or work.recipe.calls_functions
    allowance = 1 if is_slow else _ROWS // len(chosen)
    covered = written = size = 0
    for unit in chosen:
        seen = share = 0
        for rows in filter(len, work.recipe.read(work.reader, unit, sample=True)):
            if is_slow:
                rows = rows.slice(0, _SLOW_ROWS)
            examples, _ = work.recipe.apply(work.reader, unit, rows)
            for rejection in rejections(unit, rows, examples.ids):
                result.reasons[rejection["reason"]] += 1
                result.examples.setdefault(rejection["reason"], rejection)
            _count_text(work.recipe, rows, examples, result)
            examples = examples.select(rows.kept)
            written += len(examples.ids) - examples.splits.null_count
            size += _size(work.recipe, examples) + _OVERHEAD[work.store] * len(examples.ids)
            seen, share = seen + len(rows), share + rows.size
            if seen >= allowance and share:
                break
        else:
            share = unit.size
        result.sampled += seen
        covered += share
    if covered:
        scale = sum(unit.size for unit in units) / covered
        result.expected_examples = round(written * scale)
        result.expected_bytes = round(size * scale) + sum(map(len, work.recipe.tokenizers.values()))


def _count_text(recipe: Recipe, rows: Rows, examples: ExampleColumns, result: DryRun) -> None:
    for name, maker in recipe.texts.items():
        ids: Any = examples.columns[name]
        texts = [text for text, sound in zip(maker.render(rows), rows.kept, strict=True) if sound and text is not None]
        values = ids.values[np.repeat(rows.kept, ids.lengths)]
        result.texts.setdefault(name, Counter()).update(
            empty=sum(not text.strip() for text in texts),
            characters=sum(map(len, texts)),
            tokens=len(values),
            unknown=int((values == maker.unknown).sum()),
        )


def _size(recipe: Recipe, examples: ExampleColumns) -> int:
    size = 2 * examples.ids.nbytes
    for name, column in examples.columns.items():
        if isinstance(column, Ragged):
            size += int(padded(column.lengths * recipe.fields[name].unit_bytes).sum())
            size += 0 if column.raw_text is None else _compressed_size(column.raw_text)
        else:
            size += column.nbytes
    return size


def _compressed_size(table: pa.Table) -> int:
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return stream.tell()
