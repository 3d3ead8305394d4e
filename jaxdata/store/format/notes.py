"""What a manifest says of the conversion that wrote the dataset.

No run is planned from these notes, and the fingerprint does not cover them. Every host reads the manifest, so whatever
grows with the number of source files lies in files of its own, which the notes name.
"""

from typing import Any

import pydantic


class _Note(pydantic.BaseModel, frozen=True, defer_build=True):
    """Keys that it does not know are passed over, such as the totals that earlier releases stored."""


class LedgerFile(_Note, frozen=True):
    """A file of rejected rows, with a line of JSON for each."""

    size: int
    checksum: str
    key: str | None = None
    """Its path from the dataset's folder. The first ledger has none, since it is `rejects.jsonl`."""


class SourceNotes(_Note, frozen=True):
    """Where the dataset lists the files that it was made from."""

    files: int = 0
    bytes: int = 0
    list: str | None = None
    """The list that the first conversion wrote."""
    amendments: tuple[str, ...] = ()
    """A list for each append, with only the files that it added or found elsewhere."""
    audio: tuple[str, ...] = ()
    """Before format 3, the tables of audio files were named here and not in the lists."""
    unmatched: str | None = None
    """The file with the ids that only one side of a join had."""


class Identities(_Note, frozen=True):
    """What a later run compares its config with."""

    asked: Any = None
    """The config as it was given, or a digest of it. While it is the same, nothing has to be loaded or sampled."""
    settled: dict[str, Any] = {}
    """The config with nothing left to infer, and with each tokenizer and codec known by its contents."""


class Parent(_Note, frozen=True):
    """The dataset that this one was derived from."""

    source: str
    fingerprint: str


class ConversionNotes(_Note, frozen=True):
    """The config, the sources and the counts of a conversion. Counts are of the whole dataset, appends included."""

    written: int = 0
    reasons: dict[str, int] = {}
    """The number of rejected rows for each reason."""
    references: int = 0
    accounting: dict[str, Any] = {}
    """The source format's own figures, as the report shows them."""
    sums: dict[str, Any] = {}
    """The numbers that `accounting` was worked out from, which an append adds to."""
    warnings: tuple[str, ...] = ()
    config: dict[str, Any] = {}
    """The same as the dataset's `config.yaml`."""
    specs: dict[str, Any] = {}
    """Of a derived dataset, how each field was made. Its `config` names only the fields that changed."""
    guessed: dict[str, list[str]] = {}
    """For each field, the keys that came from a sample and not from the user."""
    drawn_splits: tuple[str, ...] | None = None
    """The held-out splits that hold only examples which jaxdata drew, and none that the corpus held out."""
    split_seeds: dict[str, int] | None = None
    """Of a derived dataset: for each split that has some drawn examples, the latest seed that they were drawn with."""
    identities: Identities | None = None
    """What the conversion was asked for. It is None if no conversion wrote the dataset."""
    derived_from: Parent | None = None
    original: "ConversionNotes | None" = None
    """Of a dataset that has only had examples removed in place: the notes of its conversion, which an append needs."""
    sources: SourceNotes = SourceNotes()
    ledger: LedgerFile | None = None
    later_ledgers: tuple[LedgerFile, ...] = ()
    """An append leaves a large `rejects.jsonl` as it is, and puts its own rejections into such a file."""
    companions: dict[str, str] = {}
    """The checksums of the files with fixed names that were published with the manifest."""
    job: str | None = None
    """The name of the folder below `jobs/` in which the conversion kept its progress."""

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def rejected(self) -> int:
        return sum(self.reasons.values())

    def spec(self, field: str) -> dict[str, Any]:
        """The keys that a field was made with, as a config spells them. Empty if they are not known."""
        return self.specs.get(field) or self.config.get("fields", {}).get(field) or {}
