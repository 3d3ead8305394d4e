"""The columns of a list without a header, as LJSpeech, Piper, VITS and StyleTTS have them."""

import re
import statistics
from collections.abc import Sequence

from converters.audio.paths import names_audio
from converters.reading import roles
from jaxdata.errors import ConfigError

_ROLES = (roles.AUDIO, roles.ID, roles.TEXT, roles.SPEAKER)


def has_header(first_lines: Sequence[str]) -> bool:
    """Whether the first line names columns. It is cut at every delimiter, since the right one is not known yet."""
    first, *others = ([cell.strip(' "') for cell in re.split(r"[,;\t|]", line)] for line in first_lines[:3])
    if any(map(names_audio, first)):
        return False
    named = [role for role in _ROLES if roles.find(role, first)]
    begins_with_name = any(roles.find(role, first[:1]) for role in _ROLES)
    return begins_with_name or len(named) > 1 or any(names_audio(cell) for cells in others for cell in cells)


def column_names(path: str, rows: Sequence[Sequence[str]]) -> list[str]:
    """The audio comes first, by its path or its id. The other columns are told apart by their values."""
    width = statistics.mode(map(len, rows))
    columns = [
        [cell.strip() for cell in column] for column in zip(*(row for row in rows if len(row) == width), strict=True)
    ]
    while len(columns) > 1 and not any(columns[-1]):
        columns.pop()  # a spreadsheet's empty cells
    audio = "path" if any(map(names_audio, columns[0])) else "id"
    if len(columns) < 3:
        return [audio, "text"][: len(columns)]
    if len(columns) == 3 and (names := _two_columns(*columns)):
        return [audio, *names]
    if len(columns) == 4 and all(re.fullmatch(r"[A-Za-z]{2,3}([-_]\w+)?", cell) for cell in columns[2]):
        return [audio, "speaker", "language", "text"]  # as Bert-VITS2 and GPT-SoVITS have it
    raise ConfigError(
        f"{path} has no header, and its values do not tell what its columns are, as in {list(rows[0])!r:.200}. "
        "Name them in order, such as 'options.columns=[path, speaker, text]', or delete the lines above its header."
    )


def _two_columns(audio: list[str], second: list[str], third: list[str]) -> list[str] | None:
    alike = sum(_letters(one) == _letters(other) or not other for one, other in zip(second, third, strict=True))
    if 2 * alike >= len(second):
        return ["original_text", "text"]
    signs = [_speaker_signs(column, audio) for column in (second, third)]
    if signs[0] != signs[1]:
        return ["speaker", "text"] if signs[0] > signs[1] else ["text", "speaker"]
    return None if any(signs[0]) else ["original_text", "text"]


def _speaker_signs(column: list[str], audio: list[str]) -> tuple[bool, ...]:
    """What speaks for a column of speakers and against one of sentences, the strongest first."""
    short = all(len(cell.split()) <= 3 and len(cell) <= 64 for cell in column)
    return (
        all(re.fullmatch(r"[^\W\d]{0,8}[-_]?\d[\w-]*", cell, re.ASCII) for cell in column),  # 3, p225 or spk_01
        short and all(cell and cell in name for cell, name in zip(column, audio, strict=True)),
        all(re.fullmatch(r"[\w-]+", cell, re.ASCII) for cell in column),
        short and 2 * len(set(column)) <= len(column),
    )


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text).casefold()
