"""The types of value that several keys of the pipeline config take."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import pydantic

from jaxdata.configuration import Strict

Weight = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Probability = Annotated[float, pydantic.Field(ge=0, le=1)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
TooLong = Literal["error", "skip", "split", "truncate"]
Epochs = pydantic.PositiveInt | Positive
Path = Annotated[str, pydantic.BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]


def shorthand(expand: Callable[[Any], Any]) -> pydantic.BeforeValidator:
    """Lets a bare value stand for the mapping that `expand` makes of it."""
    return pydantic.BeforeValidator(
        lambda value: value if isinstance(value, Mapping | Strict | None) else expand(value)
    )
