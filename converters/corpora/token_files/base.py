"""What the readers of token files share: which column holds the tokens, and how each document ends."""

import functools
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

import numpy as np
import pyarrow as pa

from converters.fields.arrays import gather
from converters.fields.numeric import require_one_dimension
from converters.fields.spec import present
from converters.fields.tokens import ID_COLUMNS, MASK_COLUMNS
from converters.fields.vocabulary import bare_lengths, with_ends
from converters.reading import files, roles
from converters.reading.reader import UNIT_BYTES, Reader, Source, Unit
from converters.reading.rows import BATCH_BYTES, SPLIT, Rows, cells
from converters.reading.splits import TRAIN, held_out
from jaxdata.configuration import Strict
from jaxdata.errors import ConfigError
from jaxdata.fields import Ragged
from jaxdata.store.format.tokenizer import load_tokenizer, vocabulary_size

T = TypeVar("T")

TEXT = "text"
TOKEN_UNIT_BYTES = 4 * UNIT_BYTES
"""Tokens are only copied, so a unit of the usual size would be done before its shard had paid for itself."""
MAX_UNIT_DOCUMENTS = 1 << 19
TOKEN_COLUMNS = (*ID_COLUMNS, "ids", TEXT)
_LARGEST_VOCABULARY = 1 << 20
_SAMPLED_DOCUMENTS = 64
_THREADS = 16


class StatedTokens:
    """What a config says of the tokens in its source: their tokenizer, their number and the one that ends a text."""

    def __init__(self, source: Source) -> None:
        keys, self.tokenizer = source.text_keys, source.text_tokenizer
        self.size: int | None = keys.get("vocab_size")
        self.eos_is_given = keys.get("eos") is not None
        self.special: set[int] = set()
        eos = keys.get("eos")
        if self.tokenizer is not None:
            tokenizer, info, _ = load_tokenizer(self.tokenizer)
            self.size = self.size or vocabulary_size(tokenizer)
            self.special = {number for number, each in tokenizer.get_added_tokens_decoder().items() if each.special}
            eos = info.eos if eos is None else tokenizer.get_vocab().get(eos, eos) if isinstance(eos, str) else eos
        if eos is not None and not (type(eos) is int and 0 <= eos < 1 << 31):
            raise ConfigError(f"fields.text.eos: expected an id, or a token of `tokenizer`, found {eos!r}.")
        self.eos: int | None = eos

    def dtype_of(self, data: bytes | memoryview) -> np.dtype:
        """The type of bare ids: the widest that gives mostly ids of a vocabulary. A narrower one adds zeros."""
        limit = max(self.size or _LARGEST_VOCABULARY, (self.eos or 0) + 1)
        for dtype, bound in (("<u8", max(limit, 1 << 16)), ("<u4", max(limit, 1 << 16)), ("<u2", limit)):
            ids = np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize)  # a cut file is refused later
            if 2 * np.count_nonzero(ids < bound) > len(ids):
                return np.dtype(dtype)
        return np.dtype("u1" if limit <= 256 else "<u2")


