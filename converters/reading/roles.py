"""The names that corpora give their columns, by what the columns hold. Each list is in order of preference."""

import functools
import re
from collections.abc import Iterable

TEXT = (
    *("text", "txt", "transcript", "transcription", "sentence", "content"),
    *("normalized_text", "normalised_text", "text_normalized", "normalized_transcription", "normalized_txt"),
    *("raw_text", "raw_transcription", "text_original", "lab", "caption", "utterance", "wrd"),
)
SPEAKER = ("speaker", "speaker_id", "client_id", "spk", "spk_id", "spkid", "speaker_name")
ID = ("id", "utt_id", "utterance_id", "segment_id", "uid", "key")
AUDIO = (
    *("audio", "audio_filepath", "file_name", "path", "audio_path", "audio_file", "wav", "wav_path"),
    *("wav_filename", "filename", "filepath", "file_path", "file"),
)
SPLIT = ("split", "data_split", "dataset_split", "set", "subset", "partition")
WORDS = ("alignments", "words", "word_timestamps")
CODES = re.compile(r"cod(e|es|ec|ebook)|snac|mimi|(audio|speech)_tok", re.I)


def find(role: Iterable[str], columns: Iterable[str]) -> str | None:
    """The column that has one of a role's names. Letter case, and spaces in place of `_`, make no difference.

    >>> find(SPEAKER, ["Text", "Speaker ID"])
    'Speaker ID'
    """
    by_spelling: dict[str, str] = {}
    for column in columns:
        by_spelling.setdefault(_spelling(column), column)
    return next((by_spelling[name] for name in map(_spelling, role) if name in by_spelling), None)


@functools.lru_cache(4096)
def _spelling(column: str) -> str:
    return re.sub(r"[-_. ]", "", column).lower()
