"""What both conversion and training need of audio: codecs, features, and the stored form of a waveform."""

from jaxdata.audio.codecs import Codec, CodecInfo, load_codec
from jaxdata.audio.features import MEL_SETTINGS, MelSettings, log_mel

__all__ = ["MEL_SETTINGS", "Codec", "CodecInfo", "MelSettings", "load_codec", "log_mel"]
