"""Layouts: how an example becomes a model's arrays."""

from jaxdata.layouts.engine.kernels import IGNORED
from jaxdata.layouts.latents import LatentStats
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import Audio, Choice, Codes, Interleave, Latents, Repeat, Stack, String, Text, Tokens, Words
from jaxdata.layouts.presets import PRESETS
from jaxdata.layouts.transforms import ApplyLayout, NormalizeLatents

__all__ = [
    "IGNORED",
    "PRESETS",
    "ApplyLayout",
    "Audio",
    "Choice",
    "Codes",
    "Interleave",
    "LatentStats",
    "Latents",
    "Layout",
    "NormalizeLatents",
    "Repeat",
    "Stack",
    "String",
    "Text",
    "Tokens",
    "Words",
]
