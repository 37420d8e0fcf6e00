"""growth.csv, visits.csv and passed_over.csv. docs/follow_up.md gives their formats."""

from collections.abc import Sequence
from pathlib import Path

from lungdet.followup.best_series import PassedOver
from lungdet.followup.patient import GROWTH_COLUMNS, VISIT_COLUMNS, Patient
from lungdet.output.folder import GROWTH, PASSED_OVER, VISITS
from lungdet.output.ownership import file_digest
from lungdet.output.results import csv_table, write_rows
from lungdet.records import ScanInfo


def write_follow_up(folder: Path, patients: Sequence[Patient]) -> dict[str, str]:
    """Returns the tables' digests for run.json, by which a later run sees whether a user has edited one."""
    growth = write_rows(folder / GROWTH, GROWTH_COLUMNS, (row for one in patients for row in one.growth_rows()))
    visits = write_rows(folder / VISITS, VISIT_COLUMNS, (row for one in patients for row in one.visit_rows()))
    return {"growth_sha256": file_digest(growth), "visits_sha256": file_digest(visits)}


def write_passed_over(folder: Path, passed_over: Sequence[PassedOver]) -> None:
    """They get no row in scans.csv, where they would look like scans without findings."""
    with csv_table(folder / PASSED_OVER, ("scan_id", "path", "chosen", "reason", *vars(ScanInfo()))) as add:
        for source, chosen, reason in passed_over:
            add([source.scan_id, str(source.path), chosen.scan_id, reason, *vars(source.info).values()])
