"""The conversion config."""

import itertools
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import pydantic

from converters.reading.keyring import admit
from converters.reading.reader import Source
from jaxdata import configuration
from jaxdata.configuration import ConfigLike, Strict, resolve, validate
from jaxdata.errors import suggest
from jaxdata.fields import Kind
from jaxdata.store.format.manifest import StoreName

Positive = Annotated[int, pydantic.Field(gt=0, le=1 << 31)]
TokenId = Annotated[int, pydantic.Field(ge=0, lt=1 << 31)]
Channel = Annotated[int, pydantic.Field(ge=0)]

_FRAME_KEYS = {"axes", "dtype", "frame_rate", "codec", "codec_name", "codec_options", "channel"}
_KEYS = {
    "text": {"tokenizer", "template", "defaults", "language_tag", "language_from", "allow_special", "tags", "eos"},
    "tokens": {"vocab_size", "tokenizer", "eos", "holds_eos", "dtype", "labels", "loss_mask", "attention_mask"},
    "chat": {"tokenizer", "chat_template", "tools", "allow_special", "eos"},
    "words": {"tokenizer", "main_speaker"},
    "codes": {"codebooks", "codebook_size", *_FRAME_KEYS},
    "latents": {"dim", *_FRAME_KEYS},
    "audio": {"channel", "sample_rate", "codec_options"},
    "vector": {"dim"},
    "category": {"classes"},
}


class FieldSpec(Strict):
    """How one field is made. docs/converting.md describes the keys."""

    kind: Kind | Literal["chat"]
    from_: str | tuple[str, ...] | None = pydantic.Field(None, alias="from")
    optional: bool = False
    tokenizer: str | None = None
    template: str | None = None
    defaults: dict[str, Any] = {}
    language_tag: str | None = None
    language_from: str | None = None
    allow_special: tuple[str, ...] = ()
    tags: dict[Annotated[str, pydantic.Field(min_length=1)], TokenId] = {}
    eos: TokenId | str | None = None
    vocab_size: Positive | None = None
    holds_eos: bool = False
    labels: str | Literal[False] | None = None
    loss_mask: str | Literal[False] | None = None
    attention_mask: str | Literal[False] | None = None
    chat_template: str | None = None
    tools: str | None = None
    main_speaker: str | int | None = None
    codebooks: Positive | None = None
    codebook_size: Positive | None = None
    dim: Positive | None = None
    axes: Literal["frames_first", "codebooks_first", "channels_first"] | None = None
    dtype: Literal["uint8", "int16", "uint16", "int32", "uint32", "int64", "float16", "float32"] | None = None
    frame_rate: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] | None = None
    codec: str | None = None
    codec_name: str | None = None
    codec_options: dict[str, Any] = {}
    channel: Channel | Annotated[tuple[Channel, ...], pydantic.Field(min_length=1)] | None = None
    sample_rate: Positive | None = None
    classes: tuple[str, ...] | None = None

    @pydantic.field_validator("kind", mode="before")
    @classmethod
    def _known_kind(cls, kind: Any) -> Any:
        if kind not in (known := (*get_args(Kind), "chat")):
            raise ValueError(f"unknown kind {kind!r:.60}. {suggest(kind, known)}")
        return kind

    @pydantic.field_validator("classes", mode="before")
    @classmethod
    def _classes_as_text(cls, classes: Any) -> Any:
        if not isinstance(classes, list | tuple):
            return classes
        labels = [str(each).lower() if isinstance(each, bool) else str(each) for each in classes]
        labels = [unicodedata.normalize("NFC", label) for label in labels]
        if len(set(labels)) != len(labels) or None in classes:
            raise ValueError(f"expected distinct classes and no null, found {classes!r:.200}")
        return labels

    @pydantic.model_validator(mode="after")
    def _keys_suit_the_kind(self) -> "FieldSpec":
        known = _KEYS.get(self.kind, set())
        for key in self.model_dump(exclude_defaults=True).keys() - known - {"kind", "from_", "optional"}:
            raise ValueError(
                f"a {self.kind} field takes no {key!r}. {suggest(key, ['from', 'optional', *sorted(known)])}"
            )
        if isinstance(self.from_, tuple) and (self.kind not in ("codes", "chat") or not self.from_):
            raise ValueError("`from` lists columns only for codes (a codebook each) or a chat (prompt, completion)")
        if self.kind in ("text", "chat", "words") and self.tokenizer is None:
            raise ValueError(f"a {self.kind} field needs a `tokenizer`: a hub name, a folder, a file, or `bytes`")
        if self.kind == "codes" and self.codec is None and "codebook_size" not in self.model_fields_set:
            raise ValueError("a codes field needs `codebook_size`, such as 1024 or 2048 (null leaves it unknown)")
        if self.channel is not None and self.kind != "audio" and self.codec is None:
            raise ValueError("`channel` picks from a recording, so the field needs a `codec`")
        if self.template is not None and self.from_ is not None:
            raise ValueError("give `template` or `from`, not both: a template names its own columns")
        if self.language_tag is not None and self.language_from is not None:
            raise ValueError("give `language_tag` or `language_from`, not both")
        if self.dtype is not None and self.dtype.startswith("float") != (self.kind == "latents"):
            raise ValueError(f"a {self.kind} field cannot have the dtype {self.dtype}")
        return self

    def columns(self, name: str) -> tuple[str, ...]:
        """What `from` names, for the field of this name."""
        return self.from_ if isinstance(self.from_, tuple) else (self.from_ or name,)

    def written(self) -> dict[str, Any]:
        """As a config would spell it."""
        keys = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        return keys | ({"codebook_size": self.codebook_size} if self.kind == "codes" and not self.codec else {})


