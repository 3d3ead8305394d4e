"""The parts of which every layout is made, one kind to a file."""

from jaxdata.layouts.engine.examples import REFERENCE, REFERENCE_TEXT
from jaxdata.layouts.parts.audio import Audio
from jaxdata.layouts.parts.base import Id, Part, Parts, Token, Value
from jaxdata.layouts.parts.choice import Choice
from jaxdata.layouts.parts.clips import AudioChat, Clips
from jaxdata.layouts.parts.codes import Codes
from jaxdata.layouts.parts.fim import Fim
from jaxdata.layouts.parts.interleave import Interleave
from jaxdata.layouts.parts.latents import Latents
from jaxdata.layouts.parts.literal import String, Tokens
from jaxdata.layouts.parts.repeat import Repeat
from jaxdata.layouts.parts.section import Section
from jaxdata.layouts.parts.stack import Stack
from jaxdata.layouts.parts.text import Text
from jaxdata.layouts.parts.words import Words

__all__ = [
    "REFERENCE",
    "REFERENCE_TEXT",
    "Audio",
    "AudioChat",
    "Choice",
    "Clips",
    "Codes",
    "Fim",
    "Id",
    "Interleave",
    "Latents",
    "Part",
    "Parts",
    "Repeat",
    "Section",
    "Stack",
    "String",
    "Text",
    "Token",
    "Tokens",
    "Value",
    "Words",
]
