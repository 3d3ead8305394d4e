"""Refuses layouts in which one id would mean two things to the model."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.fields import Field
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.engine.spans import IdRange
from jaxdata.store.reading.snapshot import Snapshot


class _Use(NamedTuple):
    """Some ids of a token channel, and the dataset whose layout writes them."""

    ids: IdRange
    snapshot: Snapshot

    @property
    def field(self) -> Field:
        return self.snapshot.fields[self.ids.name]

    @property
    def end(self) -> int:
        return self.ids.end or 0

    def __str__(self) -> str:
        meaning, name, first, _, codebook, _ = self.ids
        if meaning == "codes":
            return f"codebook {codebook} of field {name!r} of {self.snapshot} (ids {first} to {self.end - 1})"
        return f"the token {name!r} (id {first})" if name else f"the literal token {first}"


def check_ids(layouts: Sequence[BoundLayout], side: str) -> None:
    """Checks the token channels of one sequence, over all the sources of a batch. Each table has ids of its own."""
    tables: dict[tuple[str, int], dict[tuple[IdRange, str], _Use]] = collections.defaultdict(dict)
    for layout in layouts:
        sequence = layout.sequences[side]
        for span in sequence.spans:
            for ids in span.ids:
                if ids.channel in sequence.in_arrays and not sequence.channels[ids.channel].shape:
                    dataset = layout.snapshot.fingerprint if ids.meaning in ("text", "codes") else ""
                    tables[ids.channel, span.table][ids, dataset] = _Use(ids, layout.snapshot)
    for uses in tables.values():
        texts, codes, markers, ordinary = (
            [use for use in uses.values() if use.ids.meaning == each]
            for each in ("text", "codes", "marker", "ordinary")
        )
        for text in {use.field.tokenizer and use.field.tokenizer.identity: use for use in texts}.values():
            _check_against_text(text, [*codes, *markers])
        _check_codes(codes)
        _check_markers(markers)
        # Codes at offset 0 in an array without text are no tokens of a vocabulary, and a literal may well be one.
        if texts or all(use.ids.first for use in codes):
            for literal, block in itertools.product([*markers, *ordinary], codes):
                if _overlap(literal, block):
                    raise _collision(literal, block, "Move the codes with `offset`, or choose another token.")


def _check_against_text(text: _Use, others: Sequence[_Use]) -> None:
    info = text.field.tokenizer
    for use in others:
        if info is None:
            # Stored ids do not tell which of them are text, but codes that nobody has moved are surely among them.
            if use.ids.meaning == "codes" and use.ids.first == 0:
                raise _collision(use, f"the tokens of field {text.ids.name!r}", "Move the codes with `offset`.")
        elif use.ids.first < text.end and _ordinary_ids(text.snapshot, text.ids.name)[use.ids.first : use.end].any():
            if use.ids.meaning == "codes":
                remedy = f"Move the codes to an `offset` of {text.end} or more, or give the tokenizer tokens for them."
            else:
                remedy = f"Use an added token or an id from {text.end} on, or if it is meant as text, `ordinary: true`."
            raise _collision(use, f"ordinary tokens of the tokenizer {info.name!r}", remedy)


@functools.lru_cache(maxsize=4)
def _ordinary_ids(snapshot: Snapshot, field: str) -> np.ndarray:
    """True for each id of the field's tokenizer that is no added token."""
    tokenizer = snapshot.tokenizer(field)
    assert tokenizer is not None
    ordinary = np.zeros(snapshot.fields[field].size or 0, bool)
    ordinary[list(tokenizer.get_vocab(with_added_tokens=False).values())] = True
    ordinary[list(tokenizer.get_added_tokens_decoder())] = False
    return ordinary


def _check_codes(codes: Sequence[_Use]) -> None:
    """Codes share ids only where they mean the same: a codebook of one codec, or with `stride: 0`, any of them."""
    for one, other in itertools.combinations(codes, 2):
        fields = one.field, other.field
        same_codec = len({field.codec for field in fields} - {None}) < 2 and (
            one.ids.name == other.ids.name or fields[0].width == fields[1].width
        )
        same_ids = (one.ids.first, one.end, one.ids.codebook) == (other.ids.first, other.end, other.ids.codebook)
        if _overlap(one, other) and not (same_codec and same_ids):
            raise _collision(one, other, "Give each an `offset` of its own.")


def _check_markers(markers: Sequence[_Use]) -> None:
    named: dict[int, _Use] = {}
    for use in (use for use in markers if use.ids.name):
        if named.setdefault(use.ids.first, use).ids.name != use.ids.name:
            raise _collision(named[use.ids.first], use, "Give each an id of its own in the layout's `specials`.")


def _overlap(one: _Use, other: _Use) -> bool:
    return one.ids.first < other.end and other.ids.first < one.end


def _collision(one: object, other: object, remedy: str) -> ConfigError:
    return ConfigError(f"In the layout, {one} and {other} share ids, so a model could not tell them apart. {remedy}")
