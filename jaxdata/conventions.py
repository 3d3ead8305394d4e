"""Batches in the forms that existing trainers take. Each is a Grain transform of numpy batches."""

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import grain
import numpy as np

from jaxdata.errors import ConfigError, DataError
from jaxdata.jit import kernel
from jaxdata.layouts import IGNORED
from jaxdata.pairs import REJECTED

if TYPE_CHECKING:
    from jaxdata.pipeline.pipeline import Pipeline

_RESTATED = {"tokens", "token_labels", "segment_ids", "positions", "source_ids"}
_RESTATED |= {"attention_mask", "padding_mask", "loss_mask", "token_mask", "text_mask", "audio_mask"}
"""The channels that a convention gives in a form of its own, or that follow from the tokens and their labels."""


class _Documents(NamedTuple):
    """A batch's documents end to end, without padding and with unshifted labels. The arrays are int64."""

    ids: np.ndarray
    labels: np.ndarray
    positions: np.ndarray
    borders: np.ndarray
    """0, and then where each document ends, as int32."""
    starts: np.ndarray
    """`[rows, length]`: true at each document's first position in the batch."""


class Convention(grain.transforms.Map):
    """The base of the conventions. They suit a layout that is one sequence of tokens with labels, or a pair of such.

    Arrays that run `along` the labels stay with them, except in pairs. A layout with any other channel is refused.

    ```python
    batches = pipeline.host_batches().map(HuggingFace(pipeline))
    ```
    """

    _takes_pairs = False

    def __init__(self, pipeline: "Pipeline") -> None:
        description, name = pipeline.description, type(self).__name__
        tokens, labels = description.name_of("tokens"), description.name_of("token_labels")
        others = [each for each in description.sequences if description.arrays[each].channel not in _RESTATED]
        self._along = [each for each in others if description.arrays[each].label and not self._takes_pairs]
        is_plain = others == self._along
        sides = [REJECTED] if self._takes_pairs else []
        if tokens is None or labels is None or not is_plain or list(description.side_lengths) != sides:
            held, fitting = "one sequence of tokens and their labels", "`text`, `kani` or `orpheus`"
            if self._takes_pairs:
                held, fitting = "pairs of token sequences", "`preference`, or `orpheus` with a `pair`"
            raise ConfigError(
                f"{name} batches hold {held}, and this layout gives "
                f"{', '.join(description.sequences + description.sides)}. Use its arrays as they are, or a layout such "
                f"as {fitting}."
            )
        if "segment_ids" not in description.arrays:
            raise ConfigError(f"{name} batches are made from `segment_ids`. Take `counters: false` out of the layout.")
        self._tokens, self._labels, self._description = tokens, labels, description

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, Any]:
        return self.map(batch)

    def _documents(self, batch: dict[str, np.ndarray], prefix: str = "") -> _Documents:
        """Under a shifted layout, each document gets its last label back as one more token.

        A batch of padding alone gives one document of one token without a label. A model cannot take an empty sequence,
        and a rank whose rows are all padding must still take the step.
        """
        tokens, labels, segments = (batch[prefix + name] for name in (self._tokens, self._labels, "segment_ids"))
        if not isinstance(segments, np.ndarray):
            raise ConfigError(
                f"{type(self).__name__} takes numpy batches, found {type(segments).__name__}. Map it over "
                "`pipeline.host_batches()`, or name it as a torch Loader's `convention`."
            )
        starts = np.diff(segments, axis=1, prepend=0) > 0
        count = int(np.count_nonzero(starts))
        out, borders = np.empty((3, segments.size + count), np.int64), np.zeros(max(count, 1) + 1, np.int32)
        if count:
            _flatten(tokens, labels, segments, self._description.shifted, out, borders)
        else:
            out[:, 0], borders[1], starts[0, 0] = (tokens[0, 0], IGNORED, 0), 1, True
        ids, labels, positions = out[:, : borders[-1]]
        return _Documents(ids, labels, positions, borders, starts)

    def _values(self, batch: dict[str, np.ndarray], documents: _Documents) -> dict[str, np.ndarray]:
        """The values of the examples, each as `[documents, ...]`."""
        if not self._description.values:
            return {}
        rows, numbers = np.nonzero(documents.starts)[0], batch["segment_ids"][documents.starts] - 1
        where = (rows, numbers) if self._description.max_segments else rows
        return {name: batch[name][where] for name in self._description.values}


