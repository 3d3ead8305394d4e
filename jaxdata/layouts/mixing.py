"""Completes the layouts of a mixture from each other, so that plain text and bare audio can join any model's."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.layouts.engine.schema import UnknownTokens
from jaxdata.layouts.layout import Layout
from jaxdata.layouts.presets import LayoutLike, normalized, resolve
from jaxdata.store.reading.snapshot import Snapshot


def completed(
    layouts: Sequence[LayoutLike], snapshots: Sequence[Snapshot], load_tokenizer: Callable[[], Any] | None = None
) -> list[Layout | dict[str, Any]]:
    """Each source's layout, in a form that says all that it takes from the others. Most come back as they are.

    The `text` preset shifts its labels only if the other layouts do. A layout whose dataset has no tokenizer gets
    its named tokens as `specials`: from the config's tokenizer, which `load_tokenizer` gives, or from another source's.
    """
    specs = [normalized(layout) for layout in layouts]
    resolved = [resolve(spec, snapshot) for spec, snapshot in zip(specs, snapshots, strict=True)]
    follows = [isinstance(spec, Mapping) and spec["name"] == "text" and "labels" not in spec for spec in specs]
    leaders = [layout for layout, is_text in zip(resolved, follows, strict=True) if not is_text]
    load_tokenizer = load_tokenizer or _first_tokenizer(resolved, snapshots)
    for number, (layout, snapshot) in enumerate(zip(resolved, snapshots, strict=True)):
        if follows[number] and leaders and not leaders[0].shifted:
            specs[number] = _updated(specs[number], labels="unshifted")
        if load_tokenizer and not any(part.text_field() for part in layout.all_parts()):
            specs[number] = _with_specials(specs[number], layout, snapshot, load_tokenizer)
    return specs


def _first_tokenizer(layouts: Sequence[Layout], snapshots: Sequence[Snapshot]) -> Callable[[], Any] | None:
    for layout, snapshot in zip(layouts, snapshots, strict=True):
        for part in layout.all_parts():
            name = part.text_field() or ""
            if name in snapshot.fields and snapshot.fields[name].tokenizer:
                return functools.partial(snapshot.tokenizer, name)
    return None


def _with_specials(
    spec: Layout | dict[str, Any], layout: Layout, snapshot: Snapshot, load_tokenizer: Callable[[], Any]
) -> Layout | dict[str, Any]:
    has_reference = any(part.is_reference for part in layout.all_parts())
    try:
        BoundLayout(layout, snapshot, has_reference)
    except UnknownTokens as unknown:
        tokenizer = load_tokenizer()
        found = {name: tokenizer.token_to_id(name) for name in unknown.names}
        found |= {text: tuple(tokenizer.encode(text, add_special_tokens=False).ids) for text in unknown.strings}
        given = spec.specials if isinstance(spec, Layout) else spec.get("specials", {})
        return _updated(spec, specials=given | {name: ids for name, ids in found.items() if ids is not None})
    except ConfigError:
        pass  # The source is bound again with its own config, which names the fault if it still is one.
    return spec


def _updated(spec: Layout | dict[str, Any], **keys: Any) -> Layout | dict[str, Any]:
    return spec.model_copy(update=keys) if isinstance(spec, Layout) else spec | keys
