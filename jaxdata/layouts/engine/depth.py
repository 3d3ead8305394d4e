"""Labels for a depth decoder on only a share of the frames, which saves most of its work, as CSM trains."""

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.jit import bare_kernel
from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.channels import IGNORED
from jaxdata.layouts.engine.copies import BoundPart, Expansion, merged, new_copies
from jaxdata.layouts.engine.examples import ExampleSizes
from jaxdata.layouts.engine.instructions import Fill
from jaxdata.layouts.engine.spans import learnt_columns


class ThinnedLabels(BoundPart):
    """Of an example's F frames with loss, `int(F * (1 - share))` are drawn, and keep only their first label."""

    is_random = True

    def __init__(self, part: BoundPart, binder: Binder) -> None:
        spans = part.spans()
        labels = next((channel for channel in part.channels() if channel.name == "code_labels"), None)
        width = learnt_columns(spans, "code_labels") or (labels.shape[0] if labels else 0)
        codes = (each for span in spans for each in span.writes.get("codes", ()))
        if (
            not labels
            or width < 2
            or any(getattr(each, "delay", 0) or any(getattr(each, "delays", ())) for each in codes)
        ):
            raise ConfigError("`depth_label_share` is for a layout with `parallel` codes of two codebooks or more.")
        self._part, self._share = part, binder.layout.depth_label_share
        self._has_frames = np.isin(
            range(binder.numbers.next), [each.number for each in spans if labels.name in each.writes]
        )
        self._span = binder.over().but(loss=True).span({labels: [Fill(IGNORED, column=1, width=width - 1)]})
        self.inner, self.own_spans = [part], [self._span]

    def lengths(self, examples: ExampleSizes) -> np.ndarray:
        return self._part.lengths(examples)

    def expand(self, examples: ExampleSizes) -> Expansion:
        copies, lengths = self._part.expand(examples)
        if examples.noise is None:
            return Expansion(copies, lengths)
        blocks = copies[self._has_frames[copies["span"]] & (copies["loss"] > 0)]
        frames = np.clip(blocks["size"] - blocks["skip"], 0, blocks["count"])
        totals = np.bincount(blocks["example"], frames, len(lengths)).astype(np.int64)
        dropped = (totals * (1 - self._share)).astype(np.int64)
        stretches = np.empty((len(blocks) + np.minimum(dropped, totals - dropped).sum(), 3), np.int64)
        used = _draw(blocks, frames, totals, dropped, examples.noise.astype(np.uint64), stretches)
        example, position, count = stretches[:used].T
        thinned = new_copies(example, span=self._span.number, loss=1, position=position, count=count)
        return Expansion(merged([copies, thinned]), lengths)


@bare_kernel
def _draw(
    blocks: np.ndarray, frames: np.ndarray, left: np.ndarray, wanted: np.ndarray, states: np.ndarray, out: np.ndarray
) -> int:
    """Draws `wanted` of each example's frames, by selection sampling, and uses up all three arrays as it goes.

    Each row of `out` gets the example, position and count of a stretch of drawn frames. Returns their number.
    """
    used = 0
    for number in range(len(blocks)):
        example, in_stretch = blocks[number]["example"], False
        state, remaining, needed = states[example], left[example], wanted[example]
        for frame in range(frames[number]):
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            drawn = np.int64(state >> np.uint64(32)) * remaining >> 32 < needed
            remaining -= 1
            if drawn:
                needed -= 1
                if not in_stretch:
                    out[used, 0], out[used, 1], out[used, 2] = example, blocks[number]["position"] + frame, 0
                    used += 1
                out[used - 1, 2] += 1
            in_stretch = drawn
        states[example], left[example], wanted[example] = state, remaining, needed
    return used
