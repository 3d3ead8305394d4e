"""Opens a config's datasets, and refuses those that cannot go together."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata import configuration
from jaxdata.errors import ConfigError
from jaxdata.plan.config import PipelineConfig, Source
from jaxdata.plan.population import Population
from jaxdata.store.fields import FRAME_KINDS, TOKEN_KINDS
from jaxdata.store.snapshot import Snapshot


def with_paths(config: PipelineConfig, folder: Path) -> PipelineConfig:
    """The config with an absolute `path` for each source, after running any conversion that it names."""
    sources = tuple(
        source.model_copy(update={"path": _path(source, folder), "convert": None}) for source in config.sources
    )
    tokenizer = config.tokenizer
    if tokenizer and (folder / tokenizer).exists():
        tokenizer = str(folder / tokenizer)
    return config.model_copy(update={"sources": sources, "tokenizer": tokenizer})


def _path(source: Source, folder: Path) -> str:
    conversion = source.path if source.path and source.path.lower().endswith((".yaml", ".yml")) else source.convert
    if conversion is None:
        return configuration.resolve(source.path or "", folder)
    # The one use of `converters` from below, which a pipeline on finished datasets never makes.
    convert = importlib.import_module("converters").convert
    return str(convert(configuration.resolve(conversion, folder) if isinstance(conversion, str) else conversion).output)


def check_compatible(config: PipelineConfig, populations: Sequence[Population]) -> None:
    _check_fields(config, populations)
    first = populations[0]
    seen: dict[tuple[str, str], Population] = {}
    for other in populations:
        if not np.array_equal(first.capacity, other.capacity) or list(first.program.tracks) != list(
            other.program.tracks
        ):
            raise ConfigError(f"The layouts of {first.snapshot} and {other.snapshot} have different sides.")
        examples = other.snapshot.fingerprint, other.config.model_dump_json(include={"split", "filter"})
        if seen.setdefault(examples, other) is not other and not config.mixed:
            raise ConfigError(
                f"{seen[examples].snapshot} and {other.snapshot} hold the same examples, which would come twice per "
                "epoch. Remove one, or give the sources weights."
            )
    if config.shared_groups:
        _check_groups(populations)


def _check_fields(config: PipelineConfig, populations: Sequence[Population]) -> None:
    known: dict[tuple[str, str], tuple[Any, str]] = {}
    names: dict[Any, str] = {}
    if config.tokenizer:
        from jaxdata.store.tokenizer import load_tokenizer

        identity = load_tokenizer(config.tokenizer)[1].identity
        known["", "tokenizer"], names[identity] = (identity, "the config"), config.tokenizer
    for population in populations:
        program, where = population.program, str(population.snapshot)
        traits: list[tuple[str, str, Any]] = []
        for side, track in program.tracks.items():
            for field in (program.field(slot) for slot in set(track.steps["slot"][track.steps["item"] > 0].tolist())):
                if field.kind in TOKEN_KINDS and field.tokenizer:
                    # An encoder-decoder's only text is in a side; a description may have a tokenizer of its own.
                    spoken = any(getattr(part, "transcript", False) for part in track.layout.parts)
                    traits.append(("" if spoken else side, "tokenizer", field.tokenizer.identity))
                    names.setdefault(field.tokenizer.identity, field.tokenizer.name)
                elif field.kind in FRAME_KINDS:
                    size = "codebook size" if field.kind == "codes" else None
                    width = "number of codebooks" if field.kind == "codes" else "latent dim"
                    traits += [(field.kind, "codec", field.codec), (field.kind, width, field.width)]
                    traits += [(field.kind, "frame rate", field.frame_rate), (field.kind, size or "", field.size)]
        for scope, trait, value in traits:
            if value is not None and (earlier := known.setdefault((scope, trait), (value, where)))[0] != value:
                found = [f"{names[each]} ({each[:8]})" if each in names else each for each in (earlier[0], value)]
                raise ConfigError(
                    f"The {trait} is {found[0]} in {earlier[1]}, and {found[1]} in {where}. One run needs one {trait}: "
                    "convert the data again with it."
                )


def _check_groups(populations: Sequence[Population]) -> None:
    """A group in a split that this run reads is in no other split of any of its sources."""
    by_data = {each.snapshot.fingerprint: each.snapshot for each in populations}
    snapshots = [each for each in by_data.values() if "group" in each.index.columns]
    splits = sorted({name for each in snapshots for name in each.manifest.splits})
    if len(snapshots) < 2 or len(splits) < 2:
        return
    hashes = np.concatenate([each.index["group.hash"].astype(np.uint64) for each in snapshots])
    numbers = [
        np.array([splits.index(name) for name in each.manifest.splits])[each.index["group.split"]] for each in snapshots
    ]
    order = np.argsort(hashes, kind="stable")
    hashes, split = hashes[order], np.concatenate(numbers)[order]
    read = np.isin(split, [splits.index(each.config.split) for each in populations if each.config.split in splits])
    for at in np.flatnonzero((hashes[1:] == hashes[:-1]) & (split[1:] != split[:-1]) & (read[1:] | read[:-1]))[:1]:
        starts = np.cumsum([0, *map(len, numbers)])
        owners = np.searchsorted(starts, order[at : at + 2], side="right") - 1
        one, other = snapshots[owners[0]], snapshots[owners[1]]
        raise ConfigError(
            f"Group {_group_name(one, order[at] - starts[owners[0]])!r} is in split {splits[split[at]]!r} of {one} and "
            f"in split {splits[split[at + 1]]!r} of {other}, so it would leak. Convert both with the same `split`; or, "
            "if the equal names are a coincidence, set `shared_groups: false`."
        )


def _group_name(snapshot: Snapshot, group: int) -> str:
    from jaxdata.store.part import read_table

    record = int(snapshot.index["group.members"][snapshot.index["group.start"][group]])
    for part in snapshot.manifest.parts:
        if record < part.count:
            break
        record -= part.count
    return read_table(snapshot.location, part)[0]["group"][record].as_py()
