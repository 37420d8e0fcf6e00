"""The data types that the packages share. All geometry here is in LPS millimetres."""

import re
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from lungdet.geometry import transform_points
from lungdet.identities import lidc_patients, patient_hash, text_hash
from lungdet.row_keys import row_key

Status = Literal["ok", "recovered", "degenerate", "failed"]
# What weights are for: nodules in human lungs, other lesions in human chests, or scans of anything else.
Domain = Literal["lung_nodules", "chest", "other"]

_UID = re.compile(r"[012]\.\d+\.[\d.]{16,}\d")
_LIDC_PATIENT = re.compile(r"LIDC[-_ ]IDRI[-_ ](\d{4})(?!\d)", re.IGNORECASE)
_COLUMNS_BEFORE_VERDICT = 10  # of `Measurement`. Newer ones come last, so that no column of findings.csv ever moves


@dataclass(frozen=True, eq=False)
class Findings:
    """The boxes of one scan: labels, which all have the score 1, or detections, highest score first."""

    boxes: np.ndarray  # (N, 6) float64: centre, then size
    labels: np.ndarray  # (N,) int64 class indices
    scores: np.ndarray  # (N,) float64

    @classmethod
    def of(cls, boxes: ArrayLike = (), labels: ArrayLike | None = None, scores: ArrayLike | None = None) -> Self:
        """From lists or arrays. By default the class is 0 and the score 1."""
        rows = np.asarray(boxes, dtype=np.float64).reshape(-1, 6)
        return cls(
            rows,
            np.zeros(len(rows), np.int64) if labels is None else np.asarray(labels, np.int64),
            np.ones(len(rows)) if scores is None else np.asarray(scores, np.float64),
        )

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.boxes[rows], self.labels[rows], self.scores[rows])

    @property
    def centres(self) -> np.ndarray:
        """(N, 3)."""
        return self.boxes[:, :3]

    @property
    def diameters(self) -> np.ndarray:
        """The mean of each box's three sides."""
        return (self.boxes[:, 3] + self.boxes[:, 4] + self.boxes[:, 5]) / 3


@dataclass(frozen=True, eq=False)
class Outline:
    """The shape of one finding, on a small grid of its own. A voxel is inside if its fraction is over 0.5."""

    fraction: np.ndarray  # (X, Y, Z) float32 from 0 to 1: the share of each voxel that is inside
    affine: np.ndarray  # (4, 4): the index of a voxel's centre to LPS mm


class PackedOutline(Outline):
    """An outline that is kept compressed, in steps of 1/255, so that those of a whole cohort fit in memory."""

    shape: tuple[int, ...]
    data: bytes

    def __init__(self, fraction: np.ndarray, affine: np.ndarray) -> None:
        steps = fraction.view(np.uint8) * 255 if fraction.dtype == bool else np.ceil(fraction.clip(0, 1) * 255 - 0.5)
        vars(self).update(affine=affine, shape=fraction.shape, data=zlib.compress(steps.astype(np.uint8).tobytes()))

    @property
    def fraction(self) -> np.ndarray:  # type: ignore[override]
        """Unpacked at each use."""
        return self.unpack(self.data, self.shape)

    @staticmethod
    def unpack(data: bytes, shape: Sequence[int]) -> np.ndarray:
        """From the bytes that the journal stores too."""
        return np.frombuffer(zlib.decompress(data), np.uint8).reshape(shape) / np.float32(255)


@dataclass(frozen=True)
class Column:
    """How one field of `Measurement` is shown to people."""

    title: str
    unit: str = ""
    decimals: int | None = None  # for a float


def _column(title: str, unit: str = "", decimals: int | None = None) -> Any:
    return field(default=None, metadata={"column": Column(title, unit, decimals)})


