"""Hugging Face datasets: on the hub, or in a folder that `save_to_disk` wrote."""

import os
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa

from converters.corpora import arrow_sets, folders
from converters.corpora.arrow_sets import DICTIONARY, STATE
from converters.reading.reader import ListOnceReader, Source, Unit
from converters.reading.rows import SPLIT, Rows
from converters.reading.times import TimeOptions
from jaxdata.configuration import is_url
from jaxdata.errors import ConfigError

_HUB = "hf://"


class HuggingFaceOptions(TimeOptions):
    """The `options` of the format `huggingface`."""

    name: str | None = None
    """The dataset's config."""
    split: str | None = None
    """As in `load_dataset`, such as `train[:10%]` or `train+test`. By default all splits are read."""
    revision: str | None = None
    """A branch, a tag or a commit."""


class HuggingFaceReader(ListOnceReader):
    """Reads a Hugging Face dataset: a `save_to_disk` folder, or `hf://owner/name`.

    A folder is read directly. A name goes through `datasets.load_dataset` and its cache, and needs the `datasets`
    extra. With `format: huggingface`, the source may be anything else that `load_dataset` takes, such as a
    repository's folder.

    The dataset's splits keep their names, and a saved `Dataset` is `train` unless `options.split` calls it
    otherwise. The default id is `<split>/<row number>`.
    """

    name = "huggingface"
    Options = HuggingFaceOptions

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if not source.items or len(source.paths) != len(source.items):
            raise ConfigError("source: format huggingface takes hub names or folders, such as hf://owner/name.")
        self._places = [place for item in source.items for place in _places(os.fspath(item), source)]
        if all(map(arrow_sets.is_saved, self._places)):
            self.refuse_options(["name", "revision"], "a folder of save_to_disk holds one config and one revision")

    @classmethod
    def detects(cls, source: Source) -> bool:
        if any(path.startswith(_HUB) for path in source.paths):
            return True
        marker = folders.first_with(source, DICTIONARY) or folders.first_with(source, STATE)
        return marker is not None and arrow_sets.is_saved(os.path.dirname(marker))

    def defaults(self) -> dict[str, Any]:
        return {"split": SPLIT}

    def _list_units(self) -> list[Unit]:
        found = []
        for place in self._places:
            prefix = f"{os.path.basename(place)}/" if len(self._places) > 1 else ""
            for piece in arrow_sets.slices(place, self.options.name, self.options.split, self.options.revision):
                found.append(Unit(prefix + piece.split, (piece.path,), piece.size, [piece.first, piece.end], piece))
        return found

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        for rows in arrow_sets.read(unit.detail, columns):
            if columns is not None:  # so that it is never inferred as a field
                rows.columns = {**rows.columns, SPLIT: pa.repeat(unit.detail.split, len(rows))}
            yield rows


def _places(item: str, source: Source) -> list[str]:
    """Folders as absolute paths or URLs, and hub names as they are."""
    if item.startswith(_HUB):
        return [item.removeprefix(_HUB).removeprefix("datasets/").strip("/")]
    found = folders.folders(Source((item,), source.folder), DICTIONARY, STATE)
    return found if is_url(item) or all(map(os.path.isdir, found)) else [item]
