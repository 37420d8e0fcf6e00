"""The patients whose scan is missing: folders and archives that stand beside those with scans, and hold none."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.identities import patient_hash
from lungdet.records import Source
from lungdet.scans.dicom import Header, read_header
from lungdet.scans.formats import MASK_WORD, stem
from lungdet.scans.grouping import name_pattern

logger = logging.getLogger(__name__)

# Folders that studies and patients' discs keep beside the scans.
_NOT_A_PATIENT = re.compile(
    r"(doc|documentation|note|report|table|result|output|out|export|figure|picture|plot|log|model|checkpoint|cache|"
    r"script|code|src|notebook|config|metadata|split|markup|contour|xml|json|csv|mlrun|viewer|bin|lib|jre|"
    r"plugin|resource|help|tmp|temp|html|letter|clinical|original|derivative|phenotype|sourcedata|"
    r"(reader|rad|rater)[ _-]?\d+)s?|imagests|ihe_pdi|__pycache__|lost\+found|@eadir|\$recycle\.bin",
    re.IGNORECASE,
)
_DISC_FOLDER = re.compile(r"dicom|dcm|images?", re.IGNORECASE)
_OUTPUT_FILE = re.compile(r"lungdet\.log|model\.pt|checkpoint\.pt|[0-9a-f]{32}\.np[yz]")


@dataclass(frozen=True)
class AbsentScan(Source):
    """Stands for a scan that should be there, so that its patient gets a `failed` row."""

    holds: str = "nothing"  # what is there instead

    @property
    def error(self) -> LungdetError:
        """What reading the scan raises."""
        return LungdetError(
            f"{self.path} holds {self.holds}, but no CT scan. Copy the patient's scan there, or move it away."
        )


def absent_scans(
    root: Path, folders: Sequence[Path], files: Sequence[Path], scans: Sequence[Source], skip: Collection[Path]
) -> list[AbsentScan]:
    """`folders` and `files` are all under `root`, and `scans` what was found. `skip` are known to be labels."""
    scans_under = defaultdict(list)  # by folder, or by a volume's own file
    for scan in scans:
        ends = {scan.path, *(file.parent for file in scan.files)}
        for place in {place for end in ends for place in _path_from(root, end)}:
            scans_under[place].append(scan)
    children: dict[Path, dict[Path, list[Source]]] = defaultdict(dict)
    for place, own_scans in scans_under.items():
        children[place.parent][place] = own_scans

    used = {file for scan in scans for file in (scan.path, *scan.files)}
    unused = [file for file in files if file not in used]
    candidates, loose_files = _folders_without_scans(root, folders, unused, scans_under)
    name_counts = Counter(folder.name for folder in candidates)
    absent = []
    for folder, contents in candidates.items():
        siblings = children[folder.parent]
        if any(file in skip or _OUTPUT_FILE.fullmatch(file.name) for file in contents):
            is_patient = False
        elif folder.parent not in scans_under or name_pattern(folder) in map(name_pattern, siblings):
            is_patient = True  # p4 beside p3
        else:
            is_patient = name_counts[folder.name] == 1 and _may_be_patient(folder, contents, siblings, scans)
        if holds := _describe_contents(contents, scans, is_patient=is_patient):
            absent.append(AbsentScan(stem(folder.name), folder, holds=holds))
        elif not contents:
            logger.warning("The folder %s is empty. If it should hold a scan, copy it again.", folder)
    return absent + _lone_scouts(loose_files, scans)


def _path_from(root: Path, path: Path) -> list[Path]:
    """`root`, each folder on the way down, and `path`."""
    return list(accumulate(path.relative_to(root).parts, Path.joinpath, initial=root))


def _folders_without_scans(
    root: Path, folders: Sequence[Path], files: Sequence[Path], with_scans: Collection[Path]
) -> tuple[dict[Path, list[Path]], list[Path]]:
    """The topmost such folders, each with all its files, and the remaining files, which lie beside scans."""
    patterns = {(len(place.parts), name_pattern(place)) for place in with_scans}
    patient_counts = Counter(one.parent for one in folders if (len(one.parts), name_pattern(one)) in patterns)

    def topmost(folder: Path) -> Path | None:
        for place in _path_from(root, folder):
            is_site = patient_counts[place] >= 2  # its subfolders are named like patients, so each counts by itself
            if place not in with_scans and not is_site:
                return place
        return None

    contents: dict[Path, list[Path]] = {top: [] for top in map(topmost, folders) if top}
    loose_files = []
    for file in files:
        if top := topmost(file.parent):
            contents[top].append(file)
        else:
            loose_files.append(file)
    return contents, loose_files


def _may_be_patient(
    folder: Path, files: Sequence[Path], siblings: Mapping[Path, Sequence[Source]], scans: Sequence[Source]
) -> bool:
    """Judge a folder by its name, and by its `siblings`: the folders and files with scans beside it."""
    name = stem(folder.name)
    is_for_masks = MASK_WORD.search(name.lower()) and not any(file.suffix.lower() == ".pdf" for file in files)
    if _NOT_A_PATIENT.fullmatch(name) or is_for_masks or _is_viewer(folder, files):
        return False
    nearby = [scan for own in siblings.values() for scan in own]
    if len({scan.group for scan in nearby}) > 1:  # it lies among several patients
        return True
    if any(_DISC_FOLDER.fullmatch(place.name) for place in siblings):
        return False
    if len(nearby) == len(scans):
        return True
    if any(patient_hash(place.name) == own[0].patient for place, own in siblings.items()):  # named by PatientID
        return True
    # One patient's folder, or a site with one patient? The subfolders of patients have the same names everywhere.
    names_elsewhere = {part for scan in scans if scan not in nearby for part in scan.path.parts}
    inner_names = {part for place, own in siblings.items() for part in own[0].path.relative_to(place).parts}
    sibling_names = {place.name for place in siblings}
    return bool(inner_names & names_elsewhere) and not sibling_names & names_elsewhere


def _is_viewer(folder: Path, files: Sequence[Path]) -> bool:
    """Patients' discs bring a viewer under any name. The top folder of a disc holds programs too."""
    names = {file.name.lower() for file in files if file.parent == folder}
    has_program = any(name.endswith((".exe", ".dll", ".jar")) for name in names)
    return has_program and names.isdisjoint(("dicomdir", "autorun.inf"))


