"""The rules in which releases differ, so that a run which began under an earlier release keeps its batches."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Rules:
    """Which mends hold for a run. A new run has them all.

    Code that changes what a config and a dataset give keeps the earlier way under a name of its own:

    ```python
    if rules.has("not_keeps_nulls"):
        ...
    ```

    `jaxdata.history.versions` lists the names that each released plan version has.
    """

    only: tuple[str, ...] | None = None
    """The mends that hold. None stands for all. It is JSON, so it can go into the key of a cache."""

    def has(self, name: str) -> bool:
        return self.only is None or name in self.only


NEWEST = Rules()
