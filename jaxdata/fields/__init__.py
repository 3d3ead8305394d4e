"""What a dataset's fields are, as its manifest describes them."""

from typing import Any, Literal

import numpy as np

from jaxdata.configuration import Strict

Kind = Literal[
    "text", "tokens", "codes", "latents", "audio", "vector", "timings", "words", "string", "number", "category"
]
TOKEN_KINDS = ("text", "tokens")
FRAME_KINDS = ("codes", "latents")
SCALAR_KINDS = ("number", "category")

_FIXED_DTYPES = {"vector": "float32", "timings": "int32", "words": "float64", "string": "uint8", "audio": "uint8"}
_FIXED_WIDTHS = {
    "timings": 3,  # first token, end token, first frame
    "words": 5,  # token, start and end in seconds, speaker number, 1 on a word's first token
}


class TokenizerInfo(Strict):
    """The tokenizer of a text field. The dataset keeps a copy of it under `file`."""

    name: str
    identity: str
    """The checksum of that copy, which is the same wherever the tokenizer was loaded from."""
    eos: int | None = None
    prefix: tuple[int, ...] = ()
    """With `suffix`, the special tokens that it puts round a text. Stored ids are without them."""
    suffix: tuple[int, ...] = ()

    @property
    def file(self) -> str:
        return f"tokenizers/{self.identity}.json"


class Field(Strict):
    """One field. Numbers and categories live in the index, all other kinds in the records."""

    kind: Kind
    optional: bool = False
    dtype: Literal["uint8", "uint16", "int32", "int64", "float16", "float32", "float64"] | None = None
    """Of the stored values: see `with_defaults`. A number's is int64 or float64."""
    width: int | None = None
    """Codebooks of codes, channels of latents, size of a vector."""
    size: int | None = None
    """Codebook size of codes, vocabulary size of text and tokens where it is known."""
    classes: tuple[str, ...] | None = None
    tokenizer: TokenizerInfo | None = None
    holds_eos: bool = False
    """The tokens carry their own end-of-document ids, so layouts add none."""
    has_loss: bool = False
    """Only some tokens are targets. A token that is none is stored as `~id`, which is negative."""
    codec: str | None = None
    frame_rate: float | None = None
    sample_rate: int | None = None
    """With `channels`, of audio. Its stored length counts encoded bytes, and its column `samples` the samples."""
    channels: int | None = None

    def with_defaults(self) -> "Field":
        """Fills in the dtype and width that follow from the kind. Latents default to float32."""
        dtype = _FIXED_DTYPES.get(self.kind, self.dtype)
        if self.kind in (*TOKEN_KINDS, "codes"):
            small = self.size is not None and self.size <= 1 << 16 and not self.has_loss
            dtype = "uint16" if small else "int32"
        elif self.kind == "latents":
            dtype = self.dtype or "float32"
        return self.model_copy(update={"dtype": dtype, "width": _FIXED_WIDTHS.get(self.kind, self.width)})

    @property
    def in_record(self) -> bool:
        return self.kind not in SCALAR_KINDS

    @property
    def unit_bytes(self) -> int:
        """Bytes of one token, frame, vector, timing or string byte."""
        return np.dtype(self.dtype).itemsize * (self.width or 1)

    @property
    def aspects(self) -> tuple[str, ...]:
        """The index columns that the field has."""
        if not self.in_record:
            return ("value",) if self.kind == "category" else ("present", "value")
        own = {"codes": ("changes", "coarse_changes"), "string": ("hash",), "audio": ("samples", "digest")}
        return ("length", *(["present"] if self.optional else []), *own.get(self.kind, ()))

    @property
    def in_digest(self) -> bool:
        """The field is among those that the index column `digest` covers. Audio is large, and has its own."""
        return self.in_record and self.kind != "audio"

    def definition(self) -> dict[str, Any]:
        """What the fingerprint takes from the field: all but the place its tokenizer came from."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"tokenizer": {"name"}})


def audio_field(fields: dict[str, Field]) -> str | None:
    """The example's own audio, as against a reference's: by its usual name, or else the first that is never null.

    Codes and latents come before a waveform.
    """
    kinds = (*FRAME_KINDS, "audio")
    names = [name for name, field in fields.items() if field.kind in kinds]
    return min(
        names, key=lambda name: (name not in kinds, fields[name].optional, fields[name].kind == "audio"), default=None
    )


def column_name(fields: dict[str, Field], field: str, aspect: str) -> str:
    """Columns carry a field's number, so that no name from a source becomes a path."""
    return f"field{list(fields).index(field)}.{aspect}"
