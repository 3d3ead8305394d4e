"""One row of an indexed manifest: its keys, and its checks against what it points at."""

from typing import Any, Literal

import numpy as np
import pydantic

from converters.corpora.locators import Fetched, Locator
from converters.corpora.schemas import Schema, Seconds
from converters.formats.members import load_json
from converters.reading.rows import BadRow, Rows
from jaxdata.configuration import describe

MAX_REFERENCE_FRAMES = 37


class Row(Schema):
    """One line of `records.jsonl`."""

    model_config = pydantic.ConfigDict(extra="allow")
    uid: str
    mode: Literal["instruction", "reference", "score"]
    dur_s: Seconds
    record_locator: Locator
    target_locator: Locator
    reference_uid: str | None = None
    reference_evidence: Any = None
    reference_locator: Locator | None = None
    conditioning_measurements: dict[str, Any] | None = None

    @property
    def locators(self) -> list[Locator]:
        reference = [self.reference_locator] if self.reference_locator and self.mode == "reference" else []
        return [self.target_locator, self.record_locator, *reference]


def parse(line: bytes) -> Row | str:
    """The row, or what is wrong with it."""
    try:
        return Row.model_validate(load_json(line))
    except pydantic.ValidationError as error:
        return describe(error)


def batch(lines: list[tuple[int, bytes]], parsed: list[Row | str], fetched: Fetched, size: int) -> Rows:
    records, faults = [], list[Any]([None] * len(lines))
    for place, ((_, line), row) in enumerate(zip(lines, parsed, strict=True)):
        try:
            if isinstance(row, str):
                raise BadRow("malformed", row)
            records.append(_example(row, fetched))
        except BadRow as fault:
            records.append({"uid": load_json(line)["uid"]})
            faults[place] = fault.reason, fault.detail
    ids = [record["uid"] for record in records]
    return Rows.from_dicts(records, ids, place=lambda row: f"line {lines[row][0]}", ids=ids, size=size, faults=faults)


def _example(row: Row, fetched: Fetched) -> dict[str, Any]:
    """The keys of the JSON record and of the row, with the codes."""
    record = load_json(fetched.bytes(row.record_locator))
    if not isinstance(record, dict) or record.get("uid") != row.uid:
        raise BadRow("record_mismatch", f"expected the record of {row.uid!r}, found {record!r:.100}")
    codes, seconds = fetched.codes(row.target_locator), record.get("dur_s")
    if record.get("moss_frames") != len(codes):
        raise BadRow(
            "frames_mismatch", f"moss_frames is {record.get('moss_frames')!r:.40}, but the target has {len(codes)}"
        )
    if not isinstance(seconds, int | float) or not row.dur_s - 0.05 <= seconds <= row.dur_s + 0.05:
        raise BadRow("record_mismatch", f"dur_s is {row.dur_s} in the row, and {seconds!r:.40} in its record")
    prompt = [record["prompt"]] if record.get("prompt") else []
    if row.mode == "score":
        if not row.conditioning_measurements:
            raise BadRow("no_measurements", "a row in score mode needs conditioning_measurements")
        prompt += [
            f"{name}: {value}" for name, value in sorted(row.conditioning_measurements.items()) if value is not None
        ]
    made = {
        "codes": codes,
        "ref_codes": _reference(row, fetched),
        "conditioned_prompt": "\n".join(map(str, prompt)) or None,
    }
    return (
        record
        | {name: value for name, value in row if not isinstance(value, Locator)}
        | made
        | {"moss_frames": len(codes)}
    )


def _reference(row: Row, fetched: Fetched) -> np.ndarray | None:
    if row.mode != "reference":
        return None
    if row.reference_uid == row.uid:
        raise BadRow("own_reference", "reference_uid is the row's own uid")
    if not (row.reference_uid and row.reference_evidence and row.reference_locator):
        raise BadRow(
            "missing_reference", "reference mode needs reference_uid, reference_evidence and reference_locator"
        )
    codes = fetched.codes(row.reference_locator)
    if not 1 <= len(codes) <= MAX_REFERENCE_FRAMES:
        raise BadRow("bad_reference", f"expected 1 to {MAX_REFERENCE_FRAMES} frames after the crop, found {len(codes)}")
    return codes
