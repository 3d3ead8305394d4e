"""From a config to a recipe: the format's defaults, then a sample of the rows, decide what it leaves open."""

import difflib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenizers.models import Unigram

from converters.audio.fields import AudioFields
from converters.config import FieldSpec
from converters.fields import masks
from converters.fields.chat.settings import load_settings
from converters.fields.numeric import SNAC_WIDTH
from converters.fields.text import parse_template
from converters.reading.reader import Reader, Unit
from converters.reading.rows import Rows
from converters.recipes.infer import MASKS, mask_columns
from converters.recipes.recipe import Recipe
from converters.recipes.request import is_from_audio, requested_keys, with_audio, with_inferred
from converters.recipes.sample import Sample, batches_of, first_batches, first_file, require_readable_row, require_rows
from converters.recipes.shapes import Shapes, is_open
from jaxdata.configuration import validate
from jaxdata.errors import ConfigError, suggest
from jaxdata.fields import Field
from jaxdata.store.format.tokenizer import load_tokenizer, vocabulary_size

__all__ = ["requested_keys", "resolve_schema"]

_GLANCE_ROWS = 256
"""Enough for shapes, where the fields are named and all their columns show."""


def resolve_schema(keys: Mapping[str, Any], reader: Reader, units: Sequence[Unit]) -> tuple[Recipe, list[str] | None]:
    """The recipe and, if its fields were inferred, notes on that.

    `keys` come from `requested_keys`. For an append they are the dataset's own, with what was `guessed` then.
    """
    sample = functools.cache(lambda: Sample(reader, units))
    appending, notes = "guessed" in keys, None
    if isinstance(keys.get("infer"), list):
        keys, notes = with_inferred(keys, sample())
    elif not appending and (keys.get("codec") or any(map(_lacks_audio_column, keys["fields"].values()))):
        keys = dict(keys) | {"fields": with_audio(keys, sample())}
    fields = {name: field for name, field in keys["fields"].items() if field is not None}
    if not fields:
        raise ConfigError("fields: name at least one field, or leave `infer` out to have them inferred.")
    specs = {name: _spec(name, field, keys.get("tokenizer"), reader) for name, field in fields.items()}
    if not appending:
        specs = _with_masks(specs, sample)
    recipe = Recipe(
        keys["id"], keys["group"], keys["split"], specs, bool(keys.get("groups_cross_splits")), reader.turns
    )
    recipe.guessed = dict(keys.get("guessed", {}))
    _resolve_shapes(recipe, reader, units, sample, appending)
    _resolve_sample_rates(recipe, reader, units)
    tokenizers = {name: load_tokenizer(name) for name in {spec.tokenizer for spec in specs.values()} if name}
    recipe.tokenizers = {info.file: text for _, info, text in tokenizers.values()}
    # Unigram's scores may come back from JSON with another last digit, and all workers must tokenise alike.
    recipe.loaded = {info.file: each for each, info, _ in tokenizers.values() if not isinstance(each.model, Unigram)}
    recipe.fields = {name: _field(name, recipe, tokenizers) for name in specs}
    _add_chat_settings(recipe)
    return recipe, notes


def _resolve_sample_rates(recipe: Recipe, reader: Reader, units: Sequence[Unit]) -> None:
    """A field of audio that states no rate takes that of its first clip."""
    for name, spec in recipe.specs.items():
        if spec.kind == "audio" and spec.sample_rate is None:
            first = first_batches(batches_of(reader, units, spec.columns(name)), _GLANCE_ROWS)
            rate = AudioFields(recipe.specs).first_rate(name, first)
            recipe.specs[name], recipe.guessed[name] = spec.model_copy(update={"sample_rate": rate}), ["sample_rate"]


def _add_chat_settings(recipe: Recipe) -> None:
    """A template writes all of a chat's special tokens, so a layout must put none round it."""
    for name, spec in recipe.specs.items():
        if spec.kind == "chat" and (info := recipe.fields[name].tokenizer):
            recipe.chat_settings[name] = load_settings(str(spec.tokenizer), info, spec.chat_template)
            bare = info.model_copy(update={"prefix": (), "suffix": ()})
            recipe.fields[name] = recipe.fields[name].model_copy(update={"tokenizer": bare})


def _lacks_audio_column(field: dict[str, Any] | None) -> bool:
    return field is not None and is_from_audio(field) and "from" not in field


def _with_masks(specs: dict[str, FieldSpec], sample: Callable[[], Sample]) -> dict[str, FieldSpec]:
    """Tokens from `input_ids` take the masks that lie beside them, unless other fields keep those as they are."""
    kept = {column for name, spec in specs.items() for column in spec.columns(name)}
    masked = dict(specs)
    for name, spec in specs.items():
        if spec.kind == "tokens" and spec.columns(name) == ("input_ids",):
            found = mask_columns(sample())
            open_keys = [key for key in MASKS if getattr(spec, key) is None and key in found]
            masked[name] = spec.model_copy(update={key: found[key] for key in open_keys if found[key] not in kept})
    return masked