class JoinSpec(Strict):
    """A table whose columns join a dataset's examples. A config may give just its `source`."""

    source: tuple[str | Path, ...] = pydantic.Field(min_length=1)
    id: str | None = None
    format: str | None = None
    options: dict[str, Any] = {}

    @pydantic.field_validator("source", mode="before")
    @classmethod
    def _one_or_more(cls, source: Any) -> Any:
        return [source] if isinstance(source, str | os.PathLike) else source


class Config(Strict):
    """A conversion. Its `fields` may be partial: the format and a sample of the rows complete them."""

    source: Any
    output: str
    format: str | None = None
    options: dict[str, Any] = {}
    store: StoreName | None = None
    id: str | None = None
    group: str | None = None
    split: Any = None
    max_rejected: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.05
    groups_cross_splits: bool | None = None
    turns: str | Literal[False] | None = None
    tokenizer: str | None = None
    codec: str | None = None
    infer: bool | None = None
    fields: dict[str, dict[str, Any] | None] = {}
    join: JoinSpec | None = None
    filter: dict[str, Any] = {}
    """With `join`, for a dataset as the source."""
    workers: Annotated[int, pydantic.Field(gt=0)] | None = None
    executor: Literal["local", "ray"] = "local"
    task: str | None = None
    append: bool = False
    overwrite: bool = False
    listening: Annotated[int, pydantic.Field(ge=0)] = 0

    @pydantic.field_validator("fields", mode="before")
    @classmethod
    def _kinds_alone(cls, fields: Any) -> Any:
        if not isinstance(fields, Mapping):
            return {} if fields is None else fields
        if "id" in fields:
            raise ValueError("every example has its own 'id', so no field takes that name. Use the key `id: COLUMN`")
        return {name: {"kind": spec} if isinstance(spec, str) else spec for name, spec in fields.items()}

    @pydantic.field_validator("join", mode="before")
    @classmethod
    def _source_alone(cls, join: Any) -> Any:
        return {"source": join} if isinstance(join, str | os.PathLike | list | tuple) else join

    @pydantic.field_validator("split")
    @classmethod
    def _column_or_shares(cls, split: Any) -> Any:
        if split is None or isinstance(split, str):
            return split
        shares = pydantic.TypeAdapter(dict[str, Annotated[float, pydantic.Field(ge=0, le=1)]]).validate_python(split)
        total = math.fsum(shares.values())
        if total > 1 + 1e-9 or ("train" in shares and total < 1 - 1e-9):
            raise ValueError(f"the shares add up to {total:g}; expected 1 with train, or at most 1 without it")
        return shares

    @pydantic.model_validator(mode="after")
    def _job_keys_agree(self) -> "Config":
        if self.task is not None:
            match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", self.task)
            if not match or int(match[1]) >= int(match[2]):
                raise ValueError(f"task: expected I/N with I from 0 to N-1, such as 0/8, found {self.task!r}")
        if self.listening and not any(keys and keys.get("codec") for keys in (vars(self), *self.fields.values())):
            raise ValueError("`listening` keeps audio, so it needs a field with a `codec`")
        if self.append and self.overwrite:
            raise ValueError("give `append` or `overwrite`, not both")
        return self


