"""Opens a config's datasets, and binds any snapshot of them that a run refers to."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from jaxdata import configuration
from jaxdata.errors import DataError, StateError, check_converters
from jaxdata.layouts.mixing import completed
from jaxdata.layouts.presets import packs_by_default
from jaxdata.plan import PLAN_VERSION
from jaxdata.plan.conditions import Conditions, ListFile, with_files
from jaxdata.plan.config import Choice, PipelineConfig, SourceConfig
from jaxdata.plan.lineage import lineage
from jaxdata.plan.source import BoundSource
from jaxdata.store.format.manifest import digest
from jaxdata.store.reading.snapshot import Snapshot


def with_paths(config: PipelineConfig, folder: Path) -> PipelineConfig:
    """The config with an absolute `path` for each source, after running its conversion, and with its lists read."""
    sources = tuple(
        source.model_copy(update={"path": _path(source, folder), "convert": None, **_read_lists(source, folder)})
        for source in config.sources
    )
    tokenizer = config.tokenizer
    if tokenizer and (folder / tokenizer).exists():
        tokenizer = str(folder / tokenizer)
    return config.model_copy(update={"sources": sources, "tokenizer": tokenizer, **_read_lists(config, folder)})


def with_default_mode(config: PipelineConfig) -> PipelineConfig:
    """Unless a config names its mode, a model that cannot keep packed examples apart gets a row for each."""
    layouts = [config.source(number).layout for number in range(len(config.sources))]
    if "mode" in config.batch.model_fields_set or all(map(packs_by_default, layouts)):
        return config
    return config.model_copy(update={"batch": config.batch.model_copy(update={"mode": "pad"})})


def _read_lists(choice: Choice, folder: Path) -> dict[str, Any]:
    update: dict[str, Any] = {"filter": with_files(choice.filter, folder)} if choice.filter else {}
    if choice.context and choice.context.loss:
        update["context"] = choice.context.model_copy(update={"loss": with_files(choice.context.loss, folder)})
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


class OpenSources:
    """What a pipeline was made from: a config, its datasets as they were then, and the user's transform.

    All runs that come from the pipeline, by a resume or a change, share this.
    """

    def __init__(self, config: PipelineConfig, transform: Any = None) -> None:
        self.transform = transform
        self.newest: dict[int, Snapshot] = {}
        self.deleted: dict[int, DataError] = {}
        """Sources that did not open. That is an error only once a run is known to need them."""
        self._earlier: dict[tuple[int, str], Snapshot] = {}
        self._bound: dict[tuple[Any, ...], BoundSource] = {}
        for number in range(len(config.sources)):
            source = config.source(number)
            try:
                self.newest[number] = Snapshot(source.path or "")
            except DataError as error:
                can_end = source.weight is not None and (source.epochs is not None or source.weight_at(2**63) == 0)
                if not can_end:
                    raise
                self.deleted[number] = DataError(str(error))  # its traceback would keep the caller's iterators alive
        if not self.newest:
            raise self.deleted[0]
        self.config = _with_completed_layouts(config, self.newest)

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickle takes no lambda, which many a transform is.
        return _reopen, (self.config, cloudpickle.dumps(self.transform))

    @property
    def list_files(self) -> list[ListFile]:
        sources = map(self.config.source, range(len(self.config.sources)))
        conditions = [condition for source in sources for condition in source.filter.values()]
        return [listed for condition in conditions for listed in condition.files]

    def snapshot(self, number: int, fingerprint: str) -> Snapshot:
        """A source before an append, after one that came since it was opened, or as a dataset that it derives from."""
        opened = self.newest[number]
        if fingerprint == opened.fingerprint:
            return opened
        if (number, fingerprint) not in self._earlier:
            if fingerprint not in lineage(opened) and fingerprint not in lineage(Snapshot(opened.location.url)):
                raise StateError(
                    f"The state belongs to other data: source {number} had the fingerprint {fingerprint}, and {opened} "
                    f"has {opened.fingerprint}. Point the config at the dataset that the state was saved with."
                )
            try:
                self._earlier[number, fingerprint] = Snapshot(opened.location.url, fingerprint)
            except DataError as error:
                raise StateError(f"The state needs an earlier snapshot of {opened}. {error}") from error
        return self._earlier[number, fingerprint]

    def bind_newest(self, number: int) -> BoundSource:
        source = self.config.source(number)
        return self.bind(self.config, number, self.newest[number].fingerprint, source.filter, PLAN_VERSION, {})

    def bind(
        self,
        config: PipelineConfig,
        number: int,
        fingerprint: str,
        filter: Conditions,
        plan_version: int,
        list_paths: Mapping[str, str],
        subset_of: BoundSource | None = None,
    ) -> BoundSource:
        """`config` differs from this one only as a run can change. Long lists are also looked for at `list_paths`."""
        tests = digest({name: condition.model_dump(mode="json") for name, condition in filter.items()})
        key = number, fingerprint, tests, plan_version, subset_of
        if key not in self._bound:
            sources = list(config.sources)
            found = self._with_lists(filter, list_paths)
            sources[number] = self.config.source(number).model_copy(update={"filter": found})
            config = config.model_copy(update={"sources": tuple(sources), "filter": {}})
            self._bound[key] = BoundSource(config, number, self.snapshot(number, fingerprint), plan_version, subset_of)
        return self._bound[key]

    def _with_lists(self, filter: Conditions, list_paths: Mapping[str, str]) -> Conditions:
        """Finds the files of a saved filter. Today's files serve where they have only grown since."""
        conditions = dict(filter)
        for name, condition in filter.items():
            for key, listed in condition.lists.items():
                if isinstance(listed, ListFile) and not listed.file:
                    was_at = list_paths.get(listed.checksum, "")
                    found = listed.found_among([*(each.file for each in self.list_files), was_at])
                    if found is None:
                        raise StateError(
                            f"The run's order rests on the {listed.count:,} values that the filter on {name!r} had in "
                            f"{was_at}, and that file has been rewritten or deleted. Restore it. Add new values at its "
                            "end, or put the longer list into another file."
                        )
                    conditions[name] = conditions[name].model_copy(update={key: found})
        return conditions


def _reopen(config: PipelineConfig, transform: bytes) -> OpenSources:
    return OpenSources(config, cloudpickle.loads(transform))
