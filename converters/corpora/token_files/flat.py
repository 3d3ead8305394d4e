"""Flat files of tokens with an end token between documents, as OLMo, nanoGPT and llm.c write them.

OLMo's `.npy` and nanoGPT's `.bin` have no header. llm.c's `.bin` has 256 int32: a magic number, a version and the
count of tokens. llm.c puts the token before each document, and fills each file, so a document may go on in the next.
"""

import functools
import itertools
import os
import re
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from converters.audio import is_audio
from converters.corpora import folders
from converters.corpora.folders import ByteRange
from converters.corpora.token_files.base import TEXT, TokenFiles, without_bare_ends
from converters.corpora.token_streams import StreamFile, stretches
from converters.formats.members import NPY_MAGIC, npy_layout
from converters.reading import files
from converters.reading.reader import Source, Unit
from converters.reading.rows import BadRow, Rows
from jaxdata.errors import ConfigError, DataError
from jaxdata.fields import Ragged

STRETCH = 1 << 24
"""Tokens in a unit. A longer document may be stored as several examples, of which only the last has an end token."""
_HEAD_BYTES = 1 << 16
_TELLING_BYTES = 256
"""Fewer do not tell the type of bare ids."""
_LLM_C_HEADER_BYTES = 1024
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}
"""The type of llm.c's ids by its magic number. The first is for GPT-2's tokens, and the second for Llama 3's."""
_GPT2_END_OF_TEXT = 50256
_OF_OTHER_TOOLS = re.compile(r"chunk-\d+-\d+.*|.*(model|optimizer|training_args).*\.bin")


class _Layout(NamedTuple):
    dtype: np.dtype
    header_bytes: int
    tokens: int
    is_llm_c: bool = False


