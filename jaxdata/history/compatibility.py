"""Refuses sources that cannot go together in one run."""

import collections
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.fields import CodesField, Field
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.lineage import lineage, same_records
from jaxdata.plan.mixture import for_each
from jaxdata.plan.pages import PAGE, SMALL_SOURCE, pages_of_split, records_of, spread
from jaxdata.plan.source import BoundSource
from jaxdata.plan.spelling import check_values_exist
from jaxdata.store.reading.snapshot import Snapshot

_SAMPLE_PAGES = 8
"""Two large datasets are compared in so many pages. A mistake in a config shows all over them."""


def check_compatible(config: PipelineConfig, sources: Sequence[BoundSource]) -> None:
    _check_tokenizers(sources, config.tokenizer)
    _check_audio(sources)
    first = sources[0]
    for other in sources:
        if not np.array_equal(first.capacity, other.capacity) or first.layout.sides != other.layout.sides:
            raise ConfigError(f"The layouts of {first.snapshot} and {other.snapshot} have different sides.")
    if not config.mixed:
        _check_no_example_comes_twice(sources)
    if config.shared_groups:
        _check_groups(sources)
    _check_splits(sources)
    _check_spelling(config, sources)


def differing_meanings(old: BoundSource, new: BoundSource) -> Iterator[tuple[str, str, str]]:
    """Where the same numbers would mean something else in two sources: what differs, and what each of them has."""
    try:
        _check_tokenizers([old, new])
    except _MismatchError as error:
        yield "tokenizer", f"the tokenizer {error.one}", error.other
    try:
        _check_audio([old, new])
    except _MismatchError as error:
        yield "codec", f"the {error.trait} {error.one}", error.other
    for name in old.layout.values.keys() & new.layout.values.keys():
        before, now = old.layout.values[name].classes or (), new.layout.values[name].classes or ()
        for number, (one, other) in enumerate(zip(before, now, strict=False)):
            if one != other:
                yield "classes", f"{one!r} as class {number} of {name!r}", f"{other!r} there"
                break


def _check_spelling(config: PipelineConfig, sources: Sequence[BoundSource]) -> None:
    """A value in a condition at the top of the config needs to occur in only one of the sources."""
    if len(sources) < len(config.sources):
        return  # it may have been in one that is deleted
    snapshots = [source.snapshot for source in sources]
    for keys, tested in [(config, snapshots), *zip(config.sources, ([each] for each in snapshots), strict=True)]:
        for name, condition in keys.filter.items():
            check_values_exist(name, condition, tested)
        for name, condition in keys.context.loss.items() if keys.context else ():
            check_values_exist(name, condition, [each for each in tested if _can_test(each, name)], "context.loss")


def _can_test(snapshot: Snapshot, name: str) -> bool:
    """A source that has `context: none` need not have the fields of the other sources' conversations."""
    return name in (*snapshot.fields, "id", "group")


def _check_no_example_comes_twice(sources: Sequence[BoundSource]) -> None:
    """Ids tell examples apart only within a dataset, its copies, and what was appended to or derived from it."""
    for one, other in _pairs(sources, lambda source: lineage(source.snapshot)):
        for records in _sample(other.snapshot, other.config.split):
            records = records[other.selection.takes_part(records)]
            if len(shared := records[one.same_records(records, other.snapshot) >= 0]):
                raise ConfigError(
                    f"{one.snapshot} and {other.snapshot} hold the same examples, such as "
                    f"{other.snapshot.ids(shared[:1])[0]!r}, which would come twice per epoch. Remove one, or "
                    "give the sources weights."
                )


