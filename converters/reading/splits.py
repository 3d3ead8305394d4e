"""Tells a source's own splits from the names of its files and folders.

Every reader asks this module, so a name means the same split in every format, in a folder and in a bucket.
"""

import os
import re
from collections.abc import Mapping, Sequence

TRAIN = "train"

_WORDS = "train|training|validation|valid|val|devtest|dev|test[ab]?|testing|tst|eval|evaluation|h[eo]ld[-_ ]?out"
_ONLY_ALONE = "devel|development|validate|vld|evals"
"""These name a split only where they are a whole name, as in `devel.tsv`."""
_SUFFIX = "(?:set|data|split)?"
_SPELLINGS = {"training": TRAIN, "testing": "test", "tst": "test", "devel": "dev", "development": "dev"}
_WORD = re.compile(rf"(?<![^\W\d_])((?:no|not|non|without)[-_ ]?)?({_WORDS}){_SUFFIX}(?![^\W\d_])", re.I)
"""A split's word between other characters than letters, with the negation that ESPnet's `tr_no_dev` has."""
_WHOLE_NAME = re.compile(
    rf"({_WORDS}|{_ONLY_ALONE})[-_ ]?{_SUFFIX}(?:[-_](?:clean|other))?(?:[-_]?\d+(?:-of-\d+)?)?", re.I
)
_PARTITION = re.compile(r"split=(.+)", re.I)
_HUB_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}[^/]*\.parquet")
_EVERYTHING = ("all", "full", "complete", "combined", "merged")


def is_held_out(split: str) -> bool:
    """Whether a split of this name is meant for anything but training.

    >>> [is_held_out(name) for name in ("train", "Training", "tr_no_dev", "tst-COMMON", "other")]
    [False, False, False, True, True]
    """
    return _last_word(split) != TRAIN


def named_splits(names: Mapping[str, str], by_file_name: bool = True) -> dict[str, str]:
    """The split of each file whose path tells one. `names` maps a path to its part below the source's folder.

    >>> named_splits({"/hub/data/test-00000.parquet": "data/test-00000.parquet"})
    {'/hub/data/test-00000.parquet': 'test'}
    """
    found = {path: split for path, name in names.items() if (split := split_of(path, name, by_file_name))}
    hub_folders = {os.path.dirname(path) for path in found if _HUB_SHARD.fullmatch(os.path.basename(path))}
    held_out_folders = {os.path.dirname(path) for path, split in found.items() if split != TRAIN}
    for path in names.keys() - found.keys() if by_file_name else ():
        folder, file = os.path.split(path)
        if folder in hub_folders and (shard := _HUB_SHARD.fullmatch(file)):
            found[path] = shard[1]  # a Hub repository may have splits of any name, such as `other`
        elif folder in held_out_folders and (stem := file.partition(".")[0].lower()) in _EVERYTHING:
            found[path] = stem  # all.jsonl beside test.jsonl holds the rows of both
    return found


def held_out(names: Mapping[str, str]) -> dict[str, str]:
    """Like `named_splits`, without the files of `train`."""
    return {path: split for path, split in named_splits(names).items() if split != TRAIN}


def split_of(path: str, name: str, by_file_name: bool = True) -> str | None:
    """The split of one file, whose path ends in `name`.

    A folder or file that is called just like a split decides. Otherwise the word nearest to the file does.
    """
    *pieces, file = name.split("/")
    stems = [file.partition(".")[0]] if by_file_name else []
    if split := split_of_folders([*pieces, *stems]):
        return split
    for piece in reversed([*pieces, file] if by_file_name else pieces):
        if split := _last_word(piece):
            return split
    # Folders above the source are the user's own, such as test_run, so only the source's own folder counts.
    above, _, own_folder = path.removesuffix(name).rstrip("/").rpartition("/")
    return None if above.endswith(":/") else _whole_name(own_folder)  # a bucket is no folder


def split_of_folders(folders: Sequence[str]) -> str | None:
    """The innermost that is called just like a split, such as dev-clean or split=holdout. A held-out one wins."""
    splits = list(filter(None, map(_whole_name, reversed(folders))))
    return next((split for split in splits if split != TRAIN), TRAIN if splits else None)


def _last_word(name: str) -> str | None:
    """Kaldi's train_dev is held out, and its train_nodev is not."""
    for negation, word in reversed(_WORD.findall(re.sub("(?<=[a-z])(?=[A-Z][a-z]+(Set|Data|Split))", "_", name))):
        if not negation:
            return _spelled(word)
        if _spelled(word) != TRAIN:
            return TRAIN
    return None


def _whole_name(folder: str) -> str | None:
    if partition := _PARTITION.fullmatch(folder):
        return partition[1]
    match = _WHOLE_NAME.fullmatch(folder)
    return match and _spelled(match[1])


def _spelled(word: str) -> str:
    word = re.sub("[-_ ]", "", word.lower())
    return _SPELLINGS.get(word, word)
