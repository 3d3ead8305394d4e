"""The field kind: an image file becomes a sequence of square patches when it is converted."""

import io
from typing import Any

import numpy as np
import PIL.Image
import pydantic

from jaxdata.extend import Field, Strict


class Image(Field):
    """Stores an image as `[patches, patch * patch * 3]` bytes, row by row. Its edges are padded with black."""

    class Options(Strict):
        patch: pydantic.PositiveInt = 16
        """The side of a patch, in pixels."""

    @classmethod
    def describe(cls, options: Options) -> dict[str, Any]:
        return {"dtype": "uint8", "width": options.patch**2 * 3}

    @classmethod
    def convert(cls, cell: bytes, options: Options) -> np.ndarray:
        try:
            pixels = np.asarray(PIL.Image.open(io.BytesIO(cell)).convert("RGB"))
        except OSError as error:
            raise ValueError("expected an image file") from error  # this rejects the row

        side = options.patch
        height, width, _ = pixels.shape
        pixels = np.pad(pixels, ((0, -height % side), (0, -width % side), (0, 0)))
        grid = pixels.reshape(len(pixels) // side, side, -1, side, 3).swapaxes(1, 2)
        return grid.reshape(-1, side * side * 3)
