"""What a job has to do, and what it says about that before it begins."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import yaml

from converters.config import Config
from converters.jobs.sources import SourceFile, SourceList
from converters.jobs.tasks import Task
from converters.jobs.work import Work
from converters.reading.reader import Reader, Unit
from jaxdata.configuration import is_url, resolve
from jaxdata.fields import CodesField, StringField
from jaxdata.store.format.manifest import Manifest
from jaxdata.store.format.notes import Identities
from jaxdata.urls import without_secrets

ANEW = "To replace the dataset, set `overwrite: true` (--overwrite); to keep it, name another output."


@dataclasses.dataclass
class JobPlan:
    """The tasks of a job, and what publishing their shards takes."""

    work: Work
    tasks: list[Task]
    config: dict[str, Any]
    """The dataset's `config.yaml`, which gives the dataset from any folder, with nothing left to infer."""
    identities: Identities
    new_files: dict[str, SourceFile]
    """The source files that this job adds to the dataset, by path."""
    kept: SourceList
    """The source files that the dataset has already. Its `named` has the paths of the new files too."""
    base: Manifest | None = None
    """The snapshot that is appended to."""
    notes: list[str] | None = None
    """Sentences on how the fields were inferred, or None if they were not."""
    repairs: bool = False
    """Whether the dataset that the job replaces is damaged."""

    @property
    def units(self) -> list[Unit]:
        """The units of all tasks. One that several tasks share is listed once."""
        return [unit for task in self.tasks if not (task.stretch and task.stretch.start) for unit in task.units]


def describe(plan: JobPlan) -> str:
    """The fields that were inferred, and what the user could still tell."""
    recipe, lines = plan.work.recipe, []
    if plan.notes is not None:
        keys = {key: value for key, value in recipe.written().items() if value}
        text = yaml.safe_dump(keys, sort_keys=False, allow_unicode=True, default_flow_style=None, width=200)
        lines += ["Inferred from a sample:", text.rstrip(), *plan.notes]
        if isinstance(recipe.fields.get("text"), StringField):
            lines.append("text stays a string. To tokenise it, as layouts need, name a `tokenizer` (--tokenizer NAME).")
    for name, field in recipe.fields.items():
        if isinstance(field, CodesField) and field.size is None:
            lines.append(
                f"No data tells the size of a codebook, which layouts need. Set fields.{name}.codebook_size=N."
            )
    return "\n".join([*lines, *plan.work.remarks()])


def max_rejected(config: Config, reader: Reader) -> float:
    defaults = {} if "max_rejected" in config.model_fields_set else reader.defaults()
    return defaults.get("max_rejected", config.max_rejected)


def common_keys(config: Config, work: Work) -> dict[str, Any]:
    """The keys of `JobPlan.config` that say where a job reads and writes."""
    source = work.reader.source
    keys: dict[str, Any] = {"source": portable(source.items, source.folder), "output": str(work.location)}
    keys |= {key: value for key in ("format", "options", "tokenizer", "append") if (value := getattr(config, key))}
    keys |= {} if config.turns is None else {"turns": config.turns}
    return keys | {"store": work.store, "max_rejected": max_rejected(config, work.reader)}


def portable(entries: tuple[Any, ...], folder: Path) -> Any:
    """The entries of a `source`, with paths and patterns made absolute. Anything else, such as a hub name, stays."""
    found = []
    for entry in entries:
        if isinstance(entry, str | os.PathLike) and not is_url(entry):
            path = resolve(entry, folder)
            entry = path if os.path.exists(path) or any(char in os.fspath(entry) for char in "*?[{") else entry
        found.append(entry)
    return found[0] if len(found) == 1 else found or None


def storable(keys: dict[str, Any]) -> dict[str, Any]:
    """A config as plain JSON, without the secrets of the URLs that say where files are."""

    def public(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: public(each) for key, each in value.items()}
        if isinstance(value, list):
            return [public(each) for each in value]
        return without_secrets(value) if isinstance(value, str) else value

    plain = json.loads(json.dumps(keys, default=str, ensure_ascii=False).encode(errors="replace"))
    return {key: public(value) if key in ("source", "options", "join") else value for key, value in plain.items()}
