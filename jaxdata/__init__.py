"""An input pipeline whose global batches depend only on the data, the config and the step."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxdata.errors import ConfigError, DataError, Error, StateError

if TYPE_CHECKING:
    from jaxdata.dataset import Dataset, open
    from jaxdata.pipeline.pipeline import Pipeline
    from jaxdata.pipeline.processes import InProcesses
    from jaxdata.pipeline.stats import Stats

__all__ = ["ConfigError", "DataError", "Dataset", "Error", "InProcesses", "Pipeline", "StateError", "Stats", "open"]

# Names load on first use, so that the command line and conversion workers start without JAX.
_HOMES = {
    "Dataset": "dataset",
    "InProcesses": "pipeline.processes",
    "Pipeline": "pipeline.pipeline",
    "Stats": "pipeline.stats",
    "open": "dataset",
}
_SUBPACKAGES = ("audio", "jax", "layouts", "torch", "views")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"jaxdata.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxdata.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxdata' has no attribute {name!r}")
