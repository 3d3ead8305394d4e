"""All that you import to add a field kind, a part, a preset, a codec or a reader of your own.

A config names each as `module:name`. Only your config leads to an import: a dataset or a state never does.

| To add | Write | Name it as |
|---|---|---|
| A field kind | A subclass of `Field` | `fields: {image: {kind: "mine:Image"}}` |
| A part | A subclass of `Part` | `parts: [{"mine:Patches": image}]` |
| A preset | A function that returns a `Layout` | `layout: "mine:captioner"` |
| A codec | A class that follows `Codec` | `codec: "mine:Codec"` |
| A reader | A subclass of `Reader` | `format: "mine:Prompts"` |
"""

from converters.reading.files import open_stream, size_of, source_files
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import BadRow, Rows
from jaxdata.audio.codecs import Codec, CodecInfo
from jaxdata.configuration import Strict
from jaxdata.fields import ArrayField, Field
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.channels import Channel
from jaxdata.layouts.engine.copies import BoundPart
from jaxdata.layouts.engine.instructions import copy, fill, literal
from jaxdata.layouts.engine.spans import Size, Spans
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts.base import Part, Token

__all__ = [
    "ArrayField",
    "BadRow",
    "Binder",
    "BoundPart",
    "Channel",
    "Codec",
    "CodecInfo",
    "Field",
    "Layout",
    "Part",
    "Reader",
    "Rows",
    "Size",
    "Source",
    "Spans",
    "Strict",
    "Token",
    "Unit",
    "copy",
    "fill",
    "literal",
    "open_stream",
    "size_of",
    "source_files",
]
