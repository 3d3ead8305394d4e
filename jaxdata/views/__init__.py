"""What a dataset holds and what a run will get, as plain dicts that JSON can hold, and as text, pages and pictures."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxdata.views.contents import example, inspect
    from jaxdata.views.forecast import plan
    from jaxdata.views.outline import step
    from jaxdata.views.page import html
    from jaxdata.views.picture import draw

__all__ = ["draw", "example", "html", "inspect", "plan", "step"]

# A look at a dataset should not wait for Grain and JAX.
_HOMES = {"example": "contents", "inspect": "contents", "html": "page"}
_HOMES |= {"plan": "forecast", "step": "outline", "draw": "picture"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxdata.views.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxdata.views' has no attribute {name!r}")
