"""The back ends, by the name that a manifest's `store` gives them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxdata.store.format import array_record, tensorstore
from jaxdata.store.format.framing import Framing
from jaxdata.store.format.manifest import StoreName


class BackEnd(NamedTuple):
    suffix: str
    """The end of the name of a shard's file or folder of records."""
    framing: Framing
    open_writer: Callable[[Path], array_record.ArrayRecordEntries | tensorstore.ZarrEntries]


BACK_ENDS: dict[StoreName, BackEnd] = {
    "array_record": BackEnd(array_record.SUFFIX, array_record.FRAMING, array_record.ArrayRecordEntries),
    "tensorstore": BackEnd(tensorstore.SUFFIX, tensorstore.FRAMING, tensorstore.ZarrEntries),
}
