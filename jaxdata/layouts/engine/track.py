"""One sequence of a layout, bound to a dataset: the main one, or a side."""

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine import instructions
from jaxdata.layouts.engine.binder import Binder, Found, Reads
from jaxdata.layouts.engine.depth import ThinnedLabels
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.runs import Expansion
from jaxdata.layouts.engine.schema import Vocabulary
from jaxdata.layouts.layout import Layout


class Track:
    def __init__(self, layout: Layout, reads: Reads, stream: bool) -> None:
        self.layout, found = layout, Found()
        texts = [name for part in layout.all_parts() if (name := part.text_field())]
        self.vocabulary = Vocabulary(layout, reads.snapshot, texts)
        binder = Binder(layout, reads, self.vocabulary, found)

        # Every layout's first two spans are `kernels.PADDING` and `kernels.WHOLE`.
        binder.span({})
        counters = {"segment_ids": [instructions.number()], "positions": [instructions.count()]}
        binder.span(counters | {"attention_mask": [instructions.fill(True)]}, overlay=True)
        self._root = binder.bind(layout.parts)
        self.pad = self.vocabulary.token(layout.pad)
        self.vocabulary.check()

        if len(found.code_widths) > 1:
            raise ConfigError(
                f"The layout reads codes with {sorted(found.code_widths)} codebooks from {reads.snapshot}; "
                "they must agree."
            )
        self.width = max(found.code_widths, default=0)
        """Of the code channels."""
        learnt = [copy for span in found.spans if span.loss for copy in span.writes.get("code_labels", ())]
        self.label_width = max((copy.column + copy.width for copy in learnt), default=0)
        """Of their labels. Those after the last with loss, such as the user's in a duplex call, have none."""
        if layout.depth_label_share < 1:
            self._root = ThinnedLabels(self._root, binder, self.label_width or self.width)
        self.drop_last = int(layout.drops_last and not stream)
        self.spans, self.outputs, self.floats = found.spans, found.outputs, found.floats
        self.code_vocab_size, self.turn_parts = found.code_vocab_size, found.turn_parts

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return self._positions(self._root.lengths(examples))

    def expand(self, examples: ExampleSizes) -> Expansion:
        """Where the last position is only a label, the runs hold it and the lengths do not."""
        runs, lengths = self._root.expand(examples)
        return Expansion(runs, self._positions(lengths))

    def _positions(self, lengths: np.ndarray) -> np.ndarray:
        return np.maximum(lengths - 1, 0) if self.drop_last else lengths
