"""The fields, ids, groups and splits that a config leaves open, from a sample of the rows."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping

from converters.audio import Clip, is_audio
from converters.fields.kinds import field_spec, spec_class
from converters.fields.tokens import TokensSpec, ids_column, masks_in
from converters.reading import roles
from converters.reading.splits import TRAIN, split_of_folders
from converters.recipes.conversations import chat_fields, picture_columns, unused_prompt_columns, words_column
from converters.recipes.kinds import Keys, LeftOut, kind_of
from converters.recipes.sample import Sample

_EXTENSION = re.compile(r"\.(npy|npz|safetensors|bin|raw)$")
_NUMBERED = re.compile(r"(.*(?:layer|code|codes|codebook|level|snac|cb))[_.]?(\d+)", re.I)
_PLAIN_TEXT_NAMES = roles.TEXT[:6]
NEEDS_TOKENIZER = "it is a chat, which needs the model's `tokenizer` (--tokenizer NAME)"


@dataclasses.dataclass
class Inferred:
    fields: dict[str, Keys]
    left_out: dict[str, LeftOut]
    """Why each other column gives no field."""
    id: str | None
    speaker: str | None


def infer(sample: Sample, tokenizer: str | None, encodes_audio: bool) -> Inferred:
    """A field for each column but audio, which needs the user's codec."""
    audio = tuple(audio_columns(sample, with_paths=False))
    id_column = _id_column(sample, encodes_audio)
    specs, left_out = {}, {}
    for column in sample.columns:
        is_struct = any(other.startswith(f"{column}.") for other in sample.columns) and not sample.values(column)
        is_audio_part = column in audio or column.startswith(tuple(f"{each}." for each in audio))
        is_file_name = column.endswith(".path") and column.removesuffix("path") + "bytes" in sample.columns
        if is_struct or is_audio_part or is_file_name or column == id_column:
            continue
        if isinstance(found := kind_of(column, sample), LeftOut):
            left_out[column.removesuffix(".bytes")] = found
        else:
            specs[column] = found
    whole, used = _whole_fields(sample, specs, tokenizer, encodes_audio)
    inside = tuple(f"{column}." for column in used)
    specs = {column: keys for column, keys in specs.items() if not f"{column}.".startswith(inside)}
    left_out = {column: why for column, why in left_out.items() if not f"{column}.".startswith(inside)}
    for column in [] if tokenizer else _columns_of(chat_fields(sample)):
        if column in left_out:
            left_out[column] = LeftOut(NEEDS_TOKENIZER)
    for column in unused_prompt_columns(sample, used) if whole.keys() & {"text", "chosen"} else ():
        specs.pop(column, None)
        left_out[column] = LeftOut(
            f"the chats would lack its text. List it under their `from`, keep it apart with fields.{column}=string, "
            f"or drop it with fields.{column}=null",
            stops=True,
        )
    for column in picture_columns(sample) if whole else ():
        specs.pop(column, None)
        name = column.partition(".")[0]
        left_out[name] = LeftOut(f"chats cannot hold pictures. To go without them, set fields.{name}=null", stops=True)
    fields = _named(_stacked(specs))
    fields = (fields if whole.keys() & {"text", "chosen"} else _with_text(fields, tokenizer)) | whole
    if encodes_audio:
        # A filter on `duration` is to test the audio as it was measured, and not what a list says of it.
        if "duration" in fields:
            fields["stated_duration"] = {"from": "duration"} | fields.pop("duration")
        # A missing score or accent must not cost a clip, though the sample may show none.
        for name, keys in fields.items():
            if name not in ("text", "conversation", "turn") and spec_class(keys["kind"]).is_label:
                keys["optional"] = True
    labels = {name: keys.get("from", name) for name, keys in fields.items() if spec_class(keys["kind"]).is_label}
    speaker = roles.find(roles.SPEAKER, labels) if encodes_audio else None
    return Inferred(fields, left_out, id_column, speaker and labels[speaker])


def _whole_fields(
    sample: Sample, specs: Mapping[str, Keys], tokenizer: str | None, encodes_audio: bool
) -> tuple[dict[str, Keys], list[str]]:
    """The fields that no column's values tell by themselves, and the columns that they and masks use up."""
    has_ids = spec_class(specs.get(ids_column(sample) or "", {}).get("kind")) is TokensSpec
    used = list(masks_in(sample).values()) if has_ids else []
    has_codes = encodes_audio or any(keys["kind"] == "codes" for keys in specs.values())
    if tokenizer and not has_codes and (chats := chat_fields(sample)):
        return chats, [*used, *_columns_of(chats)]
    if tokenizer and has_codes and (column := words_column(sample)):
        optional = {"optional": True} if sample.has_nulls(column) or roles.find(roles.TEXT, specs) else {}
        return {"words": {"kind": "words", "from": column, **optional}}, [*used, column]
    return {}, used


