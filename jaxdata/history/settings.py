"""The part of a config that a state holds, and its comparison with the config of the run that loads the state."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from jaxdata.configuration import Difference, differences
from jaxdata.errors import StateError
from jaxdata.layouts.presets import summary
from jaxdata.plan.config import PipelineConfig, SharedKeys, SourceConfig

UNSAVED = {"too_long", "tokenizer", "shared_groups", "damaged"}
"""These keys can stop a run, but never change the plan of one that they let through. A `too_long` that cuts examples
does change it, and is saved with its source."""
LENGTHS = {"length", "side_lengths"}
"""The keys of `batch` that decide which examples fit a row, and where they are cut."""

SOUNDS = ("noise", "reverb")
"""The keys of `augment` that name a dataset."""

_UNSAVED_IN_A_SOURCE: dict[str, Any] = dict.fromkeys(("path", "convert", "layout", "too_long"), True)
_UNSAVED_IN_A_SOURCE["augment"] = {effect: {"path"} for effect in SOUNDS}
_CHANGEABLE = {"the list of sources", "epochs", "source_ids", "mix", "stages"}
_CHANGEABLE_IN_THE_BATCH = {"rows", "positions", "buckets", "balance", "max_segments", *LENGTHS}
_CHANGEABLE_IN_A_SOURCE = {"name", "weight", "epochs", "filter"}


def settings_of(config: PipelineConfig, complete: bool = False) -> dict[str, Any]:
    """All of the config that decides batches, and no path. A state leaves defaults out, so later keys can be added."""
    left_out = {*SharedKeys.model_fields, *UNSAVED, "sources"}
    settings = config.model_dump(mode="json", exclude_defaults=not complete, exclude=left_out)
    return settings | {"sources": [_source_settings(source, complete) for source in config.all_sources()]}


def sound_paths(keys: SharedKeys) -> dict[str, str]:
    """By the effect, the datasets that `augment` names."""
    return {name: effect.path for name in SOUNDS if (effect := getattr(keys.augment, name, None))}


def lengths_of(config: PipelineConfig) -> dict[str, Any]:
    return config.batch.model_dump(include=LENGTHS)


def differences_between(
    before: PipelineConfig, now: PipelineConfig, pairs: Mapping[int, int], listed: int
) -> list[Difference]:
    """The keys in which two configs differ.

    `pairs` gives, for each source of `now` that `before` has too, its number there. The first `listed` sources of
    `before` are those that it had not dropped.
    """
    saved, today = settings_of(before, complete=True), settings_of(now, complete=True)
    found = list(differences(saved | {"sources": None}, today | {"sources": None}))
    if [pairs.get(number) for number in range(len(now.sources))] != list(range(listed)):
        found.append(("the list of sources", before.names[:listed], now.names))
    for number, earlier in pairs.items():
        if earlier < len(before.sources):
            found += differences(saved["sources"][earlier], today["sources"][number], f"sources.{number}")
    return found


def can_change(key: str) -> bool:
    """Whether a run can go on across a difference in this dotted key."""
    top, *rest = key.split(".")
    if top == "sources":
        return rest[1] in _CHANGEABLE_IN_A_SOURCE
    return rest[0] in _CHANGEABLE_IN_THE_BATCH if top == "batch" else top in _CHANGEABLE


def refusal(found: Iterable[Difference]) -> StateError:
    found = list(found)
    listed = "; ".join(
        f"{key} is {json.dumps(saved):.200} in the state and {json.dumps(now):.200} here"
        for key, saved, now in found[:8]
    )
    if all(can_change(key) for key, _, _ in found):
        remedy = "If the change is meant, continue with `pipeline.change(state)`."
    else:
        remedy = "Restore the config that saved it, or start a new run."
    return StateError(f"The state belongs to another run: {listed}. {remedy}")


def _source_settings(source: SourceConfig, complete: bool) -> dict[str, Any]:
    own = source.model_dump(mode="json", exclude_defaults=not complete, exclude=_UNSAVED_IN_A_SOURCE)
    if source.too_long in ("split", "truncate"):
        own["too_long"] = source.too_long
    return own | {"layout": summary(source.layout), "epochs": source.epochs}
