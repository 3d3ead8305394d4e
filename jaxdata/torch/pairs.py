"""The log-probabilities of preference pairs, from which DPO and its relatives make their loss."""

from collections.abc import Mapping

import torch

from jaxdata.pairs import Half, PairLogProbs, halves, pairs_in_a_row
from jaxdata.pipeline.description import BatchDescription


def pair_log_probs(
    description: BatchDescription,
    batch: Mapping[str, torch.Tensor],
    logits: torch.Tensor,
    rejected_logits: torch.Tensor,
    labels: str | None = None,
) -> PairLogProbs:
    """Sums the log-probabilities of each pair's two halves, packed or not.

    ```python
    own = pair_log_probs(pipeline.description, batch, logits, rejected_logits)
    margins = (own.chosen - reference.chosen) - (own.rejected - reference.rejected)
    dpo_loss = -torch.nn.functional.logsigmoid(0.1 * margins[own.present]).mean()
    ```

    The logits are the model's as they come, in the shape of the labels with one more axis. They are shifted here if
    the layout's labels are not. Where a layout has several arrays of labels, call this for each, with its name.
    """
    pairs = pairs_in_a_row(description, batch)
    both = [_sums(half, pairs) for half in halves(description, batch, logits, rejected_logits, labels)]
    (chosen, has_chosen), (rejected, has_rejected) = both
    return PairLogProbs(chosen, rejected, has_chosen | has_rejected)


def _sums(half: Half, pairs: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each segment, its log-probability and whether it has a label."""
    has_loss = half.labels >= 0
    rows, positions = has_loss.nonzero(as_tuple=True)[:2]
    losses = torch.nn.functional.cross_entropy(half.logits[has_loss].float(), half.labels[has_loss], reduction="none")
    places = rows, torch.zeros_like(rows) if half.segment_ids is None else half.segment_ids[rows, positions] - 1
    zeros = losses.new_zeros(len(has_loss), pairs)
    return zeros.index_put(places, -losses, accumulate=True), zeros.bool().index_put(places, has_loss.new_ones(()))
