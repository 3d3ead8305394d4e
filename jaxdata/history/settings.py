"""The part of a config that a state holds, and its comparison with the config of the run that loads the state."""

import json
from collections.abc import Iterator
from typing import Any

import pydantic
import pydantic_core

from jaxdata.configuration import Difference, describe, differences
from jaxdata.errors import StateError
from jaxdata.layouts.layout import Layout
from jaxdata.plan.config import Choice, PipelineConfig
from jaxdata.store.format.manifest import digest

_CHECKS_ONLY = {"too_long", "tokenizer", "shared_groups"}
"""Keys that can refuse a run, but never change the batches of one that they let through. Only `split` does."""
_CHANGEABLE = {"the number of sources", "epochs", "source_ids"}
_CHANGEABLE |= {"batch.rows", "batch.positions", "batch.buckets", "batch.balance"}
_CHANGEABLE_IN_A_SOURCE = {"weight", "epochs", "filter"}


def settings_of(config: PipelineConfig, complete: bool = False) -> dict[str, Any]:
    """All of the config that decides batches, and no path. A state leaves defaults out, so later keys can be added."""
    settings = config.model_dump(
        mode="json", exclude_defaults=not complete, exclude={*Choice.model_fields, *_CHECKS_ONLY, "sources"}
    )
    if config.too_long == "split":
        settings["too_long"] = "split"
    settings["sources"] = []
    for number in range(len(config.sources)):
        source = config.source(number)
        own = source.model_dump(mode="json", exclude_defaults=not complete, exclude={"path", "convert", "layout"})
        settings["sources"].append(own | {"layout": _layout_summary(source.layout), "epochs": source.epochs})
    return settings


def saved_config(settings: dict[str, Any], config: PipelineConfig) -> PipelineConfig:
    """The config that a state was saved under, with today's paths. Any difference in the layouts is refused."""
    saved = settings.get("sources")
    if not isinstance(saved, list) or not all(isinstance(each, dict) for each in saved):
        raise StateError(f"The iterator state is damaged: its settings list the sources {saved!r:.80}.")
    if len(saved) > len(config.sources):
        raise StateError(
            f"The state has {len(saved)} sources, and the config has {len(config.sources)}. To stop drawing from a "
            "source, keep it in its place with `weight: 0` and call `pipeline.change(state)`."
        )
    sources = []
    for number, each in enumerate(saved):
        source = config.source(number)
        if each.get("layout") != (now := _layout_summary(source.layout)):
            raise _refusal([(f"sources.{number}.layout", each.get("layout"), now)])
        sources.append(each | {"path": source.path, "layout": source.layout})
    checks = config.model_dump(include=_CHECKS_ONLY) | {"too_long": "skip"}
    try:
        return PipelineConfig.model_validate(checks | settings | {"sources": sources})
    except pydantic.ValidationError as error:
        raise StateError(f"The iterator state is damaged: {describe(error)}") from None


def check_same_run(saved: PipelineConfig, config: PipelineConfig, changing: bool) -> None:
    """Refuses any difference, or with `changing`, any that a run cannot go on across."""
    found = _differences(settings_of(saved, complete=True), settings_of(config, complete=True))
    if refused := [each for each in found if not (changing and _can_change(each[0]))]:
        raise _refusal(refused)


def changed_keys(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Between two `settings_of`."""
    return [key for key, _, _ in _differences(before, after)]


def _layout_summary(layout: Any) -> Any:
    if isinstance(layout, Layout):
        return {"digest": digest(layout.model_dump(mode="json", exclude_defaults=True))}
    return pydantic_core.to_jsonable_python(layout)


def _differences(saved: dict[str, Any], now: dict[str, Any]) -> Iterator[Difference]:
    """Sources are compared by their place."""
    before, after = saved["sources"], now["sources"]
    yield from differences(saved | {"sources": None}, now | {"sources": None})
    if len(before) != len(after):
        yield "the number of sources", len(before), len(after)
    yield from differences(dict(enumerate(before)), dict(enumerate(after[: len(before)])), "sources")


def _can_change(key: str) -> bool:
    path = key.split(".")
    return key in _CHANGEABLE or path[0] == "mix" or (path[0] == "sources" and path[2] in _CHANGEABLE_IN_A_SOURCE)


def _refusal(found: list[Difference]) -> StateError:
    listed = "; ".join(
        f"{key} is {json.dumps(saved):.200} in the state and {json.dumps(now):.200} here"
        for key, saved, now in found[:8]
    )
    if all(_can_change(key) for key, _, _ in found):
        remedy = "If the change is meant, continue with `pipeline.change(state)`."
    else:
        remedy = "Restore the config that saved it, or start a new run."
    return StateError(f"The state belongs to another run: {listed}. {remedy}")
