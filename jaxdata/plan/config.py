"""The pipeline config. Everything in it decides the batches, so nothing about hosts or threads belongs here."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from jaxdata.configuration import Strict, as_tuple
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import REFERENCE, REFERENCE_TEXT
from jaxdata.layouts.presets import normalized
from jaxdata.plan.conditions import Conditions

MAX_LENGTH = 1 << 24
MAX_ROWS = 1 << 20

Weight = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Length = Annotated[int, pydantic.Field(ge=1, le=MAX_LENGTH)]
RowCount = Annotated[int, pydantic.Field(ge=1, le=MAX_ROWS)]
Probability = Annotated[float, pydantic.Field(ge=0, le=1)]
Path = Annotated[str, pydantic.BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]


def _layout(value: Any) -> Any:
    if not isinstance(value, Layout | str | Mapping):
        raise ValueError(f"expected a preset's name or a mapping, found {value!r}")
    return normalized(value)


LayoutSpec = Annotated[Any, pydantic.AfterValidator(_layout)]


def _shorthand(expand: Any) -> pydantic.BeforeValidator:
    return pydantic.BeforeValidator(
        lambda value: value if isinstance(value, Mapping | Strict | None) else expand(value)
    )


class Batch(Strict):
    mode: Literal["pack", "pad", "bucket", "stream"] = "pack"
    rows: RowCount
    """Of the global batch. In bucket mode, of the longest shape; the other shapes have multiples of it."""
    length: Length
    max_segments: PositiveInt | None = None
    side_lengths: dict[str, Length] = {}
    """Per side of the layout. Default: `length`."""
    buckets: Annotated[int, pydantic.Field(ge=1, le=64)] = 8
    positions: PositiveInt | None = None
    """The budget of a bucketed batch. Default: `rows * length`."""
    balance: Literal["attention"] | None = None
    """Orders each step's rows so that every rank gets about the same work."""

    @pydantic.model_validator(mode="after")
    def _budget_holds_the_longest(self) -> "Batch":
        if self.mode != "bucket" and (self.positions or self.buckets != 8):
            raise ValueError(f"`buckets` and `positions` are for `mode: bucket`, found `mode: {self.mode}`")
        if self.positions is not None and self.positions < self.rows * self.length:
            raise ValueError(f"`positions` must be at least rows * length = {self.rows * self.length}")
        return self


class Shuffle(Strict):
    order: Literal["random", "stored", "id_hash"] = "random"
    block: PositiveInt | None = None
    """Neighbouring examples that stay together, for object storage."""
    window: PositiveInt | None = None
    """With `id_hash`: examples that are sorted by length together. Default: `batch.rows`."""

    @pydantic.model_validator(mode="after")
    def _keys_suit_the_order(self) -> "Shuffle":
        if (self.block and self.order != "random") or (self.window and self.order != "id_hash"):
            raise ValueError("`block` goes with `order: random`, and `window` with `order: id_hash`")
        return self


class Reference(Strict):
    same_group: bool = False
    field: str | None = None
    """A string field with another example's id."""
    codes: str | None = None
    """With `text`, fields of the example itself."""
    text: str | None = None
    max_frames: PositiveInt | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drawn_by_default(cls, data: Any) -> Any:
        return {"same_group": True, **data} if isinstance(data, Mapping) and data.keys() == {"max_frames"} else data

    @pydantic.model_validator(mode="after")
    def _one_kind(self) -> "Reference":
        if self.same_group + bool(self.field) + bool(self.codes) != 1 or (self.text and not self.codes):
            raise ValueError("expected one of `same_group`, `{field: NAME}` and `{codes: NAME, text: NAME}`")
        return self

    @property
    def fields(self) -> dict[str, str] | bool:
        """As a `BoundLayout` takes it."""
        own = {REFERENCE: self.codes, REFERENCE_TEXT: self.text}
        return {role: field for role, field in own.items() if field} or True


class Context(Strict):
    """Makes examples the turns of conversations."""

    by: str
    """The field that names an example's conversation, or `group`."""
    order: str | None = None
    """The number field that orders a conversation's turns. Default: as stored."""
    turns: PositiveInt | None = None
    """The most earlier turns that an example sees. With `windows`, the most turns in a window."""
    windows: bool = False
    """Each conversation comes once per epoch, cut at turn borders into windows that fit a row."""
    loss: Conditions = {}
    """With `windows`: the turns that have a loss, as a filter. Default: all."""

    @pydantic.model_validator(mode="after")
    def _loss_needs_windows(self) -> "Context":
        if self.loss and not self.windows:
            raise ValueError("`loss` goes with `windows: true`. Otherwise the loss is on each example's own turn")
        return self


