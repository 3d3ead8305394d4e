"""Finds the two halves of a preference pair among a batch's arrays, for JAX and for torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxdata.errors import ConfigError, suggest
from jaxdata.layouts.engine.pair import REJECTED
from jaxdata.pipeline.description import BatchDescription


class PairLogProbs(NamedTuple):
    """What `pair_log_probs` gives: three arrays `[rows, pairs]`, in which pair k of a row is its segment k + 1.

    A packed row has many spare places, so take a mean over those that are `present`.
    """

    chosen: Any
    """The summed log-probabilities of each chosen half's labels, in float32."""
    rejected: Any
    """The same for each rejected half."""
    present: Any
    """True where there is a pair. Elsewhere both sums are 0."""


class Half(NamedTuple):
    """One half of a batch of pairs, in which the logits at a position predict the labels at that position."""

    logits: Any
    labels: Any
    segment_ids: Any
    """None where each row holds one pair."""


def pairs_in_a_row(description: BatchDescription, batch: Mapping[str, Any]) -> int:
    """A number that no row's pairs exceed, and that follows from the batch's shape alone."""
    return description.max_segments or (batch["segment_ids"].shape[1] if description.packed else 1)


def halves(
    description: BatchDescription, batch: Mapping[str, Any], logits: Any, rejected_logits: Any, labels: str | None
) -> list[Half]:
    """The chosen half and the rejected one. `labels` names the array that the logits are for, if there are several."""
    if REJECTED not in description.side_lengths:
        raise ConfigError("These batches hold no pairs. Use the layout `preference`, or give the layout a `pair`.")
    names = [name for name in description.sequences if description.arrays[name].channel.endswith("labels")]
    if labels is None and len(names) == 1:
        labels = names[0]
    if labels not in names:
        raise ConfigError(f"labels: expected the name of the array that the logits predict. {suggest(labels, names)}")
    found = []
    for prefix, own_logits in (("", logits), (f"{REJECTED}_", rejected_logits)):
        own_labels = batch[prefix + labels]
        if tuple(own_logits.shape[:-1]) != tuple(own_labels.shape):
            raise ConfigError(
                f"Expected logits of shape {[*own_labels.shape, 'vocabulary']} for {prefix}{labels}, found "
                f"{list(own_logits.shape)}."
            )
        segment_ids = batch[f"{prefix}segment_ids"] if description.packed else None
        if description.shifted:
            found.append(Half(own_logits, own_labels, segment_ids))
        else:  # a segment's first label is ignored, so nothing is predicted across a border
            found.append(
                Half(own_logits[:, :-1], own_labels[:, 1:], None if segment_ids is None else segment_ids[:, 1:])
            )
    return found
