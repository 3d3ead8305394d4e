"""One sequence of a layout, bound to a dataset: the main one, or a side."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxdata.errors import ConfigError, suggest
from jaxdata.layouts.engine import channels
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.channels import AUDIO_MASK, TOKENS, Channel
from jaxdata.layouts.engine.copies import Expansion
from jaxdata.layouts.engine.depth import ThinnedLabels
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.instructions import Count, fill
from jaxdata.layouts.engine.reads import Reads
from jaxdata.layouts.engine.schema import Vocabulary
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.parts import Part


class BoundSequence:
    """The spans, channels and arrays of one sequence, and the lengths and copies of examples in it."""

    def __init__(self, layout: Layout, all_parts: Sequence[Part], reads: Reads, stream: bool) -> None:
        self.layout, self._snapshot = layout, reads.snapshot
        texts = [name for part in layout.all_parts() if (name := part.text_field())]
        vocabulary = Vocabulary(layout, reads.snapshot, texts)
        binder = Binder(layout, all_parts, reads, vocabulary)

        # Every sequence's first two spans are `placing.PADDING` and `placing.WHOLE`.
        padding = binder.span({})
        whole = binder.over().span(
            {
                channels.SEGMENT_IDS: [Count(step=0)],
                channels.POSITIONS: [Count(step=1)],
                channels.ATTENTION_MASK: fill(True),
                channels.PADDING_MASK: fill(False),
            }
        )
        self.root = binder.bind(layout.parts)
        if layout.depth_label_share < 1:
            self.root = ThinnedLabels(self.root, binder)
        self.spans = [padding, whole, *self.root.spans()]
        if [span.number for span in self.spans] != list(range(binder.numbers.next)):
            raise ConfigError("A part's `bind` must return each span that it makes with `binder.span` exactly once.")

        tokens = dataclasses.replace(TOKENS, padding=vocabulary.token(layout.pad))
        self.channels = {each.name: each for each in channels.IN_EVERY_LAYOUT} | {TOKENS.name: tokens}
        """Every channel that the sequence has, by its name."""
        self._declare(vocabulary)
        vocabulary.check()
        self.arrays = self._arrays()
        """The channel of each array, by the array's name. A `+` joins channels that share an array."""
        self.in_arrays = {name for joined in self.arrays.values() for name in joined.split("+")}
        self._check()
        if not any(self.channels[name].label for name in self.in_arrays & self.channels.keys() - layout.along.keys()):
            # In a layout without labels, such as one for flow matching, a value belongs to its own position.
            self.channels |= {name: dataclasses.replace(self.channels[name], label=False) for name in layout.along}
        self.drops_last = layout.drops_last and not stream

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return self._positions(self.root.lengths(examples))

    def expand(self, examples: ExampleSizes) -> Expansion:
        """Where the last position is only a label, the copies hold it and the lengths do not."""
        copies, lengths = self.root.expand(examples)
        return Expansion(copies, self._positions(lengths))

    def vocab_size(self, channel: str) -> int | None:
        """One more than the largest id in a channel. None if a field does not know its vocabulary."""
        ends = [ids.end for span in self.spans for ids in span.ids if ids.channel == channel]
        return None if None in ends else max([int(self.channels[channel].padding) + 1, *filter(None, ends)])

    def _positions(self, lengths: np.ndarray) -> np.ndarray:
        return lengths - (lengths > 0) if self.drops_last else lengths

    def _declare(self, vocabulary: Vocabulary) -> None:
        """Adds the channels of the layout's key `channels`, and those that its parts declare."""
        declared = []
        for name, own in self.layout.channels.items():
            padding = vocabulary.token(own.padding) if isinstance(own.padding, str) else own.padding
            channel = Channel(name, {"int": int}.get(own.dtype, own.dtype), own.shape, padding, own.label)
            declared += [channel, channel.labels()] if channel.holds_integers and not own.label else [channel]
        declared += [channel for channel in self.root.channels() if channel not in channels.IN_EVERY_LAYOUT]
        for channel in declared:
            known = self.channels.setdefault(channel.name, channel)
            if np.dtype(known.dtype).kind == np.dtype(channel.dtype).kind == "f":  # fields may differ in precision
                dtype = np.result_type(known.dtype, channel.dtype)
                known, channel = (dataclasses.replace(each, dtype=dtype) for each in (known, channel))
            if known != channel:
                raise ConfigError(
                    f"The layout has the channel {channel.name!r} as {summary(known)} and as {summary(channel)} for "
                    f"{self._snapshot}. They must agree. Give one another name, or read fields of one shape."
                )
            self.channels[channel.name] = channel

    def _arrays(self) -> dict[str, str]:
        if self.layout.arrays is not None:
            along = [name for name in self.layout.along if name not in self.layout.single_channels()]
            if taken := [name for name in along if name in self.layout.arrays]:
                raise ConfigError(f"along: the layout has an array {taken[0]!r} already. Rename it in `arrays`.")
            return self.layout.arrays | {name: name for name in along}
        own = {each.array or name: name for name, each in self.channels.items() if not each.on_request}
        if any(AUDIO_MASK.name in span.writes and span.writes.keys() & own.values() for span in self.spans):
            own["audio_mask"] = AUDIO_MASK.name
        return {"input_ids": "tokens", "labels": "token_labels", **own, "attention_mask": "attention_mask"}

    def _check(self) -> None:
        for name in self.layout.along.keys() - self.channels.keys():
            per = self._snapshot.field(name).per
            cause = f"the layout has no loss on {per!r}" if per else "it was converted without `per: FIELD`"
            raise ConfigError(f"along: the field {name!r} of {self._snapshot} has no labels to go with, since {cause}.")
        for part in self.layout.all_parts():
            for name in [*part.write, *filter(None, [part.into])]:
                self._check_written(name, part)
        for name, channel in self.channels.items():
            if name in self.in_arrays and channel.labels_of and channel.labels_of not in self.in_arrays:
                raise ConfigError(f"In the layout, `{name}` needs `{channel.labels_of}` among the arrays.")
            if name not in self.in_arrays and not (channel.on_request or channel.label):
                raise ConfigError(f"The layout has the channel `{name}`, and its `arrays` has no place for it.")

    def _check_written(self, name: str, part: Part) -> None:
        """Checks a channel that a part's `write` or `into` names."""
        known = [name for name, channel in self.channels.items() if not channel.per_example]
        if name not in known:
            raise ConfigError(
                f"A part of the layout writes into {name!r}, which is no channel. {suggest(name, known)} "
                "Declare a new one under the layout's `channels`."
            )
        channel, values = self.channels[name], part.write.get(name, ())
        if name == part.into and (channel.shape or channel.label or not channel.holds_integers):
            raise ConfigError(f"`into` needs a channel of single integers, and {name!r} is {summary(channel)}.")
        for value in values if isinstance(values, tuple) else (values,):
            is_mask = np.dtype(channel.dtype) == bool
            if (is_mask and value not in (0, 1)) or (channel.holds_integers and isinstance(value, float)):
                raise ConfigError(f"A part of the layout writes {value!r} into {name!r}, which is {summary(channel)}.")


def summary(channel: Channel) -> str:
    """A channel's type and shape, for a message."""
    dtype = "int" if channel.dtype is int else np.dtype(channel.dtype).name
    return f"{'normalised ' * channel.normalized}{dtype}{list(channel.shape) or ''}{' labels' * channel.label}"
