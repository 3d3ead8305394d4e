"""Layouts: how an example becomes a model's arrays."""

from jaxdata.layouts.engine.channels import IGNORED
from jaxdata.layouts.features import audio_chat_inputs
from jaxdata.layouts.latents import LatentStats
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import (
    Audio,
    AudioChat,
    Choice,
    Clips,
    Codes,
    Fim,
    Interleave,
    Latents,
    Repeat,
    Section,
    Stack,
    String,
    Text,
    Tokens,
    Words,
)
from jaxdata.layouts.presets import PRESETS
from jaxdata.layouts.transforms import ApplyLayout, NormalizeLatents

__all__ = [
    "IGNORED",
    "PRESETS",
    "ApplyLayout",
    "Audio",
    "AudioChat",
    "Choice",
    "Clips",
    "Codes",
    "Fim",
    "Interleave",
    "LatentStats",
    "Latents",
    "Layout",
    "NormalizeLatents",
    "Repeat",
    "Section",
    "Stack",
    "String",
    "Text",
    "Tokens",
    "Words",
    "audio_chat_inputs",
]
