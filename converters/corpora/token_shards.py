"""Bare arrays of token ids that form one stream, cut here into documents."""

import bisect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from converters.corpora import folders, schemas
from converters.corpora.folders import Span
from converters.corpora.schemas import Count, Positive, Schema
from converters.reading import files
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import Rows
from jaxdata.errors import ConfigError, DataError
from jaxdata.store.format.examples import Ragged
from jaxdata.store.format.tokenizer import load_tokenizer, vocabulary_size

MANIFEST = "manifest.json"
STRETCH = 1 << 22
"""Tokens per unit. A document is cut only where it covers a whole stretch, so none this long or shorter is."""
_BATCH_DOCUMENTS = 1 << 16


class _Shard(Schema):
    file: str
    token_count: Count
    dtype: str
    checksum: str


class _Manifest(Schema):
    format_version: Literal[1]
    tokenizer_identity: Any = None
    vocab_size: Positive
    dtype: Literal["uint16", "uint32"]
    insert_eos: bool
    corpus_version: Any = None
    total_tokens: Count
    shards: list[_Shard]
    eos_id: Count | None = None


class _Placed(NamedTuple):
    """A shard and its place in the stream."""

    path: str
    first: int
    end: int
    checksum: str


class TokenShards(Reader):
    """A unit holds the documents that end in its stretch, and checks the shards that begin there."""

    name = "token_shards"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._folder = folders.only_folder(source, self.name, MANIFEST)
        self._path = folders.existing(f"{self._folder}/{MANIFEST}", "source")
        # Workers get the shards with their units.
        self._manifest = schemas.document(_Manifest, self._path).model_copy(update={"shards": []})
        self._tokenizer = (source.fields.get("text") or {}).get("tokenizer", source.tokenizer)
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
        given, size = (self.source.fields.get("text") or {}).get("eos"), self._manifest.vocab_size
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
        shards, total = self._shards(), self._manifest.total_tokens
        firsts, ends = [shard.first for shard in shards], [shard.end for shard in shards]
        found = []
        for first in range(0, total, STRETCH):
            end = min(first + STRETCH, total)
            near = shards[bisect.bisect_right(ends, first - STRETCH) : bisect.bisect_left(firsts, end)]
            size = (end - first) * np.dtype(self._manifest.dtype).itemsize
            found.append(Unit("document", (self._path, *(shard.path for shard in near)), size, [first, end], near))
        return found

    def _shards(self) -> list[_Placed]:
        manifest = schemas.document(_Manifest, self._path)
        if manifest.dtype == "uint16" and manifest.vocab_size > 65535:
            raise DataError(
                f"{self._path}: a vocab_size of {manifest.vocab_size} needs the dtype uint32, found uint16."
            )
        placed: dict[str, _Placed] = {}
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
            placed[path] = _Placed(path, total, total + shard.token_count, shard.checksum)
            total += shard.token_count
        if total != manifest.total_tokens:
            raise DataError(f"{self._path}: total_tokens is {manifest.total_tokens}, but the shards hold {total}.")
        return list(placed.values())

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        (stretch, end), shards = unit.piece, unit.detail
        first = self._first_token(shards, stretch)
        tokens = self._tokens(shards, first, end)
        ends = np.flatnonzero(tokens == self._eos) + 1 if self._eos is not None else np.zeros(0, np.int64)
        if end == self._manifest.total_tokens or not len(ends):
            ends = np.union1d(ends, [len(tokens)])
        edges = np.append(0, ends)
        for number in range(0, len(ends), _BATCH_DOCUMENTS):
            some = edges[number : number + _BATCH_DOCUMENTS + 1]
            yield self._rows(Ragged(tokens[some[0] : some[-1]], np.diff(some)), first + some[:-1], shards)
        # Last, so that a sample need not wait for it. A unit that raises is not kept.
        for shard in shards:
            if stretch <= shard.first < shard.end:
                folders.check_sha256(shard.path, shard.checksum, self._path)

    def _first_token(self, shards: list[_Placed], stretch: int) -> int:
        """The one after the last EOS of the stretch before. If that has none, its own unit took all its tokens."""
        if self._eos is None:
            return stretch
        for back in (STRETCH // 64 + 1, STRETCH):  # most documents are short, so a short read usually finds it
            first = max(stretch - back, 0)
            if len(found := np.flatnonzero(self._tokens(shards, first, stretch) == self._eos)):
                return first + int(found[-1]) + 1
        return stretch

    def _tokens(self, shards: list[_Placed], first: int, end: int) -> np.ndarray:
        dtype, spans = np.dtype(self._manifest.dtype).newbyteorder("<"), []
        for shard in shards:
            low, high = max(first, shard.first), min(end, shard.end)
            if low < high:
                spans.append(Span(shard.path, (low - shard.first) * dtype.itemsize, (high - low) * dtype.itemsize))
        return np.frombuffer(folders.read_joined(spans), dtype)

    def _rows(self, documents: Ragged, starts: np.ndarray, shards: list[_Placed]) -> Rows:
        """A document's key is the place of its first token in the stream."""
        shard_numbers = np.searchsorted([shard.end for shard in shards], starts, side="right")
        return Rows(
            {"text": documents},
            starts.tolist(),
            place=lambda row: f"token {starts[row] - shards[shard_numbers[row]].first}",
            files=np.array([shard.path for shard in shards], object)[shard_numbers].tolist(),
            size=documents.values.nbytes,
        )

    def account(self, rows: Rows, fields: Mapping[str, Any]) -> dict[str, Any]:
        documents: Any = rows.columns["text"]
        lengths = documents.lengths[rows.kept]
        return {"documents": len(lengths), "tokens": int(lengths.sum())}

    def summarise(self, accounting: dict[str, Any]) -> dict[str, Any]:
        about = self._manifest.model_dump(include={"tokenizer_identity", "corpus_version"})
        return accounting | {"split_at_eos": self._eos} | about
