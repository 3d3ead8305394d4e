"""Batches in the forms that existing trainers take. Each is a Grain transform of numpy batches."""

from typing import TYPE_CHECKING, Any

import grain
import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.jit import kernel
from jaxdata.layouts import IGNORED

if TYPE_CHECKING:
    from jaxdata.pipeline.pipeline import Pipeline

_BESIDE_TOKENS = {"codes", "tokens+codes", "latents", "audio", "tables"}
"""Channels without which the tokens alone would be misread."""


class Convention(grain.transforms.Map):
    """For layouts that are one sequence of tokens with labels. The layout tells their names, and whether they shift."""

    def __init__(self, pipeline: "Pipeline") -> None:
        description = pipeline.description
        tokens, labels = description.name_of("tokens"), description.name_of("token_labels")
        channels = {array.channel for array in description.arrays.values() if array.kind == "sequence"}
        if tokens is None or labels is None or channels & _BESIDE_TOKENS or description.sides:
            raise ConfigError(
                f"{type(self).__name__} batches hold one sequence of tokens and their labels, and this layout gives "
                f"{', '.join(description.sequences + description.sides)}. Use its arrays as they are, or a layout such "
                "as `text`, `kani` or `orpheus`."
            )
        self._tokens, self._labels, self._description = tokens, labels, description

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, Any]:
        return self.map(batch)


class HuggingFace(Convention):
    """The rows' documents end to end as `[1, T]`, without padding, for `model(**batch)`.

    Labels are unshifted, so under a shifted layout each document gets its last label back as one more token. There is
    no `attention_mask`, and `use_cache` is false: with either, documents would attend to each other.
    """

    def map(self, element: dict[str, np.ndarray]) -> dict[str, Any]:
        segments = element["segment_ids"]
        starts = np.diff(segments, axis=1, prepend=0) > 0
        rows, numbers = np.nonzero(starts)[0], segments[starts] - 1
        documents = len(rows)
        out, ends = np.empty((3, 1, segments.size + documents), np.int64), np.zeros(max(documents, 1) + 1, np.int32)
        if documents:
            _flatten(element[self._tokens], element[self._labels], segments, self._description.shifted, out[:, 0], ends)
        else:
            # A model cannot take an empty sequence, and a rank whose rows are all padding must still take the step.
            out[:, 0, 0], ends[1] = (element[self._tokens][0, 0], IGNORED, 0), 1
            starts[0, 0], rows, numbers = True, np.zeros(1, int), np.zeros(1, int)
        lengths = np.diff(ends)
        longest, (ids, labels, positions) = int(lengths.max()), out[:, :, : ends[-1]]
        where = (rows, numbers) if self._description.max_segments else rows
        values = {name: element[name][where] for name in self._description.values}
        if "source_ids" in element:
            values["source_ids"] = np.repeat(element["source_ids"][starts], lengths)[None]
        return values | {
            "input_ids": ids,
            "labels": labels,
            "position_ids": positions,
            "cu_seq_lens_q": ends,
            "cu_seq_lens_k": ends.copy(),
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,
        }


class HuggingFacePadded(HuggingFace):
    """The same documents as `[documents, longest]`, padded on the right, with `attention_mask`.

    It is for models that cannot keep documents apart within a row, such as LFM2, Mamba and Bloom.
    """

    def map(self, element: dict[str, np.ndarray]) -> dict[str, Any]:
        flat = super().map(element)
        filled = np.arange(flat["max_length_q"]) < np.diff(flat["cu_seq_lens_q"])[:, None]
        batch = {name: flat[name] for name in self._description.values}
        for name, padding in {"input_ids": 0, "labels": IGNORED, "source_ids": -1}.items():
            if name in flat:
                batch[name] = np.full(filled.shape, padding, flat[name].dtype)
                batch[name][filled] = flat[name][0]
        return batch | {"attention_mask": filled.astype(np.int64), "use_cache": False}


class MaxText(Convention):
    """`inputs` and shifted `targets`, each with `_position` and `_segmentation`. A target without a loss is 0."""

    def map(self, element: dict[str, np.ndarray]) -> dict[str, Any]:
        labels = element[self._labels]
        if not self._description.shifted:
            labels = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)
        has_loss = labels != IGNORED
        return {
            "inputs": element[self._tokens],
            "inputs_position": element["positions"],
            "inputs_segmentation": element["segment_ids"],
            "targets": labels * has_loss,
            "targets_position": element["positions"].copy(),
            "targets_segmentation": element["segment_ids"] * has_loss,
        }


CONVENTIONS: dict[str, type[Convention]] = {
    "huggingface": HuggingFace,
    "huggingface_padded": HuggingFacePadded,
    "maxtext": MaxText,
}


@kernel
def _flatten(
    tokens: np.ndarray, labels: np.ndarray, segments: np.ndarray, shifted: bool, out: np.ndarray, ends: np.ndarray
) -> None:
    """Fills the rows of `out` with ids, labels and positions, and `ends[1:]` with where each document ends."""
    at = document = 0
    for row in range(len(segments)):
        first, own = 0, segments[row]
        while first < len(own):
            end = first + 1
            while end < len(own) and own[end] == own[first]:
                end += 1
            if not own[first]:  # padding, which is amid a row where a damaged example was
                first = end
                continue
            ids, targets, positions = out[0, at:], out[1, at:], out[2, at:]
            count = end - first
            for i, token in enumerate(tokens[row, first:end]):
                ids[i] = token
            if shifted and labels[row, end - 1] != IGNORED:
                ids[count] = labels[row, end - 1]
                count += 1
            targets[0] = IGNORED
            for i, label in enumerate(labels[row, first + 1 - shifted : first + count - shifted]):
                targets[i + 1] = label
            for i in range(count):
                positions[i] = i
            at, first, document = at + count, end, document + 1
            ends[document] = at
