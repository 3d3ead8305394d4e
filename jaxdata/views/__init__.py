"""What a dataset holds and what a run will get, as plain dicts that JSON can hold, and as text, pages and pictures."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxdata.pipeline.preview import history, plan, sightings, step
    from jaxdata.views.contents import example, inspect
    from jaxdata.views.page import html
    from jaxdata.views.picture import draw

__all__ = ["draw", "example", "history", "html", "inspect", "plan", "sightings", "step"]

# A look at a dataset should not wait for Grain and JAX.
_HOMES = {"example": "views.contents", "inspect": "views.contents", "html": "views.page", "draw": "views.picture"}
_HOMES |= dict.fromkeys(("history", "plan", "sightings", "step"), "pipeline.preview")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxdata.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxdata.views' has no attribute {name!r}")