def _check_splits(sources: Sequence[BoundSource]) -> None:
    """No source reads an example that a copy of its dataset, which was split anew, holds in another split."""

    def kinship(source: BoundSource) -> list[Any]:
        """A dataset that was converted twice has no lineage in common, but the same totals."""
        splits, totals = source.snapshot.manifest.splits.values(), collections.Counter[str]()
        for split in splits:
            totals.update(split.lengths | {"": split.count})
        return [*lineage(source.snapshot), frozenset(totals.items())]

    for pair in _pairs(sources, kinship):
        for reader, other in itertools.permutations(pair):
            ours, theirs = reader.snapshot, other.snapshot
            splits = [] if ours.fingerprint == theirs.fingerprint else theirs.manifest.splits
            for split in (each for each in splits if each != reader.config.split):
                for records in _sample(theirs, split):
                    found = reader.same_records(records, theirs)
                    if (found >= 0).any() and _is_same_example(reader, found[found >= 0][0], theirs):
                        raise ConfigError(
                            f"Example {theirs.ids(records[found >= 0][:1])[0]!r} is in split {reader.config.split!r} "
                            f"of {ours} and in split {split!r} of {theirs}, so it would leak. Give both the same "
                            "`split`."
                        )


def _is_same_example(source: BoundSource, record: int, other: Snapshot) -> bool:
    """Whether a record is the one with its id in another dataset. Unrelated datasets may share ids by chance."""
    snapshot, records = source.snapshot, np.array([record])
    if set(lineage(snapshot)).intersection(lineage(other)):
        return True
    fields = [name for name in source.layout.fields if name in other.fields and snapshot.fields[name].in_record]
    ours, theirs = snapshot.read(fields, records), other.read(fields, same_records(records, snapshot, other))
    return all(np.array_equal(ours[name].values, theirs[name].values) for name in fields)


def _pairs(
    sources: Sequence[BoundSource], keys: Callable[[BoundSource], Iterable[Any]]
) -> Iterator[tuple[BoundSource, BoundSource]]:
    """The pairs of sources that have a key in common."""
    by_key: dict[Any, list[BoundSource]] = collections.defaultdict(list)
    for source in sources:
        own = list(keys(source))
        yield from ((one, source) for one in dict.fromkeys(each for key in own for each in by_key[key]))
        for key in own:
            by_key[key].append(source)


def _sample(snapshot: Snapshot, split: str) -> Iterator[np.ndarray]:
    """The records of a split, or in a large dataset, those in some evenly spread pages."""
    pages = pages_of_split(snapshot, split, PAGE)
    for records in records_of(pages if snapshot.record_count <= SMALL_SOURCE else spread(pages, _SAMPLE_PAGES)):
        yield records[snapshot.in_split(records, split)]


def _check_audio(sources: Sequence[BoundSource]) -> None:
    """A field agrees with another source's field of the same name. Without one, it agrees with any of its kind."""
    kinds = {type(field): None for source in sources for field in source.layout.fields.values() if field.runs_in_time}
    for kind in kinds:
        distinct: dict[str, tuple[dict[str, Field], Snapshot]] = {}
        for source in sources:
            if fields := _audio_fields(source, kind):
                key = json.dumps({name: _audio_traits(field) for name, field in fields.items()})
                distinct.setdefault(key, (fields, source.snapshot))
        fewest_first = sorted(distinct.values(), key=lambda each: len(each[0]))
        for (ours, here), (theirs, there) in itertools.combinations(fewest_first, 2):
            for name, field in ours.items():
                counterparts = [theirs[name]] if name in theirs else theirs.values()
                differences = [_first_difference(field, other) for other in counterparts]
                if all(differences) and differences[0]:
                    trait, one, other = differences[0]
                    raise _MismatchError(trait, f"{one} in {here}", f"{other} in {there}")


def _audio_fields(source: BoundSource, kind: type[Field]) -> dict[str, Field]:
    """A source's fields of one kind. Where its layout takes only the first codebooks, their number is left out."""
    layout = source.layout.layout
    takes_first = any(getattr(each, "first_codebooks", None) for each in (layout, *layout.all_parts()))
    fields = {name: field for name, field in source.layout.fields.items() if type(field) is kind}
    if kind is CodesField and takes_first:
        return {name: field.model_copy(update={"width": None}) for name, field in fields.items()}
    return fields


def _audio_traits(field: Field) -> dict[str, Any]:
    width = "number of codebooks" if isinstance(field, CodesField) else "latent dim"
    return {"codec": field.codec, width: field.width, "codebook size": field.size, "frame rate": field.frame_rate}


def _first_difference(one: Field, other: Field) -> tuple[str, Any, Any] | None:
    """The first trait that both fields state and in which they differ, with both values."""
    for (trait, ours), theirs in zip(_audio_traits(one).items(), _audio_traits(other).values(), strict=True):
        if ours and theirs and ours != theirs:
            return trait, ours, theirs
    return None


