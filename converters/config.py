"""The keys of a conversion's config, apart from those of its fields, which `converters.fields` has."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from converters.reading.keyring import admit
from converters.reading.reader import Source
from jaxdata import configuration
from jaxdata.configuration import ConfigLike, Strict, resolve, validate
from jaxdata.store.format.manifest import StoreName


class JoinSpec(Strict):
    """A table whose columns join a dataset's examples by their ids. A config may give just its `source`.

    ```yaml
    join: {source: scores.csv, id: utterance}
    ```
    """

    source: tuple[str | Path, ...] = pydantic.Field(min_length=1)
    """The table's files, written as a conversion's `source` is."""
    id: str | None = None
    """The table's column of ids, if it has none of the usual names."""
    format: str | None = None
    """The table's format, if the names of its files do not tell."""
    options: dict[str, Any] = {}
    """That format's own keys."""

    @pydantic.field_validator("source", mode="before")
    @classmethod
    def _one_or_more(cls, source: Any) -> Any:
        return [source] if isinstance(source, str | os.PathLike) else source


class Config(Strict):
    """What `jaxdata convert` and `converters.convert` take, as a YAML file or a dict.

    ```yaml
    source: shards/*.tar
    output: data/speech
    split: {val: 0.05}
    fields:
      text: {kind: text, from: json.text, tokenizer: openai-community/gpt2}
      codes: {kind: codes, from: codes.npy, codebook_size: 2048}
    ```

    A key that can have no effect on the source is an error.
    """

    source: Any
    """A path, folder, glob, brace range or URL, or a list of them. Relative paths start at the YAML file. From Python
    it may also be an iterable of dicts, or a `Reader`. Examples are stored in the source's order: files by name, then
    their rows."""
    output: str
    """A new or empty folder, or a URL that begins with `s3://` or `gs://`."""
    format: str | None = None
    """The source's format, such as `tar`, `parquet`, `jsonl`, `csv` or `text`, or `module:Class` for a reader of your
    own. By default the files tell it."""
    options: dict[str, Any] = {}
    """The format's own keys."""
    store: StoreName | None = None
    """How records are stored: `array_record`, the default, or `tensorstore`. Both give the same batches."""
    id: str | None = None
    """The column of unique ids. The default is an inferred column `id`, or else the file's name under the source's
    folder with the row's key. That key, which is the column `__key__`, is a tar sample's name or a row's number."""
    group: str | None = None
    """The column that says which examples belong together, usually those of one speaker. A null is no group."""
    split: Any = None
    """The column of the splits' names, or shares such as `{val: 0.05}`, or null to put everything in `train`.

    By default the source keeps its own splits, which the names of its files or a column `split` give. Shares are drawn
    only from what would otherwise be `train`. They go by a hash of the group, or of the id where there is none."""
    max_rejected: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.05
    """A larger share of rejected rows fails the conversion."""
    groups_cross_splits: bool | None = None
    """Whether a group may be in several splits. By default that stops the conversion, since it would leak, unless
    jaxdata itself chose the group and the splits are the published ones."""
    turns: str | Literal[False] | None = None
    """The column that holds a list of turns, each of which becomes an example. `false` keeps each row whole."""
    tokenizer: str | None = None
    """The tokenizer of the fields that name none. For rows that are tokenised already, it is recorded and checked."""
    codec: str | None = None
    """Adds the field `codes`, which this codec encodes from the source's audio."""
    raw_text: bool = True
    """Whether the dataset keeps a compressed copy of the text that it tokenised. Training never reads it. It lets the
    dataset be exported, or take another tokenizer, without its source."""
    infer: bool | None = None
    """Whether to infer fields beside those that are named. By default that is done if no field's kind is named."""
    fields: dict[str, dict[str, Any] | None] = {}
    """Each field's keys, or its kind alone. Keys without a `kind` amend an inferred field, and a null drops one."""
    join: JoinSpec | None = None
    """With a dataset as the source, a table whose columns are added to it."""
    filter: dict[str, Any] = {}
    """With a dataset as the source, the examples to keep. It is written as a pipeline's `filter` is."""
    workers: Annotated[int, pydantic.Field(gt=0)] | None = None
    """The number of processes. The default is one for each core, or for each GPU where a model runs."""
    executor: Literal["local", "ray"] = "local"
    """Whether the workers are processes of this machine, or run on a Ray cluster."""
    task: str | None = None
    """`I/N` does share I of N, counted from 0, as one job of an array on a cluster."""
    append: bool = False
    """Adds the source to the dataset at `output`."""
    overwrite: bool = False
    """Replaces the dataset at `output` if its source or its config has changed."""
    listening: Annotated[int, pydantic.Field(ge=0)] = 0
    """Keeps the original audio of so many clips, for `jaxdata listen` to play beside what the codec made of them."""

    _infer_is_implied: bool = False
    """`infer` was set because the fields come from the command line, where they add to the inferred ones."""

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
    implies_infer = bool(overrides) and "infer" not in data and not _names_fields(config)
    data |= {"infer": True} if implies_infer else {}
    if isinstance(data.get("output"), str | os.PathLike) and data["output"]:
        data["output"] = resolve(os.fspath(data["output"]).removeprefix("file://"), folder)
    fields = data.get("fields")
    for keys in (data, *(fields.values() if isinstance(fields, Mapping) else ())):
        for key in ("tokenizer", "codec", "chat_template"):
            if isinstance(keys, dict) and isinstance(keys.get(key), str | os.PathLike):
                keys[key] = _local_or_hub(os.fspath(keys[key]), folder)
    loaded = validate(Config, data, "config" if isinstance(config, Mapping) else os.fspath(config))
    loaded._infer_is_implied = implies_infer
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
