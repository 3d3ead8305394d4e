"""Layouts and normalisation for one example at a time: in a Grain pipeline of your own, and for inference."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import grain
import numpy as np

from jaxdata.dataset import Dataset
from jaxdata.errors import ConfigError
from jaxdata.layouts.engine import kernels
from jaxdata.layouts.engine.bound import BoundLayout, shared_vocab_size
from jaxdata.layouts.engine.dicts import Example, ExampleCodec, joined
from jaxdata.layouts.engine.examples import REFERENCE, REFERENCE_TEXT, ExampleSizes
from jaxdata.layouts.engine.renderer import TrackRenderer
from jaxdata.layouts.engine.values import value_specs
from jaxdata.layouts.generation import ChannelOutput, Output, TextOutput, TokenOutput
from jaxdata.layouts.latents import LatentStats, statistics_of
from jaxdata.layouts.presets import LayoutLike, resolve
from jaxdata.store.index.columns import hash_text
from jaxdata.store.reading.snapshot import Snapshot

if TYPE_CHECKING:
    from jaxdata.audio.waveforms import Waveform


class ApplyLayout(grain.transforms.Map):
    """Turns an example of `dataset` into the layout's arrays, unpadded, with the kernels that write batches.

    Another example under the key "reference" is the reference. With `reference={"codes": ..., "text": ...}`, it
    is in these fields of the example itself. A list under the key "context" holds the earlier turns. A text may be
    a string. `mixture` are the layouts of all the sources of a pipeline, whose arrays and vocabulary it then has.
    """

    def __init__(
        self,
        layout: LayoutLike,
        dataset: Dataset | Snapshot,
        reference: Mapping[str, str] | None = None,
        statistics: LatentStats | None = None,
        mixture: Sequence[BoundLayout] = (),
    ) -> None:
        snapshot = dataset.snapshot if isinstance(dataset, Dataset) else dataset
        self.layout = resolve(layout, snapshot)
        roles = {"codes": REFERENCE, "text": REFERENCE_TEXT}
        if reference and ("codes" not in reference or reference.keys() - roles):
            raise ConfigError(f"reference: expected the keys `codes` and perhaps `text`, found {list(reference)}.")
        self._snapshot, self._statistics, self._mixture = snapshot, statistics, mixture
        self._own = {roles[key]: field for key, field in (reference or {}).items()}
        self._writers: dict[bool, _Writer] = {}
        self._bound = self._writer(False).bound
        self.vocab_size = shared_vocab_size([self._bound, *mixture])
        """One more than the largest token. None if a `tokens` field was stored without its vocabulary's size."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_writers": {}}

    def map(self, element: Example) -> dict[str, np.ndarray]:
        """What the layout leaves to chance follows the example's `random_key`, or else its `id`."""
        writer = self._writer(element.get("reference") is not None)
        examples = writer.pack(element)
        if writer.bound.is_random:
            key = np.asarray(element.get("random_key", element.get("id", ""))).tolist()
            examples = examples._replace(noise=np.array([hash_text(str(key))], np.uint64))
        return writer.render(element, examples)

    __call__ = map

    def prompt(self, example: Example | str) -> dict[str, np.ndarray]:
        """What the model sees before it generates: the positions up to the first code, and no labels.

        The example needs no audio of its own, and a string stands for its text. Where the layout learns text and no
        audio, the prompt ends before that text. If the text is all there is, the model is to continue it.
        """
        if isinstance(example, str):
            texts = self._bound.with_role("transcript") + self._bound.with_role("other")
            example = {self._bound.slots[slot].field: example for slot in texts[:1]}
        writer = self._writer(example.get("reference") is not None)
        bound, output = writer.bound, _output(writer.bound)
        slot = output.span.size.slot or 0
        continues = isinstance(output, TextOutput) and len(bound.fields) == 1
        if not continues:
            width = bound.field(slot).width
            example = {**example, bound.slots[slot].field: np.zeros((2, width) if width else 2, np.int32)}
        examples = writer.pack(example)
        runs = bound.main.expand(examples).runs
        own = runs[(runs["span"] == output.span.number) & (runs["skip"] == 0)]
        length = int(own["position"][-1]) if len(own) else 0
        if isinstance(output, ChannelOutput):
            length += min(output.delays)
        elif isinstance(output, TextOutput) and continues:
            length += _before_last_reply(example.get(f"{output.field}_loss"), examples.sizes[0, slot])
        arrays = writer.render(example, examples, length)
        labels = [name for name, spec in writer.renderers[""].arrays.items() if "labels" in spec.channel]
        return {name: array for name, array in arrays.items() if name not in labels}

    def decode(self, generated: Any) -> Any:
        """`[frames, codebooks]` from the tokens or positions that follow the prompt, up to the first that is no code.

        Where the layout learns text, this is the text up to the token that ends it: a string, or without a
        tokenizer, ids.
        """
        output, sequence = _output(self._bound), np.asarray(generated).astype(np.int64)
        with_tokens = "tokens+codes" in self.layout.channels().values()
        expected: tuple[int, ...] = ()
        if isinstance(output, ChannelOutput):  # a position has all the channels, or only those with labels
            main = self._bound.main
            has_all = sequence.shape[1:] == (main.width + with_tokens,)
            expected = ((main.width if has_all else main.label_width) + with_tokens,)
        if not sequence.ndim or sequence.shape[1:] != expected:
            raise ConfigError(f"Expected one sequence of shape {['rows', *expected]}, found {list(sequence.shape)}.")
        if isinstance(output, ChannelOutput):
            return output.decode(sequence[:, int(with_tokens) :]).astype(np.int32)
        if isinstance(output, TokenOutput):
            return output.decode(sequence).astype(np.int32)
        field = self._snapshot.fields[output.field]
        eos = field.tokenizer.eos if field.tokenizer else None
        stops = [token for token in (self._stop, eos) if token is not None]
        ids = output.decode(sequence, stops, field.size).astype(np.int32)
        tokenizer = self._writer(False).codec.tokenizer(output.field)
        return tokenizer.decode(ids.tolist()) if tokenizer else ids

    def waveform(self, generated: Any, codec: str | None = None, device: str = "auto") -> "Waveform":
        """The sound of what `decode` gives, through the codec that made the field."""
        from jaxdata.audio.waveforms import decode_codes

        output = _output(self._bound)
        if isinstance(output, TextOutput):
            raise ConfigError("This layout learns text and no codes, so it has no waveform. Use `decode`.")
        field = self._bound.slots[output.span.size.slot or 0].field
        return decode_codes(self.decode(generated), self._snapshot, field, codec, device)

    def allowed(self, position: int) -> np.ndarray:
        """What a model may generate so many positions after the prompt, as a mask over its logits.

        That is `[vocab_size]` for tokens, and `[codebooks, code_vocab_size]` for codes in channels of their own.
        """
        output = _output(self._bound)
        if isinstance(output, ChannelOutput):
            return output.allowed(position, self._bound.code_vocab_size)
        if self.vocab_size is None:
            raise ConfigError(
                f"A `tokens` field of {self._snapshot} does not know its vocabulary. Convert it with `vocab_size`."
            )
        if isinstance(output, TokenOutput):
            return output.allowed(position, self._stop, self.vocab_size)
        allowed = np.arange(self.vocab_size) < (self._snapshot.fields[output.field].size or 0)
        for ids in (ids for span in self._bound.main.spans for ids in span.ids if ids.kind == "codes"):
            allowed[ids.first : ids.end] = False
        if self._stop is not None:
            allowed[self._stop] = True
        return allowed

    @functools.cached_property
    def _stop(self) -> int | None:
        """The first literal token after what is generated."""
        output = _output(self._bound).span
        later = (span for span in self._bound.main.spans[output.number :] if span.table == output.table)
        tokens = (each for span in later for each in span.writes.get("tokens", ()))
        return next((each.constants[0] for each in tokens if each.op == kernels.LITERAL and each.constants), None)

    def _writer(self, with_reference: bool) -> "_Writer":
        if with_reference not in self._writers:
            bound = BoundLayout(self.layout, self._snapshot, with_reference or self._own or False, wide=True)
            self._writers[with_reference] = _Writer(bound, self._mixture, self._statistics or statistics_of([bound]))
        return self._writers[with_reference]


