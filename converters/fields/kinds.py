"""The spec of each kind of field.

A kind of `jaxdata.fields` that is not listed here is converted cell by cell, as a user's own kind is.
"""

from collections.abc import Mapping
from typing import Any

from converters.fields.chat.spec import ChatSpec
from converters.fields.frames import CodesSpec, LatentsSpec
from converters.fields.own_kinds import OwnKindSpec
from converters.fields.plain_arrays import ArraySpec, TimingsSpec, VectorSpec
from converters.fields.single_values import CategorySpec, NumberSpec, StringSpec
from converters.fields.spec import FieldSpec
from converters.fields.text import TextSpec
from converters.fields.timed_words import WordsSpec
from converters.fields.tokens import TokensSpec
from converters.fields.waveforms import AudioSpec
from jaxdata.configuration import validate
from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import KINDS
from jaxdata.plugins import is_plugin

SPECS: dict[str, type[FieldSpec]] = {
    "text": TextSpec,
    "chat": ChatSpec,
    "tokens": TokensSpec,
    "words": WordsSpec,
    "codes": CodesSpec,
    "latents": LatentsSpec,
    "audio": AudioSpec,
    "array": ArraySpec,
    "vector": VectorSpec,
    "timings": TimingsSpec,
    "number": NumberSpec,
    "category": CategorySpec,
    "string": StringSpec,
}


def spec_class(kind: Any) -> type[FieldSpec]:
    """The class of a kind's spec. Nothing is imported for a user's own kind."""
    return SPECS.get(str(kind), OwnKindSpec)


def field_spec(name: str, keys: Mapping[str, Any]) -> FieldSpec:
    """Checks the keys of the field of this name.

    >>> field_spec("score", {"kind": "number", "from": "json.score"}).reads("score")
    {'json.score': False}
    """
    kind, known = keys.get("kind"), [*SPECS, *(each for each in KINDS if each not in SPECS)]
    if kind not in known and not is_plugin(kind):
        raise ConfigError(f"fields.{name}: kind: unknown kind {kind!r:.60}. {suggest(kind, known)}")
    spec = spec_class(kind)
    if spec is not OwnKindSpec:
        own = [field.alias or key for key, field in spec.model_fields.items()]
        for key in keys.keys() - {*own, "from_"}:
            raise ConfigError(f"fields.{name}: a {kind} field takes no {key!r}. {suggest(key, own)}")
    return validate(spec, keys, f"fields.{name}")
