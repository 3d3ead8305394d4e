"""The keys of a conversion's config that make a stored field again, from its own values or its raw text."""

from converters.fields.kinds import SPECS, spec_class
from converters.fields.spec import Keys
from jaxdata.fields import ArrayField, Field, LatentsField


def keys_from_values(field: Field, kind: str | None = None) -> Keys:
    """Those that give a field like this one from its stored values, as a field of its own kind or of `kind`."""
    kind = kind or field.kind
    known = {
        "optional": field.optional,
        "tokenizer": field.tokenizer and field.tokenizer.name,
        "vocab_size": field.size,
        "holds_eos": field.holds_eos or None,
        "eos": field.end_token,
        "codebooks": field.width,
        "codebook_size": field.size,
        "dim": field.width,
        "dtype": field.dtype if isinstance(field, ArrayField | LatentsField) else None,
        "axes": "frames_first",
        "frame_rate": field.frame_rate,
        "codec_name": field.codec,
        "sample_rate": field.sample_rate if field.is_waveform else None,
        "per": field.per,
    }
    keys = {key: value for key, value in known.items() if key in spec_class(kind).model_fields}
    return {"kind": kind} | {key: value for key, value in keys.items() if value is not None or key == "codebook_size"}


def keys_without_code(made_with: Keys, field: Field) -> Keys:
    """The keys that a field was made with, but none that names Python code, since a dataset may be someone else's.

    The raw text of a field with a `function` is that function's result, so it needs no function to be made again.
    """
    if made_with.get("kind") not in SPECS:
        return keys_from_values(field)
    left_out = ("function", "from", "batch_size", "sample_rate") if "function" in made_with else ()
    return {key: value for key, value in made_with.items() if key not in left_out}