class TokenFiles(Reader):
    """A subclass writes `choose`, `units_of` and `batches`. The splits are those that the files' names tell."""

    sized = True
    title: ClassVar[str]
    """What a message calls the format."""

    states_dtype: ClassVar[bool] = False
    """Whether the files always say what type their ids have."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if self.states_dtype and source.text_keys.get("dtype"):
            raise ConfigError(f"fields.text.dtype has no effect, since {self.title} files state their own.")
        self.names = files.source_files(source, self.choose)
        """The files that `choose` took, each with its name below the source's folder."""
        self.vocabulary = StatedTokens(source)

    @classmethod
    def recognises(cls, paths: Sequence[str]) -> bool:
        """Whether some of these files are in this format."""
        return bool(cls.choose(list(paths)))

    @classmethod
    def choose(cls, paths: list[str]) -> list[str]:
        """Picks this format's files among those of a folder. `units_of` is then asked about each."""
        raise NotImplementedError

    def units_of(self, path: str) -> list[Unit]:
        """The units of one of those files."""
        raise NotImplementedError

    def files(self) -> Sequence[str]:
        return list(self.names)

    def units(self) -> Sequence[Unit]:
        return self.new_units(())

    def new_units(self, converted: Collection[str]) -> Sequence[Unit]:
        return [unit for units in self.for_each_new(self.units_of, converted).values() for unit in units]

    def for_each_new(self, look: Callable[[str], T], converted: Collection[str]) -> dict[str, T]:
        """Looks into each file that is not converted yet, side by side, since a bucket takes a while to answer."""
        paths = [path for path in self.names if path not in converted]
        with ThreadPoolExecutor(_THREADS) as pool:
            return dict(zip(paths, pool.map(look, paths), strict=True))

    def batches(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        """The unit's rows as its files have them."""
        raise NotImplementedError

    def holds_rows(self, path: str) -> bool:
        return not path.endswith((".idx", ".json")) and "/offsets/" not in path

    @functools.cached_property
    def _held_out(self) -> dict[str, str]:
        return held_out(self.names)

    def defaults(self) -> dict[str, Any]:
        fields = {} if self.token_column is None else {"fields": {TEXT: self._token_keys}}
        return fields | ({"split": SPLIT} if self._held_out else {})

    @functools.cached_property
    def _first_rows(self) -> Rows:
        units = self.new_units(set(list(self.names)[1:])) or self.units()
        first = next((rows for unit in units for rows in self.batches(unit, None) if len(rows)), None)
        if first is None:
            raise ConfigError(f"source: its {self.title} files, such as {next(iter(self.names))}, hold no rows.")
        return first.slice(0, _SAMPLED_DOCUMENTS)

    def __getstate__(self) -> dict[str, Any]:
        """Workers get what the first rows have told, and not those rows."""
        self.defaults()
        self.notes()
        return {key: value for key, value in self.__dict__.items() if key != "_first_rows"}

    @property
    def token_column(self) -> str | None:
        """The column of token ids. None if the rows hold text, which is then converted like that of any table."""
        return TEXT

    @functools.cached_property
    def _token_keys(self) -> dict[str, Any]:
        """The keys of the field `text`. Its end token is the user's, else the one that the documents end in."""
        vocabulary = self.vocabulary
        keys: dict[str, Any] = {"kind": "tokens", "from": self.token_column, "tokenizer": vocabulary.tokenizer}
        columns = self._first_rows.columns
        masks = {
            MASK_COLUMNS[name]: name
            for name in reversed(MASK_COLUMNS)
            if name in columns and isinstance(_first_value(columns[name]), numbers.Real)
        }
        if masks or self.source.text_keys.get("holds_eos") is False:
            return keys | masks  # the field then sees to the end tokens
        documents = self._documents(self._first_rows)
        last = set(documents.values[np.cumsum(documents.lengths)[documents.lengths > 0] - 1].tolist())
        end_alike = len(last) == 1 and len(documents.lengths) > 1
        # A model that was tuned for chat names another end token than its corpus was written with.
        is_other_end = end_alike and last <= vocabulary.special and not vocabulary.eos_is_given
        eos = last.pop() if is_other_end else vocabulary.eos
        return keys | {"eos": eos} | ({"holds_eos": True} if eos is not None or end_alike else {})

    def _documents(self, rows: Rows) -> Ragged:
        column = rows.column(str(self.token_column))
        if isinstance(column, Ragged):
            return column
        arrays = gather(column, rows, TEXT, None)
        require_one_dimension(TEXT, arrays, rows)
        return Ragged(arrays.values, arrays.sizes, arrays.present)

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        for rows in self.ended(self.batches(unit, columns), columns):
            if columns and SPLIT in columns:
                rows.add_columns({SPLIT: pa.repeat(self._held_out.get(unit.files[0], TRAIN), len(rows))})
            yield rows

    def ended(self, batches: Iterator[Rows], columns: Collection[str] | None) -> Iterator[Rows]:
        """The same rows, with one end token after each document."""
        column = self.token_column
        is_wanted = column is not None and (columns is None or column in columns)
        for rows in batches:
            if column is not None and is_wanted and "eos" in self._token_keys:
                documents, eos = self._documents(rows), self._token_keys["eos"]
                bare, is_there = bare_lengths(documents, eos), present(documents)
                rows.reject((bare == 0) & is_there, "empty_text", "text: the document has no tokens")
                rows.add_columns({column: documents if eos is None else with_ends(documents, bare, eos, is_there)})
            yield rows

    def account(self, rows: Rows, fields: Mapping[str, Any]) -> dict[str, Any]:
        documents = fields.get(TEXT)
        return {"tokens": int(documents.lengths[rows.kept].sum())} if isinstance(documents, Ragged) else {}


def without_bare_ends(rows: Rows, column: str, eos: int) -> Rows:
    """Drops the rows that are an end token alone. In a stream such a token only parts documents, or pads."""
    documents: Any = rows.columns[column]
    is_bare = (documents.lengths == 1) & (documents.values[np.cumsum(documents.lengths) - 1] == eos)
    return rows.take(np.flatnonzero(~is_bare).tolist()) if is_bare.any() else rows


def document_ranges(documents: int, size: int) -> Iterator[tuple[list[int], int]]:
    """Cuts so many documents of so many bytes into units. Gives the range of documents and the size of each."""
    step = max(1, min(documents * TOKEN_UNIT_BYTES // max(size, 1), MAX_UNIT_DOCUMENTS))
    for first in range(0, documents, step):
        end = min(first + step, documents)
        yield [first, end], size * (end - first) // documents


def batch_ranges(offsets: np.ndarray, item_bytes: int = 1) -> Iterator[tuple[int, int]]:
    """Cuts the documents between these offsets into batches. The first is small, since a sample reads only that."""
    first, count = 0, len(offsets) - 1
    while first < count:
        wanted = (BATCH_BYTES if first else BATCH_BYTES // 16) // 2 // item_bytes
        end = min(int(np.searchsorted(offsets, int(offsets[first]) + wanted, "right")), count)
        yield first, end
        first = end


class TokenTableOptions(Strict):
    """The `options` of the formats `mds`, `tf_example` and `levanter`."""

    packed: bool | None = None
    """Whether the rows are windows of one stream of documents, which are then joined and cut at each end token.
    By default they are if all have one length, and end tokens lie inside them."""


class TokenTables(TokenFiles):
    """Files of rows with named columns, which hold either token ids or text."""

    Options = TokenTableOptions

    @functools.cached_property
    def token_column(self) -> str | None:
        keys = self.source.fields.get(TEXT, {})
        if keys is None or keys.get("kind", "tokens") != "tokens":
            return None
        columns = self._first_rows.columns
        lists = [name for name, column in columns.items() if name not in MASK_COLUMNS and _holds_ids(column)]
        if "from" in keys:
            return keys["from"] if keys["from"] in lists else None
        if named := roles.find(TOKEN_COLUMNS, lists):
            return named
        if not lists or roles.find(roles.TEXT, columns):
            return None
        if len(lists) > 1:
            raise ConfigError(f"source: its rows have ids in {', '.join(lists)}. Name one: fields.text.from=COLUMN.")
        return lists[0]

    @functools.cached_property
    def _is_packed(self) -> bool:
        if self.token_column is None or (eos := self._token_keys.get("eos")) is None:
            self.refuse_options(["packed"], "it is for rows of token ids without masks, whose end token is known")
            return False
        stated = self.options.packed
        return _are_windows(self._documents(self._first_rows), eos) if stated is None else stated

    def notes(self) -> list[str]:
        joined = (
            "The rows are windows of one stream, and are cut into its documents. To keep them: options.packed=false."
        )
        return [joined] if self._is_packed else []

    def ended(self, batches: Iterator[Rows], columns: Collection[str] | None) -> Iterator[Rows]:
        if self._is_packed and (columns is None or self.token_column in columns):
            batches = self._unpacked(batches)
        return super().ended(batches, columns)

    def _unpacked(self, batches: Iterator[Rows]) -> Iterator[Rows]:
        """A row for each document in one unit's windows. Its key is its first window's, with its place there."""
        name, eos = str(self.token_column), self._token_keys["eos"]
        open_tokens, open_key = None, ""  # of the document that the last batch has left unfinished
        for rows in batches:
            if rows.rejected:
                yield rows.take(sorted(rows.rejected))
                rows = rows.take(np.flatnonzero(rows.kept).tolist())
            if not len(rows):
                continue
            windows = self._documents(rows)
            if open_tokens is None:
                open_tokens, open_key = windows.values[:0], f"{rows.keys[0]}+0"
            ends, firsts = np.flatnonzero(windows.values == eos) + 1, np.cumsum(windows.lengths) - windows.lengths
            homes = np.searchsorted(firsts, ends, side="right") - 1
            places = zip(homes.tolist(), (ends - firsts[homes]).tolist(), strict=True)
            *keys, open_key = open_key, *(f"{rows.keys[home]}+{place}" for home, place in places)
            edges, tokens = np.append(0, ends + len(open_tokens)), np.concatenate([open_tokens, windows.values])
            documents = Rows({name: Ragged(tokens[: edges[-1]], np.diff(edges))}, keys, size=rows.size)
            yield without_bare_ends(documents, name, eos)
            open_tokens = tokens[edges[-1] :]
        if open_tokens is not None and len(open_tokens):
            yield Rows({name: Ragged(open_tokens, np.array([len(open_tokens)]))}, [open_key])


def _first_value(column: Any) -> Any:
    """The first value in a column of lists. None for any other column."""
    return next((cell[0] for cell in cells(column) if isinstance(cell, list | np.ndarray) and len(cell)), None)


def _holds_ids(column: Any) -> bool:
    return isinstance(_first_value(column), int | np.integer)


def _are_windows(rows: Ragged, eos: int) -> bool:
    if len(rows.lengths) < 2 or len(set(rows.lengths.tolist())) > 1 or not len(rows.values):
        return False
    is_end = rows.values.reshape(len(rows.lengths), -1) == eos
    return bool((is_end[:, 1:-1] & ~is_end[:, 2:]).any()) and is_end[:, -1].mean() <= 0.5