def _check_tokenizers(sources: Sequence[BoundSource], wanted: str | None = None) -> None:
    """All transcripts have one tokenizer. Other text, such as a description, may have one of its own."""
    found: dict[str, dict[str, tuple[str, Callable[[], Any]]]] = collections.defaultdict(dict)
    if wanted:
        from jaxdata.store.format.tokenizer import load_tokenizer

        tokenizer, named, _ = load_tokenizer(wanted)
        found["transcript"][named.identity] = f"{named.name} ({named.identity[:8]}) in the config", lambda: tokenizer
    for source in sources:
        snapshot = source.snapshot
        for slot in source.layout.slots:
            if info := snapshot.fields[slot.field].tokenizer:
                label = f"{info.name} ({info.identity[:8]}) in {snapshot}"
                use = "other" if slot.role == "other" else "transcript"
                found[use].setdefault(info.identity, (label, functools.partial(snapshot.tokenizer, slot.field)))
    for by_identity in found.values():
        if len(by_identity) > 1:
            from jaxdata.store.format.tokenizer import same_vocabulary

            loaded = [(label, load()) for label, load in by_identity.values()]
            for (one, ours), (other, theirs) in itertools.combinations(loaded, 2):
                if not same_vocabulary(ours, theirs):
                    raise _MismatchError("tokenizer", one, other)


class _MismatchError(ConfigError):
    """Two sources differ in a trait that all of a run must share."""

    def __init__(self, trait: str, one: str, other: str) -> None:
        super().__init__(
            f"The {trait} is {one}, and {other}. One run needs one {trait}: convert the data again with it."
        )
        self.trait, self.one, self.other = trait, one, other

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigError, self.args


def _check_groups(sources: Sequence[BoundSource]) -> None:
    """A group in a split that this run reads is in no other split of any of its sources.

    Of large datasets it compares the groups with the lowest hashes, which are the same ones in all of them.
    """
    by_data = {source.snapshot.fingerprint: source.snapshot for source in sources}
    snapshots = [each for each in by_data.values() if each.has_groups]
    names = sorted({name for each in snapshots for name in each.manifest.splits})
    if len(snapshots) < 2 or len(names) < 2:
        return
    highest = min(2**64 * SMALL_SOURCE // sum(each.record_count for each in snapshots), 2**64 - 1)
    groups = for_each(lambda snapshot: snapshot.groups(0, highest), snapshots)
    # The groups of all datasets, end to end.
    hashes, records = np.concatenate([each.hash for each in groups]), np.concatenate([each.record for each in groups])
    owners = np.repeat(np.arange(len(snapshots)), [len(each.hash) for each in groups])
    split_numbers = [np.array([names.index(name) for name in each.manifest.splits]) for each in snapshots]
    splits = np.concatenate([numbers[each.split] for numbers, each in zip(split_numbers, groups, strict=True)])
    is_read = np.isin(splits, [names.index(each.config.split) for each in sources if each.config.split in names])
    # Some corpora have the same speakers in all their splits. That is no fault as long as only such datasets meet.
    keeps_apart = np.array([not each.manifest.groups_cross_splits for each in snapshots])[owners]
    _, names_of_groups = np.unique(hashes, return_inverse=True)
    is_guarded = np.bincount(names_of_groups, keeps_apart) * np.bincount(names_of_groups, is_read) > 0
    order = np.argsort(hashes, kind="stable")
    one, other = order[:-1], order[1:]
    leaks = (hashes[one] == hashes[other]) & (splits[one] != splits[other]) & is_guarded[names_of_groups[one]]
    if leaks.any():
        first, second = one[leaks.argmax()], other[leaks.argmax()]
        here, there = snapshots[owners[first]], snapshots[owners[second]]
        raise ConfigError(
            f"Group {here.group_name(int(records[first]))!r} is in split {names[splits[first]]!r} of {here} and in "
            f"split {names[splits[second]]!r} of {there}, so it would leak. Convert both with the same `split`; or, if "
            "the equal names are a coincidence, set `shared_groups: false`."
        )