@dataclass(frozen=True, eq=False)
class Measurement:
    """What was measured of one finding. None means not measured, and `note` then says why.

    A field that is declared with `_column` is a column of findings.csv and is kept in the journal. Add new ones
    after the others.
    """

    side: str | None = _column("Side")  # the patient's "left" or "right"
    slice: int | None = _column("Slice")  # as the user's viewer numbers it
    volume_mm3: float | None = _column("Volume", "mm³", 1)
    diameter_mm: float | None = _column("Diameter", "mm", 2)  # of a ball of the same volume
    long_axis_mm: float | None = _column("Long axis", "mm", 2)  # on the axial slice where the finding is largest
    short_axis_mm: float | None = _column("Short axis", "mm", 2)
    mean_hu: float | None = _column("Mean", "HU", 1)
    type: str | None = _column("Type")  # "solid", "part-solid" or "ground-glass"
    solid_mm: float | None = _column("Solid part", "mm", 2)  # its long axis
    calcified: bool | None = _column("Calcified")
    note: str | None = None  # why the measurement is empty, or a doubt about it
    outline: Outline | None = field(default=None, repr=False)
    long_axis_points_mm: np.ndarray | None = field(default=None, repr=False)  # (2, 3): the end points
    short_axis_points_mm: np.ndarray | None = field(default=None, repr=False)
    # Each of these is the largest of its values in the axial, the coronal and the sagittal plane.
    mean_axis_mm: float | None = _column("Mean axis", "mm", 2)  # of the long and the short axis
    solid_mean_mm: float | None = _column("Solid mean", "mm", 2)
    longest_axis_mm: float | None = _column("Longest axis", "mm", 2)

    @classmethod
    def columns(cls) -> dict[str, Column]:
        """The fields that are columns of findings.csv, in order."""
        return {one.name: one.metadata["column"] for one in fields(cls) if "column" in one.metadata}

    def values(self) -> dict[str, Any]:
        """The value of each column as a plain Python value, rounded as in every file."""
        values = {}
        for name, column in self.columns().items():
            value = getattr(self, name)
            if isinstance(value, np.generic):
                value = value.item()
            if value is not None and column.decimals is not None:
                value = round(value, column.decimals)
            values[name] = value
        return values


@dataclass(frozen=True)
class Event:
    """A warning or an error that the user should see. Each is one line of health.jsonl."""

    kind: str
    message: str
    status: Status = "ok"  # the status that it gives its scan; "ok" and "recovered" are warnings
    details: dict[str, Any] = field(default_factory=dict)  # plain, finite JSON values

    @property
    def is_error(self) -> bool:
        """Whether it makes its scan unusable. Any other event is a warning."""
        return self.status in ("degenerate", "failed")


@dataclass(frozen=True)
class ScanInfo:
    """Whose scan it is, when it was taken and how, as the results may show it. None means not known, or not shown."""

    patient: str | None = None
    day: int | None = None  # since the patient's first scan in this run
    date: str | None = None  # ISO
    series_number: int | None = None
    slice_mm: float | None = None
    kernel: str | None = None


@dataclass(frozen=True)
class Source:
    """The id and the files of a scan, without its voxels."""

    scan_id: str
    path: Path  # the file, or the folder of a DICOM series
    files: tuple[Path, ...] = ()  # the files of a DICOM series
    patient: str | None = None  # a `patient_hash`, where the patient is known
    study: str = ""  # the StudyInstanceUID of a DICOM series
    original: "Source | None" = field(default=None, repr=False)  # where the id and the path above are a pseudonym
    info: ScanInfo = field(default=ScanInfo(), compare=False, kw_only=True)  # `with_visits` fills it in

    @property
    def real(self) -> "Source":
        """The scan under its own name, for reading its files. Nothing of it may reach a message or an output."""
        return self.original or self

    @property
    def group(self) -> str:
        """One hash for all spellings of the patient's id, or of the scan's id if the patient is unknown."""
        spelled, *others = self.patient_hashes
        return others[0] if others else spelled

    @property
    def patient_hashes(self) -> list[str]:
        """The parts of the `patient_hash`. An older split.json gives only the first."""
        return (self.patient or patient_hash(self.real.scan_id)).split("+")

    @property
    def uid_hashes(self) -> set[str]:
        """Those of the UIDs in the scan's id."""
        return set(map(text_hash, _UID.findall(self.real.scan_id)))

    @property
    def identities(self) -> set[str]:
        """Every hash that this scan's patient is known by. Two scans that share one overlap.

        They come from the patient's id, from a UID in the scan's id, and from an LIDC-IDRI patient or series that is
        named in the scan's id or path.
        """
        hashes = {*self.patient_hashes, *self.uid_hashes}
        # Many patients may share a folder, so only the nearest name counts, and only if LIDC-IDRI has it.
        candidates = sorted(hashes)
        for name in (self.real.scan_id, *reversed(self.real.path.parts)):
            lidc_ids = [f"LIDC-IDRI-{number}" for number in _LIDC_PATIENT.findall(name)]
            candidates += map(text_hash, [*_UID.findall(name), *lidc_ids])
        lidc = lidc_patients()
        return hashes.union(next((lidc[candidate] for candidate in candidates if candidate in lidc), ()))


