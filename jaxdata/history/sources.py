"""Opens a config's datasets, and binds any snapshot of them that a run refers to."""

import functools
import importlib
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from jaxdata import configuration
from jaxdata.checksums import digest
from jaxdata.errors import DataError, StateError, check_converters
from jaxdata.history.caching import cached
from jaxdata.history.header import StateHeader
from jaxdata.history.settings import lengths_of, sound_paths
from jaxdata.layouts.mixing import completed
from jaxdata.layouts.presets import packs_by_default
from jaxdata.plan.conditions import Conditions, ListFile, with_files
from jaxdata.plan.config import PipelineConfig, SharedKeys, SourceConfig
from jaxdata.plan.cursor import NEVER
from jaxdata.plan.lineage import lineage
from jaxdata.plan.mixture import for_each
from jaxdata.plan.pages import Pooling, default_pooling
from jaxdata.plan.source import BoundSource
from jaxdata.rules import NEWEST, Rules
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.urls import without_secrets


def with_paths(config: PipelineConfig, folder: Path) -> PipelineConfig:
    """The config with an absolute `path` for each source, after running its conversion, and with its lists read."""
    sources = tuple(
        source.model_copy(update={"path": _path(source, folder), "convert": None, **_with_files(source, folder)})
        for source in config.sources
    )
    tokenizer = config.tokenizer
    if tokenizer and (folder / tokenizer).exists():
        tokenizer = str(folder / tokenizer)
    return config.model_copy(update={"sources": sources, "tokenizer": tokenizer, **_with_files(config, folder)})


def with_default_mode(config: PipelineConfig) -> PipelineConfig:
    """Unless a config names its mode, a model that cannot keep packed examples apart gets a row for each."""
    if "mode" in config.batch.model_fields_set or all(packs_by_default(each.layout) for each in config.all_sources()):
        return config
    return config.with_batch(mode="pad")


def _with_files(keys: SharedKeys, folder: Path) -> dict[str, Any]:
    """The keys that name files or other datasets, with their lists read and their paths absolute."""
    update: dict[str, Any] = {"filter": with_files(keys.filter, folder)} if keys.filter else {}
    if keys.context and keys.context.loss:
        update["context"] = keys.context.model_copy(update={"loss": with_files(keys.context.loss, folder)})
    if keys.augment and (paths := sound_paths(keys)):
        effects = {
            name: getattr(keys.augment, name).model_copy(update={"path": configuration.resolve(path, folder)})
            for name, path in paths.items()
        }
        update["augment"] = keys.augment.model_copy(update=effects)
    return update


def _path(source: SourceConfig, folder: Path) -> str:
    conversion = source.path if source.path and source.path.lower().endswith((".yaml", ".yml")) else source.convert
    if conversion is None:
        return configuration.resolve(source.path or "", folder)
    # The one use of `converters` from below, which a pipeline on finished datasets never makes.
    check_converters()
    convert = importlib.import_module("converters").convert
    conversion = configuration.resolve(conversion, folder) if isinstance(conversion, str) else conversion
    return str(convert(conversion, folder=folder).output)


def _with_completed_layouts(config: PipelineConfig, snapshots: Mapping[int, Snapshot]) -> PipelineConfig:
    """Writes into each layout what it takes from the other sources, so that a state holds that too."""
    if len(snapshots) == 1 and not config.tokenizer:
        return config

    def configs_tokenizer() -> Any:
        from jaxdata.store.format.tokenizer import load_tokenizer

        return load_tokenizer(config.tokenizer or "")[0]

    layouts = [config.source(number).layout for number in snapshots]
    whole = completed(layouts, list(snapshots.values()), configs_tokenizer if config.tokenizer else None)
    sources = list(config.sources)
    for number, layout in zip(snapshots, whole, strict=True):
        sources[number] = sources[number].model_copy(update={"layout": layout})
    return config.model_copy(update={"sources": tuple(sources)})


def filter_digest(filter: Conditions) -> str:
    return digest({name: condition.model_dump(mode="json") for name, condition in filter.items()})


