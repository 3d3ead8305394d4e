"""Bare arrays of token ids that form one stream, cut here into documents."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from converters.corpora import folders, schemas
from converters.corpora.schemas import Count, Positive, Schema
from converters.corpora.token_streams import StreamFile, stretches
from converters.reading import files
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import Rows
from jaxdata.errors import ConfigError, DataError
from jaxdata.store.format.tokenizer import load_tokenizer, vocabulary_size

MANIFEST = "manifest.json"
STRETCH = 1 << 22
"""Tokens per unit. A document is cut only where it covers a whole stretch, so none this long or shorter is."""


class _TokenShard(Schema):
    file: str
    token_count: Count
    dtype: str
    checksum: str


class _TokenManifest(Schema):
    format_version: Literal[1]
    tokenizer_identity: Any = None
    vocab_size: Positive
    dtype: Literal["uint16", "uint32"]
    insert_eos: bool
    corpus_version: Any = None
    total_tokens: Count
    shards: list[_TokenShard]
    eos_id: Count | None = None


class TokenShards(Reader):
    """Reads a `manifest.json` of version 1, with bare uint16 or uint32 arrays that form one stream.

    Every token is kept in order. Sizes, dtypes, `total_tokens` and each shard's SHA-256 are checked. The stream is
    split into documents after each EOS id. That id is `fields.text.eos`, else an `eos_id` in the manifest, else,
    where `insert_eos` is true, that of the `tokenizer`. Without one, the stream is one document.

    To bound memory, a document of more than 4,194,304 tokens may be stored as several consecutive examples, each of
    under twice that. An example's id is `document/<place of its first token in the stream>`. A document with an id
    at or above `vocab_size` is rejected as `token_out_of_range`.
    """

    name = "token_shards"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._folder = folders.only_folder(source, self.name, MANIFEST)
        self._path = folders.existing(f"{self._folder}/{MANIFEST}", "source")
        # Workers get the shards with their units.
        self._manifest = schemas.document(_TokenManifest, self._path).model_copy(update={"shards": []})
        self._tokenizer = source.text_tokenizer
        self._eos = self._find_eos()

    @classmethod
    def detects(cls, source: Source) -> bool:
        return len(schemas.keys_of(folders.first_with(source, MANIFEST)) & {"shards", "total_tokens", "insert_eos"}) > 1

    def defaults(self) -> dict[str, Any]:
        holds_eos = self._manifest.insert_eos or self._eos is not None
        keys = {"vocab_size": self._manifest.vocab_size, "holds_eos": holds_eos, "tokenizer": self._tokenizer}
        return {"fields": {"text": {"kind": "tokens", "eos": self._eos, **keys}}}

    def _find_eos(self) -> int | None:
        """The config's, else the manifest's, else that of a tokenizer which the config names."""
        given, size = self.source.text_keys.get("eos"), self._manifest.vocab_size
        eos = self._manifest.eos_id if given is None else given
        if self._tokenizer is not None:
            tokenizer, info, _ = load_tokenizer(self._tokenizer)
            if (found := vocabulary_size(tokenizer)) > size:
                raise ConfigError(
                    f"tokenizer: {info.name} has {found} tokens, but {self._path} a vocab_size of {size}."
                )
            if isinstance(eos, str):
                eos = tokenizer.get_vocab().get(eos, eos)
            elif eos is None and self._manifest.insert_eos:
                eos = info.eos
        if eos is not None and not (type(eos) is int and 0 <= eos < size):
            raise ConfigError(f"fields.text.eos: expected an id below {size} or a token of `tokenizer`, found {eos!r}.")
        return eos

    def files(self) -> Sequence[str]:
        return [self._path, *(shard.path for shard in self._shards())]

    def units(self) -> Sequence[Unit]:
        checksums, found = self._shards(), []
        dtype = np.dtype(self._manifest.dtype).newbyteorder("<")
        for each in stretches(list(checksums), dtype, self._eos, STRETCH):
            begun = {file.path: checksums[file] for file in each.files if each.first <= file.first < file.end}
            paths = (self._path, *(file.path for file in each.files))
            found.append(Unit("document", paths, each.size, [each.first, each.end], (each, begun)))
        return found

    def _shards(self) -> dict[StreamFile, str]:
        """Each shard's place in the stream, with its checksum."""
        manifest = schemas.document(_TokenManifest, self._path)
        if manifest.dtype == "uint16" and manifest.vocab_size > 65535:
            raise DataError(
                f"{self._path}: a vocab_size of {manifest.vocab_size} needs the dtype uint32, found uint16."
            )
        placed: dict[str, tuple[StreamFile, str]] = {}
        total = 0
        for number, shard in enumerate(manifest.shards):
            where = f"{self._path}, shard {number}"
            path = folders.child(self._folder, shard.file, where)
            if path in placed:
                raise DataError(f"{where}: {shard.file} is listed twice.")
            if shard.dtype != manifest.dtype:
                raise DataError(f"{where}: {shard.file} has the dtype {shard.dtype}, and the corpus {manifest.dtype}.")
            if (size := files.size_of(path)) != (expected := shard.token_count * np.dtype(shard.dtype).itemsize):
                raise DataError(f"{path}: its token_count of {shard.token_count} takes {expected} bytes, found {size}.")
            placed[path] = StreamFile(path, total, total + shard.token_count), shard.checksum
            total += shard.token_count
        if total != manifest.total_tokens:
            raise DataError(f"{self._path}: total_tokens is {manifest.total_tokens}, but the shards hold {total}.")
        return dict(placed.values())

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        stretch, checksums = unit.detail
        yield from stretch.batches()
        # Last, so that a sample need not wait for it. A unit that raises is not kept.
        for path, checksum in checksums.items():
            folders.check_sha256(path, checksum, self._path)

    def account(self, rows: Rows, fields: Mapping[str, Any]) -> dict[str, Any]:
        documents: Any = rows.columns["text"]
        lengths = documents.lengths[rows.kept]
        return {"documents": len(lengths), "tokens": int(lengths.sum())}

    def summarise(self, accounting: dict[str, Any]) -> dict[str, Any]:
        about = self._manifest.model_dump(include={"tokenizer_identity", "corpus_version"})
        return accounting | {"split_at_eos": self._eos} | about
