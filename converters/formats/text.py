"""Text files, each one document in the column `text`. Small files share a unit."""

from collections.abc import Collection, Iterator, Mapping

from converters.formats.members import load_text
from converters.reading import files
from converters.reading.reader import UNIT_BYTES, Unit
from converters.reading.rows import BATCH_BYTES, BATCH_ROWS, BadRow, Rows


def units(names: Mapping[str, str]) -> list[Unit]:
    found, paths, size = [], [], 0
    for number, path in enumerate(names, 1):
        paths.append(path)
        size += files.size_of(path)
        if size >= UNIT_BYTES // 2 or len(paths) == 4 * BATCH_ROWS or number == len(names):
            found.append(Unit(names[paths[0]], tuple(paths), size, [names[path] for path in paths]))
            paths, size = [], 0
    return found


def read(unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
    texts: list[str | None] = []
    faults: dict[int, BadRow] = {}
    size = 0
    for end, path in enumerate(unit.files, 1):
        with files.open_stream(path) as file:
            data = file.read()
        size += len(data)
        try:
            texts.append(load_text(data))
        except BadRow as fault:
            faults[len(texts)] = fault
            texts.append(None)
        del data
        if size >= BATCH_BYTES or len(texts) == BATCH_ROWS or end == len(unit.files):
            some = slice(end - len(texts), end)
            ids = [f"{name}/0" for name in unit.piece[some]]
            rows = Rows({"text": texts}, [0] * len(texts), files=unit.files[some], ids=ids, size=size)
            for row, each in faults.items():
                rows.reject(row, each.reason, each.detail)
            yield rows
            texts, faults, size = [], {}, 0
