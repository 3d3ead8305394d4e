"""The `dataset_config.yaml` of Kani trainers: Hugging Face datasets, filtered and concatenated."""

import collections
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pydantic

from converters.corpora import arrow_sets
from converters.fields.scalars import numbers, texts
from converters.reading.reader import ListOnceReader, Source, Unit
from converters.reading.rows import Rows
from jaxdata import configuration
from jaxdata.configuration import Strict, is_url, resolve, validate
from jaxdata.errors import ConfigError, DataError, suggest

FRAME_RATE, CODEBOOK_SIZE = 12.5, 4032
LAYERS = tuple(f"nano_layer_{k}" for k in range(1, 5))


class _Set(Strict):
    reponame: str
    name: str | None = None
    split: str = "train"
    text_col_name: str
    nano_layer_1: str
    nano_layer_2: str
    nano_layer_3: str
    nano_layer_4: str
    encoded_len: str
    speaker_emb: str | None = None
    language_tag: str | None = None
    max_len: pydantic.NonNegativeInt | None = None

    @property
    def columns(self) -> dict[str, str]:
        """The name that this set has for each column."""
        named = {name: getattr(self, name) for name in (*LAYERS, "encoded_len", "speaker_emb")}
        return {"text": self.text_col_name} | {name: own for name, own in named.items() if own is not None}


class _Mix(Strict):
    max_duration_sec: Annotated[float, pydantic.Field(ge=0)] | None = None
    lenght_statistics: bool | None = None
    hf_datasets: Annotated[list[_Set], pydantic.Field(min_length=1)]


class KaniOptions(Strict):
    """The `options` of the format `kani`."""

    seed: Annotated[int, pydantic.Field(ge=0, lt=1 << 32)] = 42
    """Draws the subset that `max_len` keeps. It is not the one that Kani's own code draws."""