class HuggingFace(Convention):
    """Lays a batch's documents end to end in one row without padding, for `model(**batch)` in transformers.

    ```python
    batches = pipeline.host_batches().map(HuggingFace(pipeline))  # or Loader(pipeline, convention="huggingface")
    ```

    It gives what `DataCollatorWithFlattening(return_flash_attn_kwargs=True)` gives. For documents `5 6 7` and `8 9`:

    | Key | Value |
    |---|---|
    | `input_ids` | `[[5, 6, 7, 8, 9]]`, whose length varies from step to step |
    | `labels` | `[[-100, 6, 7, -100, 9]]`. The model shifts them |
    | `position_ids` | `[[0, 1, 2, 0, 1]]` |
    | `cu_seq_lens_q`, `cu_seq_lens_k` | `[0, 3, 5]`, as int32 |
    | `max_length_q`, `max_length_k` | `3` |
    | `use_cache` | `False` |

    Add no `attention_mask`: with a mask or a cache, documents would attend to each other. Values come as
    `[documents, ...]`, and `source_ids` in the shape of `input_ids`. A shifted layout holds n tokens in n-1 positions,
    and here they take n again, so a document can be one longer than `batch.length`. A batch of padding alone gives one
    position without a label.
    """

    def map(self, element: dict[str, np.ndarray]) -> dict[str, Any]:
        documents = self._documents(element)
        lengths, values = np.diff(documents.borders), self._values(element, documents)
        if "source_ids" in element:
            values["source_ids"] = np.repeat(element["source_ids"][documents.starts], lengths)[None]
        values |= {name: self._beside_labels(element[name], documents)[None] for name in self._along}
        return values | {
            "input_ids": documents.ids[None],
            "labels": documents.labels[None],
            "position_ids": documents.positions[None],
            "cu_seq_lens_q": documents.borders,
            "cu_seq_lens_k": documents.borders.copy(),
            "max_length_q": int(lengths.max()),
            "max_length_k": int(lengths.max()),
            "use_cache": False,
        }

    def _beside_labels(self, array: np.ndarray, documents: _Documents) -> np.ndarray:
        """An array that runs along the batch's labels, moved as those are. It is 0 where there is no label."""
        places = np.repeat(np.flatnonzero(documents.starts), np.diff(documents.borders)) + documents.positions
        moved = array.reshape(-1, *array.shape[2:])[places - self._description.shifted]
        moved[documents.labels == IGNORED] = 0
        return moved


class HuggingFacePadded(HuggingFace):
    """Gives each document a row, for models that cannot keep packed ones apart, such as LFM2, Mamba and Bloom.

    ```python
    loader = Loader(pipeline, convention="huggingface_padded")
    ```

    `input_ids`, `labels` and `attention_mask` are `[documents, longest]`, padded on the right. The loss is the same as
    with `HuggingFace`.
    """

    def map(self, element: dict[str, np.ndarray]) -> dict[str, Any]:
        flat = super().map(element)
        filled = np.arange(flat["max_length_q"]) < np.diff(flat["cu_seq_lens_q"])[:, None]
        batch = {name: flat[name] for name in self._description.values}
        paddings = {"input_ids": 0, "labels": IGNORED, "source_ids": -1} | dict.fromkeys(self._along, 0)
        for name, padding in paddings.items():
            if name in flat:
                batch[name] = _spread(flat[name][0], filled, padding)
        return batch | {"attention_mask": filled.astype(np.int64), "use_cache": False}


class MaxText(Convention):
    """Gives `inputs` and shifted `targets`, each with `_position` and `_segmentation`. It works on JAX arrays too.

    ```python
    batches = pipeline.device_batches(sharding).map(MaxText(pipeline))
    ```

    `targets_segmentation != 0` is the loss mask, and a target without a loss is 0.
    """

    def map(self, element: dict[str, np.ndarray]) -> dict[str, Any]:
        def shifted(array: Any, padding: int) -> Any:
            if self._description.shifted:
                return array
            widths = [(0, 0), (0, 1), *[(0, 0)] * (array.ndim - 2)]
            return array.__array_namespace__().pad(array[:, 1:], widths, constant_values=padding)

        labels = shifted(element[self._labels], IGNORED)
        has_loss = labels != IGNORED
        return {name: shifted(element[name], 0) for name in self._along} | {
            "inputs": element[self._tokens],
            "inputs_position": element["positions"],
            "inputs_segmentation": element["segment_ids"],
            "targets": labels * has_loss,
            "targets_position": element["positions"].copy(),
            "targets_segmentation": element["segment_ids"] * has_loss,
        }


class _PairConvention(Convention):
    _takes_pairs = True

    def __init__(self, pipeline: "Pipeline") -> None:
        super().__init__(pipeline)
        self._pad = int(pipeline.blank_batches()[0][self._tokens][0, 0])


