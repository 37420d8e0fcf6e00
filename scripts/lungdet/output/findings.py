"""findings.csv: one row for each finding, with its measurements and room for a verdict."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lungdet.files import unused_name
from lungdet.output.folder import FINDINGS
from lungdet.output.results import csv_table
from lungdet.output.scan_names import scan_names
from lungdet.records import Result, Source

log = logging.getLogger(__name__)


def write_findings(folder: Path, results: Sequence[Result]) -> Path:
    """Never replaces a file: an earlier run's was moved aside, so one that is there now was saved by a reviewer."""
    path = folder / FINDINGS
    if os.path.lexists(path):
        path = unused_name(path)
        log.warning("%s was saved during this run, and is left as it is. The new findings are in %s.", FINDINGS, path)
    names = scan_names([result.source for result in results])
    rows = [row for result in results for row in result.rows(names[result.source.scan_id])]
    blank_rows = Result(Source("", Path())).rows()  # so that a table without scans has its headings too
    columns = list(dict.fromkeys(name for row in blank_rows + rows for name in row))
    with csv_table(path, columns) as add:
        for row in rows:
            add(map(row.get, columns))
    return path


def finding_count(result: Result, threshold: float | None) -> int:
    """Results that were read from another tool's file have no measurements to count."""
    cut = -np.inf if threshold is None else threshold
    return len(result.measurements) or int((result.findings.scores >= cut).sum())
