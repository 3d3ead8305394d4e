"""Model presets: functions from a dataset and a few options to a `Layout` of the public parts.

A preset of your own is such a function too, and a config names it as `layout: {name: "module:function", ...}`.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import pydantic
import pydantic_core

from jaxdata.checksums import digest
from jaxdata.configuration import describe, validate
from jaxdata.errors import ConfigError, suggest
from jaxdata.layouts.engine.schema import plain_name
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.presets.audio_chats import gemma4, qwen2_5_omni, qwen2_audio, qwen3_omni, ultravox
from jaxdata.layouts.presets.channels import csm, dia, higgs_v3, musicgen, parler
from jaxdata.layouts.presets.moss import moss_delay, moss_local
from jaxdata.layouts.presets.plain import latent, preference, text, voxcpm
from jaxdata.layouts.presets.streaming import cosyvoice, moshi
from jaxdata.layouts.presets.vocabulary import kani, llasa, neutts, orpheus
from jaxdata.layouts.presets.waveform import waveform, whisper
from jaxdata.plugins import is_plugin, load_plugin
from jaxdata.rules import NEWEST, Rules
from jaxdata.store.reading.snapshot import Snapshot

_ALL = (
    higgs_v3,
    kani,
    moss_local,
    moss_delay,
    orpheus,
    llasa,
    neutts,
    musicgen,
    parler,
    dia,
    csm,
    moshi,
    cosyvoice,
    voxcpm,
    latent,
    text,
    preference,
    waveform,
    whisper,
    qwen2_audio,
    qwen2_5_omni,
    qwen3_omni,
    gemma4,
    ultravox,
)
PRESETS: dict[str, Callable[..., Layout]] = {preset.__name__: preset for preset in _ALL}

_UNPACKED = ("moshi", "whisper", "ultravox")
"""These presets default to a row for each example. Their models are not known to keep packed examples apart."""

_checked = pydantic.validate_call(config={"arbitrary_types_allowed": True})

LayoutLike = Layout | str | Mapping[str, Any]
"""A layout, a preset's name, `{name: PRESET, ...options}`, or the keys of a `Layout`."""


def normalized(layout: LayoutLike) -> Layout | dict[str, Any]:
    """A `Layout`, or a preset's name with those options that are not at their defaults.

    This imports a preset or a part that is named as `module:name`, so it is never called on what a state holds.
    """
    if isinstance(layout, Layout):
        return layout
    options = {"name": layout} if isinstance(layout, str) else dict(layout)
    if "parts" in options:
        if str(options.pop("name", "")).lower() in PRESETS:
            raise ConfigError("layout: expected `parts` or the `name` of a preset, found both. Remove one.")
        return validate(Layout, options, "layout")
    name: Any = options.pop("name", None)
    if not is_plugin(name):
        if not isinstance(name, str) or name.lower() not in PRESETS:
            raise ConfigError(
                f"layout: expected `parts`, or the `name` of a preset, found {name!r}. {suggest(name, PRESETS)}"
            )
        name = name.lower()
    own = _options(_preset(name))
    known = [*own, *(key for key in Layout.model_fields if key not in own and key != "parts")]
    for key in options:
        if key not in known:
            raise ConfigError(f"layout: the preset {name} has no option {key!r}. {suggest(key, known)}")
    return {"name": name} | {key: each for key, each in options.items() if key not in own or each != own[key]}


def summary(layout: Layout | Mapping[str, Any]) -> Any:
    """What a state holds of a normalized layout, as JSON. Keys that only check are left out."""
    if isinstance(layout, Layout):
        return {"digest": digest(layout.model_dump(mode="json", exclude_defaults=True))}
    return pydantic_core.to_jsonable_python(
        {key: value for key, value in layout.items() if key not in ("codec", "packs")}
    )


def packs_by_default(layout: LayoutLike) -> bool:
    """Whether a config that names no batch mode packs this layout."""
    options = dict(normalized(layout))
    return options.get("packs", options.get("name") not in _UNPACKED) and options.get("counters") is not False


def resolve(layout: LayoutLike, snapshot: Snapshot, rules: Rules = NEWEST) -> Layout:
    """The layout for this dataset. Options that a preset does not have replace keys of the layout that it makes."""
    options = normalized(layout)
    if isinstance(options, Layout):
        return options
    name = options.pop("name")
    preset = _preset(name)
    own = {key: options.pop(key) for key in _options(preset) if key in options}
    call = _checked(preset) if own or is_plugin(name) else preset
    if "rules" in inspect.signature(preset).parameters:
        own["rules"] = rules
    try:
        made = call(snapshot, **own)
    except pydantic.ValidationError as error:
        raise ConfigError(f"layout {name}: {describe(error)}") from None
    if not isinstance(made, Layout):
        raise ConfigError(f"layout: expected the preset {name} to return a Layout, found {made!r:.80}.")
    if not options:
        return made
    result = validate(Layout, dict(made) | options, f"layout {name}")
    given, known = result.specials if "specials" in options else {}, result.names()
    for key in given:
        if plain_name(key) not in map(plain_name, [*known, *made.specials]):
            raise ConfigError(f"layout {name}: `specials` has the unknown name {key!r}. {suggest(key, known)}")
    used = {key: ids for key, ids in made.specials.items() if plain_name(key) in map(plain_name, known)}
    return result.model_copy(update={"specials": used | given})


def _preset(name: str) -> Callable[..., Layout]:
    return load_plugin(name, "layout") if is_plugin(name) else PRESETS[name]


def _options(preset: Callable[..., Layout]) -> dict[str, Any]:
    """The default of each option. A preset's first parameter is the dataset, and its `rules` are the run's."""
    parameters = list(inspect.signature(preset).parameters.values())[1:]
    return {parameter.name: parameter.default for parameter in parameters if parameter.name != "rules"}
