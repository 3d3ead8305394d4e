"""Layouts and normalisation for one example at a time: in a Grain pipeline of your own, and for inference."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import grain
import numpy as np

from jaxdata.dataset import Dataset
from jaxdata.errors import ConfigError, DataError
from jaxdata.fields.ragged import hash_text
from jaxdata.layouts.engine.bound import BoundLayout, shared_vocab_size
from jaxdata.layouts.engine.dicts import Example, ExamplePacker
from jaxdata.layouts.engine.examples import REFERENCE, REFERENCE_TEXT, ExampleSizes
from jaxdata.layouts.engine.pair import RejectedSequence
from jaxdata.layouts.engine.renderer import SequenceRenderer
from jaxdata.layouts.engine.values import value_specs
from jaxdata.layouts.generation import Generation
from jaxdata.layouts.latents import LatentStats, statistics_of
from jaxdata.layouts.presets import LayoutLike, resolve
from jaxdata.rules import NEWEST
from jaxdata.store.reading.snapshot import Snapshot

if TYPE_CHECKING:
    from jaxdata.audio.waveforms import Waveform


class ApplyLayout(grain.transforms.Map):
    """Turns an example of `dataset` into the layout's arrays, unpadded, with the kernels that write batches.

    ```python
    dataset = jaxdata.open("data/speech")
    arrays = ApplyLayout("csm", dataset)(dataset[0])
    ```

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
        self._writers: dict[bool, _ExampleWriter] = {}
        self.vocab_size = shared_vocab_size([self._writer(False).bound, *mixture])
        """One more than the largest token. None if a `tokens` field was stored without its vocabulary's size."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_writers": {}}

    def map(self, element: Example) -> dict[str, np.ndarray]:
        """The example's arrays. What the layout leaves to chance follows its `random_key`, or else its `id`."""
        writer = self._writer(element.get("reference") is not None)
        examples = writer.packer.pack_one(element)
        if writer.bound.is_random:
            examples = _with_noise(examples, str(np.asarray(element.get("random_key", element.get("id", ""))).tolist()))
        return writer.render(element, examples)

    __call__ = map

    def prompt(self, example: Example | str) -> dict[str, np.ndarray]:
        """What the model sees before it generates: the positions up to the first code, and no labels.

        ```python
        input_ids = pipeline.layout.prompt("Hello there.")["input_ids"]
        ```

        The example needs no audio of its own, and a string stands for its text. A string goes through the template that
        its field was converted with, whose other columns the example then has too. Where the layout learns text and no
        audio, the prompt ends before that text. If the text is all there is, the model is to continue it, and a chat
        ends before its last reply.
        """
        if isinstance(example, str):
            bound = self._writer(False).bound
            texts = [
                slot
                for slot in bound.with_role("transcript") + bound.with_role("other")
                if bound.field(slot).holds_tokens
            ]
            example = {bound.slots[slot].field: example for slot in texts[:1]}
        return self._writer(example.get("reference") is not None).prompt(example)

    def decode(self, generated: Any) -> Any:
        """`[frames, codebooks]` from the tokens or positions that follow the prompt, up to the first that is no code.

        ```python
        codes = pipeline.layout.decode(tokens[len(input_ids) :])
        ```

        `generated` may also be a dict of the layout's arrays. A batch of sequences gives a list. Where the layout
        learns text, this is the text up to the token that ends it: a string, or without a tokenizer, ids.
        """
        generation = self._writer(False).generation
        if generation.is_batch(generated):
            return [self.decode(sequence) for sequence in _rows(generated)]
        decoded = generation.decode(generated).astype(np.int32)
        tokenizer = generation.text and generation.tokenizer
        return tokenizer.decode(decoded.tolist()) if tokenizer else decoded

    def waveform(self, generated: Any, codec: str | None = None, device: str = "auto") -> "Waveform | list[Waveform]":
        """The sound of what `decode` gives, through the codec that made the field.

        ```python
        pipeline.layout.waveform(generated).save("sample.wav")
        ```
        """
        from jaxdata.audio.waveforms import decode_codes

        generation = self._writer(False).generation
        if generation.text:
            raise ConfigError("This layout learns text and no codes, so it has no waveform. Use `decode`.")
        sound = functools.partial(
            decode_codes, snapshot=self._snapshot, field=generation.field, codec=codec, device=device
        )
        codes = self.decode(generated)
        return [sound(each) for each in codes] if isinstance(codes, list) else sound(codes)

    def allowed(self, position: Any, channel: str | None = None) -> Any:
        """What a model may generate so many positions after the prompt, as a mask over its logits.

        ```python
        logits = jnp.where(pipeline.layout.allowed(position), logits, -jnp.inf)
        ```

        That is `[vocab_size]` for tokens, and `[codebooks, code_vocab_size]` for codes in channels of their own. Where
        a model generates both, this is the token's mask, and `channel="codes"` gives the other. `position` may be
        traced by `jax.jit`, and an array of positions gives a mask for each.
        """
        return self._writer(False).generation.allowed(position, channel)

    def _writer(self, with_reference: bool) -> "_ExampleWriter":
        if with_reference not in self._writers:
            rules = self._mixture[0].rules if self._mixture else NEWEST
            bound = BoundLayout(
                self.layout, self._snapshot, with_reference or self._own or False, wide=True, rules=rules
            )
            self._writers[with_reference] = _ExampleWriter(
                bound, self._mixture, self._statistics or statistics_of([bound])
            )
        return self._writers[with_reference]