class Kani(ListOnceReader):
    """Reads the Hugging Face sets that a Kani trainer's `dataset_config.yaml` mixes.

    Each `reponame` is a hub name, or a folder beside the file or one level up. The sets are concatenated into
    `train`, with ids `<number of the set>/<split>/<row number>`. `text` begins with the set's `language_tag` in
    lower case. The codes are 4 codebooks of 4032, with repeated frames kept: the `kani` layout drops them.

    A row with `encoded_len / 12.5` above `max_duration_sec` is left out as `over_max_duration`. `max_len` then keeps
    a random subset, in stored order, and the rest is `over_max_len`. Both are listed in `rejects.jsonl`, and neither
    counts against `max_rejected`.

    Whatever `lenght_statistics` says, the report has `total_samples`, and for `duration_seconds` and
    `encoded_length` the mean, std, min, max, median and quartiles of what was written.
    """

    name = "kani"
    deliberate = frozenset({"over_max_duration", "over_max_len"})
    Options = KaniOptions

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if len(source.paths) != 1:
            raise ConfigError(f"source: format kani takes one dataset_config.yaml, found {len(source.paths)}.")
        self._path = _config_path(source.paths[0])
        self._mix = validate(_Mix, configuration.load(self._path)[0], self._path)

    @classmethod
    def detects(cls, source: Source) -> bool:
        """No other source is YAML, so a misspelt key gets this format's message."""
        paths = [_config_path(path) for path in source.paths[:1]]
        return any(path.lower().endswith((".yaml", ".yml")) and os.path.isfile(path) for path in paths)

    def defaults(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "text": {"kind": "text" if self.source.tokenizer else "string"},
            "codes": {"kind": "codes", "from": list(LAYERS), "codebooks": 4, "codebook_size": CODEBOOK_SIZE},
            "encoded_len": {"kind": "number"},
        }
        fields["codes"]["frame_rate"] = FRAME_RATE
        embedded = [each.speaker_emb is not None for each in self._mix.hf_datasets]
        if any(embedded):
            fields["speaker_emb"] = {"kind": "vector", "optional": not all(embedded)}
        return {"fields": fields}

    def _list_units(self) -> list[Unit]:
        found = []
        for number, each in enumerate(self._mix.hf_datasets):
            pieces = arrow_sets.slices(self._place(each), each.name, each.split)
            for piece in pieces:
                known = arrow_sets.column_names(piece)
                if column := next((column for column in each.columns.values() if column not in known), None):
                    where = f"{self._path}: hf_datasets.{number}: {each.reponame}"
                    raise DataError(f"{where} has no column {column!r}. {suggest(column, known)}")
            for piece, chosen in zip(pieces, self._chosen(each, pieces), strict=True):
                name, bounds = f"{number}/{piece.split}", [number, piece.first, piece.end]
                found.append(Unit(name, (piece.path, self._path), piece.size, bounds, (piece, chosen)))
        return found

    def _place(self, each: _Set) -> str:
        """Trainers keep the file in `configs/` and run from the folder above, so a path may start at either."""
        paths = (resolve(each.reponame, folder) for folder in Path(self._path).parents[:2])
        return next((path for path in paths if is_url(path) or os.path.isdir(path)), each.reponame)

    def _chosen(self, each: _Set, pieces: list[arrow_sets.RowRange]) -> list[np.ndarray | None]:
        """Per piece, the mask of its rows in the subset of `max_len`."""
        if each.max_len is None or not pieces:
            return [None] * len(pieces)
        batches = (rows for piece in pieces for rows in arrow_sets.read(piece, [each.encoded_len]))
        lengths = np.concatenate([_lengths(rows, each.encoded_len) for rows in batches])
        candidates = np.flatnonzero(~self._too_long(lengths) & ~np.isnan(lengths))
        chosen = np.isnan(lengths)  # to be rejected for that
        chosen[np.random.RandomState(self.options.seed).permutation(candidates)[: each.max_len]] = True
        return list(np.split(chosen, np.cumsum([piece.end - piece.first for piece in pieces])[:-1]))

    def _too_long(self, lengths: np.ndarray) -> np.ndarray:
        return lengths / FRAME_RATE > (self._mix.max_duration_sec or np.inf)

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        each, (piece, chosen) = self._mix.hf_datasets[unit.piece[0]], unit.detail
        for rows in arrow_sets.read(piece, None if columns is None else {*columns, *each.columns.values()}):
            rows.columns = table = {**rows.columns} | {name: rows.columns[own] for name, own in each.columns.items()}
            if each.speaker_emb is None:
                table.pop("speaker_emb", None)
            self._filter(rows, each, None if chosen is None else chosen[rows.keys[0] - piece.number :][: len(rows)])
            if each.language_tag is not None:
                plain = texts(table["text"], rows, each.text_col_name, "text_encoding_error").to_pylist()
                tagged = [f"{each.language_tag.lower()}: {text}" if text and text.strip() else text for text in plain]
                table["text"] = pa.array(tagged, pa.large_string())
            yield rows

    def _filter(self, rows: Rows, each: _Set, chosen: np.ndarray | None) -> None:
        lengths, limit = _lengths(rows, "encoded_len"), self._mix.max_duration_sec
        rows.reject(
            self._too_long(lengths),
            "over_max_duration",
            lambda row: f"{lengths[row] / FRAME_RATE:g} s, and max_duration_sec is {limit:g}",
        )
        if chosen is not None:
            rows.reject(~chosen, "over_max_len", f"not in the random subset of max_len {each.max_len}")

    def account(self, rows: Rows, fields: Mapping[str, Any]) -> dict[str, Any]:
        lengths = _lengths(Rows(rows.columns, rows.keys), "encoded_len")[rows.kept]
        return {"encoded_len": dict(collections.Counter(map(repr, lengths[~np.isnan(lengths)].tolist())))}

    def summarise(self, accounting: dict[str, Any]) -> dict[str, Any]:
        counts = accounting.get("encoded_len", {})
        if not counts:
            return {"total_samples": 0}
        values, repeats = zip(*sorted((float(length), count) for length, count in counts.items()), strict=True)
        lengths = np.repeat(values, repeats)
        spreads = {"duration_seconds": _spread(lengths / FRAME_RATE), "encoded_length": _spread(lengths)}
        return {"total_samples": len(lengths), **spreads}


def _config_path(path: str) -> str:
    return os.path.join(path, "dataset_config.yaml") if os.path.isdir(path) else path


def _lengths(rows: Rows, column: str) -> np.ndarray:
    """NaN where a row has none."""
    return numbers(rows.column(column), rows, column).to_numpy(zero_copy_only=False).astype(np.float64)


def _spread(values: np.ndarray) -> dict[str, Any]:
    quartiles = dict(zip(("q25", "q50", "q75"), np.percentile(values, [25, 50, 75]).tolist(), strict=True))
    moments = {name: float(getattr(np, name)(values)) for name in ("mean", "std", "min", "max", "median")}
    return moments | {"quartiles": quartiles}
