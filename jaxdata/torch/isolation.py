"""Finds out whether a model keeps packed documents apart.

Attention can be masked, but a convolution or a recurrent layer carries the end of one document into the next. No
config tells which a model does, so it is tried: change one document, and see whether the outputs of the next move.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxdata.layouts import IGNORED
from jaxdata.pipeline.description import BatchDescription

Batch = dict[str, Any]

_TRIAL_LENGTH = 8
"""Positions that are changed before the border between two documents, and watched after it."""
_FLOAT32_ROUNDING = 2e-6


@dataclasses.dataclass(frozen=True)
class Trial:
    """A batch with two documents side by side, and what its arrays mean."""

    batch: Batch
    segment_ids: torch.Tensor
    inputs: Sequence[str]
    labels: dict[str, int]
    """By name, the value that takes a position out of the loss."""

    @classmethod
    def for_hugging_face(cls, batch: Batch) -> "Trial":
        """Two short made-up documents, with the values of this batch's first."""
        places = torch.arange(2 * _TRIAL_LENGTH, device=batch["input_ids"].device)[None]
        tokens, borders = 2 + places % 5, batch["cu_seq_lens_q"].new_tensor([0, 1, 2]) * _TRIAL_LENGTH
        made_up = {
            "input_ids": tokens,
            "labels": tokens.masked_fill(places % _TRIAL_LENGTH == 0, IGNORED),
            "position_ids": places % _TRIAL_LENGTH,
            "cu_seq_lens_q": borders,
            "cu_seq_lens_k": borders,
            "max_length_q": _TRIAL_LENGTH,
            "max_length_k": _TRIAL_LENGTH,
        }
        if "source_ids" in batch:
            made_up["source_ids"] = torch.zeros_like(places)

        def for_two(value: Any) -> Any:
            if not torch.is_tensor(value):
                return value
            runs_along = value.shape[:2] == batch["input_ids"].shape
            return value[:, [-1] * 2 * _TRIAL_LENGTH] if runs_along else value[[0, 0]]

        others = {name: for_two(value) for name, value in batch.items() if name not in made_up}
        return cls(made_up | others, 1 + places // _TRIAL_LENGTH, ["input_ids"], {"labels": IGNORED})

    @classmethod
    def for_maxtext(cls, batch: Batch) -> "Trial":
        return cls(batch, batch["inputs_segmentation"], ["inputs"], {"targets_segmentation": 0})

    @classmethod
    def for_layout(cls, batch: Batch, description: BatchDescription) -> "Trial":
        channels = {name: description.arrays[name].channel for name in description.sequences}
        inputs = [
            name for name in channels if channels[name] in ("tokens", "codes", "tokens+codes", "latents", "audio")
        ]
        labels = {name: IGNORED for name in channels if "labels" in channels[name]}
        return cls(batch, batch["segment_ids"], inputs, labels)

    @property
    def has_two_documents(self) -> bool:
        return bool((self.segment_ids == 2).any())

    def mixes(self, run: Callable[[Batch], tuple[torch.Tensor, Any]], precision: float) -> bool | None:
        """None if the trial shows nothing, as when the outputs do not yet depend on the inputs at all.

        `run` gives a batch's loss, and its logits or None. It is called three times, whatever the batch, since ranks
        may share each forward pass. `precision` bounds the share of an output that rounding can change.
        """
        first, second = self.segment_ids == 1, self.segment_ids == 2
        before_border = first & (first.flip(1).cumsum(1).flip(1) <= _TRIAL_LENGTH)
        after_border = second & (second.cumsum(1) <= _TRIAL_LENGTH)

        def outputs(changed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            """Before the border, and after it. Without logits, the second documents' loss stands for the latter."""
            loss, logits = run(self._changed(changed, without_loss=~second))
            if torch.is_tensor(logits) and logits.shape[:2] == second.shape:
                return logits[before_border].float(), logits[after_border].float()
            return torch.zeros(1), loss.float()

        plain, first_changed, second_changed = map(outputs, (torch.zeros_like(first), before_border, after_border))
        if not self.has_two_documents or not (self.labels or plain[1].ndim):
            return None
        leak = _largest_difference(plain[1], first_changed[1])
        # In a mixture of experts, other tokens change the shapes of products and so their rounding. What the second
        # document does to the first measures that, since a causal model has no other way back.
        rounding, scale = 4 * _largest_difference(plain[0], second_changed[0]), plain[1].abs().max().item()
        if leak > min(max(rounding, _FLOAT32_ROUNDING * scale), precision * scale):
            return True
        return False if _largest_difference(plain[1], second_changed[1]) > 0 else None

    def _changed(self, positions: torch.Tensor, without_loss: torch.Tensor) -> Batch:
        """With other inputs at these positions. Each id moves to a neighbour, so it stays in its vocabulary."""
        batch = dict(self.batch)
        for name in self.inputs:
            values = batch[name] = batch[name].clone()
            old = values[positions]
            values[positions] = old + 1 if old.is_floating_point() else torch.where(old < 0, old, (old - 1).abs())
        for name, no_loss in self.labels.items():
            batch[name] = batch[name].clone()
            batch[name][without_loss] = no_loss
        return batch


def _largest_difference(one: torch.Tensor, other: torch.Tensor) -> float:
    return (one - other).abs().max().item()
