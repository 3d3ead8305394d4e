"""The header of a state: all that holds for every step of a phase, and what leads back to the phases before."""

import functools
from typing import Any, NamedTuple

import pydantic

from jaxdata.configuration import Strict
from jaxdata.history.packing import pack_json, unpack_json, unpack_window
from jaxdata.history.patches import Edit, edited, edits_between
from jaxdata.history.released import ReleasedCursor
from jaxdata.plan.cursor import Cursor, Shapes
from jaxdata.plan.pages import Pooling


class Phase(Strict):
    """A stretch of the run that a change or a stage has begun."""

    first_step: int
    rows: int
    length: int | None = None
    """Plan versions 1 and 2 had one length throughout, and did not note it."""
    skipped: int = 0
    """So many steps just before `first_step` were left out."""
    met: str | None = None
    """The start of the window in which the phase before stood at `first_step`, packed."""
    goes_on: bool = False
    """The phase has the plan of the one before, and takes its cursor as it is."""
    links: int = 0
    """So many changes in a row have come while examples that the one before had carried over were still waiting."""
    undo: str | tuple[Edit, ...] | None = None
    """The edits that turn this phase's header into that of the phase before. Plan version 1 did not keep them."""
    weights: Any = pydantic.Field(None, exclude=True)
    """Plan versions 1 and 2 repeat the config's weights here."""

    @property
    def met_at(self) -> Cursor:
        """Where the phase before stood."""
        return Cursor(self.first_step, unpack_window(self.met or ""))


class StatisticsOrigin(Strict):
    """Where a run's latent statistics came from."""

    identity: str
    snapshots: tuple[str, ...]
    """The fingerprints of the sources that the run began with. Empty where the statistics were passed in."""
    values: str | None = None
    """The statistics themselves in base64, where there are several sources, of which one may be deleted."""


class EarlierSelection(Strict):
    """The examples of a source before some were removed."""

    fingerprint: str
    plan_version: int
    phase: int | None = None
    """The phase whose settings have the filter."""
    filter: dict[str, Any] = {}
    """Plan versions 1 and 2 hold the filter itself."""


class SavedVersion(NamedTuple):
    """A source's data from some point of its stream on."""

    first_epoch: pydantic.NonNegativeInt
    fingerprint: str
    """Empty for a dataset that was not there, and from which nothing was to be drawn."""
    earlier: EarlierSelection | None = None
    """The source as it was before examples were removed. Its order goes on, with gaps where they stood."""
    pooling: Pooling | None = None
    """How its epochs are cut into pools. None stands for a single pool."""
    first_pool: pydantic.NonNegativeInt = 0
    """Above 0, the version holds for the rest of one epoch, which the records from `first_record` on have joined."""
    first_record: pydantic.NonNegativeInt = 0
    dropped: bool = False
    """The source has left a concatenation, and gives nothing."""

    @property
    def begins(self) -> tuple[int, int]:
        return self.first_epoch, self.first_pool

    @property
    def ordered_fingerprint(self) -> str:
        """The fingerprint of the snapshot whose examples an epoch permutes."""
        return self.earlier.fingerprint if self.earlier else self.fingerprint


class SavedSource(Strict):
    """What a state knows of a source beyond its settings and its data."""

    serial: pydantic.NonNegativeInt
    """Counts the sources in the order in which they joined the run. It seeds their random choices, and stays the same
    wherever they move in the list."""
    dropped: bool = False
    """The config no longer lists it. Such sources come last."""
    last_path: str | None = None
    """Where a named source lay. It is looked at only once the config has dropped the source."""
    subset_lengths: dict[str, Any] | None = None
    """The keys of `batch` under which its `subset` was drawn, if they have changed since."""
    sounds: dict[str, str] = {}
    """By the effect, the fingerprints of the datasets that its `augment` names."""


class StateHeader(Strict):
    plan_version: int
    settings: dict[str, Any]
    snapshots: tuple[tuple[SavedVersion, ...], ...]
    """The versions of each source's data, oldest first."""
    statistics: StatisticsOrigin | None
    phases: tuple[Phase, ...] = pydantic.Field(min_length=1)
    sources: tuple[SavedSource, ...] = ()
    """Read `saved_sources`, since plan versions 1 and 2 lack this."""
    stage: pydantic.NonNegativeInt = 0
    """So many stages have begun."""
    transformed: bool | None = None
    """Whether the pipeline had a `transform`. Plan versions 1 and 2 did not note it."""
    states_lengths: bool = False
    """Whether that transform stated new lengths, which the plan then rests on."""
    shapes: Shapes | None = None
    """In bucket mode, the shapes that were chosen from a sample of the data."""
    order_number: int = 0
    """Seeds the order of concatenated sources."""
    list_files: dict[str, str] = {}
    """By checksum, where the long lists of filters were read from."""
    start: ReleasedCursor | None = None
    """In plan versions 1 and 2, the earliest known cursor of a phase after the first."""
    carried_from: ReleasedCursor | None = None
    """Where the phase before stood, if that was in a window which plan version 1 or 2 had interrupted, or if that
    version began this phase with a removal."""

    @functools.cached_property
    def saved_sources(self) -> tuple[SavedSource, ...]:
        return self.sources or tuple(SavedSource(serial=number) for number in range(len(self.snapshots)))

    @functools.cached_property
    def numbers(self) -> dict[int, int]:
        """By its serial, each source's place in this phase's list."""
        return {source.serial: number for number, source in enumerate(self.saved_sources)}

    @property
    def listed_count(self) -> int:
        """The sources that the config lists, which come before those that it has dropped."""
        return sum(not source.dropped for source in self.saved_sources)

    def replace(self, **keys: Any) -> "StateHeader":
        return StateHeader.model_construct(**{key: getattr(self, key) for key in StateHeader.model_fields} | keys)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def after(self, previous: "StateHeader", phase: Phase) -> "StateHeader":
        """This header as the successor of another, with a new phase from which that one can be recovered."""
        undo = pack_json(edits_between(self._without_phases(), previous._without_phases()))
        return self.replace(phases=(*previous.phases, phase.model_copy(update={"undo": undo})))

    def before(self) -> "StateHeader | None":
        """The header of the phase before, or None if the state does not reach back so far."""
        undo = self.phases[-1].undo
        if undo is None:
            return None
        edits = unpack_json(undo) if isinstance(undo, str) else undo
        return StateHeader.model_validate(edited(self._without_phases(), edits) | {"phases": self.phases[:-1]})

    def _without_phases(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"phases"})
