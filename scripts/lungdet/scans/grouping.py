"""Sorting the files that are not volumes into DICOM series, broken scans, and files that are clearly not scans."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lungdet.scans.dicom import Frame, Header, read_header
from lungdet.scans.file_kinds import DICOM_SUFFIXES, PICTURE_SUFFIXES, FileKind, classify
from lungdet.scans.formats import MASK_WORD

_SKIPPED = {"scout": "scout(s)", "report": "DICOM file(s) without slices, such as reports", "stray": "other file(s)"}
_MIN_SLICES = 3
_MIN_PICTURE_SLICES = 20


@dataclass
class Series:
    """The files of a DICOM series, or of what is left of one."""

    first: Header
    files: list[Path] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    unplaced: int = 0  # the number of images without a usable position
    damaged: bool = False
    has_mixed_ids: bool = False  # its files differ in their PatientID

    @property
    def patient(self) -> str | None:
        """The hash of its PatientID. None if that is absent, or differs between its files."""
        return None if self.has_mixed_ids else self.first.patient

    @property
    def study(self) -> tuple[object, ...]:
        """Where an anonymiser has removed the study's UID, the folder stands for it."""
        return self.first.patient, self.first.study or self.first.path.parent

    @property
    def positions(self) -> set[tuple[float, ...]]:
        """The distinct places of its slices, in LPS mm."""
        return {frame.position for frame in self.frames}

    @property
    def is_ct_volume(self) -> bool:
        """Whether it is, or was, a stack of CT slices."""
        is_ct = self.first.modality == "CT" and not self.first.derived and self.first.kind != "picture"
        return is_ct and (len(self.positions) + self.unplaced >= _MIN_SLICES or self.damaged)

    @property
    def is_screenshot(self) -> bool:
        """Whether it is a picture or two, and not a stack that was exported as pictures."""
        return self.first.kind == "picture" and self.unplaced < _MIN_SLICES

    @property
    def folder(self) -> Path:
        """The folder that holds all its files, or its file if it has only one."""
        return Path(os.path.commonpath(self.files))


def sort_files(
    files: Sequence[Path], skipped: Counter[str], *, beside_volumes: bool = False
) -> tuple[list[Series], list[Path]]:
    """The series among the files of one folder, and the other files that may be scans but cannot be read.

    The files that are not scans are counted in `skipped`, by kind.
    """
    headers = [read_header(file) for file in files]
    found: dict[tuple[object, ...], Series] = {}
    for header in sorted(headers, key=lambda header: header.kind != "slices"):
        if header.kind in ("slices", "unplaced", "picture"):
            series = found.setdefault(_key(header), Series(header))
            series.files.append(header.path)
            series.frames += header.frames
            if not header.frames:
                series.unplaced += header.frame_count
    stacks = [series for series in found.values() if not series.is_screenshot]
    patterns = [{name_pattern(file) for file in series.files} for series in stacks]
    slice_names = set().union(*patterns)

    lost: list[Header] = []
    broken: list[Path] = []
    kinds = {header.path: classify(header.path) for header in headers if header.kind == "stray"}
    has_scans = bool(stacks) or beside_volumes
    for header in headers:
        kind = kinds.get(header.path)
        if header.kind == "damaged" or (kind and _is_lost_slice(header.path, kind, slice_names, has_scans)):
            lost.append(header)
        elif kind in ("scan", "locked") or (kind == "blank" and _is_numbered(header.path)):
            broken.append(header.path)
        elif header.kind in _SKIPPED:
            skipped[_SKIPPED[header.kind]] += 1
    if not has_scans and not lost:
        broken += _picture_stack(files)

    for header in lost:
        for series in _owners(header, stacks, patterns) or [_remains(header, found)]:
            series.files.append(header.path)
            series.damaged = True
    return list(found.values()), broken