def patient_groups(sources: Sequence[Source]) -> list[str]:
    """A key for each scan. Scans of one patient share it, however the patient's id is spelled.

    The key is the hash of one of the spellings in use, not `Source.group`. Splits and bootstrap samples follow the
    sorted keys, and must stay the same for a given seed so that older checkpoints can resume.
    """
    known = {part: source.group for source in sources if len(parts := source.patient_hashes) > 1 for part in parts}
    groups = [s.group if len(s.patient_hashes) > 1 else known.get(s.group, s.group) for s in sources]
    spellings = defaultdict(set)
    for group, source in zip(groups, sources, strict=True):
        spellings[group].add(source.patient_hashes[0])
    return [min(spellings[group]) for group in groups]


@dataclass(frozen=True, eq=False)
class Lungs:
    """Where a scan's lungs are, as masks on a grid of about 4 mm."""

    mask: np.ndarray
    air: np.ndarray  # the lungs, and the air beside them that may be a lung too: a pneumothorax, or a last open lobe
    tissue: np.ndarray  # the solid parts of the body
    affine: np.ndarray  # (4, 4): the index of a cell's centre to LPS mm

    def points(self, mask: np.ndarray | None = None) -> np.ndarray:
        """(N, 3): the centres of the lungs' cells in LPS mm, or of those in another of the masks."""
        return transform_points(np.argwhere(self.mask if mask is None else mask), self.affine)

    @property
    def volume_ml(self) -> float:
        """That of the lungs."""
        return float(self.mask.sum() * abs(np.linalg.det(self.affine[:3, :3])) / 1000)


@dataclass(frozen=True, eq=False)
class Scan:
    """A CT volume as it was acquired."""

    hu: np.ndarray  # (i, j, k), int16 or float32, all finite
    affine: np.ndarray  # (4, 4): the index of a voxel's centre to LPS mm
    events: tuple[Event, ...] = ()
    lungs: Lungs | None = None  # as the checks of a chest found them. Read them with `lungs_of`
    info: ScanInfo = ScanInfo()  # that of its `Source`


@dataclass(frozen=True)
class ScanProfile:
    """The range of each quantity in training scans that are not human chests. New scans are checked against it."""

    voxel_mm: tuple[float, float]  # the voxel's shortest side
    low_hu: tuple[float, float]  # the 1st percentile
    high_hu: tuple[float, float]  # the 99th percentile
    noise_hu: tuple[float, float]
    blank_end: tuple[float, float] = (0.0, 0.0)  # the largest share of an axis that is padding which cuts the body


Cells = Mapping[str, str]  # a row of a table, by its headings


@dataclass(frozen=True, eq=False)
class Review:
    """The rows of one scan in a reviewed findings.csv, as they were typed."""

    rows: tuple[Cells, ...]  # all of them, the rejected findings too
    of_nodules: tuple[tuple[Cells, ...], ...]  # those of each nodule: several, if rows were merged
    is_blind: bool = False  # whether they name the scan by its pseudonym


