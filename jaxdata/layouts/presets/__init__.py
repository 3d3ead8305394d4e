"""Model presets: functions from a dataset and a few options to a `Layout` of the public parts."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pydantic

from jaxdata.configuration import describe, validate
from jaxdata.errors import ConfigError, suggest
from jaxdata.layouts.engine.schema import plain_name
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.presets.channels import csm, dia, higgs_v3, musicgen, parler
from jaxdata.layouts.presets.moss import moss_delay, moss_local
from jaxdata.layouts.presets.plain import latent, text, voxcpm
from jaxdata.layouts.presets.streaming import cosyvoice, moshi
from jaxdata.layouts.presets.vocabulary import kani, llasa, neutts, orpheus
from jaxdata.layouts.presets.waveform import waveform, whisper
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
    waveform,
    whisper,
)
PRESETS: dict[str, Callable[..., Layout]] = {preset.__name__: preset for preset in _ALL}

_UNPACKED = ("moshi", "whisper")
"""Their models treat a whole row as one example."""

_checked = pydantic.validate_call(config={"arbitrary_types_allowed": True})

LayoutLike = Layout | str | Mapping[str, Any]
"""A layout, a preset's name, `{name: PRESET, ...options}`, or the keys of a `Layout`."""


def normalized(layout: LayoutLike) -> Layout | dict[str, Any]:
    """A `Layout`, or a preset's name with those options that are not at their defaults."""
    if isinstance(layout, Layout):
        return layout
    options = {"name": layout} if isinstance(layout, str) else dict(layout)
    if "parts" in options:
        options.pop("name", None)
        return validate(Layout, options, "layout")
    name = options.pop("name", None)
    if not isinstance(name, str) or name.lower() not in PRESETS:
        raise ConfigError(
            f"layout: expected `parts`, or the `name` of a preset, found {name!r}. {suggest(name, PRESETS)}"
        )
    own = _options(name.lower())
    known = [*own, *(key for key in Layout.model_fields if key not in own and key != "parts")]
    for key in options:
        if key not in known:
            raise ConfigError(f"layout: the preset {name} has no option {key!r}. {suggest(key, known)}")
    return {"name": name.lower()} | {key: each for key, each in options.items() if key not in own or each != own[key]}


def packs_by_default(layout: LayoutLike) -> bool:
    options = normalized(layout)
    return isinstance(options, Layout) or options["name"] not in _UNPACKED


def resolve(layout: LayoutLike, snapshot: Snapshot) -> Layout:
    """The layout for this dataset. Options that a preset does not have replace keys of the layout that it makes."""
    options = normalized(layout)
    if isinstance(options, Layout):
        return options
    name = options.pop("name")
    own = {key: options.pop(key) for key in _options(name) if key in options}
    try:
        preset = _checked(PRESETS[name]) if own else PRESETS[name]
        made = preset(snapshot, **own)
    except pydantic.ValidationError as error:
        raise ConfigError(f"layout {name}: {describe(error)}") from None
    if not options:
        return made
    result = validate(Layout, dict(made) | options, f"layout {name}")
    given, known = result.specials if "specials" in options else {}, list(_names(made))
    for key in given:
        if plain_name(key) not in map(plain_name, known):
            raise ConfigError(f"layout {name}: `specials` has the unknown name {key!r}. {suggest(key, known)}")
    return result.model_copy(update={"specials": made.specials | given})


def _options(name: str) -> dict[str, Any]:
    parameters = list(inspect.signature(PRESETS[name]).parameters.values())[1:]
    return {parameter.name: parameter.default for parameter in parameters}


def _names(layout: Layout) -> Iterator[str]:
    tokens: list[Any] = [*layout.specials, *layout.default_specials, layout.pad]
    tokens += [name for part in layout.all_parts() for name in part.names()]
    return (token for token in dict.fromkeys(tokens) if isinstance(token, str))