def _describe_contents(files: Sequence[Path], scans: Sequence[Source], *, is_patient: bool) -> str:
    """What a folder holds in place of its scan. Empty if no scan is missing from it."""
    dicom = [header for header in map(read_header, files) if header.study or header.patient or header.kind == "scout"]
    if any(header.kind == "scout" and not _has_scan(header, scans) for header in dicom):
        return "scouts"
    if not is_patient or any(_has_scan(header, scans) for header in dicom):
        return ""
    if dicom:
        return "DICOM files"
    return f"{len(files)} other file(s)" if files else "nothing"


def _has_scan(header: Header, scans: Sequence[Source]) -> bool:
    """Whether a DICOM file belongs with a scan that was found. A scout was taken for a CT of its own study."""
    if header.study and any(scan.study == header.study for scan in scans):
        return True
    if header.study and (header.kind == "scout" or header.has_placeholder):
        return False
    return bool(header.patient) and any(scan.patient == header.patient for scan in scans)


def _lone_scouts(files: Sequence[Path], scans: Sequence[Source]) -> list[AbsentScan]:
    """Where patients share a folder: one row for each patient who has only scouts."""
    seen = {scan.patient for scan in scans}
    absent = []
    for header in map(read_header, files):
        is_new_patient = header.patient and header.patient not in seen
        if header.kind == "scout" and is_new_patient and not _has_scan(header, scans):
            seen.add(header.patient)
            absent.append(AbsentScan(header.path.name, header.path, (), header.patient, holds="a scout"))
    return absent
