"""From the outcomes of all units to a published dataset, with its ledger and the config it used."""

import copy
import json
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash
import yaml

from converters.config import Config
from converters.jobs import output, sources
from converters.jobs.plan import Plan
from converters.jobs.work import JOBS, Outcome, add_numbers
from converters.report import listed
from jaxdata.configuration import is_url, resolve
from jaxdata.errors import DataError
from jaxdata.store.manifest import LEDGER, Manifest, checksum
from jaxdata.store.part import SCRATCH
from jaxdata.store.publish import publish

CONFIG = "config.yaml"


def finish(config: Config, plan: Plan, outcomes: Sequence[Outcome]) -> Manifest:
    """Needs the lock. Until the manifest is written, readers see the dataset as it was."""
    work, location = plan.work, plan.work.location
    before = plan.base.conversion if plan.base else {}
    for path, now in sources.stat_all(plan.new_files).items():
        if now != plan.new_files[path]:
            raise DataError(f"{path} changed during the conversion. Run again once it is at rest.")
    with location.naming(SCRATCH, "write"):
        scratch = location.folder and location.folder / SCRATCH
        if scratch:
            scratch.mkdir(exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=scratch)
    with folder:
        ledger = Path(folder.name, LEDGER)
        stated = _gather_ledger(plan, outcomes, ledger)
        _check_share(config, plan, outcomes, ledger)
        reasons = sum((Counter(each.reasons) for each in outcomes), Counter(before.get("reasons")))
        written = sum((each.written for each in outcomes), before.get("written", 0))
        sums = copy.deepcopy(before.get("sums", {}))
        for each in outcomes:
            add_numbers(sums, each.accounting)
        used = used_config(config, plan)
        conversion = {
            "read": written + reasons.total(),
            "written": written,
            "rejected": reasons.total(),
            "reasons": dict(sorted(reasons.items(), key=lambda pair: (-pair[1], pair[0]))),
            "references": sum((each.references for each in outcomes), before.get("references", 0)),
            "accounting": work.reader.summarise(copy.deepcopy(sums)),
            "config": used,
            "sources": sources.save(location, [*plan.kept_files, *_with_checksums(plan, outcomes)], plan.named),
            "ledger": stated,
            "sums": sums,
            "guessed": work.recipe.guessed,
            "identities": plan.identities,
            "job": work.name,
        }
        for key, text in work.recipe.tokenizers.items():
            location.write(key, text)

        def write_companions() -> None:
            location.move_in({LEDGER: ledger})
            location.write(CONFIG, yaml.safe_dump(used, sort_keys=False, allow_unicode=True).encode())

        parts = [*(plan.base.parts if plan.base else ()), *(part for each in outcomes for part in each.parts)]
        return publish(location, work.store, work.recipe.fields, parts, conversion, plan.base, write_companions)


def used_config(config: Config, plan: Plan) -> dict[str, Any]:
    """A config that gives this dataset from any folder, with nothing left to infer."""
    source = plan.work.reader.source
    items = [_absolute(item, source.folder) for item in source.items]
    keys: dict[str, Any] = {"source": items[0] if len(items) == 1 else items or None, "output": plan.work.location.url}
    keys |= {key: getattr(config, key) for key in ("format", "options", "tokenizer", "append") if getattr(config, key)}
    keys |= {"store": plan.work.store, "max_rejected": max_rejected(config, plan)} | plan.work.recipe.written()
    keys["fields"] |= {name: None for name, spec in config.fields.items() if spec is None}
    return json.loads(json.dumps(keys, default=str, ensure_ascii=False).encode(errors="replace"))


def max_rejected(config: Config, plan: Plan) -> float:
    defaults = {} if "max_rejected" in config.model_fields_set else plan.work.reader.defaults()
    return defaults.get("max_rejected", config.max_rejected)


def _absolute(item: Any, folder: Path) -> Any:
    """A path or pattern made absolute. Anything else, such as a hub name, stays as it is."""
    if not isinstance(item, str | os.PathLike) or is_url(item):
        return item
    path = resolve(item, folder)
    return path if os.path.exists(path) or any(char in os.fspath(item) for char in "*?[{") else os.fspath(item)


def _with_checksums(plan: Plan, outcomes: Sequence[Outcome]) -> list[sources.SourceFile]:
    found: dict[tuple[str, int], str] = {}
    for task, outcome in zip(plan.tasks, outcomes, strict=True):
        found |= dict(zip(task.blocks, outcome.block_checksums, strict=True))
    return [each.with_checksum(found[path, block] for block in each.blocks) for path, each in plan.new_files.items()]


def _gather_ledger(plan: Plan, outcomes: Sequence[Outcome], path: Path) -> dict[str, Any]:
    """Writes the base's rejections and the units' to a file. Returns its size and checksum."""
    location, hasher = plan.work.location, xxhash.xxh3_128()
    with location.naming(LEDGER, "write"), path.open("wb") as file:
        if plan.base:
            # An append that was killed may have left more lines.
            stated = plan.base.conversion["ledger"]
            text = (location.read(LEDGER) or b"")[: stated["size"]]
            if checksum(text) != stated["checksum"]:
                raise location.damaged(LEDGER, "its checksum differs")
            hasher.update(text)
            file.write(text)
        for task, outcome in zip(plan.tasks, outcomes, strict=True):
            if outcome.ledger:
                key = plan.work.file(task, "jsonl")
                if checksum(text := location.read(key) or b"") != outcome.ledger:
                    raise DataError(f"{location / key} changed during the conversion. Run again.")
                hasher.update(text)
                file.write(text)
        return {"size": file.tell(), "checksum": hasher.hexdigest()}


def _check_share(config: Config, plan: Plan, outcomes: Sequence[Outcome], ledger: Path) -> None:
    """Of this run's rows, so that a bad shard cannot hide behind a large dataset."""
    location, limit = plan.work.location, max_rejected(config, plan)
    reasons = sum((Counter(each.reasons) for each in outcomes), Counter[str]())
    written = sum(each.written for each in outcomes)
    faults = {reason: count for reason, count in reasons.most_common() if reason not in plan.work.reader.deliberate}
    rejected, read = sum(faults.values()), written + reasons.total()
    if not rejected or (rejected / read <= limit and (written or plan.base)):
        return
    with ledger.open("rb") as file:
        file.seek(plan.base.conversion["ledger"]["size"] if plan.base else 0)
        first = next(each for each in map(json.loads, file) if each["reason"] == next(iter(faults)))
    key = LEDGER if output.existing(location, overwrite=True) is None else f"{JOBS}/{LEDGER}"
    location.move_in({key: ledger})
    verdict = f"more than `max_rejected` ({limit:g})" if rejected / read > limit else "which leaves no example"
    raise DataError(
        f"{rejected:,} of {read:,} rows were rejected ({rejected / read:.1%}), {verdict}: {listed(faults)}.\n"
        f"For example {first['file']}, {first['place']}: {first['detail']}\n"
        f"All are in {location / key}. Mend the config or the source"
        + (", or raise `max_rejected`: finished work is kept." if written else ".")
    )
