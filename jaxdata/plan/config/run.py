"""The keys of a whole run: its sources, their order and mixture, and its stages."""

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from jaxdata.configuration import Strict, as_tuple, describe
from jaxdata.errors import suggest
from jaxdata.plan.conditions import both
from jaxdata.plan.config.batch import Batch
from jaxdata.plan.config.source import SharedKeys, SourceConfig
from jaxdata.plan.config.values import Epochs, Path, TooLong, Weight, shorthand


def _as_count(value: Any) -> Any:
    """YAML reads `9e12` as text."""
    return float(value) if isinstance(value, str) and "e" in value.lower() else value


LargeCount = Annotated[PositiveInt, pydantic.BeforeValidator(_as_count)]
Temperature = Annotated[float, pydantic.Field(ge=0.05, allow_inf_nan=False)]


class Shuffle(Strict):
    """The order of examples. `shuffle: true` stands for `{order: random}`, and `false` for `{order: stored}`."""

    order: Literal["random", "stored", "id_hash"] = "random"
    """How each epoch is ordered.

    - `random`: a new permutation in each epoch.
    - `stored`: as in the dataset. Rows are packed strictly in that order, so they are less full.
    - `id_hash`: the Higgs trainer's order, by the SHA-256 of `"<seed>:<id>"`, and then by length within each `window`.
      Epoch e > 0 hashes `"<seed>:<e>:<id>"`. Each start and each epoch hashes all ids.
    """
    block: PositiveInt | None = None
    """So many neighbouring examples stay together, so that one request to a bucket serves many. Blocks are permuted,
    and about four at a time are shuffled and packed together."""
    pool: LargeCount | None = None
    """About so many examples of a source are open at once. A larger source is taken a pool at a time, and each pool
    is drawn evenly from the whole dataset. The default is 2^21, or 2^20 with a `reference` or a `context`. In a mixture
    of many sources it shrinks with a source's share, down to 2^16."""
    window: PositiveInt | None = None
    """With `id_hash`, so many examples are sorted by length together. The default is `batch.rows`."""

    @pydantic.model_validator(mode="after")
    def _keys_suit_the_order(self) -> "Shuffle":
        if (self.block and self.order != "random") or (self.window and self.order != "id_hash"):
            raise ValueError("`block` goes with `order: random`, and `window` with `order: id_hash`")
        if self.pool and self.order == "id_hash":
            raise ValueError("`order: id_hash` sorts the whole dataset, so it takes no `pool`")
        if self.pool and self.block and self.pool < self.block:
            raise ValueError(f"a `pool` holds whole blocks, so it must be at least `block`, which is {self.block}")
        return self


class Mix(Strict):
    """What the weights of a mixture mean: `mix: {by: positions, temperature: 2}`."""

    by: Literal["examples", "positions"] = "examples"
    """What the weights count."""
    temperature: Temperature | None = None
    """Shares go with `weight ** (1 / temperature)`. Without weights, a source's weight is its size. It needs two
    sources or more."""


class Stage(Strict):
    """Changes the run from some point on: `{step: 2000, batch: {rows: 1024}}`. What it does not name stays."""

    step: LargeCount | None = None
    """The stage's first step."""
    positions: LargeCount | None = None
    """In place of `step`: the stage begins with the first step after so many positions have been delivered."""
    batch: dict[str, Any] = {}
    """Keys of `batch` with their new values."""
    weights: dict[Annotated[str, pydantic.BeforeValidator(str)], Weight] = {}
    """New weights, by the name of the source."""
    temperature: Temperature | None = None
    """The new `mix.temperature`."""

    @pydantic.model_validator(mode="after")
    def _says_when_and_what(self) -> "Stage":
        if (self.step is None) == (self.positions is None):
            raise ValueError("expected either `step` or `positions`")
        if not (self.batch or self.weights or self.temperature):
            raise ValueError("a stage changes `batch`, `weights` or `temperature`, and this one has none of them")
        return self


class Damaged(Strict):
    """What to do with records that fail their checksum: `damaged: {skip: 100}`."""

    skip: NonNegativeInt
    """Up to so many damaged examples become padding without loss, and are logged. The plan stays as it is."""


