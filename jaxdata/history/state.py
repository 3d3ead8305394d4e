"""The iterator's state as JSON: a header that is the same for all steps of a phase, a cursor, and a checksum."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import pydantic

from jaxdata.configuration import Strict, describe
from jaxdata.errors import StateError
from jaxdata.history.patches import Edit, edited, edits_between
from jaxdata.plan import PLAN_VERSION
from jaxdata.plan.cursor import Cursor, Shapes, WindowStart
from jaxdata.store.format.manifest import digest


class Phase(Strict):
    """A stretch of the run between two deliberate changes."""

    first_step: int
    rows: int
    weights: tuple[float | dict[int, float] | None, ...]
    skipped: int = 0
    """Steps just before `first_step` that were left out."""
    undo: tuple[Edit, ...] | None = None
    """Turns this phase's header into that of the phase before. None where that was not kept."""


class StatisticsOrigin(Strict):
    identity: str
    snapshots: tuple[str, ...]
    """Of the sources that the run began with. Empty where the statistics were passed in."""
    values: str | None = None
    """The statistics themselves in base64, in a mixture, where a source may be deleted."""


class EarlierSelection(Strict):
    """The examples of a source before some were removed."""

    fingerprint: str
    filter: dict[str, Any]
    plan_version: int


class SavedVersion(NamedTuple):
    """A `SourceVersion` as a state holds it."""

    first_epoch: pydantic.NonNegativeInt
    fingerprint: str
    """Empty for a dataset that was not there, and from which nothing was to be drawn."""
    earlier: EarlierSelection | None = None


class Header(Strict):
    plan_version: int
    settings: dict[str, Any]
    snapshots: tuple[tuple[SavedVersion, ...], ...]
    """Per source, oldest first."""
    statistics: StatisticsOrigin | None
    phases: tuple[Phase, ...] = pydantic.Field(min_length=1)
    shapes: Shapes | None = None
    """In bucket mode."""
    order_number: int = 0
    list_files: dict[str, str] = {}
    """By checksum, where the long lists of filters were read from."""
    start: Cursor | None = None
    """The earliest known cursor of the last phase. None: the beginning of the run."""
    carried_from: Cursor | None = None
    """Where the phase before stood, if the last one began with a removal."""

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def after(self, previous: "Header", phase: Phase) -> "Header":
        """This header as the successor of another, with a new phase from which that one can be recovered."""
        undo = tuple(edits_between(self.as_json() | {"phases": None}, previous.as_json() | {"phases": None}))
        return self.model_copy(update={"phases": (*previous.phases, phase.model_copy(update={"undo": undo}))})

    def of_phase(self, number: int) -> "Header | None":
        """The header as it was in an earlier phase, or None if the state does not reach back so far."""
        header = self.as_json() | {"phases": None}
        for phase in reversed(self.phases[number + 1 :]):
            if phase.undo is None:
                return None
            header = edited(header, phase.undo)
        return Header.model_validate(header | {"phases": self.phases[: number + 1]})


class _State(Header):
    step: pydantic.NonNegativeInt
    window: WindowStart


class Encoder:
    """Gives only lists and dicts, so that a state equals itself after a trip through JSON."""

    def __init__(self, header: Header) -> None:
        self._header = json.dumps(header.as_json())
        self._header_digest = digest(json.loads(self._header))

    def __call__(self, cursor: Cursor) -> dict[str, Any]:
        window = json.loads(json.dumps(cursor.window._asdict()))
        checksum = digest([self._header_digest, cursor.step, window])
        return {"step": cursor.step, "window": window, **json.loads(self._header), "checksum": checksum}


def sealed(state: dict[str, Any]) -> dict[str, Any]:
    """The same state under fixed keys. torch.distributed.checkpoint loads only the keys that it finds in place."""
    return {"step": state["step"], "json": json.dumps(state)}


def decode(state: Any) -> tuple[Header, Cursor]:
    state = _unsealed(state)
    if not isinstance(state, Mapping) or "plan_version" not in state:
        raise StateError(f"Expected the dict that a jaxdata iterator's `get_state` gave, found {state!r:.200}.")
    if state["plan_version"] not in range(1, PLAN_VERSION + 1):
        raise StateError(
            f"The state has plan version {state['plan_version']}, and this jaxdata has {PLAN_VERSION}. Upgrade jaxdata."
        )
    is_first_release = state["plan_version"] == 1 and "checksum" not in state
    try:
        saved = _State.model_validate(_renamed(state) if is_first_release else _verified(state))
    except pydantic.ValidationError as error:
        raise damaged(describe(error)) from None
    header = Header(**{key: getattr(saved, key) for key in Header.model_fields})
    cursor = Cursor(saved.step, saved.window)
    if not header.snapshots or not all(header.snapshots):
        raise damaged("it names no dataset for a source")
    return (_completed(header, cursor) if is_first_release else header), cursor


def damaged(detail: str) -> StateError:
    return StateError(f"The iterator state is damaged: {detail}. Load another checkpoint.")


def _unsealed(state: Any) -> Any:
    if not isinstance(state, Mapping) or state.keys() != {"step", "json"}:
        return state
    try:
        inner = json.loads(state["json"])
        if inner["step"] != state["step"]:
            raise ValueError(f"it has both step {state['step']} and step {inner['step']}")
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(str(error)) from None
    return inner


def _verified(state: Mapping[str, Any]) -> dict[str, Any]:
    """Without its checksum."""
    body = {key: value for key, value in state.items() if key != "checksum"}
    header = {key: value for key, value in body.items() if key not in ("step", "window")}
    try:
        found = digest([digest(header), body.get("step"), body.get("window")])
    except (TypeError, ValueError) as error:
        raise damaged(f"it is no longer plain JSON ({error})") from None
    if found != state.get("checksum"):
        raise damaged("its checksum does not match, so a value has changed since it was saved")
    return body


def _renamed(state: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1 has other names for two keys of the window."""
    window, names = state.get("window"), {"unit": "tick", "cuts": "interruptions"}
    if isinstance(window, Mapping):
        window = {names.get(key, key): value for key, value in window.items()}
    return {**state, "window": window}


def _completed(header: Header, cursor: Cursor) -> Header:
    """Adds what release 0.1 did not store. It keyed the order by the first source that has the earliest epoch."""
    first_epochs = [versions[0].first_epoch for versions in header.snapshots]
    start = cursor if len(header.phases) > 1 else None
    return header.model_copy(update={"order_number": first_epochs.index(min(first_epochs)), "start": start})
