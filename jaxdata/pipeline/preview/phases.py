"""What a saved run has been through."""

import dataclasses
from typing import Any

from jaxdata.history.settings import changed_keys
from jaxdata.history.state import Header
from jaxdata.pipeline.pipeline import Pipeline


def history(pipeline: Pipeline) -> dict[str, Any]:
    """The phases of a run up to the pipeline's first step, and what each source has given until then."""
    header = pipeline.run.header
    headers = [header.of_phase(number) for number in range(len(header.phases))]
    phases = [
        phase.model_dump(mode="json", exclude={"undo"}) | {"changed": _changed(before, now)}
        for phase, before, now in zip(header.phases, [None, *headers], headers, strict=False)
    ]
    shares = [dataclasses.asdict(share) for share in pipeline.shares(pipeline.first_step)]
    return {"step": pipeline.first_step, "phases": phases, "sources": shares}


def _changed(before: Header | None, now: Header | None) -> list[str]:
    """The config keys and the datasets in which a phase differs from the one before."""
    if before is None or now is None:
        return []
    versions = enumerate(zip(before.snapshots, now.snapshots, strict=False))
    datasets = [
        f"sources.{number} dataset" for number, (old, new) in versions if old[-1].fingerprint != new[-1].fingerprint
    ]
    return [*changed_keys(before.settings, now.settings), *datasets]