def load(config: ConfigLike, overrides: Iterable[str] = (), folder: Path | None = None) -> tuple[Config, Source]:
    """The config with its output and tokenizers made absolute, and its source."""
    overrides = list(overrides)
    if isinstance(config, Mapping) and "source" in config:
        # The source may be a generator, or too large to copy.
        data, folder = configuration.load({**config, "source": None}, overrides, folder)
        data["source"] = _listed(config["source"]) if data["source"] is None else data["source"]
    else:
        data, folder = configuration.load(config, overrides, folder)
    if overrides and not _names_fields(config):
        data.setdefault("infer", True)  # a field on the command line adds to the inferred ones
    if isinstance(data.get("output"), str | os.PathLike) and data["output"]:
        data["output"] = resolve(os.fspath(data["output"]).removeprefix("file://"), folder)
    fields = data.get("fields")
    for keys in (data, *(fields.values() if isinstance(fields, Mapping) else ())):
        if isinstance(keys, dict) and isinstance(keys.get("tokenizer"), str | os.PathLike):
            keys["tokenizer"] = _local_or_hub(os.fspath(keys["tokenizer"]), folder)
        if isinstance(keys, dict) and isinstance(keys.get("codec"), str | os.PathLike):
            keys["codec"] = _local_or_hub(os.fspath(keys["codec"]), folder)
        if isinstance(keys, dict) and isinstance(keys.get("chat_template"), str | os.PathLike):
            keys["chat_template"] = _local_or_hub(os.fspath(keys["chat_template"]), folder)
    loaded = validate(Config, data, "config" if isinstance(config, Mapping) else os.fspath(config))
    items = admit(loaded.source if isinstance(loaded.source, list | tuple) else (loaded.source,))
    return loaded, Source(items, folder, loaded.options, loaded.fields, loaded.tokenizer, loaded.codec, loaded.turns)


def _names_fields(config: ConfigLike) -> bool:
    """Whether the config itself, without its overrides, gives a field's kind."""
    fields = (config if isinstance(config, Mapping) else configuration.load(config)[0]).get("fields")
    specs = fields.values() if isinstance(fields, Mapping) else ()
    return any(isinstance(spec, str) or (isinstance(spec, Mapping) and "kind" in spec) for spec in specs)


def _listed(source: Any) -> Any:
    """Paths as a list, where they come from an iterator such as `Path.glob`."""
    if not isinstance(source, Iterator):
        return source
    first = list(itertools.islice(source, 1))
    whole = itertools.chain(first, source)
    return list(whole) if first and isinstance(first[0], str | os.PathLike) else whole


def _local_or_hub(name: str, folder: Path) -> str:
    path = resolve(name, folder)
    return path if name != "bytes" and os.path.exists(path) else name