class _ExampleWriter:
    """Lays out single examples with a layout that is bound with a reference, or without."""

    def __init__(self, bound: BoundLayout, mixture: Sequence[BoundLayout], statistics: LatentStats | None) -> None:
        self.bound, self.packer, self._mixture = bound, ExamplePacker(bound), mixture
        self._renderers = {
            side: SequenceRenderer([bound, *mixture], side, None, statistics) for side in bound.sequences
        }
        self._values = value_specs([bound])

    @functools.cached_property
    def generation(self) -> Generation:
        return Generation(self.bound, self._mixture)

    def render(self, example: Example, examples: ExampleSizes) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        for renderer in self._renderers.values():
            arrays |= renderer.render_one(examples)
        return arrays | self._value_arrays(example) if self._values else arrays

    def prompt(self, example: Example) -> dict[str, np.ndarray]:
        examples, length = self._up_to_the_output(example)
        arrays: dict[str, np.ndarray] = {}
        for side, renderer in self._renderers.items():
            if not isinstance(self.bound.sequences[side], RejectedSequence):
                rendered = renderer.render_one(examples, None if side else length)
                arrays |= {name: array for name, array in rendered.items() if not renderer.channels[name][0].label}
        values, own = self._value_arrays(example), self.bound.layout.values
        return arrays | {name: array for name, array in values.items() if name.removesuffix("_present") in own}

    def _up_to_the_output(self, example: Example) -> tuple[ExampleSizes, int]:
        """The example as a prompt needs it, and the positions of the main sequence that come before the output."""
        bound, generation = self.bound, self.generation
        name, field = generation.field, bound.field(generation.slot)
        unseen = {*bound.with_role("along", "value"), *bound.rejected_slots}
        seen = {slot.field for number, slot in enumerate(bound.slots) if number not in unseen}
        continues = generation.text and (seen == {name} or (field.has_loss and name in example))
        if continues:
            given = _before_last_reply(example.get(name), example.get(f"{name}_loss"))
        else:  # made-up units give the part its positions
            given = np.zeros((2, field.width) if field.width else 2, np.int32)
        examples = self.packer.without(unseen).pack_one({**example, name: given, f"{name}_loss": None})

        copies = bound.main.expand(examples).copies
        own = copies[copies["span"] == generation.span.number]
        if continues:
            return examples, int((own["position"] + own["count"]).max(initial=0))
        if not len(own):
            raise DataError(f"A model generates the field {name!r}, and its part's conditions fail for this example.")
        delay = min(generation.codes.delays) if generation.codes and not generation.tokens else 0
        return examples, int(own["position"][own["skip"] == 0].max()) + delay

    def _value_arrays(self, example: Example) -> dict[str, np.ndarray]:
        arrays = {}
        for name, spec in self._values.items():
            value = example.get(self.bound.value_arrays[name])
            arrays[name] = (
                np.full(spec.shape, spec.null, spec.dtype) if value is None else np.asarray(value, spec.dtype)
            )
            if spec.masked:
                arrays[f"{name}_present"] = np.asarray(value is not None)
        return arrays


def _before_last_reply(tokens: Any, loss: Any) -> Any:
    """The tokens before the last stretch that has loss, or all of them if none has."""
    if loss is None or not np.any(loss):
        return tokens
    return tokens[: np.flatnonzero(np.diff(np.asarray(loss, int), prepend=0) > 0)[-1]]


def _with_noise(examples: ExampleSizes, key: str) -> ExampleSizes:
    """Gives one example, and each of its earlier turns, random bits that follow from the key."""
    earlier = examples.earlier
    if earlier is not None:
        earlier = earlier._replace(
            noise=np.array([hash_text(f"{key} {turn}") for turn in range(len(earlier.sizes))], np.uint64)
        )
    return examples._replace(noise=np.array([hash_text(key)], np.uint64), earlier=earlier)


def _rows(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(_rows, batch.values()), strict=True)]
    return batch if isinstance(batch, list | tuple) else np.asarray(batch)


class NormalizeLatents(grain.transforms.Map):
    """Replaces an example's latents by their normalised float32 values.

    ```python
    examples = grain.MapDataset.source(dataset).map(NormalizeLatents(LatentStats.of(dataset)))
    ```
    """

    def __init__(self, statistics: LatentStats, field: str = "latents") -> None:
        self._statistics, self._field = statistics, field

    def map(self, element: Example) -> dict[str, Any]:
        return {**element, self._field: self._statistics.normalize(element[self._field])}

    __call__ = map
