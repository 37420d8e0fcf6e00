"""The patients whose scan is missing: folders and archives that stand beside those with scans, and hold none."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.identities import patient_hash
from lungdet.records import Source
from lungdet.scans.dicom import Header, read_header
from lungdet.scans.formats import MASK_WORD, stem
from lungdet.scans.grouping import name_pattern

logger = logging.getLogger(__name__)

# Folders that studies and patients' discs keep beside the scans.
_NO_PATIENT = re.compile(
    r"(doc|documentation|note|report|table|result|output|out|export|figure|picture|plot|log|model|checkpoint|cache|"
    r"script|code|src|notebook|config|metadata|split|markup|contour|xml|json|csv|mlrun|viewer|bin|lib|jre|"
    r"plugin|resource|help|tmp|temp|html|letter|clinical|original|derivative|phenotype|sourcedata|"
    r"(reader|rad|rater)[ _-]?\d+)s?|imagests|ihe_pdi|__pycache__|lost\+found|@eadir|\$recycle\.bin",
    re.IGNORECASE,
)
_ON_A_DISC = re.compile(r"dicom|dcm|images?", re.IGNORECASE)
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

    patterns = {(len(place.parts), name_pattern(place)) for place in below}
    like_patients = Counter(f.parent for f in folders if (len(f.parts), name_pattern(f)) in patterns)

    def top_of(folder: Path) -> Path | None:
        """The first folder on the way there that has no scan, and is not one of several such patients' site."""
        bare_places = [place for place in _way(root, folder) if place not in below]
        return next((place for place in bare_places if like_patients[place] < 2), None)

    bare: dict[Path, list[Path]] = {top: [] for top in map(top_of, folders) if top}
    beside: list[Path] = []  # the files that lie beside scans
    for file in (file for file in files if file not in used):
        top = top_of(file.parent)
        (bare[top] if top else beside).append(file)

    neighbours: dict[Path, dict[Path, list[Source]]] = defaultdict(dict)
    for place, own_scans in below.items():
        neighbours[place.parent][place] = own_scans
    repeats = Counter(folder.name for folder in bare)
    absent = []
    for folder, own in bare.items():
        if folder.parent not in below or name_pattern(folder) in map(name_pattern, neighbours[folder.parent]):
            is_patients = True  # p4 beside p3
        else:
            is_patients = repeats[folder.name] == 1 and _may_be_patients(folder, own, neighbours[folder.parent], scans)
        if holds := _why_absent(own, scans, is_patients=is_patients and not _is_labels_or_output(own, skip)):
            absent.append(AbsentScan(stem(folder.name), folder, holds=holds))
        elif not own:
            logger.warning("The folder %s is empty. If it should hold a scan, copy it again.", folder)
    return [*absent, *_lone_scouts(beside, scans)]


def _way(root: Path, path: Path) -> Iterator[Path]:
    """From `root` down to `path`."""
    yield (place := root)
    for part in path.relative_to(root).parts:
        yield (place := place / part)


def _may_be_patients(
    folder: Path, files: Sequence[Path], neighbours: Mapping[Path, Sequence[Source]], scans: Sequence[Source]
) -> bool:
    """By its name, and by the folders and files with scans beside it."""
    name = stem(folder.name)
    is_for_masks = MASK_WORD.search(name.lower()) and not any(file.suffix.lower() == ".pdf" for file in files)
    if _NO_PATIENT.fullmatch(name) or is_for_masks or _is_viewer(folder, files):
        return False
    beside = [scan for own in neighbours.values() for scan in own]
    if len({scan.group for scan in beside}) > 1:
        return True
    if any(_ON_A_DISC.fullmatch(place.name) for place in neighbours):
        return False
    if len(beside) == len(scans):
        return True
    # One patient's folder, or a site with one patient? The subfolders of patients have the same names everywhere.
    elsewhere = {part for scan in scans if scan not in beside for part in scan.path.parts}
    inner = {part for place, own in neighbours.items() for part in own[0].path.relative_to(place).parts}
    is_named_by_id = any(patient_hash(place.name) == own[0].patient for place, own in neighbours.items())
    return is_named_by_id or (bool(inner & elsewhere) and elsewhere.isdisjoint(place.name for place in neighbours))


def _is_labels_or_output(files: Sequence[Path], labels: Collection[Path]) -> bool:
    return any(file in labels or _OUTPUT.fullmatch(file.name) for file in files)


def _why_absent(files: Sequence[Path], scans: Sequence[Source], *, is_patients: bool) -> str:
    """What a folder holds in place of its scan, or nothing if no scan is missing from it."""
    dicom = [header for header in map(read_header, files) if header.study or header.patient or header.kind == "scout"]
    if any(header.kind == "scout" and not _has_scan(header, scans) for header in dicom):
        return "scouts"
    if not is_patients:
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
    if header.study and (header.kind == "scout" or header.has_placeholder):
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
