"""The difference between two JSON values. A state keeps its earlier phases in this form, as they differ little."""

import difflib
import json
from collections.abc import Iterable, Iterator
from typing import Any

Path = tuple[str | int, ...]
Edit = tuple[Path] | tuple[Path, Any] | tuple[Path, int, int, list[Any]]
"""A path alone deletes what is there, and with a value it sets that. With two indexes and a list, it replaces that
slice of a list."""


def edits_between(before: Any, after: Any, path: Path = ()) -> list[Edit]:
    """The edits that turn `before` into `after`, which are both dicts."""
    if before == after:
        return []
    whole: list[Edit] = [(path, after)]
    if isinstance(before, dict) and isinstance(after, dict):
        edits = list(_edits_of_dict(before, after, path))
    elif isinstance(before, list) and isinstance(after, list):
        edits = list(_edits_of_list(before, after, path))
    else:
        return whole
    return whole if path and len(str(whole)) < len(str(edits)) else edits


def edited(value: dict[str, Any], edits: Iterable[Edit]) -> dict[str, Any]:
    value = json.loads(json.dumps(value))
    for (*parents, key), *new in edits:
        node: Any = value
        for parent in parents:
            node = node[parent]
        if not new:
            del node[key]
        elif len(new) > 1:
            first, end, items = new
            node[key][first:end] = items
        elif isinstance(node, list) and key == len(node):
            node.append(new[0])
        else:
            node[key] = new[0]
    return value


def _edits_of_dict(before: dict[str, Any], after: dict[str, Any], path: Path) -> Iterator[Edit]:
    for key in sorted(before.keys() | after.keys()):
        if key not in after:
            yield ((*path, key),)
        elif key not in before:
            yield (*path, key), after[key]
        else:
            yield from edits_between(before[key], after[key], (*path, key))


def _edits_of_list(before: list[Any], after: list[Any], path: Path) -> Iterator[Edit]:
    """Works from the end of the list, so that no edit moves the items of the next."""
    old, new = ([json.dumps(item, sort_keys=True) for item in items] for items in (before, after))
    stretches = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    for _, first, end, new_first, new_end in reversed(stretches):
        if end - first != new_end - new_first:
            yield path, first, end, after[new_first:new_end]
        else:
            for at, item in enumerate(after[new_first:new_end], first):
                yield from edits_between(before[at], item, (*path, at))
