"""What a config asks for: the user's keys over the format's, completed by inference."""

import re
from collections.abc import Mapping
from typing import Any

from converters.audio import SUFFIXES
from converters.config import Config
from converters.fields.kinds import spec_class
from converters.fields.spec import Keys
from converters.fields.timed_words import WordsSpec
from converters.formats.tar import ANY_AUDIO
from converters.reading import roles
from converters.reading.reader import Reader
from converters.reading.rows import SPLIT
from converters.recipes.conversations import is_call
from converters.recipes.infer import NEEDS_TOKENIZER, Inferred, audio_columns, infer, path_columns, split_column
from converters.recipes.sample import Sample, require_readable_row
from jaxdata.errors import ConfigError, suggest


def requested_keys(config: Config, reader: Reader) -> dict[str, Any]:
    """The keys that decide the examples. `infer` lists those that are left to a sample of the rows.

    A dataset keeps a digest of them, so a key that the user did not set must not be added here.
    """
    defaults, given = reader.defaults(), config.model_fields_set
    keys = {key: getattr(config, key) if key in given else defaults.get(key) for key in ("id", "group", "split")}
    keys |= {"tokenizer": config.tokenizer, "fields": merged(defaults.get("fields", {}), config.fields)}
    infers = not _names_kinds(config.fields) if config.infer is None else config.infer
    if infers and not _names_kinds(defaults.get("fields", {})):
        keys["infer"] = ["fields", *(key for key in ("group", "split") if key not in given and not keys[key])]
    elif config.infer and not config._infer_is_implied:
        raise ConfigError(f"infer: the format {reader.name} names its own fields. Add others under `fields`.")
    if _names_kinds(defaults.get("fields", {})):
        _refuse_unknown_nulls(config.fields, list(defaults["fields"]))
    crossing = config.groups_cross_splits
    if crossing is None and "group" not in given and defaults.get("groups_cross_splits"):
        crossing = True
    optional = {"codec": config.codec, "groups_cross_splits": crossing, "raw_text": None if config.raw_text else False}
    optional["only_train"] = ("split" in given and not config.split) or None
    return keys | {key: value for key, value in optional.items() if value is not None}


def _names_kinds(fields: Mapping[str, Keys | None]) -> bool:
    return any(keys and "kind" in keys for keys in fields.values())