@dataclass(frozen=True, eq=False)
class Case:
    """A scan with its labels."""

    source: Source
    nodules: Findings = field(default_factory=Findings.of)
    excluded: Findings = field(default_factory=Findings.of)  # neither nodule nor background
    outlines: tuple[Outline | None, ...] = ()  # one for each nodule, or none at all; on the label file's own grid
    unsized: tuple[int, ...] = ()  # the indices of the nodules that are only points, and have an assumed size
    as_given: Findings | None = None  # the nodules, where points among them have been measured since
    review: Review | None = None

    def outline(self, index: int) -> Outline | None:
        """That of one nodule, if its label has one."""
        return self.outlines[index] if self.outlines else None


@dataclass(frozen=True, eq=False)
class Result:
    """The detections and events of one scan. Check `status` and `warnings` before you use `findings`."""

    source: Source
    findings: Findings = field(default_factory=Findings.of)
    events: tuple[Event, ...] = ()
    # One for each detection at or over the threshold: entry i belongs to findings[i].
    measurements: tuple[Measurement, ...] = ()
    reviewed_numbers: tuple[int, ...] = ()  # of the findings, where they come from a review
    reviewed_cells: tuple[Mapping[str, Any], ...] = ()  # what that review adds to each of `rows`

    patient = property(lambda self: self.source.info.patient)
    day = property(lambda self: self.source.info.day)
    date = property(lambda self: self.source.info.date)
    series_number = property(lambda self: self.source.info.series_number)
    slice_mm = property(lambda self: self.source.info.slice_mm)
    kernel = property(lambda self: self.source.info.kernel)

    @property
    def numbers(self) -> Sequence[int]:
        """The number of each finding: from 1, or as in the review that it comes from."""
        return self.reviewed_numbers[: len(self.findings)] or range(1, len(self.findings) + 1)

    @property
    def status(self) -> Status:
        """The worst status of its events."""
        worst_first: tuple[Status, ...] = ("failed", "degenerate", "recovered")
        return next((status for status in worst_first if any(e.status == status for e in self.events)), "ok")

    @property
    def usable(self) -> bool:
        """False for a degenerate or failed scan, in which no findings does not mean no nodules."""
        return self.status in ("ok", "recovered")

    @property
    def warning_events(self) -> list[Event]:
        """The events behind `warnings`."""
        return [event for event in self.events if not event.is_error]

    @property
    def warnings(self) -> list[str]:
        """Messages about what limits the result or was repaired. The result is still usable."""
        return [event.message for event in self.warning_events]

    @property
    def error(self) -> str:
        """Why the scan is degenerate or failed; empty otherwise."""
        return " ".join(event.message for event in self.events if event.is_error)

    def rows(self, scan_name: str | None = None) -> list[dict[str, Any]]:
        """This scan's rows of findings.csv, with None for an empty cell. Without findings there is still one row."""
        indices = range(len(self.measurements)) or [None]
        rows = [self._row(index, scan_name or self.source.scan_id) for index in indices]
        for row, cells in zip(rows, self.reviewed_cells, strict=False):
            row.update(cells)
        return rows

    def _row(self, index: int | None, scan_name: str) -> dict[str, Any]:
        row: dict[str, Any] = {"scan_id": self.source.scan_id, "status": self.status}
        row["warnings"] = " ".join(self.warnings) or None
        row |= dict.fromkeys(["finding", "coordX", "coordY", "coordZ", "score", "label"])
        measurement, box_mm = Measurement(), None
        if index is not None:
            row["finding"] = self.numbers[index]
            row["coordX"], row["coordY"], row["coordZ"] = self.findings.centres[index].round(2).tolist()
            row["score"] = round(float(self.findings.scores[index]), 4)
            row["label"] = int(self.findings.labels[index])
            measurement = self.measurements[index]
            box_mm = round(float(self.findings.diameters[index]), 2) or None
        note = measurement.note if self.usable else f"No usable result, so nodules may be missing. {self.error}"
        values = list(measurement.values().items())
        row |= dict(values[:_COLUMNS_BEFORE_VERDICT])
        row |= {"verdict": None, "note": note or None, "box_mm": box_mm, "scan_name": scan_name}
        row["row_key"] = row_key(self.source.scan_id, dict(values))
        return row | vars(self.source.info) | dict(values[_COLUMNS_BEFORE_VERDICT:])
