"""What a model generates after its prompt: which part that is, what may be sampled, and how to read it back."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.errors import ConfigError, suggest
from jaxdata.layouts.engine.bound import BoundLayout, shared_vocab_size
from jaxdata.layouts.engine.channels import TOKENS
from jaxdata.layouts.engine.spans import Span, learnt_columns
from jaxdata.layouts.outputs import ChannelOutput, Output, TextOutput, TokenOutput, until


class Generation:
    """A model generates the first audio that the layout learns, or if there is none, its last text.

    A stack may hold that audio twice: its first codebook as a token, and all its codebooks in the code channels. The
    token then tells where the audio ends, and the code channels give the frames. `mixture` are the layouts with which
    this one shares its vocabulary.
    """

    def __init__(self, bound: BoundLayout, mixture: Sequence[BoundLayout] = ()) -> None:
        self._bound, self._sequence, self._mixture = bound, bound.main, mixture
        spans = [span for span in bound.main.spans if span.output]
        audio = [span for span in spans if not isinstance(span.output, TextOutput)]
        if not audio and (not spans or "latents" in bound.main.channels):
            raise ConfigError(
                "A prompt is what precedes the codes or the text that a model learns, and this layout has no codes and "
                "no such text. Use `map`, and for latents `statistics.denormalize`."
            )
        self.span: Span = audio[0] if audio else spans[-1]
        self.slot = self.span.size.slot or 0
        self.field = bound.slots[self.slot].field
        stacked = [span for span in audio if span.overlay and self.span.overlay and span.size.slot == self.slot]
        outputs = [span.output for span in stacked or [self.span]]
        self.tokens = next((each for each in outputs if isinstance(each, TokenOutput)), None)
        self.codes = next((each for each in outputs if isinstance(each, ChannelOutput)), None)
        self.text = next((each for each in outputs if isinstance(each, TextOutput)), None)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The tokenizer of the generated field, or None."""
        return self._bound.snapshot.tokenizer(self.field)

    def is_batch(self, generated: Any) -> bool:
        """Whether this is several sequences. They may differ in length."""
        if isinstance(generated, Mapping):
            generated = generated.get(self._array_of("codes" if self.codes else self._token_channel), ())
        axes = np.ndim(generated[0]) + 1 if isinstance(generated, list | tuple) and generated else np.ndim(generated)
        return axes == (3 if self.codes else 2)

    def decode(self, generated: Any) -> np.ndarray:
        """The codes or the ids of the text in one generated sequence, which is an array or the arrays by name."""
        if self.codes:
            tokens, channels = self._tokens_and_codes(generated)
            codes = self.codes.decode(channels)
            if self.tokens and tokens is not None:
                return codes[: until(~self.tokens.is_code(tokens))]
            if self.tokens:  # without the tokens, the frames end where only padding follows
                is_frame = (codes != self._sequence.channels["codes"].padding).any(axis=1)
                return codes[: len(codes) - until(is_frame[::-1])]
            return codes
        if isinstance(generated, Mapping):
            generated = self._channel_of(generated, self._token_channel)
        tokens = _integers(generated, [()])
        if self.tokens:
            return self.tokens.decode(tokens)
        assert self.text is not None
        field = self._bound.snapshot.fields[self.field]
        stops = [each for each in (self._stop, field.end_token) if each is not None]
        return self.text.decode(tokens, stops, field.size)

    def allowed(self, position: Any, channel: str | None = None) -> Any:
        positions = position if hasattr(position, "shape") else np.asarray(position)
        outputs: dict[str, Output] = {each.channel: each for each in (self.tokens, self.text) if each}
        outputs |= {"codes": self.codes} if self.codes else {}
        if channel is not None and channel not in outputs:
            raise ConfigError(f"A model does not generate the channel {channel!r}. {suggest(channel, outputs)}")
        output = outputs[channel or next(iter(outputs))]
        if isinstance(output, ChannelOutput):
            return output.allowed(positions, self._bound.code_vocab_size)
        if isinstance(output, TokenOutput):
            return output.allowed(positions, self._stop, self._vocab_size)
        return (positions[..., None] >= 0) & self._text_tokens

    @property
    def _token_channel(self) -> str:
        output = self.tokens or self.text
        return output.channel if output else TOKENS.name

    @functools.cached_property
    def _vocab_size(self) -> int:
        if self._token_channel == TOKENS.name:
            size = shared_vocab_size([self._bound, *self._mixture])
        else:
            size = self._sequence.vocab_size(self._token_channel)
        if size is None:
            raise ConfigError(
                f"A `tokens` field of {self._bound.snapshot} does not know its vocabulary. "
                "Convert it with `vocab_size`."
            )
        return size

    @functools.cached_property
    def _stop(self) -> int | None:
        """The first literal token after what is generated."""
        later = self._sequence.spans[self.span.number + 1 :]
        literals = (span for span in later if span.size.slot is None and span.table == self.span.table)
        tokens = (ids for span in literals if span.size.extra for ids in span.ids if ids.channel == self._token_channel)
        return next((ids.first for ids in tokens if ids.meaning != "text"), None)

    @functools.cached_property
    def _text_tokens(self) -> np.ndarray:
        """True for the text's vocabulary and for the token that ends it, and false for codes."""
        allowed = np.arange(self._vocab_size) < (self._bound.snapshot.fields[self.field].size or 0)
        for ids in (ids for span in self._sequence.spans for ids in span.ids):
            if ids.meaning == "codes" and ids.channel == self._token_channel:
                allowed[ids.first : ids.end] = False
        if self._stop is not None:
            allowed[self._stop] = True
        return allowed

    def _tokens_and_codes(self, generated: Any) -> tuple[np.ndarray | None, np.ndarray]:
        """Takes the arrays by name, the code channels, or these after a column of tokens."""
        if isinstance(generated, Mapping):
            tokens = _integers(self._channel_of(generated, self._token_channel), [()]) if self.tokens else None
            return tokens, np.asarray(self._channel_of(generated, "codes")).astype(np.int64)
        # A position has all the code channels, or only those with labels.
        widths = [self._sequence.channels["codes"].shape[0], learnt_columns(self._sequence.spans, "code_labels")]
        shares_array = self._sequence.arrays.get(self._array_of("codes")) != "codes"
        with_tokens = [(1 + width,) for width in widths if shares_array or self.tokens]
        positions = _integers(generated, [*with_tokens, *((width,) for width in widths)])
        return (positions[:, 0], positions[:, 1:]) if positions.shape[1:] in with_tokens else (None, positions)

    def _array_of(self, channel: str) -> str:
        return next((name for name, joined in self._sequence.arrays.items() if channel in joined.split("+")), channel)

    def _channel_of(self, arrays: Mapping[str, Any], channel: str) -> np.ndarray:
        name = self._array_of(channel)
        if name not in arrays:
            raise ConfigError(f"Expected the array {name!r} among the generated ones, found {list(arrays)}.")
        array, joined = np.asarray(arrays[name]), self._sequence.arrays[name].split("+")
        if len(joined) == 1:
            return array
        shapes = [self._sequence.channels[each].shape for each in joined[: joined.index(channel) + 1]]
        first = sum(map(math.prod, shapes[:-1]))
        return array[..., first : first + shapes[-1][0]] if shapes[-1] else array[..., first]


def _integers(generated: Any, shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    """One generated sequence, whose positions must have one of these shapes."""
    sequence = np.asarray(generated)
    if not sequence.ndim or sequence.shape[1:] not in shapes:
        expected = " or ".join(str(["positions", *shape]) for shape in dict.fromkeys(shapes))
        raise ConfigError(f"Expected a sequence of shape {expected}, or a batch of them, found {list(sequence.shape)}.")
    return sequence.astype(np.int64)
