"""A list joined with the members of tars that hold only audio, as NeMo's tarred sets have them."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

from converters.audio.paths import names_audio
from converters.corpora import folders
from converters.corpora.speech.folder import CorpusFiles
from converters.corpora.speech.utterances import Utterance
from converters.formats import tar_headers
from converters.reading import files
from jaxdata.errors import DataError

_SEGMENT_MARK = re.compile(r"-sub\d+(?=\.\w+$)")
"""NeMo lists further segments of `a.wav` as `a-sub1.wav`, `a-sub2.wav` and so on."""


def holds_only_audio(path: str) -> bool:
    """Whether a tar's first members are all audio. A WebDataset shard has a transcript beside each clip."""
    names = list(itertools.islice(_member_names(path), 8))
    return bool(names) and all(map(names_audio, names))


def _member_names(path: str) -> Iterator[str]:
    with files.open_stream(path) as stream:
        names = (name for name, _, _, kind in tar_headers.members(stream, path) if kind == tar_headers.FILE)
        yield from (name.removeprefix("./") for name in names if not files.is_leftover(name))


def join_by_shard_id(list_path: str, utterances: list[Utterance]) -> bool:
    """Gives each utterance the `audio_N.tar` beside its list, or one folder up. False if there are none."""
    numbers = {each.values["shard_id"] for each in utterances if type(each.values.get("shard_id")) is int}
    folder = os.path.dirname(list_path)
    for home in (folder, os.path.dirname(folder)):
        if any(files.exists(f"{home}/audio_{number}.tar") for number in numbers):
            archives = {number: folders.existing(f"{home}/audio_{number}.tar", list_path) for number in numbers}
            for each in utterances:
                number: Any = each.values.pop("shard_id", None)
                each.archive = archives.get(number) if type(number) is int else None
                if each.archive is None or each.path is None:
                    each.archive, each.audio_fault = None, ("audio_missing", "it names no shard or no member")
            return True
    return False


class MemberIndex:
    """Which of the corpus's tars holds a file that a list names, by its whole name or else by its last part."""

    def __init__(self, corpus: CorpusFiles) -> None:
        self._places: dict[str, list[tuple[str, str]]] = {}
        for archive in corpus.tars:
            for name in _member_names(archive):
                self._places.setdefault(os.path.basename(name), []).append((archive, name))

    def join(self, list_path: str, utterances: list[Utterance]) -> None:
        for each in utterances:
            written = (each.path or "").strip().replace("\\", "/").removeprefix("./")
            base = os.path.basename(written)
            places = self._places.get(base) or self._places.get(_SEGMENT_MARK.sub("", base), [])
            if len(places) > 1:
                places = [place for place in places if f"/{place[1]}".endswith(f"/{written}")]
            if len(places) > 1:
                places = [place for place in places if place[0].startswith(f"{os.path.dirname(list_path)}/")]
            if len(places) == 1:
                each.archive, each.path = places[0]
            else:
                each.audio_fault = (
                    "audio_missing",
                    f"expected one member {written!r:.120} in the tars, found none or two",
                )


def read(archive: str, utterances: list[Utterance]) -> Iterator[tuple[list[Utterance], bytes | None]]:
    """The utterances of each member with its bytes, in the tar's order. Last come those that no member has."""
    waiting: dict[str, list[Utterance]] = {}
    # A file may also have such a name of its own, as the recording of a first subject has.
    has_marks = any(_SEGMENT_MARK.search(str(each.path)) for each in utterances)
    names = set(_member_names(archive)) if has_marks else set()
    for each in utterances:
        waiting.setdefault(each.path if each.path in names else _SEGMENT_MARK.sub("", str(each.path)), []).append(each)
    with files.open_stream(archive) as stream:
        given = set[str]()
        for name, _, size, kind in tar_headers.members(stream, archive):
            if name in given:
                raise DataError(f"{archive} has two members named {name}. Remove either.")
            if kind == tar_headers.FILE and (found := waiting.pop(name.removeprefix("./"), None)):
                given.add(name)
                tar_headers.check_size(archive, name, size)
                yield found, stream.read(size)
    for found in waiting.values():
        yield found, None
