"""The columns of a list without a header, as LJSpeech, Piper, VITS and StyleTTS have them."""

import re
import statistics
from collections.abc import Sequence

from converters.audio.paths import names_audio
from converters.formats.delimited import rough_cells
from converters.reading import roles
from jaxdata.errors import ConfigError, DataError

_ROLES = (roles.AUDIO, roles.ID, roles.TEXT, roles.SPEAKER)
_LANGUAGE = re.compile(r"[A-Za-z]{2,3}([-_]\w+)?")


def has_header(first_lines: Sequence[str]) -> bool:
    """Whether the first line names columns."""
    first, *others = map(rough_cells, first_lines[:3])
    if any(map(names_audio, first)):
        return False
    named = [role for role in _ROLES if roles.find(role, first)]
    begins_with_name = any(roles.find(role, first[:1]) for role in _ROLES)
    return begins_with_name or len(named) > 1 or any(names_audio(cell) for cells in others for cell in cells)


def refuse_title(path: str, first_lines: Sequence[str]) -> None:
    """Stops at a list whose header is not its first line."""
    for number, cells in enumerate(map(rough_cells, first_lines[:8])):
        if any(map(names_audio, cells)):
            return
        if roles.find((*roles.AUDIO, *roles.ID), cells) and roles.find(roles.TEXT, cells):
            if number > first_lines[0].startswith("sep="):
                raise DataError(
                    f"{path}: expected its header first, and no title above it. Delete {first_lines[0]!r:.80}."
                )
            return


def column_names(path: str, rows: Sequence[Sequence[str]]) -> list[str]:
    """Names the columns where their values leave one reading, and otherwise asks the user to.

    The audio is the column of audio files' names, or else the first, which then holds their ids.
    """
    width = statistics.mode(map(len, rows))
    columns = [
        [cell.strip() for cell in column] for column in zip(*(row for row in rows if len(row) == width), strict=True)
    ]
    while len(columns) > 1 and not any(columns[-1]):
        columns.pop()  # a spreadsheet's empty cells
    with_paths = [number for number, column in enumerate(columns) if 2 * sum(map(names_audio, column)) > len(column)]
    place = with_paths[0] if with_paths else 0
    audio = columns.pop(place)
    names = _other_columns(audio, columns) if len(with_paths) < 2 else None
    if names is None:
        raise ConfigError(
            f"{path} has no header, and its values do not tell what its columns are, as in {list(rows[0])!r:.200}. "
            "Name them in order, such as 'options.columns=[path, speaker, text]', or delete the lines above its header."
        )
    return [*names[:place], "path" if with_paths else "id", *names[place:]]


def _other_columns(audio: list[str], columns: list[list[str]]) -> list[str] | None:
    if len(columns) == 2 and _say_the_same(*columns):
        return ["original_text", "text"]  # LJSpeech's two spellings
    kinds = [_kind_of(column, audio) for column in columns]
    if kinds == ["label", "label"]:  # transcripts of one word
        kinds = ["label" if _is_in_file_names(column, audio) else "text" for column in columns]
    if kinds in (["label"], ["text"]):
        return ["text"]
    if kinds in ([], ["label", "text"], ["text", "label"]):
        return ["speaker" if kind == "label" else "text" for kind in kinds]
    if len(kinds) == 3 and kinds[::2] == ["label", "text"] and all(map(_LANGUAGE.fullmatch, columns[1])):
        return ["speaker", "language", "text"]  # as Bert-VITS2 and GPT-SoVITS have it
    return None


def _kind_of(column: list[str], audio: list[str]) -> str:
    """`label` for names of speakers, `number` for measurements such as seconds, and otherwise `text`."""
    repeats = 2 * len(set(column)) <= len(column)
    in_file_names = _is_in_file_names(column, audio)
    if all(re.fullmatch(r"[-\d.,]*", cell) for cell in column):
        is_label = all(map(str.isdigit, column)) and (repeats or in_file_names or max(map(len, column)) < 4)
        return "label" if is_label else "number"
    is_short = all(len(cell.split()) <= 3 and len(cell) <= 64 and cell[-1:] not in tuple(".?!") for cell in column)
    are_names = all(re.fullmatch(r"[\w-]+", cell, re.ASCII) for cell in column)
    return "label" if are_names or (is_short and (repeats or in_file_names)) else "text"


def _is_in_file_names(column: list[str], audio: list[str]) -> bool:
    return all(cell and cell in name for cell, name in zip(column, audio, strict=True))


def _say_the_same(first: list[str], second: list[str]) -> bool:
    """Whether most rows have the same letters in both, once those are set aside whose numbers may be spelled out."""
    pairs = [(one, other) for one, other in zip(first, second, strict=True) if not re.search(r"\d", one + other)]
    return bool(pairs) and 2 * sum(_letters(one) == _letters(other) or not other for one, other in pairs) >= len(pairs)


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text).casefold()
