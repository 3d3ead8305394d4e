"""The reader protocol: a source lists its units of work, and reads each as batches of rows."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from converters.reading.rows import Rows
from jaxdata.configuration import Strict, resolve, validate
from jaxdata.errors import ConfigError

UNIT_BYTES = 16 << 20
"""About how much of a source makes one unit, where a format can be cut."""


@dataclasses.dataclass(frozen=True)
class Source:
    """What a config says about its source. A reader has it as `self.source`.

    ```python
    for path, name in source_files(self.source).items():
        ...
    ```
    """

    items: tuple[Any, ...]
    """The entries of `source`, as written."""
    folder: Path
    """Where relative paths start."""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The user's keys for each field, before the format's defaults join them."""
    tokenizer: str | None = None
    codec: str | None = None
    """The top-level `codec`, which encodes the audio that inference finds."""
    turns: str | Literal[False] | None = None
    """The column that holds a list of turns. None looks for one, and False keeps each row whole."""

    @property
    def audio_columns(self) -> list[str]:
        """The columns that the user's fields read audio from."""
        specs = {name: keys for name, keys in self.fields.items() if keys}
        audio = {name: keys for name, keys in specs.items() if keys.get("codec") or keys.get("kind") == "audio"}
        return [column for name, keys in audio.items() if isinstance(column := keys.get("from", name), str)]

    @property
    def text_keys(self) -> Mapping[str, Any]:
        """The user's keys for the field `text`."""
        return self.fields.get("text") or {}

    @property
    def text_tokenizer(self) -> str | None:
        """The tokenizer of the field `text`, which is its own or else the config's."""
        return self.text_keys.get("tokenizer", self.tokenizer)

    @property
    def encodes_audio(self) -> bool:
        return bool(self.codec or self.audio_columns)

    @property
    def paths(self) -> list[str]:
        """The entries that are text, as absolute paths or URLs. Patterns are not expanded."""
        return [resolve(item, self.folder) for item in self.items if isinstance(item, str | os.PathLike)]


@dataclasses.dataclass(frozen=True)
class Unit:
    """A piece of a source that one worker converts, and that a resumed conversion keeps once it is done.

    ```python
    Unit("part-0.log", ("/corpus/part-0.log",), size=4096)
    ```

    Its bounds depend on the source's bytes alone, never on the number of workers.
    """

    name: str
    """The file under the source's folder. Default ids begin with it."""
    files: tuple[str, ...]
    """Every file that its rows depend on, the main one first. A unit with none is never resumed."""
    size: int
    """Roughly its bytes in the source, for progress and estimates."""
    piece: Any = None
    """JSON that tells it from the other units of its files, such as a byte range."""
    detail: Any = None
    """Anything else that `read` needs. It is pickled, and follows from the files and the piece."""


