"""The keys of one source. Most of them can also stand at the top of the config, for all sources."""

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import NonNegativeInt

from jaxdata.configuration import Strict
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.presets import normalized
from jaxdata.plan.conditions import Conditions
from jaxdata.plan.config.choices import Augment, Context, Crop, Reference
from jaxdata.plan.config.values import Epochs, Path, Probability, TooLong, Weight, shorthand


def _layout(value: Any) -> Any:
    if not isinstance(value, Layout | str | Mapping):
        raise ValueError(f"expected a preset's name or a mapping, found {value!r}")
    return normalized(value)


LayoutSpec = Annotated[Any, pydantic.AfterValidator(_layout)]


class SharedKeys(Strict):
    """The keys that can stand at the top of the config, where they hold for all sources, or in one source."""

    split: str = "train"
    """The split to read. An empty one is an error."""
    layout: LayoutSpec = None
    """How an example becomes arrays: a preset's name, or a mapping. Sources may have different layouts, as long as
    their arrays agree."""
    reference: Annotated[Reference | None, shorthand(lambda name: None if name == "none" else {str(name): True})] = None
    """Where each example's reference comes from. By default it has none."""
    filter: Conditions = {}
    """A condition for each field that is tested, or for `id`, `group` or `duration`. An example takes part if it passes
    all of them. The filters at the top of the config and in a source both hold."""
    context: Annotated[Context | None, shorthand(lambda by: None if by == "none" else {"by": by})] = None
    """Gives examples the earlier turns of their conversation."""
    subset: Annotated[int, pydantic.Field(ge=1, strict=True)] | Annotated[float, pydantic.Field(gt=0, le=1)] | None = (
        None
    )
    """A number of the examples that pass the filter, or a share of them written as a float. It follows `seed`, and is
    the same in each epoch. Above 2^21 examples, a share is each example's chance, and a number is drawn from as many
    evenly spread pages as it takes, which are read at the start."""
    crop: Annotated[Crop | None, shorthand(lambda frames: {"frames": frames})] = None
    """Takes a random stretch of longer audio. A bare number counts frames."""
    dropout: dict[str, Probability] = {}
    """The probability of dropping `reference`, or a text field or a value by its name. Each is drawn on its own, and
    `all` drops them together. Where no field is named `text`, that name stands for all text fields. Dropped text has no
    tokens, and a dropped value is null."""
    augment: Annotated[Augment | None, shorthand(lambda name: None if name == "none" else name)] = None
    """Speed perturbation, noise and reverberation for a layout that reads a waveform."""


class SourceConfig(SharedKeys):
    """One dataset in a run: `{name: web, path: data/web, weight: 8}`. A bare path stands for `{path: PATH}`."""

    name: Annotated[str, pydantic.Field(pattern=r"^[\w.-]+$")] | None = None
    """What states, stages, reports and metrics call the source. By default it is known by its place in the list."""
    path: Path | None = None
    """The dataset's folder or URL."""
    convert: Path | dict[str, Any] | None = None
    """In place of `path`: a conversion config or its file, which runs on first use."""
    weight: Weight | dict[NonNegativeInt, Weight] | None = None
    """Its weight in a mixture, or a schedule such as `{0: 1, 50000: 0.2}` with the weight from some steps on. A
    schedule acts within a few steps, and in bucket mode within some dozens, while a stage acts exactly at its step.
    Without weights, sources are concatenated."""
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