class _Writer:
    def __init__(self, bound: BoundLayout, mixture: Sequence[BoundLayout], statistics: LatentStats | None) -> None:
        self.bound, self.codec = bound, ExampleCodec(bound)
        self.renderers = {side: TrackRenderer([bound, *mixture], side, None, statistics) for side in bound.tracks}
        self._values = value_specs([bound])

    def pack(self, example: Example) -> ExampleSizes:
        examples, pieces = self.codec.pack([example])
        return examples.with_data(joined(pieces))

    def render(self, example: Example, examples: ExampleSizes, length: int | None = None) -> dict[str, np.ndarray]:
        """`length` cuts the main sequence."""
        arrays = {}
        for side, renderer in self.renderers.items():
            arrays.update(renderer.render_one(examples, None if side else length))
        for name, spec in self._values.items():
            value = example.get(name)
            arrays[name] = np.full(spec.tail, spec.null, spec.dtype) if value is None else np.asarray(value, spec.dtype)
            if spec.masked:
                arrays[f"{name}_present"] = np.asarray(value is not None)
        return arrays


def _output(bound: BoundLayout) -> Output:
    """What a model generates: the first audio that it learns, or if there is none, the last text."""
    outputs = bound.main.outputs
    audio = [output for output in outputs if not isinstance(output, TextOutput)]
    if audio or (outputs and "latents" not in bound.main.floats):
        return audio[0] if audio else outputs[-1]
    raise ConfigError(
        "A prompt is what precedes the codes or the text that a model learns, and this layout has no codes and no "
        "such text. Use `map`, and for latents `statistics.denormalize`."
    )


def _before_last_reply(loss: Any, tokens: int) -> int:
    """The tokens before the last stretch with loss, if the text ends with one, and otherwise all."""
    if loss is None or not tokens or not loss[-1]:
        return tokens
    return int(np.flatnonzero(~np.append(False, np.asarray(loss, bool)))[-1])


class NormalizeLatents(grain.transforms.Map):
    """Replaces an example's latents by their normalised float32 values."""

    def __init__(self, statistics: LatentStats, field: str = "latents") -> None:
        self._statistics, self._field = statistics, field

    def map(self, element: Example) -> dict[str, Any]:
        return {**element, self._field: self._statistics.normalize(element[self._field])}

    __call__ = map
