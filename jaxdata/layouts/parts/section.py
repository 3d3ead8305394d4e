"""The part that holds several others, so that they share its keys."""

from jaxdata.layouts.engine.binder import Binder
from jaxdata.layouts.engine.copies import BoundPart
from jaxdata.layouts.parts.base import Part, Parts


class Section(Part):
    """Parts one after another, which share this part's `loss`, `when`, `write` and so on.

    ```python
    Section([Tokens(50259), Codes("codes", reference=True, offset=50300)], when="reference", loss=False)
    ```
    """

    key = "section"
    __init__ = Part.__init__
    section: Parts
    """The parts, in order."""

    @property
    def is_text(self) -> bool:
        return all(part.is_text for part in self.section)

    def children(self) -> tuple[Part, ...]:
        return self.section

    def bind(self, binder: Binder) -> BoundPart:
        return binder.bind(self.section)
