"""The forms in which a model can generate a part: which values each allows, and the way back to codes or text.

`allowed` uses operators alone, so its positions may be a numpy array, or a JAX array under `jax.jit`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import DataError


class TokenOutput(NamedTuple):
    """Codes that are tokens. Codebook k has the `size` tokens from `offset + stride * k` on."""

    channel: str
    offset: int
    stride: int
    codebooks: int
    size: int
    flat: bool
    among_text: bool
    """Other tokens come between them."""

    def is_code(self, tokens: np.ndarray) -> np.ndarray:
        return (tokens >= self.offset) & (tokens < self.offset + self.stride * (self.codebooks - 1) + self.size)

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        offsets, is_code = self.offset + self.stride * np.arange(self.codebooks), self.is_code(tokens)
        if self.among_text:
            tokens, is_code = tokens[is_code], is_code[is_code]
        count = until(~is_code)
        if not count and is_code.any():
            raise DataError(f"Token 0 is {tokens[0]}, which is no code. Pass only the tokens that follow the prompt.")
        places = np.arange(count - count % self.codebooks).reshape(
            (-1, self.codebooks), order="F" if self.flat else "C"
        )
        codes = tokens[places] - offsets
        wrong = np.argwhere((codes < 0) | (codes >= self.size))
        if len(wrong):
            frame, k = wrong[0]
            raise DataError(
                f"Token {places[frame, k]} is {tokens[places[frame, k]]}, and codebook {k} has the tokens "
                f"{offsets[k]} to {offsets[k] + self.size - 1}. Restrict sampling to each position's codebook, as "
                "`allowed` gives it, or cut the sequence there."
            )
        return codes

    def allowed(self, positions: Any, stop: int | None, vocab_size: int) -> Any:
        tokens, position = np.arange(vocab_size, dtype=np.int32), positions[..., None]
        codebook = position % self.codebooks
        first = self.offset + self.stride * codebook
        allowed = (first <= tokens) & (first + self.size > tokens)
        if self.among_text:
            allowed = allowed | True
        elif self.flat:  # the position does not tell the codebook
            allowed = allowed | (self.is_code(tokens) & ((tokens - self.offset) % (self.stride or 1) < self.size))
        return allowed | ((position > 0) & (codebook == 0) & (tokens == stop))


class ChannelOutput(NamedTuple):
    """Codes in the code channels. Column `column + k` holds the codebook `order[k]`, which is `delays[k]` late."""

    column: int
    order: Sequence[int]
    delays: Sequence[int]
    size: int
    before: int
    end: int | None
    after: int

    def decode(self, channels: np.ndarray) -> np.ndarray:
        delays = np.array(self.delays) - min(self.delays)
        frames = max(len(channels) - int(delays.max()), 0)
        columns = [channels[delays[k] : delays[k] + frames, self.column + k] for k in np.argsort(self.order)]
        codes = np.stack(columns, axis=1)
        stop = ((codes < 0) | (codes >= self.size)).any(axis=1)
        return codes[: until(stop if self.end is None else stop | (codes == self.end).all(axis=1))]

    def allowed(self, positions: Any, code_vocab_size: int) -> Any:
        values = np.arange(code_vocab_size)
        frame = positions[..., None, None] + (min(self.delays) - np.array(self.delays, np.int32))[:, None]
        ends = (values == self.end) | (values == self.after)
        return ((frame >= 0) & (values < self.size)) | ((frame < 0) & (values == self.before)) | ((frame > 0) & ends)


class TextOutput(NamedTuple):
    """The tokens of a text field."""

    channel: str
    field: str

    def decode(self, tokens: np.ndarray, stops: Sequence[int], vocab_size: int | None) -> np.ndarray:
        return tokens[: until(np.isin(tokens, stops) | (tokens < 0) | (tokens >= (vocab_size or np.inf)))]


Output = TokenOutput | ChannelOutput | TextOutput


def until(stop: Any) -> int:
    """The number of entries before the first that is true."""
    return int(stop.argmax()) if stop.any() else len(stop)
