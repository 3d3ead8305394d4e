"""Finds what a state refers to among today's datasets: the config, the data and the filters of each of its phases."""

from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from jaxdata.configuration import describe
from jaxdata.errors import DataError
from jaxdata.history.header import SavedVersion, StateHeader
from jaxdata.history.settings import SOUNDS, UNSAVED, lengths_of, refusal, sound_paths
from jaxdata.history.sources import OpenSources, filter_digest
from jaxdata.history.state import damaged
from jaxdata.history.streams import BoundVersion
from jaxdata.history.versions import rules_of
from jaxdata.layouts.latents import LatentStats
from jaxdata.layouts.presets import summary
from jaxdata.plan.conditions import Conditions
from jaxdata.plan.config import PipelineConfig, SourceConfig
from jaxdata.plan.source import BoundSource
from jaxdata.plugins import is_plugin
from jaxdata.store.reading.snapshot import Snapshot

_CONDITIONS = pydantic.TypeAdapter(Conditions, config=pydantic.ConfigDict(defer_build=True))


class History:
    """The phases of one state, which are numbered from 0. The last is the state's own.

    `listed` gives, by a source's serial, its number in today's config.
    """

    def __init__(
        self, sources: OpenSources, header: StateHeader, listed: Mapping[int, int], statistics: LatentStats | None
    ) -> None:
        self.sources, self.listed, self.statistics = sources, listed, statistics
        self.last = len(header.phases) - 1
        self._headers: list[StateHeader | None] = [header]
        """The headers from the last phase backwards, as far as they have been asked for."""

    def __reduce__(self) -> tuple[Any, ...]:
        return History, (self.sources, self._headers[0], self.listed, self.statistics)

    def header(self, phase: int) -> StateHeader | None:
        """The header of a phase, or None if the state does not reach back so far."""
        headers = self._headers
        while len(headers) <= self.last - phase:
            headers = [*headers, headers[-1] and headers[-1].before()]
        self._headers = max(headers, self._headers, key=len)
        return headers[self.last - phase]

    def headers(self) -> Iterator[StateHeader]:
        """The headers of all phases that the state has, oldest first."""
        return filter(None, map(self.header, range(self.last + 1)))

    def config(self, header: StateHeader) -> PipelineConfig:
        """The config that a phase was saved under, with today's paths, and with the dropped sources at its end."""
        settings, today = header.settings, self.sources.config
        sources = [
            {"too_long": settings.get("too_long", "skip")} | each | self._unsaved_keys(source.serial, each)
            for each, source in zip(settings["sources"], header.saved_sources, strict=True)
        ]
        count = header.listed_count
        unsaved = {key: getattr(today, key) for key in UNSAVED}
        try:
            config = PipelineConfig.model_validate(settings | unsaved | {"sources": sources[:count]})
            dropped = tuple(map(SourceConfig.model_validate, sources[count:]))
        except pydantic.ValidationError as error:
            raise damaged(describe(error)) from None
        return config.model_copy(update={"sources": config.sources + dropped})

    def dataset(self, serial: int) -> Snapshot:
        """A source's newest snapshot. It raises `DataError` if that cannot be had."""
        if serial in self.listed:
            return self.sources.opened(self.listed[serial])
        header = self._headers[0]
        assert header is not None
        number = header.numbers[serial]
        path = header.saved_sources[number].last_path
        remedy = "Keep it in the config with `weight: 0` until a checkpoint lies some hundred steps past the change."
        if path is None or self._dropped_layout(header.settings["sources"][number]["layout"]) is None:
            reason = "where a source without a `name` lay" if path is None else "a layout that was written in parts"
            raise DataError(f"The config no longer lists it, and a state does not hold {reason}. {remedy}")
        try:
            return self.sources.unlisted(path)
        except DataError as error:
            raise DataError(f"The config no longer lists it. {error} {remedy}") from None

    def filter(self, header: StateHeader, serial: int) -> Conditions:
        """A source's filter in a phase. Its long lists have no file yet."""
        return _CONDITIONS.validate_python(header.settings["sources"][header.numbers[serial]].get("filter", {}))

    def bind(self, header: StateHeader, config: PipelineConfig, number: int, version: SavedVersion) -> BoundVersion:
        """One version of a source, under the config of a phase."""
        saved, own, earlier = header.saved_sources[number], config.source(number), version.earlier
        try:
            dataset = self.dataset(saved.serial)
            if not version.fingerprint:
                raise DataError("Its dataset was missing when the run began. Continue with `pipeline.change(state)`.")
        except DataError as error:
            raise DataError(f"The run still draws from source {config.names[number]}. {error}") from None
        if saved.serial in self.listed:
            own = self.sources.config.source(self.listed[saved.serial])

        def bound(
            config: PipelineConfig, fingerprint: str, filter: Conditions, plan_version: int, subset_of: Any
        ) -> BoundSource:
            snapshot = self.sources.snapshot(dataset, fingerprint, config.names[number])
            source = own.model_copy(update={"filter": filter})
            if own.too_long == "error" and not self._is_as_today(config, filter, own, snapshot):
                source = source.model_copy(update={"too_long": "skip"})
            rules = rules_of(plan_version)
            return self.sources.bind(config, number, saved.serial, source, snapshot, rules, subset_of, header)

        first = now = version.fingerprint, config.source(number).filter, header.plan_version
        if earlier:
            then = None if earlier.phase is None else self.header(earlier.phase)
            filter = self.filter(then, saved.serial) if then else _CONDITIONS.validate_python(earlier.filter)
            first = earlier.fingerprint, filter, earlier.plan_version
        subset_of = None
        if saved.subset_lengths:
            subset_of = bound(config.with_batch(**saved.subset_lengths), *first, None)
        ordered = bound(config, *first, subset_of)
        if version.dropped or not earlier:
            return BoundVersion(ordered, None if version.dropped else ordered)
        return BoundVersion(ordered, bound(config, *now, None if own.subset is None else subset_of or ordered))

    def _is_as_today(self, config: PipelineConfig, filter: Conditions, own: SourceConfig, snapshot: Snapshot) -> bool:
        """Whether today's `too_long: error` is meant for this form of a source. Earlier ones may have had `skip`."""
        is_same_filter = filter_digest(filter) == filter_digest(own.filter)
        return is_same_filter and lengths_of(config) in self.sources.lengths and not snapshot.manifest.index_only

    def _unsaved_keys(self, serial: int, settings: dict[str, Any]) -> dict[str, Any]:
        """A source's paths and its layout. A difference in the layout is refused."""
        number = self.listed.get(serial)
        paths = {} if number is None else sound_paths(self.sources.config.source(number))
        keys: dict[str, Any] = {}
        if isinstance(augment := settings.get("augment"), dict):
            effects = {name: augment[name] | {"path": paths.get(name, "")} for name in SOUNDS if name in augment}
            keys["augment"] = augment | effects
        if number is None:
            # Validation wants a layout, also for a source that cannot be opened for lack of its own.
            return keys | {"path": "", "layout": self._dropped_layout(settings.get("layout")) or "text"}
        source = self.sources.config.source(number)
        if settings.get("layout") != (now := summary(source.layout)):
            raise refusal([(f"sources.{number}.layout", settings.get("layout"), now)])
        return keys | {"path": source.path, "layout": source.layout}

    def _dropped_layout(self, saved: Any) -> Any:
        """The layout with this summary: one of the config's, or a built-in preset. Nothing is imported for it."""
        config = self.sources.config
        for layout in (config.layout, *(source.layout for source in config.sources)):
            if layout is not None and summary(layout) == saved:
                return layout
        is_preset = isinstance(saved, dict) and "name" in saved
        return saved if is_preset and not _names_code(saved) else None


def _names_code(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_names_code, (*value, *value.values())))
    return any(map(_names_code, value)) if isinstance(value, list) else isinstance(value, str) and is_plugin(value)
