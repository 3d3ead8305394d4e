"""Takes the audio out of chats. The k-th clip of each row becomes a column, from which a field of audio is made."""

import base64
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from converters.audio.clip import Clip
from converters.audio.paths import root_near
from converters.fields.chat.conversation import column_cells, conversation
from converters.fields.chat.messages import AudioPart, parts_of
from converters.fields.spec import Keys
from converters.reading.rows import BadRow, Rows

if TYPE_CHECKING:
    from converters.fields.chat.spec import ChatSpec

SAMPLE_RATE = 16_000
"""The rate that the encoders of audio language models take."""


def clip_columns(name: str, count: int) -> list[str]:
    return [f"{name}.clip{number}" for number in range(1, count + 1)]


def clip_fields(name: str, spec: "ChatSpec") -> dict[str, Keys]:
    """The fields `audio`, `audio_2` and so on, of which a row with n clips fills the first n."""
    keys = {"kind": "audio", "optional": True, "sample_rate": spec.sample_rate or SAMPLE_RATE}
    columns = enumerate(clip_columns(name, spec.clips), 1)
    return {f"audio_{number}" if number > 1 else "audio": keys | {"from": column} for number, column in columns}


def written_clips(name: str, spec: "ChatSpec", rows: Rows) -> list[list[AudioPart]]:
    """Each row's clips as the source has them, in reading order. A row that cannot be read has none."""
    columns = {column: column_cells(rows.column(column)) for column in spec.own_columns(name)}
    found = []
    for row in range(len(rows)):
        values = {column: cells[row] for column, cells in columns.items()}
        try:
            chat = conversation(name, spec, values, spec.columns(name)[-1], spec.versus)
        except BadRow:
            chat = None  # the chat's maker rejects the row
        messages = chat if isinstance(chat, list) else []
        found.append([part for message in messages for part in parts_of(message) if isinstance(part, AudioPart)])
    return found


def add_clips(name: str, spec: "ChatSpec", rows: Rows, list_path: str) -> None:
    """Gives the rows a column for each clip. Paths start near `list_path`, the file that holds the chats."""
    sources = [[(_source(part.cell), part.times) for part in parts] for parts in written_clips(name, spec, rows)]
    root = root_near(list_path, [source for clips in sources for source, _ in clips if isinstance(source, str)])
    columns: dict[str, list[Clip | None]] = {column: [None] * len(rows) for column in clip_columns(name, spec.clips)}
    for row, clips in enumerate(sources):
        with rows.rejecting(row, name):
            for column, (source, times) in zip(columns.values(), clips, strict=False):
                if source is None:
                    raise BadRow("wrong_clips", "expected a clip's path, its bytes, or its array and sampling_rate")
                column[row] = Clip(root.locate(source) if isinstance(source, str) else source, *times)
    rows.clips = {**rows.clips, **columns}


def _source(cell: Any) -> Any:
    """A path, the bytes of a file, or a mapping with samples. None for anything else."""
    if isinstance(cell, Mapping):
        if cell.get("array") is not None:
            return cell
        if isinstance(cell.get("data"), str):  # OpenAI's `input_audio`
            return _from_base64(cell["data"])
        cell = cell.get("bytes") or cell.get("path") or cell.get("url")
    cell = os.fspath(cell) if isinstance(cell, os.PathLike) else cell
    if isinstance(cell, str) and cell.startswith("data:"):
        return _from_base64(cell.partition(",")[2])
    return cell if isinstance(cell, str | bytes) else None


def _from_base64(text: str) -> bytes | None:
    try:
        return base64.b64decode(text)
    except ValueError:
        return None