class OpenSources:
    """What a pipeline was made from: a config, its datasets as they were then, and the user's transform.

    All runs that come from the pipeline, by a resume or a change, share this.
    """

    def __init__(self, config: PipelineConfig, transform: Any = None) -> None:
        self.transform, self.stated_lengths = transform, getattr(transform, "lengths", None)
        opened = for_each(functools.partial(_open, config), range(len(config.sources)))
        self.newest = {number: each for number, each in enumerate(opened) if isinstance(each, Snapshot)}
        self._errors = {number: each for number, each in enumerate(opened) if isinstance(each, str)}
        """Why the other sources did not open. That is an error only once a run is known to need them."""
        if not self.newest:
            raise DataError(self._errors[0])
        self.config = _with_completed_layouts(config, self.newest)
        self._snapshots: dict[tuple[str, str | None], Snapshot] = {}
        self._bound: weakref.WeakValueDictionary[tuple[Any, ...], BoundSource] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickle takes no lambda, which many a transform is.
        return _reopen, (self.config, cloudpickle.dumps(self.transform))

    @cached
    def bound_newest(self) -> dict[int, BoundSource]:
        """The sources that opened, as a new run has them."""

        def bind(number: int) -> BoundSource:
            return self.bind(self.config, number, number, self.config.source(number), self.newest[number])

        return dict(zip(self.newest, for_each(bind, list(self.newest)), strict=True))

    @cached
    def lengths(self) -> list[dict[str, Any]]:
        """The lengths of the rows in each stage."""
        return [lengths_of(self.config.in_stage(count)) for count in range(len(self.config.stages) + 1)]

    @cached
    def list_paths(self) -> dict[str, str]:
        """By checksum, where the long lists of the filters lie."""
        return {listed.checksum: without_secrets(listed.file) for listed in self._list_files}

    def pooling(self, number: int) -> Pooling | None:
        """The pooling that a source's stream has in a new run."""
        return default_pooling(self.config, number, self._sizes)

    def described(self, number: int) -> dict[str, Any]:
        """The keys of a `SavedSource` that follow from the config.

        Only a source with a name leaves its path in a state, which can then go on once the config has dropped it.
        """
        source = self.config.source(number)
        sounds = {effect: self.unlisted(path).fingerprint for effect, path in sound_paths(source).items()}
        return {"dropped": False, "last_path": source.name and without_secrets(source.path or ""), "sounds": sounds}

    def opened(self, number: int) -> Snapshot:
        if number in self._errors:
            raise DataError(self._errors[number])
        return self.newest[number]

    def unlisted(self, path: str, fingerprint: str | None = None) -> Snapshot:
        """A snapshot that is not one of the config's newest. It is opened once."""
        if (path, fingerprint) not in self._snapshots:
            self._snapshots.setdefault((path, fingerprint), Snapshot(path, fingerprint))
        return self._snapshots[path, fingerprint]

    def snapshot(self, dataset: Snapshot, fingerprint: str, name: str) -> Snapshot:
        """A dataset before an append, after one that came since it was opened, or as one that it derives from."""
        url = dataset.location.url
        if fingerprint == dataset.fingerprint:
            return dataset
        is_known = (url, fingerprint) in self._snapshots or fingerprint in lineage(dataset)
        if not is_known and fingerprint not in lineage(Snapshot(url)):
            raise StateError(
                f"The state belongs to other data: source {name} had the fingerprint {fingerprint}, and {dataset} "
                f"has {dataset.fingerprint}. Point the config at the dataset that the state was saved with."
            )
        try:
            return self.unlisted(url, fingerprint)
        except DataError as error:
            raise StateError(f"The state needs an earlier snapshot of {dataset}. {error}") from error

    def bind(
        self,
        config: PipelineConfig,
        number: int,
        serial: int,
        source: SourceConfig,
        snapshot: Snapshot,
        rules: Rules = NEWEST,
        subset_of: BoundSource | None = None,
        header: StateHeader | None = None,
    ) -> BoundSource:
        """Binds `source` at a place in `config`, for the phase that has this header or for a new run.

        Phases share the result for as long as they differ in nothing that it depends on.
        """
        stated_lengths = self.stated_lengths if header is None or header.states_lengths else None
        if header and header.states_lengths and stated_lengths is None:
            raise StateError("The run's plan rests on the `lengths` that its transform states. Pass that transform.")
        choices = digest([filter_digest(source.filter), lengths_of(config), source.too_long])
        key = number, serial, source.path, source.split, snapshot.fingerprint, choices, rules, subset_of, stated_lengths
        if (bound := self._bound.get(key)) is None:
            sources = list(config.sources)
            sources[number] = source.model_copy(
                update={"filter": self.with_lists(source.filter, header.list_files if header else {})}
            )
            config = config.model_copy(update={"sources": tuple(sources), "filter": {}})
            bound = self._bound[key] = BoundSource(config, number, snapshot, rules, subset_of, serial, stated_lengths)
        return bound

    def with_lists(self, filter: Conditions, list_paths: Mapping[str, str]) -> Conditions:
        """Finds the files of a saved filter. Today's files serve where they have only grown since."""
        conditions = dict(filter)
        for name, condition in filter.items():
            for key, listed in condition.lists.items():
                if isinstance(listed, ListFile) and not listed.file:
                    was_at = list_paths.get(listed.checksum, "")
                    found = listed.found_among([*(each.file for each in self._list_files), was_at])
                    if found is None:
                        raise StateError(
                            f"The run's order rests on the {listed.count:,} values that the filter on {name!r} had in "
                            f"{was_at}, and that file has been rewritten or deleted. Restore it. Add new values at its "
                            "end, or put the longer list into another file."
                        )
                    conditions[name] = conditions[name].model_copy(update={key: found})
        return conditions

    @cached
    def _list_files(self) -> list[ListFile]:
        sources = self.config.all_sources()
        return [listed for source in sources for condition in source.filter.values() for listed in condition.files]

    @cached
    def _sizes(self) -> list[int]:
        bound = map(self.bound_newest.get, range(len(self.config.sources)))
        return [source.selection.in_split if source else 0 for source in bound]


def _open(config: PipelineConfig, number: int) -> Snapshot | str:
    """A source's newest snapshot. For one that the run may be done with, a failure is given as its message."""
    source = config.source(number)
    try:
        return Snapshot(source.path or "")
    except DataError as error:
        last_weight = config.in_last_stage().sources[number].weight_at(NEVER)
        if last_weight is None or (source.epochs is None and last_weight != 0):
            raise
        return str(error)  # the error's traceback would keep the caller's iterators alive


def _reopen(config: PipelineConfig, transform: bytes) -> OpenSources:
    return OpenSources(config, cloudpickle.loads(transform))