def join_parts(found: Sequence[Series]) -> list[Series]:
    """A series may be spread over folders, and an anonymiser may have given its slices different PatientIDs.

    Where positions repeat, the part is a copy: a scan of its own.
    """
    parts: dict[tuple[object, ...], list[tuple[Series, set[tuple[float, ...]]]]] = defaultdict(list)
    for new in found:
        positions, first = new.positions, new.first
        candidates = parts[first.series, first.kind == "picture", first.derived]
        if not first.series:  # without a UID, nothing shows that two parts belong together
            candidates.append((new, positions))
            continue
        for part, taken in candidates:
            shared = len(taken & positions)
            is_seam = shared == 1 and min(len(taken), len(positions)) >= _MIN_SLICES
            if (not shared or is_seam) and _is_one_study(part, new):
                part.files += new.files
                part.frames += new.frames
                part.unplaced += new.unplaced
                part.damaged |= new.damaged
                part.has_mixed_ids |= first.patient != part.first.patient
                taken |= positions
                break
        else:
            candidates.append((new, positions))
    return [series for group in parts.values() for series, _ in group]


def _is_one_study(part: Series, new: Series) -> bool:
    """For two parts with one series UID. An anonymiser may also have given that to two people."""
    if part.first.patient == new.first.patient:
        return part.study == new.study
    numbers = {frame.number for frame in part.frames} - {None}
    is_together = part.first.path.parent == new.first.path.parent
    if not (is_together or (numbers and part.study[1] == new.study[1])):
        return False
    return numbers.isdisjoint(frame.number for frame in new.frames)


def _key(header: Header) -> tuple[object, ...]:
    """Screenshots and projections are kept apart from the slices whose series they share."""
    return header.series, header.patient, header.kind == "picture", header.derived


def name_pattern(path: Path) -> str:
    """A name with each decimal or hex number as 0, so that the names of a numbered set are equal."""
    return re.sub(r"[0-9a-fA-F]*\d[0-9a-fA-F]*", "0", path.name)


def _is_lost_slice(path: Path, kind: FileKind, slice_names: set[str], has_scans: bool) -> bool:
    """Whether a file that is not DICOM any more was probably a slice."""
    if name_pattern(path) in slice_names:
        return True
    if path.suffix.lower() in DICOM_SUFFIXES:
        return not slice_names or kind != "no_scan"
    is_slice_name = _is_numbered(path) and not re.fullmatch(r"\.[A-Za-z]\w*", path.suffix)
    if slice_names:
        return kind == "blank" and is_slice_name
    return not has_scans and (kind == "blank" or (kind in ("locked", "unknown") and is_slice_name))


def _is_numbered(path: Path) -> bool:
    return bool(re.search(r"\d", path.name))


def _owners(header: Header, stacks: Sequence[Series], patterns: Sequence[set[str]]) -> list[Series]:
    """The series that a lost file may be from. A header may end in the middle of its series' UID."""
    if header.series:
        exact = [series for series in stacks if series.first.series == header.series]
        return exact or [series for series in stacks if series.first.series.startswith(header.series)]
    name = name_pattern(header.path)
    return [series for series, names in zip(stacks, patterns, strict=True) if name in names] or list(stacks)


def _remains(header: Header, found: dict[tuple[object, ...], Series]) -> Series:
    """The series for a lost file of which no readable slice is left."""
    first = Header(header.path, "damaged", header.series, modality="CT")
    return found.setdefault(_key(first), Series(first))


def _picture_stack(files: Sequence[Path]) -> list[Path]:
    """The first of many numbered pictures, which are probably a scan exported as PNG, JPEG or TIFF."""
    pictures = [file for file in files if file.suffix.lower() in PICTURE_SUFFIXES]
    if not pictures or any(MASK_WORD.search(name.lower()) for name in pictures[0].parts[-3:]):
        return []
    pattern, count = Counter(map(name_pattern, pictures)).most_common(1)[0]
    if count < _MIN_PICTURE_SLICES:
        return []
    return [next(file for file in pictures if name_pattern(file) == pattern)]
