"""Readers of the files that other trainers keep their tokens in. Each gives the field `text`.

`base.py` has what they share: the end token, the splits and the accounting. Each other module reads one format.
"""

import os
import re

from converters.corpora.token_files.base import TokenFiles
from converters.corpora.token_files.flat import FlatTokens
from converters.corpora.token_files.levanter import Levanter
from converters.corpora.token_files.mds import Mds
from converters.corpora.token_files.megatron import Megatron
from converters.corpora.token_files.tf_records import TfRecords
from converters.formats import listing
from converters.reading import files
from converters.reading.reader import Source
from jaxdata.errors import ConfigError

READERS = (Levanter, Mds, TfRecords, Megatron, FlatTokens)
_DESCRIBING = re.compile(r"(merges|vocab|.*\.labels)\.txt|zarr\.json|shard_ledger\.json")


def detect(source: Source) -> type[TokenFiles] | None:
    """The reader of the source's token files, or None if it has none. With rows beside them, the user must choose."""
    paths = list(files.source_files(Megatron.with_suffixes(source)))
    reader = next((reader for reader in READERS if reader.recognises(paths)), None)
    if reader is None:
        return None
    beside_tokens = {f"{path.removesuffix('.npy')}.csv.gz" for path in paths}  # OLMo's tables of documents
    others = (path for path in paths if path not in beside_tokens and listing.format_of(path))
    if (rows := next(filter(_holds_rows, others), None)) is None:
        return reader
    tokens = reader.choose(paths)
    if reader is FlatTokens and not any(
        re.fullmatch(r"(.*_)?(train|val)(_\d+)?\.bin", os.path.basename(each)) for each in tokens
    ):
        return None  # a loose array beside rows may be anything, such as their embeddings
    raise ConfigError(
        f"source: it has {reader.title} files, such as {tokens[0]}, and also {rows}. Say which to convert: "
        f"--format {reader.name} or --format {listing.format_of(rows)}."
    )


def _holds_rows(path: str) -> bool:
    describes = _DESCRIBING.fullmatch(os.path.basename(path)) or listing.is_for_people(path)
    return not describes and not listing.is_one_object(path)
