"""What a model generates after its prompt: which tokens are allowed, and the way back from them to codes or text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import DataError
from jaxdata.layouts.engine.spans import Span


class TokenOutput(NamedTuple):
    """Codes that are tokens: codebook k has the `size` tokens from `offsets[k]` on."""

    span: Span
    offsets: Sequence[int]
    size: int
    flat: bool
    among_text: bool = False
    """Other tokens come between them."""

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        offsets, width = np.array(self.offsets), len(self.offsets)
        is_code = (tokens >= offsets[0]) & (tokens < offsets[-1] + self.size)
        if self.among_text:
            tokens, is_code = tokens[is_code], is_code[is_code]
        count = _until(~is_code)
        if not count and is_code.any():
            raise DataError(f"Token 0 is {tokens[0]}, which is no code. Pass only the tokens that follow the prompt.")
        places = np.arange(count - count % width).reshape((-1, width), order="F" if self.flat else "C")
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

    def allowed(self, position: int, stop: int | None, vocab_size: int) -> np.ndarray:
        allowed = np.full(vocab_size, self.among_text)
        codebook = position % len(self.offsets)
        for offset in self.offsets if self.flat else [self.offsets[codebook]]:
            allowed[offset : offset + self.size] = True
        if stop is not None and position and not codebook:
            allowed[stop] = True
        return allowed


class ChannelOutput(NamedTuple):
    """Codes in the code channels from `column` on."""

    span: Span
    column: int
    delays: Sequence[int]
    size: int
    before: int
    end: int | None
    after: int

    def decode(self, channels: np.ndarray) -> np.ndarray:
        delays = np.array(self.delays) - min(self.delays)
        frames = max(len(channels) - int(delays.max()), 0)
        codes = np.stack([channels[delay : delay + frames, self.column + k] for k, delay in enumerate(delays)], axis=1)
        stop = ((codes < 0) | (codes >= self.size)).any(axis=1)
        return codes[: _until(stop if self.end is None else stop | (codes == self.end).all(axis=1))]

    def allowed(self, position: int, code_vocab_size: int) -> np.ndarray:
        allowed = np.zeros((len(self.delays), code_vocab_size), bool)
        for own, delay in zip(allowed, self.delays, strict=True):
            frame = position + min(self.delays) - delay
            own[: self.size] = frame >= 0
            fillers = [self.before] if frame < 0 else [self.end, self.after] if frame else []
            own[[value for value in fillers if value is not None and value >= 0]] = True
        return allowed


class TextOutput(NamedTuple):
    span: Span
    field: str

    def decode(self, tokens: np.ndarray, stops: Sequence[int], vocab_size: int | None) -> np.ndarray:
        return tokens[: _until(np.isin(tokens, stops) | (tokens < 0) | (tokens >= (vocab_size or np.inf)))]


Output = TokenOutput | ChannelOutput | TextOutput


def _until(stop: Any) -> int:
    return int(stop.argmax()) if stop.any() else len(stop)
