"""The kinds of field that a dataset can have. Each kind is one class, in a file of its own.

To add a kind, write a subclass of `Field` in a new file and import it here.
"""

from jaxdata.fields.array import ArrayField
from jaxdata.fields.audio import AudioField
from jaxdata.fields.category import CategoryField
from jaxdata.fields.codes import CodesField
from jaxdata.fields.field import KINDS, Field, TokenizerInfo, audio_field, column_name
from jaxdata.fields.latents import LatentsField
from jaxdata.fields.number import NumberField
from jaxdata.fields.ragged import Ragged
from jaxdata.fields.string import StringField
from jaxdata.fields.timings import TimingsField
from jaxdata.fields.tokens import TextField, TokensField, join_loss, split_loss
from jaxdata.fields.vector import VectorField
from jaxdata.fields.words import WordsField

__all__ = [
    "KINDS",
    "ArrayField",
    "AudioField",
    "CategoryField",
    "CodesField",
    "Field",
    "LatentsField",
    "NumberField",
    "Ragged",
    "StringField",
    "TextField",
    "TimingsField",
    "TokenizerInfo",
    "TokensField",
    "VectorField",
    "WordsField",
    "audio_field",
    "column_name",
    "join_loss",
    "split_loss",
]
