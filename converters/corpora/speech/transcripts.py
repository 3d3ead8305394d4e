"""Reads one file that lies beside a recording: plain text, subtitles or a TextGrid.

Each gives the columns of a row: its `text`, or its `turns` with their times. Markup is never taken for a transcript.
"""

import codecs
import html
import itertools
import re
from typing import Any

from converters.formats.members import load_text
from converters.reading.rows import BadRow
from jaxdata.errors import require

_CALL_TURN = re.compile(r"(\d+(?:\.\d+)?)\s+(\d+(?:\.\d+)?)\s+([AB])\d*:\s*(.*)")
"""Fisher writes a line for each turn: `0.53 1.87 A: hello`."""
_SPEAKER_LABEL = re.compile(r"\[(SPEAKER_\d+)\]:\s*")
_CUE_MARKUP = re.compile(r"<rt>.*?(</rt>|(?=</ruby>))|</?[A-Za-z][^<>]*>|<[\d:.]+>|\{\\[^}]*\}")
"""The reading above a ruby's characters, tags, times and styles. The signs in `a < b` are text."""
_VOICE = re.compile(r"<v(?:\.[^\s<>]+)?\s([^<>]+)>")
_MARKED_LINE = re.compile(
    rf"{_SPEAKER_LABEL.pattern}|[\[(]?\d+:\d\d[:.,\])]|[\d.]+\s+[\d.]+\s+\S|[\d.]+\s+[^\s\d]+$|.*-->"
)
"""A line that begins with a speaker's label, a clock time or two numbers, or that is one time and a label."""
_MARKED_FILE = re.compile(
    r"0 \d{4,} |\d+\.\d+\s+\d+\.\d+\s|\[SPEAKER_\d+\]:"
    r'|WEBVTT|File type = "|#!MLF!#|<\?xml|<(speak|html|tt|Trans)\b|\{\s*"'
)
"""TIMIT begins with its first and last sample, and Audacity's labels with two times."""


def plain_text(data: bytes) -> dict[str, Any]:
    """One text, or the turns of a call."""
    text = load_text(data).strip()
    lines = [line for line in map(str.strip, text.split("\n")) if line and not line.startswith("#")]
    turns = list(filter(None, map(_CALL_TURN.fullmatch, lines)))
    if turns and len(turns) == len(lines):
        return {
            "turns": [
                {"start": float(start), "end": float(end), "speaker": side, "channel": side, "text": said}
                for start, end, side, said in (turn.groups() for turn in turns)
            ]
        }
    marked = sum(1 for line in lines if _MARKED_LINE.match(line))
    if _MARKED_FILE.match(text) or (marked > 1 and 3 * marked >= len(lines)):
        raise BadRow(
            "markup",
            f"expected spoken words alone, found times or labels in {text!r:.60}. Lhotse has recipes for such "
            "corpora, as `lhotse prepare timit` and `lhotse prepare cmu-arctic`: convert the manifests that they write",
        )
    return {"text": text or None}


def subtitles(data: bytes, format: str) -> dict[str, Any]:
    """A turn for each cue of an SRT or WebVTT file, without its tags."""
    webvtt, text = require("webvtt", "audio"), load_text(data).strip()
    try:
        cues = webvtt.from_buffer([*map(str.rstrip, text.split("\n")), ""], format=format)
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise BadRow("malformed", f"not valid subtitles: {error}") from None
    if len(cues) < (timed := len(re.findall(r"(?m)^\s*\d.*-->.*\n(?=.*\S)", text))):  # a cue without text is no loss
        raise BadRow("malformed", f"only {len(cues)} of its {timed} cues can be read")
    # In the raw text of an SRT cue, the library escapes the tags that SRT does not know. They stay in its plain text.
    written = [cue.text if format == "srt" else cue.raw_text for cue in cues]
    if sum(1 for each in written if re.search(r"<\d+:\d\d", each)) > 1 and _roll_up(written):
        raise BadRow(
            "markup", "its cues repeat each other's lines, as automatic captions do, so they are no transcript"
        )
    turns = []
    for cue, marked_up in zip(cues, written, strict=True):
        said = " ".join(_without_markup(marked_up).split())
        voices = _VOICE.findall(marked_up)
        speaker = html.unescape(voices[0]).strip() if len(voices) == 1 else None
        if label := _SPEAKER_LABEL.match(said):
            said, speaker = said[label.end() :], label[1]
        start, end = (time.in_milliseconds() / 1000 for time in (cue.start_time, cue.end_time))
        turns += [{"start": start, "end": end, "speaker": speaker, "text": said}] if said else []
    return {"turns": turns}


def _without_markup(cue: str) -> str:
    return html.unescape(_CUE_MARKUP.sub("", cue))


def _roll_up(cues: list[str]) -> bool:
    """Whether most cues begin with the line that the one before ended with."""
    lines = [_without_markup(cue).strip().split("\n") for cue in cues]
    return 2 * sum(before[-1] == after[0] for before, after in itertools.pairwise(lines)) >= len(lines) - 1


def textgrid(data: bytes, chosen: tuple[str, ...] | None) -> dict[str, Any]:
    """A turn for each labelled interval of Praat's tiers, or the timed words that an aligner has written."""
    parser, errors = (require(f"praatio.utilities.{name}", "audio") for name in ("textgrid_io", "errors"))
    try:
        is_utf16 = data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE))  # Praat's own choice beyond ASCII
        text = load_text(data.decode("utf-16").encode() if is_utf16 else data)
        stated = sum(map(int, re.findall(r"(?m)^\s*intervals: size = (\d+)", text)))
        if stated > (found := len(re.findall(r"(?m)^\s*text = ", text))):
            raise ValueError(f"it states {stated} intervals, and ends after {found}")
        grid = parser.parseTextgridStr(text + "\n")
        tiers = {
            tier["name"]: [(float(start), float(end), said) for start, end, said in tier["entries"] if said.strip()]
            for tier in grid["tiers"]
            if tier["class"] == "IntervalTier"
        }
    except (errors.PraatioException, ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadRow("malformed", f"not a valid TextGrid: {error!s:.100}") from None
    if chosen is None and set(tiers) - {"phones"} == {"words"}:
        words = [{"word": said, "start": start, "end": end} for start, end, said in tiers["words"]]
        return {"text": " ".join(word["word"] for word in words) or None, "words": words}
    names = [name for name in tiers if (name in chosen if chosen else tiers[name])]
    if not names or (chosen is None and (len(names) > 1 or re.search("(?i)phone|word", names[0]))):
        raise BadRow(
            "markup",
            f"its tiers are {list(tiers)!r:.200}. Name those whose intervals are a speaker's utterances, "
            "as in 'options.tiers=[ann, bob]'",
        )
    return {
        "turns": [
            {"start": start, "end": end, "speaker": name if len(names) > 1 else None, "text": said.strip()}
            for name in names
            for start, end, said in tiers[name]
        ]
    }
