"""Telling the user how a config differs from the one that a dataset was converted with."""

import json
from collections.abc import Mapping
from typing import Any

from converters.derive.reuse import unchanged_codes
from converters.recipes.recipe import Recipe
from jaxdata.configuration import differences

_SHOWN = 5


def explain_change(
    before: Mapping[str, Any], config: Mapping[str, Any], identity: Mapping[str, Any], recipe: Recipe
) -> str | None:
    """Names the keys that differ, and what an overwrite would redo. None if the recipe gives the dataset's examples.

    `before` and `config` are the dataset's identity and config, and `identity` is the recipe's.
    """
    found = list(differences(before, identity))
    if not found:
        return None
    names_before, names_now = _names(config["fields"]), _names(recipe.written()["fields"])
    details = [_detail(key, old, new, names_before.get(key), names_now.get(key)) for key, old, new in found[:_SHOWN]]
    kept = unchanged_codes(before, identity)
    encoded = [name for name in recipe.audio.specs if name not in kept]
    others = [name for name in recipe.specs if name not in kept and name not in encoded]
    redone = [
        f"{verb} {', '.join(names)}{how}"
        for verb, names, how in (
            ("keeps", list(kept), " without encoding again"),
            ("encodes the audio again for", encoded, ""),
            ("reads the sources again for", others, ""),
        )
        if names
    ]
    return f"{'; '.join(details)}. An overwrite {', and '.join(redone)}."


def _names(fields: Mapping[str, Any]) -> dict[str, str]:
    """An identity holds hashes of tokenizers and codecs. These are their names, by the same dotted keys."""
    return {
        f"fields.{name}.{key}": spec[key]
        for name, spec in fields.items()
        for key in ("tokenizer", "codec")
        if spec and key in spec
    }


def _detail(key: str, old: Any, new: Any, old_name: str | None, new_name: str | None) -> str:
    if old_name is not None and old_name == new_name:
        return f"{key} was and is {old_name}, whose files have changed since"
    if isinstance(old, dict) != isinstance(new, dict) and key.startswith("fields.") and key.count(".") == 1:
        return f"{key} is {'new' if old is None else 'left out'}"
    was, now = old_name or json.dumps(old)[:80], new_name or json.dumps(new)[:80]
    return f"{key} was {was}, and is now {now}"
