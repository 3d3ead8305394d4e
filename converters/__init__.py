"""Converting source corpora into jaxdata datasets, and datasets into other datasets."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from converters.auditing.table import audit
    from converters.conversion import convert
    from converters.dry_runs import dry_run
    from converters.exports.writer import export
    from converters.reading.reader import Reader, Source, Unit
    from converters.reading.rows import Rows
    from converters.report import Report
    from converters.upgrading import upgrade
    from converters.verification import verify

__all__ = ["Reader", "Report", "Rows", "Source", "Unit", "audit", "convert", "dry_run", "export", "upgrade", "verify"]

# Names load on first use, so that a worker imports only what converts rows.
_HOMES = {
    "Reader": "reading.reader",
    "Report": "report",
    "Rows": "reading.rows",
    "Source": "reading.reader",
    "Unit": "reading.reader",
    "audit": "auditing.table",
    "convert": "conversion",
    "dry_run": "dry_runs",
    "export": "exports.writer",
    "upgrade": "upgrading",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'converters' has no attribute {name!r}")
    return getattr(importlib.import_module(f"converters.{_HOMES[name]}"), name)
