"""Fields for a config that names none, from a sample of the rows."""

import datetime
import decimal
import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from converters.audio import is_audio
from converters.fields.arrays import FLAT, gather
from converters.fields.scalars import labels, plain
from converters.formats.members import NPY_MAGIC
from converters.reading.rows import Rows, cells

_TEXT = ("text", "txt", "transcript", "transcription", "sentence", "content")
_CODES = re.compile(r"cod(e|es|ec|ebook)|snac|mimi|(audio|speech)_tok", re.I)
_EXTENSION = re.compile(r"\.(npy|npz|bin|raw)$")
_NUMBERED = re.compile(r"(.*(?:layer|code|codes|codebook|level|snac|cb))[_.]?(\d+)", re.I)
_MAX_COLUMNS = 1000
_CELLS = 256


def infer(batches: list[Rows], tokenizer: str | None) -> tuple[dict[str, dict[str, Any]], str | None, list[str]]:
    """The fields, the column of ids if there is one, and notes on the columns that are left out."""
    paths = list(
        dict.fromkeys(
            path
            for rows in batches
            for path, _ in zip((p for p, _ in rows.leaves()), range(_MAX_COLUMNS), strict=False)
        )
    )
    specs, notes, id_column = {}, [], None
    for path in paths:
        if any(other.startswith(f"{path}.") for other in paths) and not _values(batches, path):
            continue
        if path.endswith(".path") and path.removesuffix("path") + "bytes" in paths:
            continue
        if path == "id" and _are_ids(batches):
            id_column = path
            continue
        spec = _spec(path, batches)
        if isinstance(spec, str):
            notes.append(f"{path.removesuffix('.bytes')} is left out: {spec}.")
        else:
            specs[path] = spec
    fields = _named(_stacked(specs))
    spoken = next((name for name in _TEXT if fields.get(name, {}).get("kind") == "string"), None)
    if spoken:
        text = {"kind": "text" if tokenizer else "string", "from": fields[spoken].get("from", spoken)}
        name = "text" if "text" not in fields or spoken == "text" else spoken
        text = (fields[spoken] | text) if not tokenizer else text
        fields = {name if key == spoken else key: text if key == spoken else spec for key, spec in fields.items()}
        if text["from"] == name:
            del text["from"]
    return fields, id_column, notes


def _values(batches: list[Rows], path: str) -> list[Any]:
    """Some of a column's values that are not null."""
    found: list[Any] = []
    for rows in batches:
        column = plain(rows.column(path))
        if isinstance(column, pa.Array):
            column = column.drop_null()[:_CELLS]
        try:
            found += [cell for cell in cells(column) if cell is not None and not isinstance(cell, dict)][:_CELLS]
        except UnicodeError:
            found.append("")
    return found


def _has_nulls(batches: list[Rows], path: str) -> bool:
    for rows in batches:
        column = rows.column(path)
        if isinstance(column, list):
            if any(cell is None and row not in rows.rejected for row, cell in enumerate(column)):
                return True
        elif getattr(column, "null_count", 0):
            return True
    return False


def _are_ids(batches: list[Rows]) -> bool:
    ids = []
    for rows in batches:
        found = labels(rows.column("id"), Rows({}, rows.keys), "id").to_pylist()
        ids += [each for row, each in enumerate(found) if row not in rows.rejected]
    return all(ids) and len(set(ids)) == len(ids)


def _spec(path: str, batches: list[Rows]) -> dict[str, Any] | str:
    """A field's keys, or why the column gives none."""
    values = _values(batches, path)
    if not values:
        return "the sample holds no value that can be read"
    optional = {"optional": True} if _has_nulls(batches, path) else {}
    sorts = Counter(map(_sort, values))
    sort = sorts.most_common(1)[0][0]
    if sort == "number" and sorts["string"]:
        sort = "string"
    if sort in ("string", "number"):
        return {"kind": sort} | optional
    if sort == "bytes":
        if is_audio(path.rpartition(".")[2]) or is_audio(values[0]):
            field = f"{{kind: codes, from: {path.removesuffix('.bytes')}, codec: kyutai/mimi}}"
            return f"it is audio. To encode it, name a `codec`: codes: {field}"
        if _CODES.search(path):
            return {"kind": "codes", "codebook_size": None}
        if all(isinstance(value, bytes) and _is_text(value) for value in values):
            return {"kind": "string"} | optional
        return "its bytes are neither text nor .npy. If they are raw codes, add a codes field with `codebooks`"
    scratch = Rows({}, range(len(values)))
    arrays = gather(values, scratch, path, None)
    sound = scratch.kept & (arrays.sizes > 0)
    if not sound.any():
        if all(isinstance(value, list) and not value for value in values):
            return {"kind": "tokens"} | optional
        return "its values are not arrays of numbers"
    flat = 2 * (arrays.outer[sound] == FLAT).sum() > sound.sum()
    if arrays.values.dtype.kind != "f":
        if flat:
            return (
                {"kind": "tokens"} | optional
                if arrays.values.min() >= 0
                else "it holds negative numbers, which are no tokens"
            )
        return {"kind": "codes", "codebook_size": None}
    if not flat:
        return {"kind": "latents"}
    return {"kind": "vector"} | optional if len(set(arrays.sizes[sound].tolist())) == 1 else "its floats vary in number"


def _sort(value: Any) -> str:
    if isinstance(value, str | datetime.date):
        return "string"
    if isinstance(value, int | float | decimal.Decimal | np.generic) or getattr(value, "ndim", 1) == 0:
        return "number"
    return "bytes" if isinstance(value, bytes) and not value.startswith(NPY_MAGIC) else "array"


def _is_text(data: bytes) -> bool:
    text = data.decode(errors="replace")
    return "\ufffd" not in text and "".join(text.split()).isprintable()


def _stacked(specs: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Lists of integers in columns such as layer_1, layer_2, ... are the codebooks of one field."""
    families: dict[str, dict[int, str]] = {}
    for path, spec in specs.items():
        if spec["kind"] == "tokens" and (match := _NUMBERED.fullmatch(_EXTENSION.sub("", path))):
            families.setdefault(match[1], {})[int(match[2])] = path
    for stem, members in families.items():
        if len(members) > 1 and sorted(members) == list(range(min(members), min(members) + len(members))):
            specs = {path: spec for path, spec in specs.items() if path not in members.values()}
            columns = [members[number] for number in sorted(members)]
            name = next(each for each in ("codes", stem, columns[0]) if each not in specs)
            specs[name] = {"kind": "codes", "from": columns, "codebook_size": None}
    return specs


def _named(specs: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each under its shortest name that is free. The only codes or latents take the name that layouts read."""
    short = {path: _EXTENSION.sub("", path).rpartition(".")[2] for path in specs}
    kinds = Counter(spec["kind"] for spec in specs.values())
    for path, spec in specs.items():
        if spec["kind"] in ("codes", "latents") and kinds[spec["kind"]] == 1:
            short[path] = spec["kind"]
    taken = Counter(short.values())
    fields = {}
    for path, spec in specs.items():
        name = short[path] if taken[short[path]] == 1 and short[path] not in specs else path
        name = "source_id" if name == "id" else name
        while name in fields:
            name += "_"
        fields[name] = spec if name == path or "from" in spec else {"kind": spec["kind"], "from": path} | spec
    return fields