def _columns_of(chats: Mapping[str, Keys]) -> list[str]:
    return [column for name, keys in chats.items() for column in field_spec(name, keys | {"tokenizer": ""}).reads(name)]


def audio_columns(sample: Sample, with_paths: bool = True) -> list[str]:
    """The columns that hold audio, and with `with_paths` those whose paths the reader has found."""
    found = sample.clip_columns if with_paths else []
    for column in sample.columns:
        parent, _, last = column.rpartition(".")
        if last == "array" and f"{parent}.sampling_rate" in sample.columns:
            found.append(parent)
        elif _holds_audio(column, sample):
            found.append(column.removesuffix(".bytes"))
    return list(dict.fromkeys(found))


def _holds_audio(column: str, sample: Sample) -> bool:
    first = next(iter(sample.values(column)), "")
    if isinstance(first, bytes):
        return is_audio(first) or _is_named_like_audio(column, sample)
    return isinstance(first, Clip)


def _is_named_like_audio(column: str, sample: Sample) -> bool:
    """By a tar member's suffix, or by the `path` beside `bytes`. An MP3 file need have no signature."""
    names = sample.values(column.removesuffix("bytes") + "path")[:1] if column.endswith(".bytes") else []
    return column in ("audio", "audio.bytes") or any(map(is_audio, [column, *names]))


def path_columns(sample: Sample) -> list[str]:
    """The columns of text that name audio files."""
    firsts = {column: values[0] for column in sample.columns if (values := sample.values(column))}
    return [column for column, value in firsts.items() if isinstance(value, str) and "." in value and is_audio(value)]


def _id_column(sample: Sample, encodes_audio: bool) -> str | None:
    names = ("id", "json.id") if encodes_audio else ("id",)
    return next((name for name in names if name in sample.columns and sample.are_ids(name)), None)


def split_column(sample: Sample) -> str | None:
    """The column of the source's own splits. Only names count: a column of numbers may be folds, or anything else."""
    for column in ("split", "json.split"):
        values = sample.values(column) if column in sample.columns else []
        named = values and all(isinstance(value, str) and value[:1].isalpha() for value in values)
        if named and not sample.has_nulls(column):
            return column
    # Any other column must hold the usual names. Where some rows lack one, it counts only if it holds any out.
    for column in (each for each in sample.columns if roles.find(roles.SPLIT, [each.rpartition(".")[2]])):
        splits = {split_of_folders([str(value)]) for value in sample.values(column)}
        if splits and None not in splits and (splits != {TRAIN} or not sample.has_nulls(column)):
            return column
    return None


def _with_text(fields: dict[str, Keys], tokenizer: str | None) -> dict[str, Keys]:
    """The transcript or document takes the name that layouts read, and is tokenised if there is a tokenizer."""
    strings = [name for name, keys in fields.items() if keys["kind"] == "string"]
    chosen = roles.find(roles.TEXT if tokenizer else _PLAIN_TEXT_NAMES, strings)
    if chosen is None:
        return fields
    name = chosen if "text" in fields else "text"
    keys = {"kind": "text"} if tokenizer else dict(fields[chosen])
    keys["from"] = fields[chosen].get("from", chosen)
    if keys["from"] == name:
        del keys["from"]
    return dict((name, keys) if key == chosen else (key, other) for key, other in fields.items())


def _stacked(specs: dict[str, Keys]) -> dict[str, Keys]:
    """Lists of integers in columns such as layer_1, layer_2, ... are the codebooks of one field."""
    families: dict[str, dict[int, str]] = {}
    for column, keys in specs.items():
        if keys["kind"] == "tokens" and (match := _NUMBERED.fullmatch(_EXTENSION.sub("", column))):
            families.setdefault(match[1], {})[int(match[2])] = column
    for stem, members in families.items():
        if len(members) > 1 and sorted(members) == list(range(min(members), min(members) + len(members))):
            specs = {column: keys for column, keys in specs.items() if column not in members.values()}
            columns = [members[number] for number in sorted(members)]
            name = next(each for each in ("codes", stem, columns[0]) if each not in specs)
            specs[name] = {"kind": "codes", "from": columns, "codebook_size": None}
    return specs


def _named(specs: Mapping[str, Keys]) -> dict[str, Keys]:
    """Each under its shortest name that is free. The only codes or latents take the name that layouts read."""
    short = {column: _EXTENSION.sub("", column).rpartition(".")[2] for column in specs}
    kinds = Counter(keys["kind"] for keys in specs.values())
    for column, keys in specs.items():
        if spec_class(keys["kind"]).holds_frames and kinds[keys["kind"]] == 1:
            short[column] = keys["kind"]
    taken = Counter(short.values())
    fields = {}
    for column, keys in specs.items():
        name = short[column] if taken[short[column]] == 1 and short[column] not in specs else column
        name = "source_id" if name == "id" else name
        while name in fields:
            name += "_"
        fields[name] = keys if name == column or "from" in keys else {"kind": keys["kind"], "from": column} | keys
    return fields
