"""What a user can state about a corpus of audio files, where its files do not tell."""

from typing import Annotated

from converters.formats import delimited
from converters.reading import times
from jaxdata.configuration import as_tuple


class SpeechOptions(delimited.CsvOptions, times.TimeOptions):
    """The `options` of the format `audio_files`."""

    audio_root: str | None = None
    """The folder or URL where the lists' relative paths start. By default the audio is looked for near each list."""
    tiers: Annotated[tuple[str, ...] | None, as_tuple] = None
    """The tiers of each TextGrid whose intervals are utterances, each tier of one speaker. It is needed if a file has
    several tiers, unless those are an aligner's `words` and `phones`."""
