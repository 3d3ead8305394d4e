"""The difference between two JSON values. A state keeps its earlier phases in this form, as they differ little."""

import copy
from collections.abc import Iterator
from typing import Any

Path = tuple[str | int, ...]
Edit = tuple[Path] | tuple[Path, Any]
"""A path alone deletes what is there. With a value, it sets that."""


def edits_between(before: Any, after: Any, path: Path = ()) -> Iterator[Edit]:
    """The edits that turn `before` into `after`, which are both dicts."""
    if isinstance(before, dict) and isinstance(after, dict):
        shared, added = sorted(before.keys() & after.keys()), sorted(after.keys() - before.keys())
        removed = sorted(before.keys() - after.keys())
    elif isinstance(before, list) and isinstance(after, list):
        shared, added = list(range(min(len(before), len(after)))), list(range(len(before), len(after)))
        removed = list(reversed(range(len(after), len(before))))
    else:
        if before != after:
            yield path, after
        return
    edits = [edit for key in shared for edit in edits_between(before[key], after[key], (*path, key))]
    edits += [((*path, key), after[key]) for key in added]
    edits += [((*path, key),) for key in removed]
    whole: list[Edit] = [(path, after)]
    yield from whole if path and edits and len(str(whole)) < len(str(edits)) else edits


def edited(value: dict[str, Any], edits: tuple[Edit, ...]) -> dict[str, Any]:
    value = copy.deepcopy(value)
    for (*parents, key), *new in edits:
        node: Any = value
        for parent in parents:
            node = node[parent]
        if not new:
            del node[key]
        elif isinstance(node, list) and key == len(node):
            node.append(new[0])
        else:
            node[key] = new[0]
    return value