class Crop(Strict):
    frames: PositiveInt


class Mix(Strict):
    by: Literal["examples", "positions"] = "examples"
    temperature: Annotated[float, pydantic.Field(ge=0.05, allow_inf_nan=False)] | None = None
    """Shares go with weight ** (1 / temperature). Without weights, a source's weight is its size."""


class Choice(Strict):
    """What a source may set for itself, and else takes from the top of the config."""

    split: str = "train"
    layout: LayoutSpec = None
    reference: Annotated[Reference | None, _shorthand(lambda name: None if name == "none" else {str(name): True})] = (
        None
    )
    filter: Conditions = {}
    context: Annotated[Context | None, _shorthand(lambda by: None if by == "none" else {"by": by})] = None
    subset: Annotated[int, pydantic.Field(ge=1, strict=True)] | Annotated[float, pydantic.Field(gt=0, le=1)] | None = (
        None
    )
    """A seeded random number or share of the examples that pass the filter."""
    crop: Annotated[Crop | None, _shorthand(lambda frames: {"frames": frames})] = None
    dropout: dict[str, Probability] = {}
    """By `reference`, `text`, a value's name, or `all` for all of these at once."""


class SourceConfig(Choice):
    path: Path | None = None
    convert: Path | dict[str, Any] | None = None
    """A conversion config, which runs on first use."""
    weight: Weight | dict[NonNegativeInt, Weight] | None = None
    """One weight, or the weight from each of some steps on."""
    epochs: PositiveInt | None = None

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
        turns = [first for first in self.weight if first > step] if isinstance(self.weight, dict) else []
        return any(self.weight_at(when) != 0 for when in (step, *turns))


class PipelineConfig(Choice):
    sources: Annotated[tuple[Annotated[SourceConfig, _shorthand(lambda path: {"path": path})], ...], as_tuple]
    batch: Batch
    shuffle: Annotated[
        Shuffle, _shorthand(lambda on: {"order": {"True": "random", "False": "stored"}.get(str(on), on)})
    ] = Shuffle()
    mix: Mix = Mix()
    seed: int = 0
    epochs: PositiveInt | None = 1
    too_long: Literal["error", "skip", "split"] = "error"
    random_key: bool = False
    """Each example comes with `random_key`, two uint32 that are new in each epoch."""
    source_ids: bool = False
    """Adds the array `source_ids`: the number of each position's source, and -1 on padding."""
    tokenizer: Path | None = None
    """Datasets made with another tokenizer are refused."""
    shared_groups: bool = True
    """A group's name means the same in all sources, so it must have the same split in all."""

    @property
    def mixed(self) -> bool:
        return self.mix.temperature is not None or any(source.weight is not None for source in self.sources)

    def source(self, number: int) -> SourceConfig:
        """A source with the keys that it leaves to the top of the config. Filters add up."""
        source = self.sources[number]
        keys = {*Choice.model_fields, "epochs"} - source.model_fields_set
        return source.model_copy(
            update={key: getattr(self, key) for key in keys} | {"filter": self.filter | source.filter}
        )

    @pydantic.model_validator(mode="after")
    def _sources_agree(self) -> "PipelineConfig":
        sources = [self.source(number) for number in range(len(self.sources))]
        in_windows = [source for source in sources if source.context and source.context.windows]
        tested_twice = any(self.filter.keys() & source.filter.keys() & {"id", "group"} for source in self.sources)
        faults = {
            "`filter` tests `id` or `group` both at the top and in a source: give it in one place": tested_twice,
            "windows of conversations go with neither `reference` nor `subset`": any(
                source.reference or source.subset for source in in_windows
            ),
            "`sources` is empty": not sources,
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
            "`order: id_hash` goes with neither a mixture nor `mode: stream`": (
                self.shuffle.order == "id_hash" and (self.mixed or self.batch.mode == "stream")
            ),
        }
        for message, found in faults.items():
            if found:
                raise ValueError(message)
        return self
