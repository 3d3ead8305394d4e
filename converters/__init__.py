"""Converting source corpora into jaxdata datasets."""

from converters.jobs.job import convert
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import Rows
from converters.report import Report
from converters.trial import dry_run
from converters.verification import verify

__all__ = ["Reader", "Report", "Rows", "Source", "Unit", "convert", "dry_run", "verify"]