class Reader:
    """Reads one source format. Write `units` and `read`, and name the class in a config as `format: module:Class`.

    ```python
    class Lines(Reader):
        def units(self):
            return [Unit(name, (path,), size_of(path)) for path, name in source_files(self.source).items()]

        def read(self, unit, columns):
            with open_stream(unit.files[0]) as file:
                lines = file.read().decode().splitlines()
            yield Rows({"text": lines}, keys=range(len(lines)))
    ```

    A reader is pickled once to each worker, so what grows with the corpus belongs in its units. A fault of
    the whole source raises `DataError`; a fault of one row is `rows.reject(...)`.
    """

    name: ClassVar[str] = "custom"
    """What `format:` calls it."""
    Options: ClassVar[type[Strict]] = Strict
    """The keys that it takes under `options:`."""
    deliberate: ClassVar[frozenset[str]] = frozenset()
    """Reasons for rejection that the user asked for, which `max_rejected` does not count."""
    sized: ClassVar[bool] = False
    """Whether a unit's `size` tells its work, so that small ones may share a task. They all have `files`."""
    bulk: ClassVar[int] = 1
    """For a format whose `files` are only an index: about how many times larger the whole source is."""

    turns: str | None = None
    """The source's column of turns, if each row that it gives is one of those."""

    def __init__(self, source: Source | None = None) -> None:
        self.source = source or Source((), Path.cwd())
        self.options: Any = validate(self.Options, self.source.options, f"options of format {self.name}")

    @classmethod
    def detects(cls, source: Source) -> bool:
        """Whether a source that names no `format` is in this one. Only the built-in readers are asked."""
        return False

    def refuse_options(self, names: Iterable[str], why: str) -> None:
        """Stops if the user has set one of these options, which can have no effect on this source."""
        for name in names:
            if name in self.options.model_fields_set:
                raise ConfigError(f"options.{name} has no effect, since {why}. Leave it out.")

    def holds_rows(self, path: str) -> bool:
        """Whether a copy of this file would give the same examples again.

        It would not if the file is a transcript, a list of paths or an index, whose examples lie in other files.
        """
        return True

    def defaults(self) -> dict[str, Any]:
        """Config keys that the format implies. The user's win; `fields` are merged field by field."""
        return {}

    def notes(self) -> list[str]:
        """Sentences for the user on how the source was understood, such as the files that are left out."""
        return []

    def frame_keys(self, column: str) -> dict[str, Any]:
        """What the source states of a column of codes or latents, such as its `axes`. The user's keys win."""
        return {}

    def identity(self) -> Any:
        """JSON of all that decides its rows beside its files. A change is a change of config."""
        return [self.name, self.options.model_dump(mode="json", exclude_defaults=True)]

    def files(self) -> Sequence[str]:
        """The files that the source names, found cheaply. Units may depend on more.

        While these and the units' files are unchanged, a rerun does nothing. A new one starts an append.
        """
        return [file for unit in self.units() for file in unit.files]

    def units(self) -> Sequence[Unit]:
        """All the work, in stored order. Checks of the whole corpus go here."""
        raise NotImplementedError

    def new_units(self, converted: Collection[str]) -> Sequence[Unit]:
        """The work that is left when these files are in the dataset already."""
        return [unit for unit in self.units() if not unit.files or any(file not in converted for file in unit.files)]

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        """The unit's rows, in batches of a few MB. `columns` are the dotted names needed; None asks for all."""
        raise NotImplementedError

    def sample(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        """Like `read`, for a caller that will probably stop after the first batch."""
        return self.read(unit, columns)

    def check(self, rows: Rows, fields: Mapping[str, Any]) -> None:
        """Rejects rows by their converted fields (`Ragged` or Arrow arrays, one entry per row)."""

    def account(self, rows: Rows, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Nested numbers about a batch, whose `rows.kept` is final. They are summed into the report."""
        return {}

    def summarise(self, accounting: dict[str, Any]) -> dict[str, Any]:
        """What the report shows of the summed accounting."""
        return accounting


class ListOnceReader(Reader):
    """A reader whose units are costly to list. It keeps them, and never pickles them to the workers."""

    _units: Sequence[Unit] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_units": None}

    def units(self) -> Sequence[Unit]:
        if self._units is None:
            self._units = self._list_units()
        return self._units

    def _list_units(self) -> Sequence[Unit]:
        raise NotImplementedError


class WrappingReader(Reader):
    """Changes the rows of another reader, whose files, units and options it keeps. A subclass writes `read`."""

    def __init__(self, inner: Reader) -> None:
        self.inner, self.source, self.options = inner, inner.source, inner.options

    def defaults(self) -> dict[str, Any]:
        return self.inner.defaults()

    def identity(self) -> Any:
        return self.inner.identity()

    def holds_rows(self, path: str) -> bool:
        return self.inner.holds_rows(path)

    def notes(self) -> list[str]:
        return self.inner.notes()

    def files(self) -> Sequence[str]:
        return self.inner.files()

    def units(self) -> Sequence[Unit]:
        return self.inner.units()

    def new_units(self, converted: Collection[str]) -> Sequence[Unit]:
        return self.inner.new_units(converted)
