"""Adds images to jaxdata, as a field kind, a part and a preset. It needs Pillow, and `examples` on PYTHONPATH.

jaxdata convert pictures.parquet --output data/pictures --tokenizer bytes fields.image.kind=image_patches:Image
"""

from image_patches.kind import Image
from image_patches.layout import Patches, captioner

__all__ = ["Image", "Patches", "captioner"]