def merged(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A null drops a field. Another kind keeps only its column, and a template or a column replaces either."""
    fields = dict(defaults)
    for name, keys in given.items():
        base = dict(fields.get(name) or {})
        if keys is not None and base:
            base["kind"] = spec_class(base["kind"]).refined_kind(keys) or base["kind"]
            if keys.get("kind", base["kind"]) != base["kind"]:
                base = {key: base[key] for key in ("from", "optional") if key in base}
            if "from" in keys or "template" in keys:
                base = {key: value for key, value in base.items() if key not in ("from", "template", "defaults")}
        fields[name] = None if keys is None else base | keys
    return fields


def with_inferred(keys: Mapping[str, Any], sample: Sample) -> tuple[dict[str, Any], list[str]]:
    """The keys with every field, and notes on what is left out. Refuses a dataset that would be useless."""
    require_readable_row(sample.batches, sample.where)
    given = with_audio(keys, sample)
    encodes_audio = any(map(is_from_audio, given.values()))
    found = infer(sample, keys.get("tokenizer"), encodes_audio)
    named = {name for name, field in given.items() if field and "kind" in field}
    notes = [f"{column} is left out: {why}." for column, (why, _) in found.left_out.items() if column not in named]
    if "duration" in given and "stated_duration" in found.fields:
        found.fields["duration"] = found.fields.pop("stated_duration")
    _refuse_unknown_nulls(given, [*found.fields, *found.left_out, *sample.columns, "text", "codes", "words"])
    fields = merged(_beside(given, found.fields, notes), given)
    for name, field in fields.items():
        if field is not None and "kind" not in field:
            problem = f"fields.{name}: it has no `kind`, and is not inferred. {suggest(name, found.fields)}"
            raise ConfigError(" ".join([problem, *notes]))
    if (words := fields.get("words")) and spec_class(words["kind"]) is WordsSpec:
        fields = _with_both_channels(fields, words.get("from", "words"), sample)
    if not encodes_audio and "codes" not in fields and not any(keys and "audios" in keys for keys in fields.values()):
        notes += _unused_audio(sample, fields)
    _refuse_useless(fields, found, sample, keys.get("tokenizer"), notes)
    completed = dict(keys) | {"fields": fields, "id": keys["id"] or found.id}
    own_split = split_column(sample)
    if "split" in keys["infer"]:
        completed["split"] = own_split
    if "group" in keys["infer"] and found.speaker:
        completed["group"] = found.speaker
        # The corpus's makers chose its splits, and many let a speaker appear in several.
        is_published = (
            own_split if isinstance(completed["split"], dict) else completed["split"] in (SPLIT, own_split or SPLIT)
        )
        completed.setdefault("groups_cross_splits", bool(is_published))
    return completed, notes


def _refuse_unknown_nulls(given: Mapping[str, Keys | None], known: list[str]) -> None:
    for name, keys in given.items():
        if keys is None and name not in known:
            raise ConfigError(f"fields.{name}: there is no such field to drop. {suggest(name, dict.fromkeys(known))}")


def _with_both_channels(fields: dict[str, Any], words_column: str, sample: Sample) -> dict[str, Any]:
    """A call has a speaker on each channel, and mixing them down would lose who speaks."""
    if not is_call(words_column, sample):
        return fields
    return {name: {"channel": [0, 1]} | keys if is_from_audio(keys) else keys for name, keys in fields.items()}


def from_columns(name: str, keys: Keys) -> list[str]:
    """What `from` names, in keys that are not checked yet."""
    source = keys.get("from") or name
    return list(map(str, source)) if isinstance(source, list | tuple) else [str(source)]


def is_from_audio(field: Keys | None) -> bool:
    """A field with a `codec` and no kind is one of codes."""
    return field is not None and spec_class(field.get("kind", "codes")).takes_audio(field)


def with_audio(keys: Mapping[str, Any], sample: Sample) -> dict[str, Any]:
    """The fields, with the codes that a top-level `codec` adds, and with a column for each field of audio."""
    fields = dict(keys["fields"])
    if (codec := keys.get("codec")) and fields.get("codes", {}) is not None:
        fields["codes"] = {"kind": "codes", "codec": codec} | fields.get("codes", {})
    for name, field in fields.items():
        if is_from_audio(field) and "from" not in field:
            columns = audio_columns(sample)
            column = name if name in columns else _the_audio(name, columns, sample)
            fields[name] = {"kind": "latents" if name == "latents" else "codes", "from": column} | field
    return fields


def _the_audio(name: str, columns: list[str], sample: Sample) -> str:
    embedded = [column for column in columns if column not in sample.clip_columns]
    for choice in (["audio"] if "audio" in columns else [], embedded, columns):
        if len(choice) == 1:
            return choice[0]
    if columns and set(columns) <= set(SUFFIXES) and not sample.has_row_with_several(columns):
        return ANY_AUDIO
    if columns:
        raise ConfigError(f"{sample.where} has audio in {', '.join(columns)}. Pick one: fields.{name}.from=COLUMN.")
    raise ConfigError(
        f"fields.{name}: found no audio in {sample.where}, whose columns are {', '.join(sample.columns):.300}. "
        f"If one holds audio or its path, name it: fields.{name}.from=COLUMN."
    )


def _beside(given: Mapping[str, Keys | None], inferred: dict[str, Keys], notes: list[str]) -> dict[str, Keys]:
    """The inferred fields, without those whose place a field of the user's takes."""
    whole = {name: keys for name, keys in given.items() if keys and "kind" in keys}
    frames = {name: keys for name, keys in whole.items() if spec_class(keys["kind"]).holds_frames}
    taken = {column for name, keys in frames.items() for column in from_columns(name, keys)}
    kept = {}
    for name, keys in inferred.items():
        if name in whole and is_from_audio(whole[name]):
            notes.append(f"{keys.get('from', name)} is left out: the field {name} is made from audio.")
        elif name in given or taken.isdisjoint(from_columns(name, keys)):
            kept[name] = keys
    return kept


def _unused_audio(sample: Sample, fields: Mapping[str, Keys | None]) -> list[str]:
    remedy = "To encode it, name a `codec`, as in --codec kyutai/mimi."
    if sample.clip_columns:
        raise ConfigError(
            f"{sample.where} belongs to a corpus of audio files, and no field stores the audio. {remedy} "
            "To keep the waveform, add fields.audio=audio. To convert the text alone, add fields.codes=null."
        )
    if columns := audio_columns(sample):
        return [f"{column} is left out: it is audio. {remedy}" for column in columns]
    has_frames = any(keys and spec_class(keys["kind"]).holds_frames for keys in fields.values())
    return [] if has_frames else [f"{column} names a file of audio. {remedy}" for column in path_columns(sample)]


def _refuse_useless(
    fields: Mapping[str, Keys | None], found: Inferred, sample: Sample, tokenizer: str | None, notes: list[str]
) -> None:
    specs = [spec_class(keys["kind"]) for keys in fields.values() if keys]
    columns = f"{', '.join(sample.columns):.300}"
    if not specs:
        raise ConfigError(" ".join(["No field can be inferred; name them under `fields`.", *notes]))
    trainable = "text" in fields or any(spec.is_trainable for spec in specs)
    if len(sample) == 1 and not trainable and re.search(r"\.json(\.\w+)?$", sample.where, re.I):
        raise ConfigError(
            f"{sample.where} is one JSON object, with the keys {columns}. Expected rows of examples: an object on "
            "each line, or an array of objects. If it is an index, name the files that it describes as the source."
        )
    named = {*fields, *(column for name, keys in fields.items() if keys for column in from_columns(name, keys))}
    for column, (why, stops) in found.left_out.items():
        if "pickle" in why and roles.CODES.search(column) and "codes" not in fields:
            raise ConfigError(f"{sample.where}: cannot read {column}: {why}. To go without, add fields.codes=null.")
        if (why == NEEDS_TOKENIZER and not trainable) or (stops and column not in named):
            raise ConfigError(f"{sample.where}: cannot convert {column}: {why}.")
    if tokenizer and "text" not in fields and not any(spec.takes_tokenizer for spec in specs):
        raise ConfigError(
            f"A tokenizer is given, but found no text in {sample.where}, whose columns are: {columns or 'none'}. "
            "Name its column with 'fields.text={kind: text, from: COLUMN}', make a chat with 'fields.text={kind: chat, "
            "from: [QUESTION, REPLY], as_messages: true}', or go without by fields.text=null."
        )
