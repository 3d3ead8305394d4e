"""Which of a folder's files hold rows, and which only describe them."""

import os
import re

from converters.formats import jsonl
from converters.reading import files
from jaxdata.errors import ConfigError

_COMPRESSED = r"(\.(gz|bz2|xz|zst|zstd))?"
SUFFIXES = {
    "tar": re.compile(rf"\.(tar{_COMPRESSED}|tgz|tbz2|txz|tzst)$", re.I),
    "parquet": re.compile(r"\.(parquet|parq|pq)$", re.I),
    "jsonl": re.compile(rf"\.(jsonl|ndjson|json){_COMPRESSED}$", re.I),
    "csv": re.compile(rf"\.(csv|tsv|psv){_COMPRESSED}$", re.I),
    "text": re.compile(rf"\.(txt|text){_COMPRESSED}$", re.I),
}
_FOR_PEOPLE = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.", re.I)
_FOR_PROGRAMS = re.compile(
    r"(.*[_.-])?(config|features|index|info|manifest|meta|metadata|state|statistics|stats|tokenizer|vocab)\.json", re.I
)
_FOREIGN = {
    "LitData": r"chunk-\d+-\d+(\.\w+)?\.bin",
    "Arrow, without the state.json of save_to_disk": r"\.(arrow|feather)",
    "Lance": r"\.lance",
    "HDF5": r"\.(h5|hdf5)",
    "LMDB": r"\.mdb",
    "PyTorch or pickle": r"\.(pt|pth|pkl|pickle)",
    "loose arrays": r"\.(npy|npz|safetensors|bin)",
}
"""Shards that jaxdata does not read, by the end of their names. They often lie beside a JSON index."""


def format_of(path: str) -> str | None:
    return next((kind for kind, pattern in SUFFIXES.items() if pattern.search(path)), None)


def is_for_people(path: str) -> bool:
    return _FOR_PEOPLE.match(os.path.basename(path)) is not None


def choose(paths: list[str], format: str | None) -> tuple[list[str], list[str]]:
    """Sorts a folder's files into those to read, and those that have a known suffix and yet are left out."""
    known = {path: kind for path in paths if (kind := format_of(path)) and not is_for_people(path)}
    if format:
        return [path for path, kind in known.items() if kind == format] if known else paths, []
    wanted = _formats_with_rows(known)
    chosen = [path for path, kind in known.items() if kind in wanted]
    if foreign := _foreign([path for path in paths if path not in known], chosen):
        raise ConfigError(
            f"{foreign[1]} is in a format that jaxdata does not read: {foreign[0]}. Pass its rows as a Python "
            "iterable, or write them as parquet. If other files here hold the rows, name those as the source."
        )
    chosen = [path for path in chosen if not is_index(path)] or chosen
    return chosen, sorted(known.keys() - set(chosen))


def _formats_with_rows(known: dict[str, str]) -> set[str]:
    """Beside tar or parquet shards, all text describes them. So does a table beside JSON lines or documents."""
    formats = set(known.values())
    if binary := formats & {"tar", "parquet"}:
        return binary
    if "csv" not in formats:
        return formats
    sizes = [(kind, files.size_of(path)) for path, kind in known.items()]
    tables = sum(size for kind, size in sizes if kind == "csv")
    has_lines = any(kind == "jsonl" and not is_index(path) for path, kind in known.items())
    return formats - {"csv"} if has_lines or 2 * tables < sum(size for _, size in sizes) else {"csv"}


def is_one_object(path: str) -> bool:
    return path.lower().endswith(".json") and jsonl.is_one_object(path)


def is_index(path: str) -> bool:
    return _FOR_PROGRAMS.fullmatch(os.path.basename(path)) is not None and jsonl.is_one_object(path)


def _foreign(unknown: list[str], chosen: list[str]) -> tuple[str, str] | None:
    """The format and first file of such shards, if nothing but single JSON objects lies beside them."""
    for name, ending in _FOREIGN.items():
        pattern = re.compile(f"{ending}$", re.I)
        if shard := next(filter(pattern.search, unknown), None):
            only_indexes = all(map(is_one_object, chosen))
            return (name, shard) if only_indexes else None
    return None
