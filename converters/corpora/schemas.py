"""Reading a corpus's own JSON files, where any fault means that its producer is broken."""

from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import pydantic

from converters.formats import jsonl
from converters.formats.members import MAX_VALUE_BYTES, load_json
from converters.reading import files
from converters.reading.rows import BadRow
from jaxdata.configuration import describe
from jaxdata.errors import DataError

Count = Annotated[int, pydantic.Field(ge=0, lt=1 << 62)]
Positive = Annotated[int, pydantic.Field(gt=0, lt=1 << 62)]
Name = Annotated[str, pydantic.Field(min_length=1)]
Seconds = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


class Schema(pydantic.BaseModel):
    """Takes JSON values as they are: "3" and 3.0 are no integers. Other keys are ignored."""

    model_config = pydantic.ConfigDict(strict=True, defer_build=True)


Model = TypeVar("Model", bound=Schema)


def parse(model: type[Model], data: bytes, where: str) -> Model:
    try:
        return model.model_validate(load_json(data))
    except BadRow as fault:
        raise DataError(f"{where}: {fault.detail}.") from None
    except pydantic.ValidationError as error:
        raise DataError(f"{where}: {describe(error)}.") from None


def document(model: type[Model], path: str) -> Model:
    return parse(model, contents(path), path)


def contents(path: str) -> bytes:
    if files.size_of(path) > MAX_VALUE_BYTES:
        raise DataError(f"{path}: such a file may have {MAX_VALUE_BYTES >> 20} MiB at most.")
    with files.naming(path), files.open_file(path) as file:
        return file.read()


def records(model: type[Model], path: str) -> Iterator[tuple[int, Model]]:
    """Each line that is not blank, with its number."""
    for numbers, _, lines in _batches(path):
        for number, line in zip(numbers, lines, strict=True):
            yield number, parse(model, line, f"{path}, line {number}")


def columns(model: type[Schema], path: str) -> Iterator[tuple[list[int], dict[str, list[Any]]]]:
    """Like `records`, in batches: the lines' numbers, and a list of values for each of the model's keys."""
    for numbers, _, lines in _batches(path):
        rows = [parse(model, line, f"{path}, line {number}") for number, line in zip(numbers, lines, strict=True)]
        yield numbers, {name: [getattr(row, name) for row in rows] for name in model.model_fields}


def _batches(path: str) -> Iterator[jsonl.LineBatch]:
    with files.open_stream(path) as file:
        jsonl.skip_mark(file)
        yield from jsonl.batches(file, path)


def keys_of(path: str | None) -> set[Any]:
    """The keys of a file's JSON object, for detection. Any other file has none."""
    try:
        value = load_json(contents(path)) if path else None
    except (BadRow, DataError):
        return set()
    return set(value) if isinstance(value, dict) else set()
