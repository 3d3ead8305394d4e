"""Refuses sources that cannot go together in one run."""

import collections
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.fields import FRAME_KINDS, Field
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.lineage import lineage
from jaxdata.plan.source import BoundSource
from jaxdata.plan.spelling import check_values_exist
from jaxdata.store.reading.snapshot import Snapshot


def check_compatible(config: PipelineConfig, sources: Sequence[BoundSource]) -> None:
    _check_tokenizers(config, sources)
    _check_audio(sources)
    first = sources[0]
    for other in sources:
        if not np.array_equal(first.capacity, other.capacity) or first.layout.sides != other.layout.sides:
            raise ConfigError(f"The layouts of {first.snapshot} and {other.snapshot} have different sides.")
    if not config.mixed:
        _check_no_example_comes_twice(sources)
    if config.shared_groups:
        _check_groups(sources)
    _check_spelling(config, sources)


def _check_spelling(config: PipelineConfig, sources: Sequence[BoundSource]) -> None:
    """A value in the filter at the top of the config needs to occur in only one of the sources."""
    if len(sources) < len(config.sources):
        return  # it may have been in one that is deleted
    for name, condition in config.filter.items():
        check_values_exist(name, condition, [source.snapshot for source in sources])
    for own, source in zip(config.sources, sources, strict=True):
        for name, condition in own.filter.items():
            check_values_exist(name, condition, [source.snapshot])


def _check_no_example_comes_twice(sources: Sequence[BoundSource]) -> None:
    """Ids tell examples apart only within a dataset, its copies, and what was appended to or derived from it."""
    relatives: dict[str, list[BoundSource]] = collections.defaultdict(list)
    for source in sources:
        for one in dict.fromkeys(each for fingerprint in lineage(source.snapshot) for each in relatives[fingerprint]):
            for records in source.members.chunks():
                if len(shared := records[one.same_records(records, source.snapshot) >= 0]):
                    raise ConfigError(
                        f"{one.snapshot} and {source.snapshot} hold the same examples, such as "
                        f"{source.snapshot.ids(shared[:1])[0]!r}, which would come twice per epoch. Remove one, or "
                        "give the sources weights."
                    )
        for fingerprint in lineage(source.snapshot):
            relatives[fingerprint].append(source)


def _check_audio(sources: Sequence[BoundSource]) -> None:
    """A field agrees with another source's field of the same name. Without one, it agrees with any of its kind."""
    for kind in (*FRAME_KINDS, "audio"):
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
                    raise _mismatch(trait, f"{one} in {here}", f"{other} in {there}")


def _audio_fields(source: BoundSource, kind: str) -> dict[str, Field]:
    """Where a layout takes only the first codebooks, their stored number does not matter."""
    layout = source.layout.layout
    takes_first = any(getattr(each, "first_codebooks", None) for each in (layout, *layout.all_parts()))
    fields = {name: field for name, field in source.layout.fields.items() if field.kind == kind}
    if kind == "codes" and takes_first:
        return {name: field.model_copy(update={"width": None}) for name, field in fields.items()}
    return fields


def _audio_traits(field: Field) -> dict[str, Any]:
    width = "number of codebooks" if field.kind == "codes" else "latent dim"
    return {"codec": field.codec, width: field.width, "codebook size": field.size, "frame rate": field.frame_rate}


def _first_difference(one: Field, other: Field) -> tuple[str, Any, Any] | None:
    """Of the traits that both know."""
    for (trait, ours), theirs in zip(_audio_traits(one).items(), _audio_traits(other).values(), strict=True):
        if ours and theirs and ours != theirs:
            return trait, ours, theirs
    return None


def _check_tokenizers(config: PipelineConfig, sources: Sequence[BoundSource]) -> None:
    """All transcripts have one tokenizer. Other text, such as a description, may have one of its own."""
    found: dict[str, dict[str, tuple[str, Callable[[], Any]]]] = collections.defaultdict(dict)
    if config.tokenizer:
        from jaxdata.store.format.tokenizer import load_tokenizer

        tokenizer, named, _ = load_tokenizer(config.tokenizer)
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
            # Versions of the tokenizers library may write one tokenizer differently, so this one writes each again.
            written = [(label, json.loads(load().to_str())) for label, load in by_identity.values()]
            for (one, ours), (other, theirs) in itertools.combinations(written, 2):
                if not (_extends(ours, theirs) or _extends(theirs, ours)):
                    raise _mismatch("tokenizer", one, other)


def _extends(larger: dict[str, Any], smaller: dict[str, Any]) -> bool:
    """Whether one tokenizer's JSON is the other's, but for tokens that were added to it."""
    added = {(token["id"], token["content"]) for token in larger["added_tokens"]}
    keeps_added = all((token["id"], token["content"]) in added for token in smaller["added_tokens"])
    return keeps_added and larger | {"added_tokens": None} == smaller | {"added_tokens": None}


def _mismatch(trait: str, one: str, other: str) -> ConfigError:
    return ConfigError(f"The {trait} is {one}, and {other}. One run needs one {trait}: convert the data again with it.")


def _check_groups(sources: Sequence[BoundSource]) -> None:
    """A group in a split that this run reads is in no other split of any of its sources."""
    by_data = {source.snapshot.fingerprint: source.snapshot for source in sources}
    snapshots = [each for each in by_data.values() if "group" in each.index.columns]
    names = sorted({name for each in snapshots for name in each.manifest.splits})
    if len(snapshots) < 2 or len(names) < 2:
        return
    # The groups of all datasets, end to end.
    hashes = np.concatenate([each.index["group.hash"].astype(np.uint64) for each in snapshots])
    by_snapshot = [
        np.array([names.index(name) for name in each.manifest.splits])[each.index["group.split"]] for each in snapshots
    ]
    splits, starts = np.concatenate(by_snapshot), np.cumsum([0, *map(len, by_snapshot)])
    is_read = np.isin(splits, [names.index(each.config.split) for each in sources if each.config.split in names])
    # Some corpora have the same speakers in all their splits. That is no fault as long as only such datasets meet.
    keeps_apart = np.repeat([not each.manifest.groups_cross_splits for each in snapshots], np.diff(starts))
    _, names_of_groups = np.unique(hashes, return_inverse=True)
    is_guarded = np.bincount(names_of_groups, keeps_apart) * np.bincount(names_of_groups, is_read) > 0
    order = np.argsort(hashes, kind="stable")
    one, other = order[:-1], order[1:]
    leaks = (hashes[one] == hashes[other]) & (splits[one] != splits[other]) & is_guarded[names_of_groups[one]]
    if leaks.any():
        first, second = one[leaks.argmax()], other[leaks.argmax()]
        here, there = np.searchsorted(starts, [first, second], side="right") - 1
        raise ConfigError(
            f"Group {_group_name(snapshots[here], first - starts[here])!r} is in split {names[splits[first]]!r} of "
            f"{snapshots[here]} and in split {names[splits[second]]!r} of {snapshots[there]}, so it would leak. "
            "Convert both with the same `split`; or, if the equal names are a coincidence, set `shared_groups: false`."
        )


def _group_name(snapshot: Snapshot, group: int) -> str:
    from jaxdata.store.format.shard_table import read_row

    record = int(snapshot.index["group.members"][snapshot.index["group.start"][group]])
    return read_row(snapshot.location, snapshot.manifest.parts, record)[0]["group"]