def _resolve_shapes(
    recipe: Recipe, reader: Reader, units: Sequence[Unit], sample: Callable[[], Sample], appending: bool
) -> None:
    """Checks the columns against the first rows, and reads on until they tell every key that the specs leave open."""
    batches, specs = batches_of(reader, units, recipe.columns), recipe.specs
    first = first_batches(batches, _GLANCE_ROWS)
    if not appending:
        require_rows(first)
    if _missing(recipe, first):
        first += first_batches(batches)
    if first and (missing := _missing(recipe, first)):
        require_readable_row(first, first_file(units))
        _refuse_missing(recipe, missing, sample())
    shapes = {name: Shapes(name, spec) for name, spec in specs.items() if is_open(spec)}
    for number, rows in enumerate(itertools.chain(first, batches), 1):
        for each in shapes.values():
            each.add(rows)
        if number >= len(first) and all(each.keys() for each in shapes.values()):
            break
    for name, each in shapes.items():
        found = {key: value for key, value in each.keys(last=True).items() if getattr(specs[name], key) is None}
        specs[name], recipe.guessed[name] = specs[name].model_copy(update=found), sorted(found)


def _spec(name: str, keys: dict[str, Any], tokenizer: str | None, reader: Reader) -> FieldSpec:
    if keys.get("kind") in ("codes", "latents") and isinstance(column := keys.get("from", name), str):
        keys = reader.frame_keys(column) | keys
    if keys.get("kind") in ("text", "chat", "words") and tokenizer:
        keys = {"tokenizer": tokenizer} | keys
    spec = validate(FieldSpec, keys, f"fields.{name}")
    if spec.template is not None and not any(column for _, column in parse_template(name, spec.template)):
        raise ConfigError(
            f"fields.{name}.template: {spec.template!r:.80} names no column, so every row would have the same text. "
            'Put a column in braces, as in "Say: {text}". Text that never changes belongs in the layout.'
        )
    return spec


def _missing(recipe: Recipe, batches: list[Rows]) -> list[str]:
    return [column for column in recipe.columns if all(rows.find(column) is None for rows in batches)]


def _refuse_missing(recipe: Recipe, missing: list[str], sample: Sample) -> None:
    """Refuses a column that the first rows lack, unless it may be absent and resembles no other."""
    unused = [name.casefold() for name in sample.columns if name not in recipe.columns]
    for column in missing:
        key, optional = recipe.columns[column]
        if not optional or difflib.get_close_matches(column.casefold(), unused, cutoff=0.85):
            known = suggest(column, sample.columns)
            raise ConfigError(f"{key}: the first rows of {sample.where} have no column {column!r}. {known}")


def _field(name: str, recipe: Recipe, tokenizers: Mapping[str, Any]) -> Field:
    spec = recipe.specs[name]
    keys: dict[str, Any] = {
        "width": spec.codebooks or spec.dim,
        "size": spec.codebook_size or spec.vocab_size,
        "dtype": spec.dtype if spec.kind == "latents" else None,
        "codec": spec.codec_name,
        "frame_rate": spec.frame_rate,
    }
    listed = len(spec.columns(name))
    if spec.kind == "codes" and listed not in (1, keys["width"]) and (listed, keys["width"]) != (3, SNAC_WIDTH):
        raise ConfigError(f"fields.{name}: `from` lists {listed} columns, but `codebooks` is {keys['width']}.")
    if spec.tokenizer is not None:
        tokenizer, info, _ = tokenizers[spec.tokenizer]
        eos = tokenizer.token_to_id(spec.eos) if isinstance(spec.eos, str) else spec.eos
        if spec.eos is not None and eos is None:
            raise ConfigError(f"fields.{name}.eos: the tokenizer has no token {spec.eos!r}.")
        size = max(vocabulary_size(tokenizer), *(number + 1 for number in (eos or 0, *spec.tags.values())))
        keys |= {
            "tokenizer": info if eos is None else info.model_copy(update={"eos": eos}),
            "size": keys["size"] or size,
        }
    if name in recipe.audio.specs:
        keys |= recipe.audio.field_keys(name)
    # A chat or a row with labels is whole as it is, so an end token after it would be a wrong target.
    has_loss = spec.kind == "chat" or masks.has_loss(spec)
    keys |= {"has_loss": has_loss, "holds_eos": spec.holds_eos or has_loss}
    kind = "text" if spec.kind == "chat" else spec.kind
    return Field(kind=kind, optional=spec.optional, classes=spec.classes, **keys).with_defaults()
