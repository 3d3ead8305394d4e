"""The text of a field of which only the tokens were stored, as in format 1 or with `raw_text: false`.

Tokens give their text back only if the tokenizer loses nothing. Decoding and encoding again cannot show that: a
tokenizer that lowers the case passes that test. So the tokenizer's own definition decides.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers.pre_tokenizers import ByteLevel

from converters.fields.spec import FieldSpec
from converters.fields.text import TextSpec
from converters.reading.rows import cells
from jaxdata.store.format.tokenizer import BYTES
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.text.templates import parse_template


class InexactTextError(Exception):
    """Says why the text cannot be recovered exactly."""


class TextRecovery:
    """Raises `InexactTextError` unless every text of the field can be recovered."""

    def __init__(self, parent: Snapshot, name: str, spec: FieldSpec) -> None:
        self._parent, self._name = parent, name
        tokenizer, info = parent.tokenizer(name), parent.fields[name].tokenizer
        if not isinstance(spec, TextSpec) or tokenizer is None or info is None:
            raise InexactTextError(f"a {spec.kind} field cannot be read back from its tokens")
        if spec.tags:
            raise InexactTextError("its `tags` are not among the tokenizer's tokens")
        if info.name != BYTES and (loss := _what_is_lost(json.loads(tokenizer.to_str()))):
            raise InexactTextError(f"its tokenizer {info.name} {loss}")
        self._tokenizer = tokenizer
        self._before, self._after = _surrounding_text(name, spec)

    def read(self, records: np.ndarray) -> pa.Array:
        """The field's one source column."""
        tokens = cells(self._parent.read([self._name], records)[self._name])
        lists: list[list[int]] = [[] if each is None else each.tolist() for each in tokens]
        texts = self._tokenizer.decode_batch(lists, skip_special_tokens=False)
        bare = (text.removeprefix(self._before).removesuffix(self._after) for text in texts)
        return pa.array([None if each is None else text for each, text in zip(tokens, bare, strict=True)], pa.string())


def _surrounding_text(name: str, spec: TextSpec) -> tuple[str, str]:
    """What a language tag and a template put before and after the field's column."""
    pieces = [("", "")] if spec.template is None else parse_template(name, spec.template)
    columns = [number for number, (_, column) in enumerate(pieces) if column is not None]
    if len(columns) != 1 or spec.language_from:
        raise InexactTextError("it joins several columns, whose borders its tokens do not show")
    literals = [literal for literal, _ in pieces]
    tag = "" if spec.language_tag is None else f"{spec.language_tag.lower()}: "
    return tag + "".join(literals[: columns[0] + 1]), "".join(literals[columns[0] + 1 :])


def _what_is_lost(definition: Mapping[str, Any]) -> str | None:
    """None for byte-level BPE that only cuts the text, as GPT-2's and Llama 3's do."""
    if _steps(definition["normalizer"], "normalizers"):
        return "normalises the text first"
    model, steps = definition["model"], _steps(definition["pre_tokenizer"], "pretokenizers")
    decoders = [step["type"] for step in _steps(definition["decoder"], "decoders")]
    is_plain_bpe = model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"])
    if not is_plain_bpe or decoders != ["ByteLevel"] or [step["type"] for step in steps].count("ByteLevel") != 1:
        return "is not byte-level BPE, so it may change spaces or unknown characters"
    if not all(map(_only_cuts, steps)) or any(each["lstrip"] or each["rstrip"] for each in definition["added_tokens"]):
        return "adds or drops spaces"
    if not model["vocab"].keys() >= set(ByteLevel.alphabet()):
        return "has no token for some bytes, and drops them"
    # The decoder would take such a token's accented letters for bytes.
    accented = {letter for letter in ByteLevel.alphabet() if not letter.isascii()}
    if any(accented.intersection(each["content"]) for each in definition["added_tokens"]):
        return "has added tokens that do not decode to themselves"
    return None


def _steps(component: Mapping[str, Any] | None, key: str) -> list[Mapping[str, Any]]:
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for each in component[key] for step in _steps(each, key)]


def _only_cuts(step: Mapping[str, Any]) -> bool:
    if step["type"] == "ByteLevel":
        return not step["add_prefix_space"]
    return step["type"] == "Digits" or (step["type"] in ("Split", "Punctuation") and step["behavior"] != "Removed")
