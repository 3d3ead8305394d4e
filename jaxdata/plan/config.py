"""The pipeline config. Everything in it decides the batches, so nothing about hosts or threads belongs here."""

import itertools
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from jaxdata.configuration import Strict, as_tuple, describe
from jaxdata.errors import suggest
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import REFERENCE, REFERENCE_TEXT
from jaxdata.layouts.presets import normalized
from jaxdata.plan.conditions import Conditions, both

MAX_LENGTH = 1 << 24
MAX_ROWS = 1 << 20

Weight = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Length = Annotated[int, pydantic.Field(ge=1, le=MAX_LENGTH)]
RowCount = Annotated[int, pydantic.Field(ge=1, le=MAX_ROWS)]
Probability = Annotated[float, pydantic.Field(ge=0, le=1)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
Temperature = Annotated[float, pydantic.Field(ge=0.05, allow_inf_nan=False)]
TooLong = Literal["error", "skip", "split", "truncate"]
Epochs = PositiveInt | Positive
Path = Annotated[str, pydantic.BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]


def _layout(value: Any) -> Any:
    if not isinstance(value, Layout | str | Mapping):
        raise ValueError(f"expected a preset's name or a mapping, found {value!r}")
    return normalized(value)


LayoutSpec = Annotated[Any, pydantic.AfterValidator(_layout)]


def _as_count(value: Any) -> Any:
    """YAML reads `9e12` as text."""
    return float(value) if isinstance(value, str) and "e" in value.lower() else value


LargeCount = Annotated[PositiveInt, pydantic.BeforeValidator(_as_count)]


def _shorthand(expand: Any) -> pydantic.BeforeValidator:
    """Lets a bare value stand for the mapping that `expand` makes of it."""
    return pydantic.BeforeValidator(
        lambda value: value if isinstance(value, Mapping | Strict | None) else expand(value)
    )


class Batch(Strict):
    """The shape of a global batch, and how examples fill it: `batch: {rows: 64, length: 2048}`."""

    mode: Literal["pack", "pad", "bucket", "stream"] = "pack"
    """What a row holds. The presets of models that cannot keep packed examples apart default to `pad`.

    - `pack`: whole examples, chosen so that the row is full.
    - `pad`: one example.
    - `bucket`: one example, in the shortest of a few batch shapes that holds it. The lengths are the multiples of 8
      that waste least on a sample of the index.
    - `stream`: the next `length + 1` tokens of all documents end to end, or `length` where labels are not shifted.
      Labels run on across documents, and the tail of an epoch or of a large pool is one more, padded row.
    """
    rows: RowCount
    """The rows of the global batch. The number of hosts must divide it. In bucket mode these are the rows of the
    longest shape, and the other shapes have multiples of it."""
    length: Length
    """The positions in a row."""
    max_segments: PositiveInt | None = None
    """In pack mode, the most examples in a row. There is no limit by default, or one of 64 if examples have values."""
    side_lengths: dict[str, Length] = {}
    """The length of each side of the layout, such as `{encoder: 256}`. The default is the layout's, or `length`."""
    buckets: Annotated[int, pydantic.Field(ge=1, le=64)] = 8
    """In bucket mode, the most shapes."""
    positions: PositiveInt | None = None
    """In bucket mode, the most positions in a batch. The default is `rows * length`."""
    balance: Literal["attention"] | None = None
    """`attention` orders each step's rows so that every rank gets about the same sum of squared segment lengths. One
    order serves every power-of-two number of ranks. With block shuffle, each host then reads from more blocks."""

    @pydantic.model_validator(mode="after")
    def _budget_holds_the_longest(self) -> "Batch":
        if self.mode != "bucket" and (self.positions or self.buckets != 8):
            raise ValueError(f"`buckets` and `positions` are for `mode: bucket`, found `mode: {self.mode}`")
        if self.positions is not None and self.positions < self.rows * self.length:
            raise ValueError(f"`positions` must be at least rows * length = {self.rows * self.length}")
        return self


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
        return self


class Reference(Strict):
    """Where an example's reference comes from. `reference: same_group` stands for `{same_group: true}`.

    A drawn reference is another example that takes part in the run, and with which the pair fits a row. An example goes
    through its candidates in turn, one per epoch. In bucket mode, one with four or more candidates tries two per epoch,
    and keeps the one that needs less padding. An example without a candidate goes without a reference, and
    `pipeline.shares(step)` counts those.
    """

    same_group: bool = False
    """Draws an example of the same group. If the dataset has a field `speaker`, that must be the same too."""
    same: Annotated[tuple[str, ...], as_tuple] = ()
    """Draws an example that agrees in all these string, category or number fields, or in `group`. A null agrees with
    nothing."""
    field: str | None = None
    """A string field with the id of the reference. A null means none. An id that is missing or in another split is an
    error, unless deriving the dataset removed or moved it. A filter on names holds for this reference too."""
    codes: str | None = None
    """A field of the example itself that holds its reference."""
    text: str | None = None
    """With `codes`, the field that holds the reference's transcript."""
    max_frames: PositiveInt | None = None
    """A longer reference is cropped at random, and loses its transcript."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drawn_by_default(cls, data: Any) -> Any:
        return {"same_group": True, **data} if isinstance(data, Mapping) and data.keys() == {"max_frames"} else data

    @pydantic.model_validator(mode="after")
    def _one_kind(self) -> "Reference":
        if sum(map(bool, (self.same_group, self.same, self.field, self.codes))) != 1 or (self.text and not self.codes):
            raise ValueError(
                "expected one of `same_group`, `{same: [NAME, ...]}`, `{field: NAME}` and `{codes: NAME, text: NAME}`"
            )
        return self

    @property
    def is_drawn(self) -> bool:
        """Whether the plan chooses the reference. Otherwise the data names it."""
        return self.same_group or bool(self.same)

    @property
    def fields(self) -> dict[str, str] | bool:
        """The example's own fields that hold the reference, by role, or True if it is another record."""
        own = {REFERENCE: self.codes, REFERENCE_TEXT: self.text}
        return {role: field for role, field in own.items() if field} or True


class Context(Strict):
    """Makes examples the turns of conversations: `context: {by: call, order: start, turns: 8}`.

    The layout needs a `repeat` part. Turns come from the same split, and one that the filter leaves out is skipped. A
    turn whose `by` or `order` is null stands alone.
    """

    by: str
    """The string, category or number field that names an example's conversation, or `group`. In a source of several
    pools, `group` needs only the pages that hold the open conversations, while a field is read whole, once."""
    order: str | None = None
    """The number field that orders a conversation's turns. Turns with equal numbers are no context for each other. By
    default, turns are in stored order."""
    turns: PositiveInt | None = None
    """The most earlier turns that an example sees. With `windows`, the most turns in an excerpt."""
    windows: bool = False
    """Each conversation comes once per epoch, cut at turn borders into excerpts that fit a row. Otherwise each turn
    comes once, after the latest earlier turns that fit. It goes with neither `reference` nor `subset`."""
    loss: Conditions = {}
    """With `windows`, the turns that have loss, written like a filter. By default all have."""

    @pydantic.model_validator(mode="after")
    def _loss_needs_windows(self) -> "Context":
        if self.loss and not self.windows:
            raise ValueError("`loss` goes with `windows: true`. Otherwise the loss is on each example's own turn")
        return self


class Crop(Strict):
    """Takes a random stretch of longer audio, a new one in each epoch: `crop: {seconds: 2}`.

    All fields that run in time keep the same stretch, whatever their rates. A crop is refused where the layout reads a
    transcript or drops repeated frames.
    """

    frames: PositiveInt | None = None
    """The length in frames or samples of the layout's own audio."""
    seconds: Positive | None = None
    """The length in seconds. It is rounded down to whole frames of the field with the lowest rate."""

    @pydantic.model_validator(mode="after")
    def _one_length(self) -> "Crop":
        if (self.frames is None) == (self.seconds is None):
            raise ValueError("expected either `frames` or `seconds`")
        return self


class Reverb(Strict):
    """Convolves an example's waveform with a room's response: `reverb: {path: data/rooms, chance: 0.3}`."""

    path: Path
    """The dataset of clips, of which each example gets one at random."""
    field: str | None = None
    """The audio field of that dataset. By default, its only one."""
    split: str = "train"
    """The split of that dataset."""
    chance: Probability = 1.0
    """The share of examples that it is applied to."""


class Noise(Reverb):
    """Adds a stretch of another clip to an example's waveform: `noise: {path: data/noise, snr: [5, 20]}`."""

    snr: Annotated[
        tuple[pydantic.FiniteFloat, pydantic.FiniteFloat],
        pydantic.BeforeValidator(lambda snr: (snr, snr) if isinstance(snr, int | float) else snr),
    ]
    """The signal-to-noise ratio in decibels: one number, or the two between which it is drawn evenly."""

    @pydantic.model_validator(mode="after")
    def _ascends(self) -> "Noise":
        if self.snr[0] > self.snr[1]:
            raise ValueError(f"expected the lower `snr` first, found {list(self.snr)}")
        return self


class Augment(Strict):
    """Changes each example's waveform at random, and anew in each epoch: `augment: {speed: [0.9, 1.0, 1.1]}`."""

    speed: Annotated[tuple[Annotated[float, pydantic.Field(ge=0.25, le=4, multiple_of=0.001)], ...], as_tuple] = ()
    """The speeds, of which each example gets one. Pitch changes with it. An example must fit a row at the slowest, and
    a `crop` is as long at any speed."""
    noise: Noise | None = None
    """Noise from another dataset."""
    reverb: Reverb | None = None
    """Room responses from another dataset."""


class Mix(Strict):
    """What the weights of a mixture mean: `mix: {by: positions, temperature: 2}`."""

    by: Literal["examples", "positions"] = "examples"
    """What the weights count."""
    temperature: Temperature | None = None
    """Shares go with `weight ** (1 / temperature)`. Without weights, a source's weight is its size. It needs two
    sources or more."""


class Choice(Strict):
    """The keys that can stand at the top of the config, where they hold for all sources, or in one, where they win."""

    split: str = "train"
    """The split to read. An empty one is an error."""
    layout: LayoutSpec = None
    """How an example becomes arrays: a preset's name, or a mapping. Sources may have different layouts, as long as
    their arrays agree."""
    reference: Annotated[Reference | None, _shorthand(lambda name: None if name == "none" else {str(name): True})] = (
        None
    )
    """Where each example's reference comes from. By default it has none."""
    filter: Conditions = {}
    """A condition for each field that is tested, or for `id`, `group` or `duration`. An example takes part if it passes
    all of them. The filters at the top of the config and in a source both hold."""
    context: Annotated[Context | None, _shorthand(lambda by: None if by == "none" else {"by": by})] = None
    """Gives examples the earlier turns of their conversation."""
    subset: Annotated[int, pydantic.Field(ge=1, strict=True)] | Annotated[float, pydantic.Field(gt=0, le=1)] | None = (
        None
    )
    """A number of the examples that pass the filter, or a share of them written as a float. It follows `seed`, and is
    the same in each epoch. Above 2^21 examples, a share is each example's chance, and a number is drawn from as many
    evenly spread pages as it takes, which are read at the start."""
    crop: Annotated[Crop | None, _shorthand(lambda frames: {"frames": frames})] = None
    """Takes a random stretch of longer audio. A bare number counts frames."""
    dropout: dict[str, Probability] = {}
    """The probability of dropping `reference`, or a text field or a value by its name. Each is drawn on its own, and
    `all` drops them together. Where no field is named `text`, that name stands for all text fields. Dropped text has no
    tokens, and a dropped value is null."""
    augment: Annotated[Augment | None, _shorthand(lambda name: None if name == "none" else name)] = None
    """Speed perturbation, noise and reverberation for a layout that reads a waveform."""


class SourceConfig(Choice):
    """One dataset in a run: `{name: web, path: data/web, weight: 8}`. A bare path stands for `{path: PATH}`."""

    name: Annotated[str, pydantic.Field(pattern=r"^[\w.-]+$")] | None = None
    """What states, stages, reports and metrics call the source. By default it is known by its place in the list."""
    path: Path | None = None
    """The dataset's folder or URL."""
    convert: Path | dict[str, Any] | None = None
    """In place of `path`: a conversion config or its file, which runs on first use."""
    weight: Weight | dict[NonNegativeInt, Weight] | None = None
    """Its weight in a mixture, or a schedule such as `{0: 1, 50000: 0.2}` with the weight from some steps on. A
    schedule acts within a step or two, and in bucket mode within some dozens. Without weights, sources are
    concatenated."""
    epochs: Epochs | None = None
    """In a mixture, its own number of epochs."""
    too_long: TooLong = "error"
    """Its own rule for examples that exceed a row. By default, the one at the top of the config holds."""

    @pydantic.model_validator(mode="after")
    def _names_one_dataset(self) -> "SourceConfig":
        if (self.path is None) == (self.convert is None):
            raise ValueError("expected either `path` or `convert`")
        if isinstance(self.weight, dict) and 0 not in self.weight:
            raise ValueError("a schedule of weights begins at step 0")
        return self

    def weight_at(self, step: int) -> float | None:
        if isinstance(self.weight, dict):
            return self.weight[max(first for first in self.weight if first <= step)]
        return self.weight

    def has_weight_from(self, step: int) -> bool:
        """Whether it has a weight above 0 at this step or at any later one."""
        boundaries = [first for first in self.weight if first > step] if isinstance(self.weight, dict) else []
        return any(self.weight_at(when) != 0 for when in (step, *boundaries))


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


class PipelineConfig(Choice):
    """A run: which datasets to read, how to lay their examples out, and what shape the batches have.

    ```python
    jaxdata.Pipeline.from_config({"sources": ["data/books"], "layout": "text", "batch": {"rows": 8, "length": 1024}})
    ```
    """

    sources: Annotated[tuple[Annotated[SourceConfig, _shorthand(lambda path: {"path": path})], ...], as_tuple]
    """The datasets. Without weights they are concatenated and share their epochs, so no two may hold the same example.
    With weights, each has epochs of its own, and one that has finished drops out."""
    batch: Batch
    """The shape of a batch, and how examples fill it."""
    shuffle: Annotated[
        Shuffle, _shorthand(lambda on: {"order": {"True": "random", "False": "stored"}.get(str(on), on)})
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
        keys = {*Choice.model_fields, "epochs", "too_long"} - source.model_fields_set
        return source.model_copy(
            update={key: getattr(self, key) for key in keys} | {"filter": both(self.filter, source.filter)}
        )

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
        sources = [self.source(number) for number in range(len(self.sources))]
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