class TRL(_PairConvention):
    """Gives preference pairs as the collator of TRL's `DPOTrainer` does.

    ```python
    loader = Loader(pipeline, convention="trl")
    ```

    `input_ids`, `attention_mask` and `completion_mask` are `[2 * pairs, longest]`, padded on the right, with all chosen
    halves before all rejected ones. Values, such as `ref_chosen_logps`, come as `[pairs, ...]`. In pack mode the number
    of pairs varies.
    """

    def map(self, element: dict[str, np.ndarray]) -> dict[str, Any]:
        halves = self._documents(element), self._documents(element, f"{REJECTED}_")
        lengths = np.concatenate([np.diff(half.borders) for half in halves])
        filled = np.arange(lengths.max()) < lengths[:, None]
        labels = np.concatenate([half.labels for half in halves])
        return self._values(element, halves[0]) | {
            "input_ids": _spread(np.concatenate([half.ids for half in halves]), filled, self._pad),
            "attention_mask": filled.astype(np.int64),
            "completion_mask": _spread((labels != IGNORED).astype(np.int64), filled, 0),
        }


class Tunix(_PairConvention):
    """Gives preference pairs as the DPO trainers of Tunix and MaxText take them. It needs `batch.mode: pad`.

    ```python
    batches = pipeline.host_batches().map(Tunix(pipeline, prompt_length=256, response_length=256))
    ```

    `prompt_ids` and `prompt_mask` are `[rows, prompt_length]`, padded on the left. `chosen_ids`, `chosen_mask`,
    `rejected_ids` and `rejected_mask` are `[rows, response_length]`, padded on the right. Both lengths default to
    `batch.length`. A prompt is what comes before the first token with loss. One that does not fit is an error, and so
    is a response that does not, or that has tokens without loss in its middle. An EOS keeps its place in the masks
    even where it is also the pad token.
    """

    def __init__(
        self, pipeline: "Pipeline", prompt_length: int | None = None, response_length: int | None = None
    ) -> None:
        super().__init__(pipeline)
        if self._description.packed:
            raise ConfigError("Tunix compiles for a fixed number of pairs, one to a row. Set `batch.mode` to `pad`.")
        longest = max(length for _, length in pipeline.shapes)
        self._lengths = {"prompt": prompt_length or longest, "response": response_length or longest}

    def map(self, element: dict[str, np.ndarray]) -> dict[str, Any]:
        prompts, chosen = self._prompts_and_responses(element, "")
        other_prompts, rejected = self._prompts_and_responses(element, f"{REJECTED}_")
        if not all(map(np.array_equal, prompts, other_prompts)):
            raise DataError("Tunix takes one prompt for a pair, and the halves of a pair differ before their loss.")
        batch = {}
        for name, rows in {"prompt": prompts, "chosen": chosen, "rejected": rejected}.items():
            role, lengths = "prompt" if name == "prompt" else "response", np.array([len(row) for row in rows])
            if lengths.max() > self._lengths[role]:
                raise DataError(
                    f"A {role} has {lengths.max()} tokens. Raise `{role}_length` from {self._lengths[role]}."
                )
            filled = np.arange(self._lengths[role]) < lengths[:, None]
            filled = filled[:, ::-1] if role == "prompt" else filled
            batch[f"{name}_ids"] = _spread(np.concatenate(rows).astype(np.int32), filled, self._pad)
            batch[f"{name}_mask"] = filled.astype(np.int32)
        return batch

    def _prompts_and_responses(self, batch: dict[str, np.ndarray], prefix: str) -> tuple[list[Any], list[Any]]:
        """One of each for every row. Those of a row of padding are empty."""
        documents = self._documents(batch, prefix)
        prompts, responses = ([documents.ids[:0]] * len(documents.starts) for _ in range(2))
        rows = np.nonzero(documents.starts)[0]
        for row, (first, end) in zip(rows, itertools.pairwise(documents.borders), strict=True):
            targets = first + np.flatnonzero(documents.labels[first:end] != IGNORED)
            if len(targets) and targets[-1] - targets[0] >= len(targets):
                raise DataError(
                    "Tunix has one mask for a response's attention and its loss, and a response has tokens without "
                    "loss in its middle. Use `jaxdata.jax.pair_log_probs` on the batches as they are."
                )
            if len(targets):
                prompts[row], responses[row] = documents.ids[first : targets[0]], documents.ids[targets]
        return prompts, responses


def _spread(values: np.ndarray, filled: np.ndarray, padding: int) -> np.ndarray:
    """An array that has the values, in order, where `filled` is true."""
    array = np.full((*filled.shape, *values.shape[1:]), padding, values.dtype)
    array[filled] = values
    return array


CONVENTIONS: dict[str, type[Convention]] = {
    "huggingface": HuggingFace,
    "huggingface_padded": HuggingFacePadded,
    "maxtext": MaxText,
    "trl": TRL,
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