class PipelineConfig(SharedKeys):
    """A run: which datasets to read, how to lay their examples out, and what shape the batches have.

    ```python
    jaxdata.Pipeline.from_config({"sources": ["data/books"], "layout": "text", "batch": {"rows": 8, "length": 1024}})
    ```
    """

    sources: Annotated[tuple[Annotated[SourceConfig, shorthand(lambda path: {"path": path})], ...], as_tuple]
    """The datasets. Without weights they are concatenated and share their epochs, so no two may hold the same example.
    With weights, each has epochs of its own, and one that has finished drops out."""
    batch: Batch
    """The shape of a batch, and how examples fill it."""
    shuffle: Annotated[
        Shuffle, shorthand(lambda on: {"order": {"True": "random", "False": "stored"}.get(str(on), on)})
    ] = Shuffle()
    """The order of examples."""
    mix: Mix = Mix()
    """What the weights of a mixture mean."""
    seed: int = 0
    """Seeds the order and every random choice."""
    epochs: Epochs | None = 1
    """How often each example comes. With 2.5 the run ends halfway through the third epoch, and with `null` never."""
    too_long: TooLong = "error"
    """What to do with an example that exceeds a row. `pipeline.left_out` counts what is skipped or cut off.

    - `error` refuses the run. In a source of several pools, it may do so only when that example's pool is opened.
    - `skip` leaves the example out.
    - `split` cuts it into pieces, each of which is an example. Every token is still a target once.
    - `truncate` keeps only the first piece.

    Documents and audio without a transcript can be cut, unless the source has a `reference` or a `context`. A chat is
    never split, since its replies would lose their prompt.
    """
    stages: tuple[Stage, ...] = ()
    """Later stretches of the run with other rows, another length or other weights, in order."""
    damaged: Damaged | None = None
    """What to do with damaged records. By default they are an error."""
    random_key: bool = False
    """Adds the array `random_key`, with two uint32 per example that are new in each epoch.
    `jax.random.wrap_key_data` takes them."""
    source_ids: bool = False
    """Adds the array `source_ids`: the number of each position's source, and -1 on padding."""
    tokenizer: Path | None = None
    """Refuses datasets that were made with another tokenizer."""
    shared_groups: bool = True
    """A group's name means the same in all sources. Refuses a group that is in this run's split in one source, and in
    another split in a second."""

    @property
    def mixed(self) -> bool:
        """Whether each source has a stream of epochs of its own. Otherwise they are concatenated."""
        return self.mix.temperature is not None or any(source.weight is not None for source in self.sources)

    @property
    def names(self) -> list[str]:
        """Each source's `name`, or else its place in the list."""
        return [source.name or str(number) for number, source in enumerate(self.sources)]

    def source(self, number: int) -> SourceConfig:
        """A source with the keys that it leaves to the top of the config, and with both filters."""
        source = self.sources[number]
        keys = {*SharedKeys.model_fields, "epochs", "too_long"} - source.model_fields_set
        return source.model_copy(
            update={key: getattr(self, key) for key in keys} | {"filter": both(self.filter, source.filter)}
        )

    def all_sources(self) -> list[SourceConfig]:
        """Every source as `source` gives it."""
        return [self.source(number) for number in range(len(self.sources))]

    def with_batch(self, **keys: Any) -> "PipelineConfig":
        """The same config with other values for some keys of `batch`. They are not checked."""
        return self.model_copy(update={"batch": self.batch.model_copy(update=keys)})

    def in_last_stage(self) -> "PipelineConfig":
        return self.in_stage(len(self.stages))

    def in_stage(self, count: int) -> "PipelineConfig":
        """The config that holds once so many stages have begun. It has no stages itself."""
        config = self.model_copy(update={"stages": ()})
        for stage in self.stages[:count]:
            sources = tuple(
                source.model_copy(update={"weight": stage.weights[name]}) if name in stage.weights else source
                for name, source in zip(self.names, config.sources, strict=True)
            )
            batch = Batch.model_validate(config.batch.model_dump(exclude_unset=True) | stage.batch)
            mix = config.mix.model_copy(update={"temperature": stage.temperature or config.mix.temperature})
            config = config.model_copy(update={"sources": sources, "batch": batch, "mix": mix})
        return config

    @pydantic.model_validator(mode="after")
    def _keys_agree(self) -> "PipelineConfig":
        sources = self.all_sources()
        in_excerpts = [source for source in sources if source.context and source.context.windows]
        _refuse_first(
            {
                "`context.windows` goes with neither `reference` nor `subset`": any(
                    source.reference or source.subset for source in in_excerpts
                ),
                "`sources` is empty": not sources,
                "two sources have the same `name`": len(set(self.names)) < len(sources),
                "`layout` is missing": any(source.layout is None for source in sources),
                "give each source a `weight`, or none": len({source.weight is None for source in sources}) > 1,
                "at least one `weight` must be above 0 at step 0": all(source.weight_at(0) == 0 for source in sources),
                "a source has `epochs` of its own only in a mixture: give each a `weight`": (
                    not self.mixed and any(source.epochs != self.epochs for source in sources)
                ),
                "`mix` needs a `weight` for each source, or a `temperature`": not self.mixed and self.mix != Mix(),
                "`mode: stream` has no whole examples, so neither `max_segments` nor `random_key`": (
                    self.batch.mode == "stream" and bool(self.batch.max_segments or self.random_key)
                ),
                "`mode: stream` keeps every token, so it does not go with `too_long: truncate`": (
                    self.batch.mode == "stream" and any(source.too_long == "truncate" for source in sources)
                ),
                "`order: id_hash` goes with neither a mixture nor `mode: stream`": (
                    self.shuffle.order == "id_hash" and (self.mixed or self.batch.mode == "stream")
                ),
            }
        )
        return self

    @pydantic.model_validator(mode="after")
    def _stages_can_follow(self) -> "PipelineConfig":
        for key in ("step", "positions"):
            starts = [start for stage in self.stages if (start := getattr(stage, key))]
            if any(earlier >= later for earlier, later in itertools.pairwise(starts)):
                raise ValueError(f"stages: each `{key}` must be greater than the one before, found {starts}")
        for number, stage in enumerate(self.stages):
            for name in stage.weights.keys() - set(self.names):
                raise ValueError(f"stages.{number}.weights: no source is named {name!r}. {suggest(name, self.names)}")
            try:
                staged = self.in_stage(number + 1)
            except pydantic.ValidationError as error:
                raise ValueError(f"stages.{number}.batch: {describe(error)}") from None
            _refuse_first(
                {
                    f"stages.{number}.weights: give each source a `weight` to begin with": (
                        bool(stage.weights) and self.sources[0].weight is None
                    ),
                    f"stages.{number}.temperature needs a mixture of two sources or more": (
                        bool(stage.temperature) and not (self.mixed and len(self.sources) > 1)
                    ),
                    f"stages.{number}: at least one `weight` must be above 0": all(
                        source.weight == 0 for source in staged.sources
                    ),
                }
            )
        return self


def _refuse_first(faults: Mapping[str, bool]) -> None:
    for message, found in faults.items():
        if found:
            raise ValueError(message)
