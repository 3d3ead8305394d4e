"""The iterator's state as JSON, and the comparison of the run that saved it with this one."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic
import pydantic_core

from jaxdata.configuration import Difference, Strict, describe, differences
from jaxdata.errors import StateError
from jaxdata.layouts.layout import Layout
from jaxdata.plan import PLAN_VERSION
from jaxdata.plan.config import Choice, PipelineConfig
from jaxdata.plan.cursor import Cursor, WindowStart
from jaxdata.store.manifest import digest

_CHECKS_ONLY = {"too_long", "tokenizer", "shared_groups"}
"""Keys that can refuse a run, but never change the batches of one that they let through."""


class Phase(Strict):
    """A stretch of the run between two deliberate changes."""

    first_step: int
    rows: int
    weights: tuple[float | dict[int, float] | None, ...]
    skipped: int = 0
    """Steps just before `first_step` that were left out."""


class StatisticsOrigin(Strict):
    identity: str
    snapshots: tuple[str, ...]
    """Of the sources that the run began with. Empty where the statistics were passed in."""


class Header(Strict):
    """What stays the same from step to step."""

    settings: dict[str, Any]
    snapshots: tuple[tuple[tuple[int, str], ...], ...]
    """Per source: from which epoch on it is drawn from which fingerprint."""
    statistics: StatisticsOrigin | None
    phases: tuple[Phase, ...]


class _State(Header):
    plan_version: int
    step: pydantic.NonNegativeInt
    window: WindowStart


def encode(header: str, cursor: Cursor) -> dict[str, Any]:
    """`header` is JSON already. Only lists and dicts come out, so a state equals itself after a trip through JSON."""
    window = json.loads(json.dumps(cursor.window._asdict()))
    return {"plan_version": PLAN_VERSION, "step": cursor.step, "window": window, **json.loads(header)}


def sealed(state: dict[str, Any]) -> dict[str, Any]:
    """The same state under fixed keys. torch.distributed.checkpoint loads only the keys that it finds in place."""
    return {"step": state["step"], "json": json.dumps(state)}


def _unsealed(state: Any) -> Any:
    if not isinstance(state, Mapping) or state.keys() != {"step", "json"}:
        return state
    try:
        inner = json.loads(state["json"])
        if inner["step"] != state["step"]:
            raise ValueError(f"it has both step {state['step']} and step {inner['step']}")
    except (ValueError, TypeError, KeyError) as error:
        raise StateError(f"The iterator state is damaged: {error}.") from None
    return inner


def decode(state: Any) -> tuple[Header, Cursor]:
    state = _unsealed(state)
    if not isinstance(state, Mapping) or "plan_version" not in state:
        raise StateError(f"Expected the dict that a jaxdata iterator's `get_state` gave, found {state!r:.200}.")
    if state["plan_version"] != PLAN_VERSION:
        raise StateError(
            f"The state has plan version {state['plan_version']}, and this jaxdata has {PLAN_VERSION}. Upgrade jaxdata."
        )
    try:
        saved = _State.model_validate(dict(state))
    except pydantic.ValidationError as error:
        raise StateError(f"The iterator state is damaged: {describe(error)}") from None
    return Header(**{key: getattr(saved, key) for key in Header.model_fields}), Cursor(saved.step, saved.window)


def settings_of(config: PipelineConfig, complete: bool = False) -> dict[str, Any]:
    """All of the config that decides batches, and no path. A state leaves defaults out, so later keys can be added."""
    settings = config.model_dump(
        mode="json", exclude_defaults=not complete, exclude={*Choice.model_fields, *_CHECKS_ONLY, "sources"}
    )
    settings["sources"] = []
    for number in range(len(config.sources)):
        source = config.source(number)
        own = source.model_dump(mode="json", exclude_defaults=not complete, exclude={"path", "convert", "layout"})
        settings["sources"].append(own | {"layout": _layout_summary(source.layout), "epochs": source.epochs})
    return settings


def _layout_summary(layout: Any) -> Any:
    if isinstance(layout, Layout):
        return {"digest": digest(layout.model_dump(mode="json", exclude_defaults=True))}
    return pydantic_core.to_jsonable_python(layout)


def saved_config(settings: dict[str, Any], config: PipelineConfig) -> PipelineConfig:
    """The config that a state was saved under, with today's paths. Any difference in the layouts is refused."""
    saved = settings.get("sources", ())
    if len(saved) > len(config.sources):
        raise StateError(
            f"The state has {len(saved)} sources, and the config has {len(config.sources)}. To stop drawing from a "
            "source, keep it in its place with `weight: 0` and call `pipeline.change(state)`."
        )
    sources = []
    for number, each in enumerate(saved):
        source = config.source(number)
        if each.get("layout") != (now := _layout_summary(source.layout)):
            raise refusal([(f"sources.{number}.layout", each.get("layout"), now)])
        sources.append(each | {"path": source.path, "layout": source.layout})
    try:
        return PipelineConfig.model_validate(settings | config.model_dump(include=_CHECKS_ONLY) | {"sources": sources})
    except pydantic.ValidationError as error:
        raise StateError(f"The iterator state is damaged: {describe(error)}") from None


def changes(saved: dict[str, Any], now: dict[str, Any]) -> Iterator[Difference]:
    """Between two `settings_of`. Sources are compared by their place."""
    before, after = saved["sources"], now["sources"]
    yield from differences(saved | {"sources": None}, now | {"sources": None})
    if len(before) != len(after):
        yield "the number of sources", len(before), len(after)
    yield from differences(dict(enumerate(before)), dict(enumerate(after[: len(before)])), "sources")


def can_change(key: str) -> bool:
    path = key.split(".")
    return (
        key in ("the number of sources", "epochs", "batch.rows", "batch.positions", "batch.buckets")
        or path[0] == "mix"
        or (path[0] == "sources" and path[2] in ("weight", "epochs"))
    )


def refusal(found: list[Difference]) -> StateError:
    listed = "; ".join(
        f"{key} is {json.dumps(saved)} in the state and {json.dumps(now)} here" for key, saved, now in found[:8]
    )
    if all(can_change(key) for key, _, _ in found):
        remedy = "If the change is meant, continue with `pipeline.change(state)`."
    else:
        remedy = "Restore the config that saved it, or start a new run."
    return StateError(f"The state belongs to another run: {listed}. {remedy}")
