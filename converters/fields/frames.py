"""The kinds `codes` and `latents`, which are stored frame by frame whichever way the source lays them out."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic

from converters.fields import numeric
from converters.fields.arrays import FLAT, LEVELS, Arrays, gather, refuse_idle_dtype
from converters.fields.numeric import snac_frames
from converters.fields.shapes import SNAC_WIDTH, FrameKeys, FrameShapes
from converters.fields.spec import Keys, Maker, Positive, Target
from converters.fields.waveforms import FromAudioSpec
from converters.reading.rows import Rows
from jaxdata.errors import ConfigError, DataError
from jaxdata.fields import Ragged

if TYPE_CHECKING:
    from jaxdata.store.format.tokenizer import LoadedTokenizer

IntegerDtype = Literal["uint8", "int16", "uint16", "int32", "uint32", "int64"]


class FramesSpec(FromAudioSpec):
    """The keys that codes and latents share.

    A row's value is a nested list, a flat list, or the bytes of a `.npy`, `.npz` or `.safetensors` file. A leading axis
    of 1 is dropped. Other bytes are raw little-endian values, and are read like a flat list.
    """

    axes: Literal["frames_first", "codebooks_first", "channels_first"] | None = None
    """Whether a row is `[frames, width]` or `[width, frames]`. By default the column as a whole tells, so a square row
    follows the others. A flat list goes frame by frame unless this says otherwise."""
    frame_rate: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] | None = None
    """The frames in a second, which filters on `duration` and crops by seconds need."""
    codec: str | None = None
    """Encodes the field from audio: a name on the Hugging Face hub, a folder, or `module:Class`."""
    codec_name: str | None = None
    """Records what made the frames, so that a mixture can refuse those of another codec."""

    holds_frames = True
    wrong_width: ClassVar[str]
    """The reason for which a row of another width is rejected."""

    @pydantic.model_validator(mode="after")
    def _channel_needs_audio(self) -> Self:
        if self.channel is not None and self.codec is None:
            raise ValueError("`channel` picks from a recording, so the field needs a `codec`")
        return self

    @classmethod
    def takes_audio(cls, keys: Keys) -> bool:
        return bool(keys.get("codec"))

    @property
    def from_audio(self) -> bool:
        return self.codec is not None

    def idle_keys(self) -> dict[str, str]:
        if self.codec is None:
            return super().idle_keys() | {"codec_options": "the field has no `codec`"}
        return super().idle_keys() | dict.fromkeys(("axes", "frame_rate", "sample_rate"), "the codec decides that")

    def _frames(self, target: Target, arrays: Arrays, values: np.ndarray, rows: Rows) -> Ragged:
        """Turns the checked `values` of each row into `[frames, width]`."""
        name, width = target.name, target.field.width or 1
        sizes, levels = arrays.sizes, arrays.outer == LEVELS
        upright, turned = arrays.inner == width, arrays.outer == width
        is_turned = self.axes not in (None, "frames_first")
        fits, opposite = (turned, upright) if is_turned else (upright, turned)
        if width == 1:
            fits = upright | turned
        elif "axes" in target.guessed and (opposite & ~fits).sum() > (fits & ~opposite).sum():
            rows.reject(fits & opposite, "ambiguous_axes", f"{name}: its neighbours are not {self.axes}; set `axes`")
        fits = fits | ((arrays.outer == FLAT) & (sizes % width == 0)) | (levels & (width == SNAC_WIDTH))
        wanted = f"{name}: expected [{width}, frames]" if is_turned else f"{name}: expected [frames, {width}]"
        rows.reject(~fits & (sizes > 0), self.wrong_width, lambda row: f"{wanted}, found {arrays.shape(row)}")
        rows.reject(arrays.present & (sizes == 0), "no_frames", f"{name}: it is empty")
        lengths = np.where(fits, sizes // width, 0)
        if not levels.any() and (width == 1 or not is_turned):
            values = values if (fits | (sizes == 0)).all() else values[np.repeat(fits, sizes)]
            return Ragged(values.reshape(-1, width), lengths, arrays.present)
        tables = [np.zeros((0, width), values.dtype)]
        for first, length, in_levels in zip(
            *(each[lengths > 0].tolist() for each in (arrays.starts, lengths, levels)), strict=True
        ):
            own = values[first : first + length * width]
            if in_levels:
                tables.append(snac_frames(own[:length], own[length : 3 * length], own[3 * length :]))
            else:
                tables.append(own.reshape(width, length).T if is_turned else own.reshape(length, width))
        upright_values = np.concatenate(tables, out=np.empty((lengths.sum(), width), values.dtype))
        return Ragged(upright_values, lengths, arrays.present)


class CodesSpec(FramesSpec):
    """`kind: codes` stores a codec's integers as `[frames, codebooks]`.

    `from: [a, b, c, d]` takes a column for each codebook. SNAC's levels of T, 2T and 4T codes may be one nested column
    or three columns. They are stored as `[T, 7]`, where frame i is
    a[i], b[2i], c[4i], c[4i+1], b[2i+1], c[4i+2], c[4i+3].
    """

    takes_several_columns = True
    wrong_width = "wrong_codebooks"

    codebooks: Positive | None = None
    """The codes in a frame. The shapes tell it, except for flat lists. With a `codec`, it is how many to keep."""
    codebook_size: Positive | None = None
    """The number of codes in a codebook, which layouts need. It is required without a `codec`; null says unknown."""
    dtype: IntegerDtype | None = None
    """The type of the values in raw bytes, which is `uint16` by default."""

    @pydantic.model_validator(mode="after")
    def _size_is_stated(self) -> Self:
        if self.codec is None and "codebook_size" not in self.model_fields_set:
            raise ValueError("a codes field needs `codebook_size`, such as 1024 or 2048 (null leaves it unknown)")
        return self

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys() | ({"dtype": "the codec decides that"} if self.codec else {})
        return idle | ({"axes": "each column is one codebook"} if len(self.plain.columns("")) > 1 else {})

    def keys_from_rows(self, name: str, first: Sequence[Rows], tokenizer: "LoadedTokenizer | None") -> Keys:
        if self.dtype and first:
            refuse_idle_dtype(name, first[0].column(self.columns(name)[0]))
        return {}

    def shapes(self, name: str) -> FrameShapes | None:
        if self.codec or (self.codebooks and (self.axes or len(self.columns(name)) > 1)):
            return None
        given = FrameKeys("codebooks", self.codebooks, self.axes, "codebooks_first")
        return FrameShapes(name, self.columns(name), self.dtype or "uint16", given, floats=False)

    def describe(self, name: str, tokenizer: "LoadedTokenizer | None") -> Keys:
        listed = len(self.columns(name))
        if listed not in (1, self.codebooks) and (listed, self.codebooks) != (3, SNAC_WIDTH):
            raise ConfigError(f"fields.{name}: `from` lists {listed} columns, but `codebooks` is {self.codebooks}.")
        keys = {"width": self.codebooks, "size": self.codebook_size}
        return keys | {"codec": self.codec_name, "frame_rate": self.frame_rate}

    def written(self) -> Keys:
        return super().written() | ({} if self.codec else {"codebook_size": self.codebook_size})

    def maker(self, target: Target) -> Maker:
        name = target.name

        def make(rows: Rows) -> Ragged:
            columns = [gather(rows.column(each), rows, name, self.dtype or "uint16") for each in self.columns(name)]
            values = [numeric.integers(name, target.field, each, rows, "code_out_of_range") for each in columns]
            if len(columns) == 1:
                return self._frames(target, columns[0], values[0], rows)
            return _stacked(target, columns, values, rows)

        return make


class LatentsSpec(FramesSpec):
    """`kind: latents` stores a vector of floats for each frame, as `[frames, dim]`."""

    wrong_width = "wrong_dim"

    dim: Positive | None = None
    """The floats in a frame. The shapes tell it, except for flat lists."""
    dtype: Literal["float16", "float32"] | None = None
    """The stored type, and that of raw bytes. By default float16 stays so, and all else is float32."""

    def shapes(self, name: str) -> FrameShapes | None:
        if self.codec or (self.dim and self.axes and self.dtype):
            return None
        given = FrameKeys("dim", self.dim, self.axes, "channels_first")
        return FrameShapes(name, self.columns(name), self.dtype, given, floats=True)

    def describe(self, name: str, tokenizer: "LoadedTokenizer | None") -> Keys:
        return {"width": self.dim, "dtype": self.dtype, "codec": self.codec_name, "frame_rate": self.frame_rate}

    def maker(self, target: Target) -> Maker:
        name, is_guessed = target.name, "dtype" in target.guessed

        def make(rows: Rows) -> Ragged:
            arrays = gather(rows.column(self.columns(name)[0]), rows, name, None if is_guessed else self.dtype)
            values = numeric.floats(name, target.field, arrays, rows, "non_finite_latents")
            narrowed = is_guessed and values.dtype == np.float16 and arrays.values.dtype != np.float16
            if narrowed and ((values != arrays.values) & np.isfinite(arrays.values)).any():
                raise DataError(
                    f"Field {name!r} began as float16, and near {rows.place(0)} has {arrays.values.dtype} values. "
                    "Set its `dtype`: float32 keeps them, float16 rounds them."
                )
            return self._frames(target, arrays, values, rows)

        return make


def _stacked(target: Target, columns: list[Arrays], values: list[np.ndarray], rows: Rows) -> Ragged:
    """Codes from a column for each codebook, or for each of SNAC's three levels."""
    name, snac = target.name, len(columns) == 3 and target.field.width == SNAC_WIDTH
    sizes: Any = np.stack([column.sizes for column in columns], axis=1)
    present: Any = np.stack([column.present for column in columns], axis=1)
    rows.reject(present.any(1) & ~present.all(1), "null_value", f"{name}: one of its columns is null")
    for column in columns:
        numeric.require_one_dimension(name, column, rows)
    even = (sizes == sizes[:, :1] * ([1, 2, 4] if snac else 1)).all(1)
    expected = "lengths T, 2T and 4T" if snac else "columns of one length"
    rows.reject(~even, "uneven_lengths", lambda row: f"{name}: expected {expected}, found {sizes[row].tolist()}")
    lengths = np.where(even, sizes[:, 0], 0)
    rows.reject(present.all(1) & (lengths == 0), "no_frames", f"{name}: it is empty")
    if not even.all():
        values = [each[np.repeat(even, column.sizes)] for each, column in zip(values, columns, strict=True)]
    return Ragged(snac_frames(*values) if snac else np.stack(values, axis=1), lengths, present.any(1))