class FlatTokens(TokenFiles):
    """Reads flat files of ids with an end token between documents, as OLMo, nanoGPT and llm.c write them.

    The end token must be known, except for llm.c's files of GPT-2 tokens. Without a header, the type of the ids is
    `fields.text.dtype`, or else the widest that gives ids of the vocabulary. Such a file cannot be told from one
    that is cut between two tokens.

    Each file ends a document, but llm.c's numbered files of one split form one stream. A document of more than
    16,777,216 tokens may be stored as several examples.
    """

    name, title = "flat_tokens", "flat token"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        path = max(itertools.islice(self.names, 8), key=files.size_of)
        stated = source.text_keys.get("dtype")
        head, _ = folders.head_and_size(path, _HEAD_BYTES)
        if stated not in (None, "uint8", "int16", "uint16", "int32", "uint32", "int64"):
            raise ConfigError(f"fields.text.dtype: expected a type of integers, such as uint16, found {stated!r}.")
        self._stated_dtype = stated and np.dtype(stated).newbyteorder("<")
        self._bare_dtype = self._stated_dtype or self.vocabulary.dtype_of(head or bytes(1))
        self._eos = self._find_eos(path, self._layout(path))

    def _find_eos(self, path: str, layout: _Layout) -> int:
        """An end token that the user has not named must occur among the first tokens of a file that is not tiny."""
        is_gpt2 = layout.is_llm_c and layout.dtype.itemsize == 2
        eos = _GPT2_END_OF_TEXT if self.vocabulary.eos is None and is_gpt2 else self.vocabulary.eos
        if eos is None:
            raise ConfigError(
                f"{path} holds flat tokens, so only an end token can tell where its documents end. Name the "
                "`tokenizer` that made them (--tokenizer NAME), or the token's id: fields.text.eos=ID."
            )
        if (layout.is_llm_c or layout.tokens > _HEAD_BYTES) and not self.vocabulary.eos_is_given:
            counts = [min(count, layout.tokens) for count in (_HEAD_BYTES, STRETCH)]
            spans = (ByteRange(path, layout.header_bytes, count * layout.dtype.itemsize) for count in counts)
            if not any(eos in folders.read_joined([span]).view(layout.dtype) for span in spans):
                raise ConfigError(
                    f"{path}: the end token {eos} is not among its first {counts[-1]:,} tokens. Name the one that "
                    f"parts its documents: fields.text.eos=ID. If the file is one document, set fields.text.eos={eos}."
                )
        return eos

    @classmethod
    def choose(cls, paths: list[str]) -> list[str]:
        ending = [path for path in paths if path.lower().endswith((".npy", ".bin"))]
        return [path for path in ending if not _OF_OTHER_TOOLS.fullmatch(os.path.basename(path))]

    @classmethod
    def recognises(cls, paths: Sequence[str]) -> bool:
        """An array of floats or of several axes is something else, such as codes. So is any array beside audio."""
        if not (chosen := cls.choose(list(paths))) or any(map(is_audio, paths)):
            return False
        head, _ = folders.head_and_size(chosen[0], _HEAD_BYTES)
        return not head.startswith(NPY_MAGIC) or _npy_layout(chosen[0], head, flat_only=True) is not None

    def _layout(self, path: str) -> _Layout:
        head, size = folders.head_and_size(path, _HEAD_BYTES)
        magic, _version, count = struct.unpack_from("<iii", head.ljust(12, b"\0"))
        if magic in _LLM_C_DTYPES:
            layout = _Layout(np.dtype(_LLM_C_DTYPES[magic]), _LLM_C_HEADER_BYTES, count, is_llm_c=True)
        elif not head.startswith(NPY_MAGIC):
            layout = _Layout(self._bare_dtype, 0, -(-size // self._bare_dtype.itemsize))
        elif (described := _npy_layout(path, head, flat_only=False)) is None:
            raise DataError(f"{path}: expected an array of token ids, in C order.")
        else:
            layout = described
        if self._stated_dtype and self._stated_dtype.itemsize != layout.dtype.itemsize:
            raise ConfigError(
                f"fields.text.dtype is {self._stated_dtype}, but the header of {path} says {layout.dtype}."
            )
        if size != (expected := layout.header_bytes + layout.tokens * layout.dtype.itemsize):
            raise DataError(
                f"{path}: {layout.tokens:,} tokens of {layout.dtype} take {expected:,} bytes, and it has {size:,}. "
                "If it is cut, restore it or leave it out."
            )
        is_guessed = not layout.header_bytes and not self._stated_dtype and len(head) >= _TELLING_BYTES
        if is_guessed and (own := self.vocabulary.dtype_of(head)) != layout.dtype:
            raise DataError(
                f"{path} seems to hold {own}, and the other files {layout.dtype}. If it is cut, restore it. "
                "Otherwise name the type: fields.text.dtype=TYPE."
            )
        return layout

    @functools.cached_property
    def _token_keys(self) -> dict[str, Any]:
        return {"kind": "tokens", "tokenizer": self.vocabulary.tokenizer, "eos": self._eos, "holds_eos": True}

    def new_units(self, converted: Collection[str]) -> Sequence[Unit]:
        layouts = self.for_each_new(self._layout, converted)

        def stream_of(path: str) -> tuple[str, np.dtype]:
            """llm.c numbers the files of a stream, as in fineweb_train_000001.bin."""
            return re.sub(r"\d+\.bin$", "", path) if layouts[path].is_llm_c else path, layouts[path].dtype

        found = []
        for (_, dtype), paths in itertools.groupby(layouts, stream_of):
            stream: list[StreamFile] = []
            for path in paths:
                first = stream[-1].end if stream else 0
                stream.append(StreamFile(path, first, first + layouts[path].tokens, layouts[path].header_bytes))
            for each in stretches(stream, dtype, self._eos, STRETCH):
                near = tuple(file.path for file in each.files)
                found.append(Unit(self.names[stream[0].path], near, each.size, [each.first, each.end], each))
        return found

    def batches(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        return unit.detail.batches()

    def ended(self, batches: Iterator[Rows], columns: Collection[str] | None) -> Iterator[Rows]:
        """Only the last document of a stream can lack its end token, but for the pieces of one that is too long."""
        for rows in batches:
            documents: Any = rows.columns[TEXT]
            if documents.values[-1] != self._eos and documents.lengths[-1] < STRETCH:
                values = np.append(documents.values, np.array(self._eos, np.min_scalar_type(self._eos)))
                lengths = np.append(documents.lengths[:-1], documents.lengths[-1] + 1)
                rows.add_columns({TEXT: Ragged(values, lengths)})
            yield without_bare_ends(rows, TEXT, self._eos)


def _npy_layout(path: str, head: bytes, flat_only: bool) -> _Layout | None:
    try:
        start, shape, order, dtype, size = npy_layout(head)
    except BadRow as fault:
        raise DataError(f"{path}: {fault.detail}.") from None
    holds_ids = dtype.kind in "iu" and (len(shape) == 1 or (order == "C" and not flat_only))
    return _Layout(dtype, start, size // dtype.itemsize) if holds_ids else None
