"""`dropout`: takes a condition away from some examples, so that the model also learns to do without it."""

import numpy as np

from jaxdata.errors import ConfigError, suggest
from jaxdata.plan.choices.chance import Chance
from jaxdata.plan.config import SourceConfig
from jaxdata.plan.sizes import Sizes
from jaxdata.rules import Rules


class Dropout:
    """Draws which examples of a source lose their reference, a text or a value."""

    def __init__(self, config: SourceConfig, sizes: Sizes, chance: Chance, rules: Rules) -> None:
        self._probabilities, self._chance = config.dropout, chance
        layout = sizes.layout
        # Without audio to learn, the text is no condition.
        texts = [slot for slot in sizes.own_slots if layout.field(slot).holds_tokens and layout.with_role("target")]
        fields = {slot: layout.slots[slot].field for slot in texts}
        text_is_all = "text" not in fields.values() or not rules.has("dropout_names_fields")
        self._names = {slot: {field, "text"} if text_is_all else {field} for slot, field in fields.items()}
        """The names under which each slot of text is dropped."""
        droppable = [*layout.values, *set().union(*self._names.values())]
        if config.reference:
            droppable.append("reference")
        for name in config.dropout:
            if name not in droppable and (name != "all" or not droppable):
                raise ConfigError(f"dropout: {layout.snapshot} has no {name!r} to drop. {suggest(name, droppable)}")

    def dropped(
        self, names: set[str], epochs: np.ndarray, records: np.ndarray, starts: np.ndarray | None
    ) -> np.ndarray | None:
        """Which examples lose what goes by these names. None means that none can."""
        masks = [
            self._chance.bits(("dropout", name), epochs, records, starts) >> 10 < probability * 2**53
            for name, probability in self._probabilities.items()
            if probability and name in (*names, "all")
        ]
        return np.logical_or.reduce(masks) if masks else None

    def drop_text(self, sizes: np.ndarray, epochs: np.ndarray, records: np.ndarray, starts: np.ndarray | None) -> None:
        """Sets the sizes of dropped text to 0."""
        for slot, names in self._names.items():
            if (dropped := self.dropped(names, epochs, records, starts)) is not None:
                sizes[dropped, slot] = 0
