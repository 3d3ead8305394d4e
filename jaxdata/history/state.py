"""The iterator's state as JSON: a header that is the same for all steps of a phase, a cursor, and a checksum."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from jaxdata.checksums import digest
from jaxdata.configuration import describe
from jaxdata.errors import StateError
from jaxdata.history.header import StateHeader
from jaxdata.history.packing import pack_window, unpack_window
from jaxdata.history.released import ReleasedCursor, ReleasedStart
from jaxdata.history.versions import PLAN_VERSION
from jaxdata.plan.cursor import Cursor

_FEW_SOURCES = 16
"""The window of a run with more sources is packed."""


def _unpacked(window: Any) -> Any:
    return tuple(unpack_window(window)) if isinstance(window, str) else window


class _State(StateHeader):
    step: pydantic.NonNegativeInt
    window: Annotated[ReleasedStart, pydantic.BeforeValidator(_unpacked)]


class StateEncoder:
    """Turns a cursor into a state. It gives only lists and dicts, which a trip through JSON leaves equal."""

    def __init__(self, header: StateHeader) -> None:
        self._header = json.dumps(header.as_json())
        self._header_digest = digest(json.loads(self._header))

    def __call__(self, cursor: Cursor) -> dict[str, Any]:
        start = cursor.window
        if len(start.tallies) > _FEW_SOURCES and not isinstance(start, ReleasedStart):
            window = pack_window(start)
        else:
            window = json.loads(json.dumps(dict(zip(ReleasedStart._fields, start, strict=False))))
        checksum = digest([self._header_digest, cursor.step, window])
        return {"step": cursor.step, "window": window, **json.loads(self._header), "checksum": checksum}


def sealed(state: dict[str, Any]) -> dict[str, Any]:
    """The same state under fixed keys. torch.distributed.checkpoint loads only the keys that it finds in place."""
    return {"step": state["step"], "json": json.dumps(state)}


def decode(state: Any) -> tuple[StateHeader, Cursor]:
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
    listed = saved.settings.get("sources")
    if not isinstance(listed, list) or [type(each) for each in listed] != [dict] * len(saved.snapshots):
        raise damaged(f"it has {len(saved.snapshots)} datasets, and its settings list the sources {listed!r:.80}")
    header = StateHeader(**{key: getattr(saved, key) for key in StateHeader.model_fields})
    cursor = ReleasedCursor(saved.step, saved.window)
    if not header.snapshots or not all(header.snapshots):
        raise damaged("it names no dataset for a source")
    if not len(header.snapshots) == len(header.saved_sources) == len(header.numbers):
        raise damaged("its sources do not go with its datasets")
    return (_completed(header, cursor) if is_first_release else header), cursor.plain()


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
    """Checks a state's checksum, and returns the state without it."""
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


def _completed(header: StateHeader, cursor: ReleasedCursor) -> StateHeader:
    """Adds what release 0.1 did not store. It keyed the order by the first source that has the earliest epoch."""
    first_epochs = [versions[0].first_epoch for versions in header.snapshots]
    start = cursor if len(header.phases) > 1 else None
    return header.replace(order_number=first_epochs.index(min(first_epochs)), start=start)
