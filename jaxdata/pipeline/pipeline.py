"""The pipeline: the one object that a training script needs."""

import functools
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata import configuration
from jaxdata.errors import ConfigError
from jaxdata.history.changes import changed
from jaxdata.history.resuming import begun, restored, resumed
from jaxdata.history.run import Run
from jaxdata.history.sources import OpenSources, with_default_mode, with_paths
from jaxdata.history.timeline import Timeline
from jaxdata.layouts.latents import LatentStats
from jaxdata.layouts.transforms import ApplyLayout
from jaxdata.pipeline import reports
from jaxdata.pipeline.batcher import Batch
from jaxdata.pipeline.batchers import batcher_of
from jaxdata.pipeline.description import BatchDescription
from jaxdata.pipeline.iterator import Batches, Options
from jaxdata.pipeline.transform import Transform
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.cursor import Cursor
from jaxdata.plan.source import BoundSource
from jaxdata.plan.window import Step

if TYPE_CHECKING:
    from jax.sharding import NamedSharding

    from jaxdata.pipeline.prompts import Prompts


class Pipeline:
    """A run's batches. Each is a function of the data, the config and the step, and of nothing else.

    ```python
    pipeline = jaxdata.Pipeline.from_config("run.yaml")
    batch = next(iter(pipeline.host_batches()))
    ```

    `batch_at`, `explain`, `segments`, `shares` and `num_steps` replay the plan from the nearest place that one of
    them has passed, at some millions of examples a second. They also reach back before a `change`. After `set_state`
    on one of this pipeline's iterators, they describe the run of that state.
    """

    def __init__(self, run: Run, start: Cursor) -> None:
        self.run, self.first_cursor = run, start
        self._timeline = self._own_timeline = Timeline(run, start)

    @classmethod
    def from_config(
        cls,
        config: configuration.ConfigLike,
        overrides: Iterable[str] = (),
        *,
        statistics: LatentStats | None = None,
        transform: Transform | None = None,
        state: dict[str, Any] | None = None,
    ) -> "Pipeline":
        """Opens the run that a dict or a YAML file describes, with `key=value` overrides.

        ```python
        pipeline = jaxdata.Pipeline.from_config("run.yaml", ["batch.rows=64"])
        ```

        `statistics` replace the latent statistics of the sources. `transform(example, rng)` may change an example's
        values before its layout. To change lengths it needs a method `lengths`, and `jaxdata.InProcesses` runs it on
        all cores. With `state`, the result is the run that saved it, as from `resume`. That is the quickest way to
        resume, since it opens none of the data with which the run began.
        """
        sources = _open(config, overrides, transform)
        if state is not None:
            return cls(*resumed(sources, state, statistics))
        run = begun(sources, statistics)
        batcher_of(run)  # refuses layouts whose arrays do not agree
        return cls(run, run.planner.first)

    @classmethod
    def describing(cls, config: configuration.ConfigLike, overrides: Iterable[str], state: Any) -> "Pipeline":
        """The run that saved `state`, for views. The config only finds its data, and may have changed since."""
        return cls(*resumed(_open(config, overrides), state, None, changing=True))

    def resume(self, state: dict[str, Any]) -> "Pipeline":
        """The run that saved `state`. Its iterators begin there.

        ```python
        batches = iter(pipeline.resume(state).host_batches())
        ```

        The config must be the one that saved the state, but for paths, and the pipeline must have a `transform` if that
        one had. After an append, the run goes on with the data that it had.
        """
        return Pipeline(*restored(self.run, state))

    def change(self, state: dict[str, Any], *, skip_steps: int = 0, allow: Collection[str] = ()) -> "Pipeline":
        """Continues the run that saved `state` under this config, on the newest data. Its iterators begin there.

        ```python
        longer = jaxdata.Pipeline.from_config("run.yaml", ["batch.length=32768"]).change(state)
        ```

        The change acts from the next batch on, and each source goes on from where it stood. Nothing is repeated or
        lost, except what was removed and the `skip_steps` next steps. With no other change, the batches after those
        are the original run's. A change adds some hundred bytes to the state, or about a kilobyte with 200 sources.

        **The config.** Weights, `mix`, `epochs`, `stages`, `source_ids` and all of `batch` but its mode may differ.
        A key that a stage has already set is changed in that stage. More `epochs` also extend a run that has finished,
        and fewer than it has had end it with the open window. Under another length, `too_long: split` cuts what is left
        of the open pool's documents anew, and later pools are cut for the new length from the start. With `too_long:
        skip`, the examples that now fit join from the open pool on.

        **Sources** may be added, dropped and reordered, but cannot turn from concatenated to mixed, or back. The steps
        just after a change are worked out from the window that was open, so they need a dropped dataset too. A state
        notes the path of each source that has a `name` for this. Pause any other with `weight: 0`. Its dataset can be
        deleted once a checkpoint lies some hundred steps further on, or in a concatenation, in the next epoch. The rows
        of the phases that rest on it can then no longer be told.

        **Appended data** joins the running epoch, among the pools that have not been opened. With a `subset` or
        `context.windows` it joins the next, as do examples that a derived dataset moves into the run's split.

        **Removals.** A filter may be tighter, and a dataset may be derived from the run's own. A `subset` then gains no
        example for those that it loses. A change that would bring a removed example back is refused. A state does not
        hold a list of over 1,000 values from a file, so add new values at the end of that file. Stream mode, `too_long:
        split` and `context.windows` need a derived dataset to have the same lengths.

        **Meaning.** A change that alters what the numbers in a batch mean is refused, unless `allow` names it:
        `"tokenizer"`, `"codec"`, `"classes"`, or a `"transform"` that has gone. If the transform states `lengths`,
        they must stay the same function for the whole run.

        A run of release 0.1 or 0.2 keeps that release's rules. Once `jaxdata upgrade` has given its datasets the new
        index, a change gives it today's rules, and pools from its next epoch on.
        """
        if skip_steps < 0:
            raise ConfigError(f"Expected skip_steps >= 0, found {skip_steps}. To go back, load an earlier state.")
        return Pipeline(*changed(self.run.sources, self.run.statistics, state, skip_steps, allow))

    def host_batches(
        self,
        host_index: int | None = None,
        host_count: int | None = None,
        *,
        threads: int | None = None,
        prefetch: int | None = None,
    ) -> Batches:
        """This host's rows of each global batch, as numpy arrays.

        ```python
        for batch in pipeline.host_batches():
            train(batch)
        ```

        The host's index and count default to those of the JAX or torch job. `threads` make `prefetch` batches ahead,
        and neither changes any batch.
        """
        from jaxdata.hosts.joining import place_in_job

        host, job = place_in_job(host_index, host_count)
        for rows, _ in self.shapes_ahead:
            host.check(rows)
        return self.batches(Options(host, threads, prefetch, job=job))

    def device_batches(
        self,
        sharding: "NamedSharding",
        *,
        microbatches: int | None = None,
        threads: int | None = None,
        prefetch: int | None = None,
    ) -> Batches:
        """Global `jax.Array`s, already on the devices. Each host reads only the rows that its devices hold.

        ```python
        batches = iter(pipeline.device_batches(NamedSharding(mesh, PartitionSpec("data"))))
        ```

        `sharding` is for `[rows, length]`, or with `microbatches`, for `[microbatches, rows / microbatches, length]`.
        """
        from jaxdata.hosts.placement import Placement

        placement = Placement(sharding, microbatches, self.shapes_ahead, self.description.sequences)
        return self.batches(Options(placement.host_rows, threads, prefetch, placement.put, job=placement.job))

    def prompts(
        self,
        repeats: int = 1,
        keep: Sequence[str] = (),
        *,
        source: Any = None,
        length: int | None = None,
        host_index: int | None = None,
        host_count: int | None = None,
    ) -> "Prompts":
        """Batches to generate from, for evaluation and GRPO. They resume on any number of hosts, as all batches do.

        ```python
        for batch in pipeline.prompts(repeats=4, keep=["answer"]):
            generated = generate(batch["input_ids"], batch["attention_mask"])
            rewards = map(reward, pipeline.layout.decode(generated), batch["answer"])
        ```

        A batch has `batch.rows` rows, in which each prompt comes `repeats` times in a row. It holds the arrays of
        `layout.prompt`, padded on the left to `length` (by default `batch.length`), with `attention_mask` and
        `positions`. `id` and each field in `keep` are lists, with texts as strings and classes by name. Spare rows of
        the last batch are padding, and have None in these lists.

        The prompts are this config's examples, with their references and context, and without dropout, `augment` or
        `stages`. `source` takes them from elsewhere: a path, or a dict of `path`, `split`, `filter`, `subset` and
        `epochs`. That data needs no target, and its drawn references come from this pipeline's first source.
        """
        from jaxdata.hosts.joining import place_in_job
        from jaxdata.pipeline.prompts import Prompts

        return Prompts(self, repeats, keep, source, length, *place_in_job(host_index, host_count))

    def batches(self, options: Options) -> Batches:
        """What `host_batches`, `device_batches` and the torch loader are built on."""
        return Batches(self.run, self.first_cursor, options, self._follow)

    def batch_at(self, step: int) -> Batch:
        """The global batch of any step, as in `pipeline.batch_at(41250)`.

        It needs the records that the step had, so it cannot reach back before a move to a derived dataset.
        """
        run, planned = self.planned_in_phase(step)
        batcher = batcher_of(run)
        return batcher.render(batcher.load([planned], [np.arange(planned.rows)]), 0, planned.rows, planned.length)

    def explain(self, step: int) -> list[list[str]]:
        """The ids of a step's examples, row by row, as in `pipeline.explain(41250)[0]`. It reads no record."""
        return [[segment.id for segment in row] for row in self.segments(step)]

    def segments(self, step: int) -> list[list[reports.Segment]]:
        """As `explain`, with each example's source, epoch, length and reference: `pipeline.segments(0)[0][0].id`."""
        run, planned = self.planned_in_phase(step)
        return reports.segments(run.planner, planned)

    def planned_in_phase(self, step: int) -> tuple[Run, Step]:
        """A step in the planner's own terms, with the phase of the run that holds it. Views are built on this."""
        return self._timeline.planned(step)

    def shares(self, step: int) -> list[reports.Share]:
        """What each source gives to the steps before `step`. Sources that have been dropped come last.

        ```python
        epochs = {share.name: share.epochs for share in pipeline.shares(1000)}
        ```
        """
        run, cursor = self._timeline.cursor_at(step)
        return reports.shares(run.planner, cursor)

    @property
    def num_steps(self) -> int | None:
        """One more than the last step's number, or None if the run never ends. It replays the whole run, once."""
        return self._timeline.num_steps

    @property
    def first_step(self) -> int:
        """Where this pipeline's iterators begin: 0, except after `resume` or `change`."""
        return self.first_cursor.step

    @property
    def config(self) -> PipelineConfig:
        """The config that the pipeline was made from, with absolute paths."""
        return self.run.sources.config

    @property
    def description(self) -> BatchDescription:
        """The arrays that every batch has, with their shapes, types and vocabulary."""
        return batcher_of(self.run).description

    @property
    def endless(self) -> bool:
        """Whether the run never ends. Unlike `num_steps`, this replays nothing."""
        return self.run.endless

    @property
    def first_state(self) -> dict[str, Any]:
        """The state of this pipeline's iterators before their first batch."""
        return self.run.state(self.first_cursor)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Every (rows, length) that a global batch can have, in any of the config's stages."""
        return list(self.stages_by_shape())

    @property
    def shapes_ahead(self) -> list[tuple[int, int]]:
        """As `shapes`, without those of the stages that the run has left behind."""
        return list(self.stages_by_shape(self.run.header.stage))

    def blank_batches(self) -> list[Batch]:
        """A global batch of padding in each of `shapes`, to compile with.

        A stage that changes only `side_lengths` or `max_segments` adds one more, since some arrays then differ.
        """
        batches: dict[Any, Batch] = {}
        for run in self._stages:
            batcher = batcher_of(run)
            for rows, length in run.shapes:
                if (shapes := tuple(batcher.description.shapes(rows, length).values())) not in batches:
                    batches[shapes] = batcher.render(batcher.blank(rows), 0, rows, length)
        return list(batches.values())

    @property
    def left_out(self) -> list[dict[str, int]]:
        """Per source, the examples of its split that the run does not use, by reason. It may read the whole index."""
        return [dict(source.selection.left_out) if source else {} for source in self._listed_sources]

    @property
    def statistics(self) -> LatentStats | None:
        """What latents are normalised with: pooled over the train splits that the run began with."""
        return self._timeline.run.statistics

    @property
    def layout(self) -> ApplyLayout:
        """The first source's layout for single examples: `layout.prompt(example)` and `layout.decode(generated)`."""
        return next(each for each in self.layouts if each is not None)

    @functools.cached_property
    def layouts(self) -> tuple[ApplyLayout | None, ...]:
        """As `layout`, for each source. One whose dataset has been deleted has None."""
        mixture = [source.layout for source in self._listed_sources if source]

        def layout_of(source: BoundSource) -> ApplyLayout:
            reference = source.config.reference
            own = reference.model_dump(include={"codes", "text"}, exclude_none=True) if reference else None
            return ApplyLayout(source.layout.layout, source.snapshot, own, self.statistics, mixture=mixture)

        return tuple(layout_of(source) if source else None for source in self._listed_sources)

    @property
    def _listed_sources(self) -> Sequence[BoundSource | None]:
        run = self._timeline.run
        return run.planner.sources[: run.header.listed_count]

    def stages_by_shape(self, first_stage: int = 0) -> dict[tuple[int, int], Run]:
        """For each shape, the first stage from this one on that has it. Views are built on this."""
        found: dict[tuple[int, int], Run] = {}
        for run in self._stages[first_stage:]:
            found |= {shape: run for shape in run.shapes if shape not in found}
        return found

    @functools.cached_property
    def _stages(self) -> list[Run]:
        return [self.run.in_stage(count) for count in range(len(self.run.staged_config.stages) + 1)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self.run, self.first_cursor)

    def _follow(self, run: Run) -> None:
        """An iterator has begun this run, or has been restored to it."""
        if run.known is None and len(run.header.phases) == 1:
            run.known = run.planner.first
            run.check_first_pools()
        if run is not self._timeline.run:
            self._timeline = self._own_timeline if run is self.run else Timeline(run)
            self.__dict__.pop("layouts", None)


def _open(
    config: configuration.ConfigLike, overrides: Iterable[str], transform: Transform | None = None
) -> OpenSources:
    data, folder = configuration.load(config, overrides)
    where = str(config) if isinstance(config, str | Path) else "pipeline config"
    checked = with_default_mode(configuration.validate(PipelineConfig, data, where))
    return OpenSources(with_paths(checked, folder), transform)
