"""The part that puts patches into a sequence, and a preset that uses it."""

from typing import Any

import numpy as np

from jaxdata.extend import ArrayField, Binder, BoundPart, Channel, Layout, Part, Size, Spans, Token, copy, fill


class Patches(Part):
    """Gives each patch a position. The batch gets the arrays `patches` and `patch_mask`."""

    key = "patches"
    patches: str
    """The field with the image."""
    token: Token
    """The token that stands on the image's positions."""

    def bind(self, binder: Binder) -> BoundPart:
        image = binder.read(self.patches, ArrayField)
        pixels, mask = Channel("patches", np.float32, (image.field.width,)), Channel("patch_mask", bool)
        return Spans([binder.span({pixels: copy(image.stored), mask: fill(True)}, Size(image.slot), token=self.token)])


def captioner(data: Any, image: str = "image", text: str = "text") -> Layout:
    """An image and then its caption, which alone has loss. Its two markers follow the text's vocabulary."""
    marker = data.fields[text].size
    return Layout(parts=[Patches(image, token=marker, loss=False), {"text": text}, {"tokens": marker + 1}])
