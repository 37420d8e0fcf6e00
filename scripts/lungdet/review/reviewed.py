"""reviewed.csv. Every change reads the file as it is now and replaces it whole, so no other writer's work is lost."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from lungdet.errors import LungdetError, WriteError
from lungdet.files import keep_copy, write_bytes
from lungdet.labels.names import ScanNames
from lungdet.output.folder import FINDINGS, PSEUDONYMOUS
from lungdet.phrases import named
from lungdet.records import Source
from lungdet.review.run import Run
from lungdet.review.sheet import CONTENT, OUR_COLUMNS, Row, Sheet, position, read_sheet, unused_number

log = logging.getLogger(__name__)

REVIEWED = "reviewed.csv"
_BEGUN = (REVIEWED, "reviewed.xlsx", "findings.xlsx")  # in any case of letters
_SAME_PLACE_MM, _MOVED_MM = 1.5, 10.0  # the second for a row with the finding's number, which a reader may have moved
_LOCK_SECONDS = 10


class Reviewed:
    """The review of one folder. Until its first change it is `start`, a spreadsheet in the folder, or findings.csv."""

    def __init__(self, run: Run, start: Path | None = None) -> None:
        folder, self._run = run.folder, run
        self.path = folder / REVIEWED
        self._statuses = {scan["scan_id"]: scan["status"] for scan in run.scans}
        self._names = ScanNames([Source(scan_id, Path(scan_id)) for scan_id in self._statuses], None)
        self._findings = _by_scan(read_sheet(folder / FINDINGS, self._names).rows)
        files = {file.name.lower(): file for file in folder.iterdir() if file.name != REVIEWED}
        begun = [files[name] for name in _BEGUN if name in files]
        self._start = start or next(iter(begun), folder / FINDINGS)
        if start and self.path.exists() and not self.path.samefile(start):
            raise LungdetError(f"{self.path} holds a review already. Leave out --annotations, or move that file away.")
        if self.path.exists() and self._start.stat().st_mtime > self.path.stat().st_mtime and begun:
            log.warning("%s is newer than %s, but is not read. Save it as that file.", self._start.name, REVIEWED)
        self._lock, self._stamp = threading.RLock(), object()
        self._refresh()
        if self.strays and (folder / PSEUDONYMOUS).exists() and not self.path.exists():
            raise LungdetError(
                f"{self._start} names scans by other than this run's pseudonyms, and would bring those names into "
                f"{folder}. Continue that review in the folder of its own run."
            )
        log.info("The review continues from %s.", self._source().name)
        self._reopen_replaced_scans()

    def rows(self, scan_id: str) -> list[Row]:
        """Those of the file, and of the findings that it lacks, as after a new run."""
        return self.all_rows([scan_id])[0]

    def all_rows(self, scan_ids: Sequence[str]) -> list[list[Row]]:
        """`rows` for many scans."""
        with self._lock:
            self._refresh()
            return [self._completed(scan_id) for scan_id in scan_ids]

    @property
    def strays(self) -> int:
        """How many rows name no scan of this run. They are kept."""
        return sum(len(rows) for scan_id, rows in self._by_scan.items() if scan_id not in self._statuses)

    @property
    def own_columns(self) -> list[str]:
        """Those that the user has added."""
        return [name for name in self._sheet.columns if name not in OUR_COLUMNS]

    @contextmanager
    def editing(self, scan_id: str) -> Iterator[list[Row]]:
        """A scan's rows. Unless the block raises, they are on disk when it ends."""
        try:
            with self._lock, FileLock(self.path.with_name(f".{REVIEWED}.lock"), timeout=_LOCK_SECONDS):
                rows = self.rows(scan_id)
                yield rows
                self._save(scan_id, rows)
        except Timeout as error:
            raise WriteError(f"Another program has locked {REVIEWED}. Close it.") from error
        except (OSError, WriteError) as error:
            cause = getattr(error.__cause__ or error, "strerror", None) or "an error of the disk"
            raise WriteError(
                f"{REVIEWED} could not be written ({cause}); its earlier content is intact. Close it in any "
                "spreadsheet, free some space, or make its folder writable."
            ) from error

    def _source(self) -> Path:
        return self.path if self.path.exists() else self._start

    def _stamp_now(self) -> object:
        status = self._source().stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _refresh(self) -> None:
        if (stamp := self._stamp_now()) != self._stamp:
            self._keep(read_sheet(self._source(), self._names), stamp)
            self._is_ours = False

    def _keep(self, sheet: Sheet, stamp: object) -> None:
        self._sheet, self._by_scan, self._stamp = sheet, _by_scan(sheet.rows), stamp

    def _reopen_replaced_scans(self) -> None:
        """At once, as the file would otherwise label them with what was said of others."""
        if replaced := [scan_id for scan_id in self._statuses if self._is_replaced(scan_id)]:
            log.warning("These are not the scans that were reviewed, so they are open again: %s.", named(replaced))
            keep_copy(self.path)
        for scan_id in replaced:
            with self.editing(scan_id):
                pass

    def _is_replaced(self, scan_id: str) -> bool:
        """Whether another scan has taken this name. One that was only saved anew has its findings where they were."""
        rows = self._by_scan.get(scan_id, ())
        seen = {row.get(CONTENT, "") for row in rows} - {""}
        if not seen or self._statuses[scan_id] == "failed" or self._run.content(scan_id) in ("", *seen):
            return False
        findings = filter(position, self._findings.get(scan_id, ()))
        return not any(_is_same(one, row) for one in findings for row in rows)

    def _completed(self, scan_id: str) -> list[Row]:
        rows = [] if self._is_replaced(scan_id) else [dict(row) for row in self._by_scan.get(scan_id, ())]
        lacking = [dict(one) for one in self._findings.get(scan_id, ()) if not any(_is_same(one, row) for row in rows)]
        if rows and lacking:  # "no nodule" was said of other findings
            rows = [row if position(row) else row | {"verdict": ""} for row in rows]
        if self._statuses[scan_id] in ("ok", "recovered"):  # a scan that failed may have been run again
            stale = (row for row in rows if row.get("status") in ("degenerate", "failed"))
            for row in stale:
                row["status"] = self._statuses[scan_id]
        for one in lacking:
            if one["finding"] in (row.get("finding") for row in rows if position(row)):
                one["finding"] = unused_number(rows + lacking)
        return rows + lacking

    def _save(self, scan_id: str, own: list[Row]) -> None:
        if not self._is_ours and self.path.exists() and self.path.read_bytes() != self._sheet.to_csv():
            keep_copy(self.path)  # its title, its formulas or its number format would not survive
        own = [row | {CONTENT: self._run.content(scan_id)} for row in own]
        rows = self._sheet.rows
        first = next((index for index, row in enumerate(rows) if row["scan_id"] == scan_id), len(rows))
        rows = [*rows[:first], *own, *(row for row in rows[first:] if row["scan_id"] != scan_id)]
        sheet = Sheet(self._sheet.columns, rows)
        write_bytes(self.path, sheet.to_csv())
        self._keep(sheet, self._stamp_now())
        self._is_ours = True


def _by_scan(rows: Sequence[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["scan_id"]].append(row)
    return dict(grouped)


def _is_same(finding: Row, row: Row) -> bool:
    ours, theirs = position(finding), position(row)
    if ours is None or theirs is None:
        return ours is None
    return math.dist(ours, theirs) < (_MOVED_MM if finding.get("finding") == row.get("finding") else _SAME_PLACE_MM)
