"""The keys that ask for a choice about each example: its reference, its context, its crop and its augmentation."""

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import PositiveInt

from jaxdata.configuration import Strict, as_tuple
from jaxdata.layouts.parts import REFERENCE, REFERENCE_TEXT
from jaxdata.plan.conditions import Conditions
from jaxdata.plan.config.values import Path, Positive, Probability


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
