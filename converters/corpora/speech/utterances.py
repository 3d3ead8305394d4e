"""One row of a corpus of audio files, and what is decided over all of them: repeats, splits, ids and order."""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from converters.reading import roles, times
from converters.reading.rows import BadRow
from converters.reading.splits import TRAIN, is_held_out


@dataclasses.dataclass(slots=True)
class Utterance:
    """One clip of a corpus, with its columns and where its audio lies."""

    file: str
    """The list or transcript that it comes from."""
    place: str
    values: dict[str, Any]
    """Its columns, such as `text` and `speaker`."""
    path: str | None = None
    """Its recording: at first as the list writes it, and then an absolute path or a member of `archive`."""
    offset: float | None = None
    """Where it starts in its recording, in seconds. None stands for the whole recording."""
    duration: float | None = None
    channel: int | tuple[int, ...] | None = None
    archive: str | None = None
    other_paths: dict[str, str] | None = None
    """Further columns of audio, such as a reference, with their absolute paths."""
    other_files: tuple[str, ...] = ()
    """What else its values were read from."""
    untyped: bool = False
    split: str | None = None
    id: str = ""
    fault: tuple[str, str] | None = None
    """Why it is rejected: a reason and a detail."""
    audio_fault: tuple[str, str] | None = None
    """Why it is rejected if its audio is needed."""

    def cut(self, read: Callable[..., times.SegmentTimes], *cells: Any) -> None:
        """Makes it the stretch of its recording that `read` finds in these cells."""
        try:
            self.offset, self.duration = read(*cells)
        except BadRow as fault:
            self.audio_fault = fault.reason, fault.detail

    @property
    def paths(self) -> tuple[str | None, ...]:
        """Its recording, and the audio of its further columns."""
        return self.path, *(self.other_paths or {}).values()

    @property
    def text(self) -> Any:
        column = _text_column(tuple(self.values))
        return column and self.values[column]


@functools.lru_cache(256)
def _text_column(columns: tuple[str, ...]) -> str | None:
    return roles.find(roles.TEXT, columns)


def without_repeats(utterances: list[Utterance]) -> list[Utterance]:
    """Each clip once, from the list that says most about its split. A clip is never in two splits.

    Many corpora have a list of everything beside the lists of their splits. What only that list has becomes a
    split of its name, since it may share speakers and sentences with the held-out ones. Within one split, a
    clip with two transcripts stays twice.
    """
    by_clip: dict[Any, list[Utterance]] = {}
    for each in utterances:
        if each.path is not None and not each.fault and not each.audio_fault:
            by_clip.setdefault((each.archive, each.path, each.offset, each.duration, each.channel), []).append(each)
    dropped, complete_lists = set(), set()
    for namings in (namings for namings in by_clip.values() if len(namings) > 1):
        first, *others = sorted(namings, key=lambda each: (each.split is None, not is_held_out(each.split or TRAIN)))
        by_text = {str(first.text): first}
        for each in others:
            same = by_text.setdefault(str(each.text), each) if each.split == first.split else first
            if same is each:
                continue
            if same.file == each.file or each.split not in (None, same.split):
                each.fault = "repeated_clip", f"{same.file}, {same.place} has the same audio"
            else:
                dropped.add(id(each))
                if each.split is None and same.split == TRAIN:
                    complete_lists.add(each.file)
    kept = [each for each in utterances if id(each) not in dropped]
    for each in kept:
        if each.split is None and each.file in complete_lists:
            each.split = os.path.basename(each.file).partition(".")[0]
    return kept


def assign_ids(utterances: list[Utterance], root: str) -> None:
    """The first of these that no two share: the corpus's own id, the audio's name, its path, the row's place."""
    sound = [each for each in utterances if not each.fault and not each.audio_fault]
    columns = dict.fromkeys(column for each in sound[:1000] for column in each.values)
    id_column = roles.find(roles.ID, columns)
    shared = Counter(each.path for each in sound)

    def own(each: Utterance) -> str | None:
        value = each.values.get(id_column) if id_column else None
        return str(value) if isinstance(value, str | int) else None

    def by_path(each: Utterance) -> str | None:
        if each.path is None:
            return None
        name = os.path.splitext(each.path.partition("?")[0].removeprefix(f"{root}/"))[0]
        if shared[each.path] > 1 or each.offset:
            name += f"@{each.offset or 0.0}" + ("" if each.channel is None else f":{each.channel}")
        return name

    def by_name(each: Utterance) -> str | None:
        name = by_path(each)
        return name and os.path.basename(name)

    def by_place(each: Utterance) -> str:
        return f"{each.file.removeprefix(f'{root}/')}/{each.place.rpartition(' ')[2]}"

    rules: list[Callable[[Utterance], str | None]] = [own, by_name, by_path]
    rule = next((rule for rule in rules if _all_differ(map(rule, sound), len(sound))), by_place)
    for each in utterances:
        each.id = rule(each) or by_place(each)
        if rule is own and id_column == "id":
            each.values.pop("id", None)  # or it would be stored twice


def _all_differ(names: Iterable[str | None], count: int) -> bool:
    return len(set(filter(None, names))) == count


def by_recording(utterances: Iterable[Utterance]) -> list[list[Utterance]]:
    """The utterances of each recording, in the order of their first."""
    recordings: dict[Any, list[Utterance]] = {}
    for each in utterances:
        recordings.setdefault((each.archive, each.path) if each.path else id(each), []).append(each)
    return list(recordings.values())
