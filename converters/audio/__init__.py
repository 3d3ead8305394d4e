"""Decodes audio, and makes codes, latents and stored waveforms of it. PyAV and torch are imported on first use."""

from converters.audio.clip import SUFFIXES, Clip, is_audio
from jaxdata.audio.codecs import Codec, CodecInfo

__all__ = ["SUFFIXES", "Clip", "Codec", "CodecInfo", "is_audio"]
