"""The patients whose scan is missing: folders and archives that stand beside those with scans, and hold none."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.records import Source
from lungdet.scans.dicom import Header, read_header
from lungdet.scans.formats import MASK_WORD, stem
from lungdet.scans.grouping import name_pattern

logger = logging.getLogger(__name__)

# Folders that studies and patients' discs keep beside the scans.
_NO_PATIENT = re.compile(
    r"(doc|documentation|note|report|table|result|output|out|export|figure|picture|plot|log|model|checkpoint|cache|"
    r"script|code|src|notebook|config|metadata|split|markup|contour|xml|json|csv|mlrun|viewer|bin|lib|jre|"
    r"plugin|resource|help|tmp|temp|(reader|rad|rater)[ _-]?\d+)s?|imagests|ihe_pdi|__pycache__|lost\+found|@eadir|"
    r"\$recycle\.bin",
    re.IGNORECASE,
)
_OUTPUT = re.compile(r"lungdet\.log|model\.pt|checkpoint\.pt|[0-9a-f]{32}\.np[yz]")


@dataclass(frozen=True)
class AbsentScan(Source):
    """Stands for a scan that should be there, so that its patient gets a `failed` row."""

    holds: str = "nothing"

    @property
    def error(self) -> LungdetError:
        return LungdetError(
            f"{self.path} holds {self.holds}, but no CT scan. Copy the patient's scan there, or move it away."
        )


def absent_scans(
    root: Path, folders: Sequence[Path], files: Sequence[Path], scans: Sequence[Source], skip: Collection[Path]
) -> list[AbsentScan]:
    """`folders` and `files` are all under `root`, and `scans` what was found. `skip` are known to be labels."""
    below = defaultdict(list)
    for scan in scans:
        for place in {place for path in {scan.path, *(f.parent for f in scan.files)} for place in _way(root, path)}:
            below[place].append(scan)
    used = {file for scan in scans for file in (scan.path, *scan.files)}

    # The topmost folders without a scan, with their files; and the files that lie beside scans.
    bare: dict[Path, list[Path]] = {}
    beside: list[Path] = []
    for folder in folders:
        if top := next((place for place in _way(root, folder) if place not in below), None):
            bare.setdefault(top, [])
    for file in (file for file in files if file not in used):
        top = next((place for place in _way(root, file.parent) if place not in below), None)
        (bare[top] if top else beside).append(file)

    with_scans = {(place.parent, name_pattern(place)) for place in below}
    absent = []
    for folder, own in bare.items():
        neighbours = below[folder.parent]
        is_in_cohort = (
            len(neighbours) == len(scans)
            or (folder.parent, name_pattern(folder)) in with_scans  # p4 beside p3
            or len({scan.group for scan in neighbours}) > 1
        )
        if holds := _why_absent(folder, own, scans, is_in_cohort=is_in_cohort, has_labels=any(f in skip for f in own)):
            absent.append(AbsentScan(stem(folder.name), folder, holds=holds))
        elif not own:
            logger.warning("The folder %s is empty. If it should hold a scan, copy it again.", folder)
    return [*absent, *_lone_scouts(beside, scans)]


def _way(root: Path, path: Path) -> Iterator[Path]:
    """From `root` down to `path`."""
    yield (place := root)
    for part in path.relative_to(root).parts:
        yield (place := place / part)


def _why_absent(
    folder: Path, files: Sequence[Path], scans: Sequence[Source], *, is_in_cohort: bool, has_labels: bool
) -> str:
    """What a folder holds in place of its scan, or nothing if no scan is missing from it."""
    dicom = [header for header in map(read_header, files) if header.study or header.patient or header.kind == "scout"]
    if any(header.kind == "scout" and not _has_scan(header, scans) for header in dicom):
        return "scouts"
    name = stem(folder.name)
    is_ours = any(_OUTPUT.fullmatch(file.name) for file in files)
    if not is_in_cohort or has_labels or is_ours or _NO_PATIENT.fullmatch(name) or MASK_WORD.search(name.lower()):
        return ""
    if _is_viewer(folder, files):
        return ""
    if dicom:
        return "" if any(_has_scan(header, scans) for header in dicom) else "DICOM files"
    return f"{len(files)} other file(s)" if files else "nothing"


def _is_viewer(folder: Path, files: Sequence[Path]) -> bool:
    """Patients' discs bring one under any name. The top folder of a disc holds programs too."""
    names = [file.name.lower() for file in files if file.parent == folder]
    return any(name.endswith((".exe", ".dll", ".jar")) for name in names) and not {"dicomdir", "autorun.inf"} & {*names}


def _has_scan(header: Header, scans: Sequence[Source]) -> bool:
    """Whether a DICOM file belongs with a scan that was found. A scout was taken for a CT of its own study."""
    if header.study and any(scan.study == header.study for scan in scans):
        return True
    if header.kind == "scout" and header.study:
        return False
    return bool(header.patient) and any(scan.patient == header.patient for scan in scans)


def _lone_scouts(files: Sequence[Path], scans: Sequence[Source]) -> list[AbsentScan]:
    """Where patients share a folder: one row for each of whom only scouts are there."""
    patients = {scan.patient for scan in scans}
    lone: dict[str, AbsentScan] = {}
    for header in map(read_header, files):
        if (
            header.kind == "scout"
            and header.patient
            and header.patient not in patients
            and not _has_scan(header, scans)
        ):
            lone.setdefault(
                header.patient, AbsentScan(header.path.name, header.path, (), header.patient, holds="a scout")
            )
    return list(lone.values())
