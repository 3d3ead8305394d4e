"""What the kinds with tokens share: their tokenizer, and the rule that a document ends with one end token."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import pydantic

from converters.fields.spec import FieldSpec, Keys, Target, present
from converters.reading.rows import Rows
from jaxdata.errors import ConfigError
from jaxdata.fields import Ragged
from jaxdata.store.format.tokenizer import LoadedTokenizer, vocabulary_size
from jaxdata.text.encoder import Refusal, any_of

_ENOUGH_ROWS = 10
"""Fewer rows do not tell how a corpus is written."""


class VocabularySpec(FieldSpec):
    """The key of all kinds with tokens."""

    takes_tokenizer = True
    is_trainable = True

    tokenizer: str | None = None
    """A name on the Hugging Face hub, a folder, a `tokenizer.json`, a vocabulary file, or `bytes` for UTF-8 bytes. A
    vocabulary file holds characters and inline tags: one on each line, a JSON list, or a JSON mapping to ids. The
    default is the config's own `tokenizer`. The dataset keeps a copy."""

    @pydantic.model_validator(mode="after")
    def _text_needs_a_tokenizer(self) -> Self:
        if self.tokenises and self.tokenizer is None:
            raise ValueError(f"a {self.kind} field needs a `tokenizer`: a hub name, a folder, a file, or `bytes`")
        return self


def end_token(name: str, eos: int | str | None, tokenizer: LoadedTokenizer | None) -> int | None:
    """The id that a field's key `eos` names, or else that of its tokenizer's end token."""
    if eos is None:
        return tokenizer.info.eos if tokenizer else None
    number = eos if isinstance(eos, int) else tokenizer.tokenizer.token_to_id(eos) if tokenizer else None
    if number is None:
        cause = "the tokenizer has no token" if tokenizer else "without a `tokenizer`, expected an id and found"
        raise ConfigError(f"fields.{name}.eos: {cause} {eos!r}.")
    return number


def vocabulary_keys(tokenizer: LoadedTokenizer, eos: int | None, others: Iterable[int] = ()) -> Keys:
    """The keys of a stored field with this tokenizer and end token. `others` are ids that it may hold too."""
    size = max(vocabulary_size(tokenizer.tokenizer), *(number + 1 for number in (eos or 0, *others)))
    return {"tokenizer": tokenizer.info.model_copy(update={"eos": eos}), "size": size}


def refusal(name: str, rows: Rows) -> Refusal:
    """Rejects the row of a text that the tokenizer cannot encode."""
    return lambda row, cause: rows.reject(row, "text_encoding_error", f"{name}: {cause}")


def refuse_spelled_specials(name: str, texts: Sequence[str], tokenizer: LoadedTokenizer) -> None:
    """Stops where most rows begin or end with a special token, since they may be written out for the model already."""
    pattern = any_of(each.content for each in tokenizer.added_tokens if each.special and len(each.content) > 1)
    pieces = (pattern.split(text.strip()) for text in texts)
    found = [set(each[1::2]) for each in pieces if len(each) > 1 and not (each[0] and each[-1])]
    if len(texts) >= _ENOUGH_ROWS and 2 * len(found) > len(texts):
        tokens = [token for token, _ in Counter(token for each in found for token in sorted(each)).most_common(8)]
        raise ConfigError(
            f"fields.{name}: {len(found)} of the first {len(texts)} rows spell special tokens. To make tokens of them, "
            f'set "fields.{name}.allow_special={tokens}". To keep them as text, set "fields.{name}.allow_special=[]".'
        )


def with_one_end(tokens: Ragged, target: Target) -> Ragged:
    """Sees to it that each document ends with one end token in training, whether or not the source has it.

    A layout adds one unless the field `holds_eos`. If the user has set that key, the rows stay as they are, because
    they may be blocks that end inside a document.
    """
    eos, keeps = target.field.end_token, target.field.holds_eos
    if eos is None or (keeps and "holds_eos" not in target.guessed):
        return tokens
    return with_ends(tokens, bare_lengths(tokens, eos), eos, present(tokens) * int(keeps))


def bare_lengths(tokens: Ragged, eos: int | None) -> np.ndarray:
    """The length of each document without the end tokens that it ends with."""
    bare = np.array(tokens.lengths, np.int64)
    starts, ending = np.cumsum(bare) - bare, np.flatnonzero(bare)
    while eos is not None and len(ending):
        ending = ending[tokens.values[starts[ending] + bare[ending] - 1] == eos]
        bare[ending] -= 1
        ending = ending[bare[ending] > 0]
    return bare


def with_ends(tokens: Ragged, bare: np.ndarray, eos: int, counts: np.ndarray) -> Ragged:
    """Gives each document its first `bare` tokens, and then the end token once or not at all, as `counts` says."""
    if (tokens.lengths == bare + counts).all():
        return tokens
    values = tokens.values.astype(np.promote_types(tokens.values.dtype, np.min_scalar_type(eos)), copy=False)
    ends, starts = (
        (values[:0], np.full(1, eos, values.dtype)),
        np.cumsum(tokens.lengths, dtype=np.int64) - tokens.lengths,
    )
    stretches = zip(starts.tolist(), (starts + bare).tolist(), counts.tolist(), strict=True)
    pieces = [piece for start, stop, count in stretches for piece in (values[start:stop], ends[count])]
    return tokens._replace(values=np.concatenate(pieces), lengths=bare + counts)
