"""Finds references for prompts that come from another split or dataset than the one that is trained on."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdata.dataset import Dataset
from jaxdata.errors import ConfigError, DataError
from jaxdata.layouts.engine.examples import REFERENCE, REFERENCE_TEXT
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.neighbours import Sameness
from jaxdata.plan.source import BoundSource
from jaxdata.store.reading.snapshot import Snapshot

Example = dict[str, Any]

_ATTEMPTS = 8
"""So many drawn references are tried, for one with which the prompt fits its row."""


class OutsideReferences:
    """Gives the examples of `snapshot` the references that the `trained` source's config asks for.

    A drawn reference is one of the trained source's examples, whose index is read once for that. A named one is looked
    for in any split, first beside the prompt and then in the trained dataset.
    """

    def __init__(self, snapshot: Snapshot, trained: BoundSource, dataset_of: Callable[[Snapshot], Dataset]) -> None:
        self._snapshot, self._trained, self._dataset_of = snapshot, trained.snapshot, dataset_of
        self._config = config = trained.config.reference
        if trained.config.context:
            raise ConfigError("Prompts with a `context` come from the pipeline's own sources. Set its `split` instead.")
        if config and config.field:
            snapshot.field(config.field)
        if config and config.is_drawn:
            names = list(config.same) or ["group"]
            have_speakers = "speaker" in snapshot.fields and "speaker" in trained.snapshot.fields
            also = ["speaker"] if have_speakers and not config.same else []
            for name in (*names, *also):
                if name != "group" and snapshot.field(name).classes != trained.snapshot.fields[name].classes:
                    raise ConfigError(f"The field {name!r} has other classes in {snapshot} than in {trained.snapshot}.")
            self._sameness = Sameness(snapshot, names, also)
            members = np.concatenate(list(trained.selection.chunks()))
            keys = Sameness(trained.snapshot, names, also).keys(members)
            order = np.argsort(keys, kind="stable")
            self._keys, self._members = keys[order], members[order]

    def candidates(self, example: Example, planned: PlannedExamples, chance: np.ndarray) -> Iterator[Example | None]:
        """The references to try for one example, in order. `chance` holds its random bits."""
        config = self._config
        if config and config.is_drawn:
            [key] = self._sameness.keys(planned.record)
            first, end = self._keys.searchsorted(key), self._keys.searchsorted(key, "right")
            count = int(end - first) if key else 0  # an example without a group has no fellows
            places = [first + (chance.item() + attempt) % count for attempt in range(min(count, _ATTEMPTS))]
            ids = [id for id in self._trained.ids(self._members[places]) if id != example["id"]]
            if not ids:
                raise DataError(
                    f"Example {example['id']!r} of {self._snapshot} has no reference, since the pipeline has no other "
                    "example of its group. Leave it out with a `filter`, or name references with `reference.field`."
                )
            yield from map(self._dataset_of(self._trained).by_id, ids)
        elif config and config.field and (id := example[config.field]) is not None:
            yield self._dataset_of(self._snapshot if self._snapshot.record_of(id) >= 0 else self._trained).by_id(id)
        else:
            yield None


def check_fields_agree(snapshot: Snapshot, trained: BoundSource) -> None:
    """Refuses prompts whose numbers mean something else than in the dataset that the layout is bound to."""

    def meaning(field: Any) -> dict[str, Any]:
        tokenizer = field.tokenizer and field.tokenizer.identity
        return {
            "tokenizer": tokenizer,
            "codec": field.codec,
            "sample rate": field.sample_rate,
            "classes": field.classes,
        }

    for name in snapshot.fields.keys() & trained.layout.fields.keys():
        own, expected = meaning(snapshot.fields[name]), meaning(trained.snapshot.fields[name])
        for trait in own:
            if None not in (own[trait], expected[trait]) and own[trait] != expected[trait]:
                raise ConfigError(
                    f"The field {name!r} of {snapshot} differs in its {trait} from that of {trained.snapshot}. "
                    "Convert the prompts as the training data was."
                )


def cropped(example: Example, trained: BoundSource) -> Example:
    """The example with a reference of at most `reference.max_frames`. One that is cut loses its transcript."""
    config, layout = trained.config.reference, trained.layout
    if config is None or config.max_frames is None:
        return example
    owner = dict(example if config.codes else example.get("reference") or {})
    for name in (layout.slots[slot].field for slot in layout.with_role(REFERENCE)):
        if owner.get(name) is not None and len(owner[name]) > config.max_frames:
            owner[name] = owner[name][: config.max_frames]
            owner |= {layout.slots[slot].field: None for slot in layout.with_role(REFERENCE_TEXT)}
    return owner if config.codes else example | {"reference": owner or None}
