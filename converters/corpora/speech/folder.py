"""The files of a corpus, sorted into audio, transcripts, archives and lists."""

import functools
import os
from collections import Counter
from collections.abc import Sequence

from converters.audio import paths
from converters.audio.paths import AudioRoot
from converters.corpora.speech.options import SpeechOptions
from converters.corpora.speech.utterances import Utterance
from converters.formats import listing
from converters.reading import files
from converters.reading.reader import Source
from converters.reading.rows import BadRow
from converters.reading.splits import split_of
from jaxdata.configuration import resolve
from jaxdata.errors import DataError


class CorpusFiles:
    """All files of a source, and what its lists share while they are read."""

    def __init__(self, source: Source, options: SpeechOptions) -> None:
        self.source, self.options = source, options
        self.names = files.source_files(source)
        """Each file, with its name below the source's folder."""
        self.root = next((path.removesuffix(name).rstrip("/") for path, name in self.names.items()), "")
        self.audio = [path for path in self.names if paths.names_audio(path)]
        self.tars = [path for path in self.names if listing.format_of(path) == "tar"]
        self.notes: list[str] = []
        self.has_lists = True
        self.options_used: set[str] = set()
        """The options that have a bearing on what has been read. The reader refuses any other that is set."""

    @functools.cached_property
    def by_stem(self) -> dict[str, str]:
        """The audio files whose names, without folder and suffix, no other one has."""
        counts = Counter(map(paths.stem, self.audio))
        return {stem: path for path in self.audio if counts[stem := paths.stem(path)] == 1}

    def split_of(self, path: str, by_file_name: bool = True) -> str | None:
        return split_of(path, self.names.get(path) or os.path.basename(path), by_file_name)

    def find_root(self, list_path: str, written: Sequence[str]) -> AudioRoot | None:
        self.options_used |= {"audio_root"}
        stated = self.options.audio_root and resolve(self.options.audio_root, self.source.folder).rstrip("/")
        return paths.find_root(list_path, written, stated, self.by_stem)

    def root_of(self, list_path: str, written: Sequence[str]) -> AudioRoot:
        """Refuses a list whose audio is needed and is nowhere to be found."""
        if root := self.find_root(list_path, written):
            if root.prefix:
                self.notes.append(f"The paths in {list_path} begin with {root.prefix}, which is read as {root.folder}.")
            return root
        root = AudioRoot(list_path, os.path.dirname(list_path))
        for path in written if self.source.encodes_audio else ():
            try:
                expected = root.locate(path)
            except BadRow:
                continue  # its rejection says why
            raise DataError(
                f"{list_path} names audio such as {path!r:.120}, which is not at {expected:.200} or nearby. "
                "Name the folder where its paths start: options.audio_root=FOLDER."
            )
        return root

    def locate(self, list_path: str, utterances: list[Utterance]) -> None:
        """Makes absolute the paths of one list's utterances."""
        root = self.root_of(list_path, [each.path for each in utterances if each.path])
        for each in utterances:
            try:
                each.path = root.locate(each.path or "")
            except BadRow as fault:
                each.path, each.audio_fault = None, each.audio_fault or (fault.reason, fault.detail)
