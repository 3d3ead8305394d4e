"""Files with a key and a value on each line: Kaldi's, and the transcripts of LibriSpeech and MLS."""

from typing import NamedTuple

from converters.formats import delimited
from converters.reading import files
from jaxdata.errors import DataError


class Entry(NamedTuple):
    """What one line has after its key."""

    place: str
    value: str
    fault: tuple[str, str] | None


def read(path: str) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    with files.open_stream(path) as file:
        for number, line in enumerate(delimited.decoded(file, path), 1):
            if line.isspace():
                continue
            key, *rest = line.split(maxsplit=1)
            if key in entries:
                raise DataError(f"{path}, line {number}: {key!r:.80} is in {entries[key].place} too. Remove either.")
            fault = delimited.encoding_fault(line)
            entries[key] = Entry(f"line {number}", "".join(rest).strip(), ("bad_encoding", fault) if fault else None)
    return entries
