"""Channels: the things that each position of a sequence has, such as a token, a frame of codes or a mask."""

import dataclasses
from typing import Any

import numpy as np

IGNORED = -100
"""The label of a position without loss."""


@dataclasses.dataclass(frozen=True)
class Channel:
    """One thing that each position has. A part declares a channel by writing into it.

    ```python
    PATCHES = Channel("patches", np.float32, shape=(768,))
    ```

    A batch then has the array `patches`, of shape `[rows, length, 768]`.
    """

    name: str
    """What a layout's `arrays` and a part's `write` call it."""
    dtype: Any = int
    """A numpy type, or `int` for the pipeline's integers, which are int32 for JAX and int64 for torch."""
    shape: tuple[int, ...] = ()
    """The shape of one position."""
    padding: float = 0
    """The value on padding, and on the positions of parts that write nothing here."""
    label: bool = False
    """It holds labels. They are padding where a part has no loss, and they move where the layout shifts its labels."""
    on_request: bool = False
    """A batch has it only if the layout's `arrays` names it. Any other channel that is no label must have an array."""
    array: str | None = None
    """The name of its array in a layout without `arrays`. The default is the channel's own name."""
    labels_of: str | None = None
    """Where a part writes no labels of its own, they are what it writes into this other channel."""
    other_labels: float | None = None
    """For labels, the value where a part has loss and writes nothing here. The default is the padding."""
    needs_loss: bool = False
    """It is padding where a part has no loss, although it is no label and never moves."""
    per_example: bool = False
    """The layout writes it across each whole example, and no part does."""
    normalized: bool = False
    """Its frames are normalised with the statistics of the data."""

    @property
    def holds_integers(self) -> bool:
        """Whether its values are integers, as ids and their labels are."""
        return np.dtype(self.dtype).kind in "iu"

    def labels(self, name: str | None = None, array: str | None = None) -> "Channel":
        """The channel with this one's labels. Without the name of an `array`, a batch has it only on request."""
        name = name or f"{self.name}_labels"
        return Channel(name, int, self.shape, IGNORED, True, on_request=not array, array=array, labels_of=self.name)


def _mask(name: str, **keys: Any) -> Channel:
    return Channel(name, bool, on_request=True, **keys)


TOKENS = Channel("tokens", on_request=True)
TOKEN_LABELS = TOKENS.labels("token_labels")
TABLES = Channel("tables", on_request=True)
STOP_LABELS = Channel("stop_labels", on_request=True)
AUDIO_MASK = _mask("audio_mask")
TEXT_MASK = _mask("text_mask")
TOKEN_MASK = _mask("token_mask")
LOSS_MASK = _mask("loss_mask", needs_loss=True)
ATTENTION_MASK = _mask("attention_mask", per_example=True)
PADDING_MASK = _mask("padding_mask", padding=True, per_example=True)
SEGMENT_IDS = Channel("segment_ids", per_example=True)
POSITIONS = Channel("positions", per_example=True)
SOURCE_IDS = Channel("source_ids", padding=-1, per_example=True)

IN_EVERY_LAYOUT = (
    TOKENS,
    TOKEN_LABELS,
    TABLES,
    STOP_LABELS,
    AUDIO_MASK,
    TEXT_MASK,
    TOKEN_MASK,
    LOSS_MASK,
    ATTENTION_MASK,
    PADDING_MASK,
)
"""The channels that a layout's `arrays` may name whatever its parts are."""
