"""The kinds of field that a dataset can have. Each kind is one class, in a file of its own.

To add a kind, write a subclass of `Field` in a new file and import it here.
"""

from typing import Literal

from jaxdata.fields.array import Array
from jaxdata.fields.audio import Audio
from jaxdata.fields.category import Category
from jaxdata.fields.codes import Codes
from jaxdata.fields.field import KINDS, Field, TokenizerInfo, audio_field, column_name
from jaxdata.fields.latents import Latents
from jaxdata.fields.number import Number
from jaxdata.fields.ragged import Ragged
from jaxdata.fields.string import String
from jaxdata.fields.timings import Timings
from jaxdata.fields.tokens import Text, Tokens, join_loss, split_loss
from jaxdata.fields.vector import Vector
from jaxdata.fields.words import Words

__all__ = [
    "KINDS",
    "Array",
    "Audio",
    "Category",
    "Codes",
    "Field",
    "Latents",
    "Number",
    "Ragged",
    "String",
    "Text",
    "Timings",
    "TokenizerInfo",
    "Tokens",
    "Vector",
    "Words",
    "audio_field",
    "column_name",
    "join_loss",
    "split_loss",
]

Kind = Literal[tuple(KINDS)]  # type: ignore[valid-type]
TOKEN_KINDS = ("text", "tokens")
FRAME_KINDS = ("codes", "latents")
