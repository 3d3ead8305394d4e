"""Finds the audio files that the paths in a list mean."""

import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from converters.audio.clip import is_audio
from converters.reading import files
from converters.reading.rows import BadRow
from jaxdata.configuration import is_url

_AUDIO_FOLDERS = ("", "wavs", "clips", "wav", "audio")
_SUFFIXES = (".wav", ".flac", ".mp3", ".opus", ".ogg", ".m4a", ".WAV")
"""These suffixes are tried after an id such as LJ001-0001, which names a file without one."""
_PROBES = 12
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|file://")


def names_audio(cell: object) -> bool:
    """Whether this is text that ends like the name of an audio file."""
    name = cell.strip().partition("?")[0] if isinstance(cell, str) else ""
    return "." in name and is_audio(name)


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


class AudioRoot(NamedTuple):
    """How all the paths of one list are read.

    >>> AudioRoot("/lj/metadata.csv", "/lj/wavs", suffix=".wav").locate("LJ001-0001")
    '/lj/wavs/LJ001-0001.wav'
    """

    list_path: str
    folder: str
    prefix: str = ""
    """The paths begin with this folder of the machine that wrote the list, which is dropped."""
    suffix: str = ""
    by_stem: Mapping[str, str] | None = None
    """The path of each audio file by its bare name, for a list whose ids name files all over the corpus."""

    def locate(self, written: str) -> str:
        """An absolute path or a URL. Raises `BadRow` for one that must not be opened."""
        path = _tidy(written).removeprefix(self.prefix)
        if path.endswith("|"):
            raise BadRow("audio_command", f"{written!r:.120} is a command, and none is ever run. List the audio file")
        if not path or "\0" in path:
            raise BadRow("null_value", f"expected the path of an audio file, found {written!r:.120}")
        if self.by_stem is not None and path in self.by_stem:
            return self.by_stem[path]
        if _ABSOLUTE.match(path) and is_url(self.list_path):
            raise BadRow("audio_not_allowed", f"{written!r:.120} is a local file, which a list at a URL may not open")
        path = path.removeprefix("file://") + ("" if names_audio(path) else self.suffix)
        if is_url(path):
            return path
        if not is_url(self.folder):
            path = os.path.normpath(os.path.join(self.folder, path))
            if self.suffix and not os.path.exists(path):  # the files of one list may differ in their format
                others = (path.removesuffix(self.suffix) + suffix for suffix in _SUFFIXES)
                return next(filter(os.path.exists, others), path)
            return path
        scheme, host, below = re.split(r"(?<=://)([^/]*)", self.folder, maxsplit=1)
        return scheme + host + posixpath.normpath(f"/{below.strip('/')}/{path}").replace("//", "/")

    def finds(self, written: str) -> bool:
        try:
            return files.exists(self.locate(written))
        except BadRow:
            return False


def find_root(
    list_path: str, written: Sequence[str], stated: str | None, by_stem: Mapping[str, str]
) -> AudioRoot | None:
    """The reading of a list's paths that finds most of the files tried. None if no reading finds any."""
    paths = list(dict.fromkeys(each for each in map(_tidy, written) if not each.endswith("|")))
    count = _PROBES // 4 if is_url(list_path) else _PROBES
    probes = paths[:: max(1, len(paths) // count)]
    best, most = None, 0
    for root in _readings(list_path, paths, stated, by_stem) if paths else ():
        hits = sum(map(root.finds, probes))
        if hits > most:
            best, most = root, hits
        if 2 * hits > len(probes):
            break
    return best


def root_near(list_path: str, written: Sequence[str]) -> AudioRoot:
    """Like `find_root`. If no file is found, the paths start beside the list, so that a rejection can name one."""
    return find_root(list_path, written, None, {}) or AudioRoot(list_path, os.path.dirname(list_path))


def _readings(list_path: str, paths: list[str], stated: str | None, by_stem: Mapping[str, str]) -> Iterator[AudioRoot]:
    """The likeliest first: beside the list, then where the corpus's own tools would have been run."""
    home = os.path.dirname(list_path)
    parents = [os.path.dirname(home), os.path.dirname(os.path.dirname(home))]
    if is_url(home):
        starts = [home, *(each for each in parents[:1] if each.count("/") >= 2)]
    else:
        starts = [home, *parents, os.getcwd()]
    starts = [stated] if stated else list(dict.fromkeys(starts))
    suffixes = ("",) if any(map(names_audio, paths[:_PROBES])) else (*_SUFFIXES, "")
    for start, folder, suffix in itertools.product(starts, _AUDIO_FOLDERS, suffixes):
        yield AudioRoot(list_path, f"{start}/{folder}".rstrip("/") or "/", "", suffix)
    # A corpus that has moved: less and less of the folder that all its paths share is kept.
    slashes = () if is_url(paths[0]) else re.finditer("/", paths[0])
    prefixes = [each for each in (paths[0][: slash.end()] for slash in slashes) if _all_begin(paths, each)]
    for prefix, folder, suffix in itertools.product(prefixes, _AUDIO_FOLDERS, suffixes):
        yield AudioRoot(list_path, f"{starts[0]}/{folder}".rstrip("/") or "/", prefix, suffix)
    if by_stem and not stated:
        yield AudioRoot(list_path, home, by_stem=by_stem)


def _all_begin(paths: list[str], prefix: str) -> bool:
    return all(path.startswith(prefix) for path in paths)


def _tidy(written: str) -> str:
    return written.strip().replace("\\", "/")
