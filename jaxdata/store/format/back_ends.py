"""The back ends, by the name that a manifest's `store` gives. Each has a `SUFFIX`, a `Writer` and a `FRAMING`."""

from types import ModuleType

from jaxdata.store.format import array_record, tensorstore
from jaxdata.store.format.manifest import StoreName

BACK_ENDS: dict[StoreName, ModuleType] = {"array_record": array_record, "tensorstore": tensorstore}
