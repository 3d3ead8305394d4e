"""What a pipeline's arrays mean, whatever its layout calls them."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxdata.errors import ConfigError
from jaxdata.pipeline.pipeline import Pipeline

Batch = Mapping[str, jax.Array]

_NOT_MODELLED = ("attention_mask", "padding_mask", "segment_ids", "positions", "source_ids")


@dataclasses.dataclass(frozen=True)
class Channels:
    """The arrays that the tiny model learns from."""

    arrays: tuple[tuple[str, str, str, int], ...]
    """For each array: its side ("" for the main sequence), its name, its channel, and the values of a position."""
    shifted: bool
    code_values: int
    """How many values a code channel takes, the layout's start, end and pad codes included."""

    @classmethod
    def of(cls, pipeline: Pipeline) -> "Channels":
        description = pipeline.description
        if any(array.channel == "audio" for array in description.arrays.values()):
            raise ConfigError("The tiny model learns tokens, codes and latents, and this layout gives a waveform.")
        arrays = [
            (array.side, name, array.channel, math.prod(array.shape))
            for name, array in description.arrays.items()
            if array.kind != "value" and array.channel not in _NOT_MODELLED
        ]
        # One more, to which a pad code of -1 wraps round.
        return cls(tuple(arrays), description.shifted, description.code_vocab_size + 1)

    def columns(self) -> dict[tuple[str, str], int]:
        """The number of columns that `split` gives each channel, by side and channel."""
        found: dict[tuple[str, str], int] = {}
        for side, _, channel, columns in self.arrays:
            first, _, second = channel.partition("+")
            found |= {(side, first): 1, (side, second): columns - 1} if second else {(side, first): columns}
        return found

    def split(self, batch: Batch) -> dict[str, dict[str, jax.Array]]:
        """Each side's channels as `[rows, length, columns]`. Its `segment_ids` and `positions` keep two axes."""
        sides: dict[str, dict[str, jax.Array]] = {}
        for side, name, channel, _ in self.arrays:
            counters = {key: batch[f"{side}_{key}" if side else key] for key in ("segment_ids", "positions")}
            columns = batch[name].reshape(*batch[name].shape[:2], -1)
            pieces = jnp.split(columns, [1], axis=-1) if "+" in channel else [columns]
            sides.setdefault(side, counters).update(zip(channel.split("+"), pieces, strict=True))
        return sides
