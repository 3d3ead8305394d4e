"""What a saved run has been through."""

import dataclasses
from typing import Any

from jaxdata.configuration import differences
from jaxdata.history.header import StateHeader
from jaxdata.history.sightings import ExampleSearch
from jaxdata.pipeline.pipeline import Pipeline


def history(pipeline: Pipeline) -> dict[str, Any]:
    """The phases of a run up to the pipeline's first step, and what each source has given until then.

    ```python
    phases = views.history(pipeline.resume(state))["phases"]
    ```
    """
    phases = pipeline.run.header.phases
    headers = [pipeline.run.history.header(number) for number in range(len(phases))]
    listed = [
        phase.model_dump(include={"first_step", "rows", "length", "skipped"}) | {"changed": _changed(before, now)}
        for phase, before, now in zip(phases, [None, *headers], headers, strict=False)
    ]
    shares = [dataclasses.asdict(share) for share in pipeline.shares(pipeline.first_step)]
    return {"step": pipeline.first_step, "phases": listed, "sources": shares}


def sightings(pipeline: Pipeline, id: str, seconds: float = 5) -> dict[str, Any]:
    """Whether and when a run has seen an example, up to the pipeline's first step.

    ```python
    found = views.sightings(pipeline.resume(state), "doc-17")
    ```

    Each of the `sightings` has a `step`, a `source`, an `epoch` and a `role`. The plan is replayed for `seconds` at
    most. Beyond that, whether the example was a target in each epoch is still certain, but its step is an estimate, and
    `exact` is false. `complete` is then false too if it may also have been a reference or context, or if there were too
    many epochs to list. `known` says whether any of the datasets has the id. `untold` lists the `[first, end)` steps
    of which nothing can be told, because their data is gone.
    """
    search = ExampleSearch(pipeline.run, pipeline.first_cursor, id, seconds)
    return {
        "id": id,
        "step": pipeline.first_step,
        "known": search.is_known,
        "seen": bool(search.found),
        "sightings": [each._asdict() for each in search.found],
        "complete": search.is_complete,
        "untold": sorted(map(list, search.untold)),
    }


def _changed(before: StateHeader | None, now: StateHeader | None) -> list[str]:
    """The stage, the config keys, the sources and the datasets in which a phase differs from the one before."""
    if before is None or now is None:
        return []
    changed = [f"stage {now.stage}"] if before.stage != now.stage else []
    changed += [key for key, _, _ in differences(before.settings | {"sources": None}, now.settings | {"sources": None})]
    for number, (saved, settings) in enumerate(zip(now.saved_sources, now.settings["sources"], strict=True)):
        source, earlier = f"sources.{settings.get('name', number)}", before.numbers.get(saved.serial)
        if earlier is None or saved.dropped != before.saved_sources[earlier].dropped:
            changed.append(f"{source} {'dropped' if saved.dropped else 'added'}")
            continue
        changed += [key for key, _, _ in differences(before.settings["sources"][earlier], settings, source)]
        if before.snapshots[earlier][-1].fingerprint != now.snapshots[number][-1].fingerprint:
            changed.append(f"{source} dataset")
    return changed
