"""What all label formats share: the records that they give, the user's options, and the ways to LPS millimetres."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from lungdet.errors import LungdetError
from lungdet.geometry import RAS_TO_LPS, transform_boxes, transform_sizes
from lungdet.records import Case, Cells, Event, Findings, Outline, Source, Status
from lungdet.scans.grid import Grid

ASSUMED_DIAMETER_MM = 10.0  # of a nodule without a size; LUNA16 uses the same
MOST_ANNOTATIONS = 5000  # in one scan
INCOMPLETE = "INCOMPLETE"  # starts the name or description of an export that may lack nodules

# "excluded" is neither nodule nor background, and so is "hidden" (in Slicer). "rejected" is background.
Role = Literal["nodule", "excluded", "hidden", "rejected"]


@dataclass(frozen=True)
class LabelOptions:
    """The keys that say how labels are read. None means that the key was not given."""

    min_readers: int | None = None
    structures: tuple[str, ...] | None = None
    coordinates: str | None = None
    classes: tuple[str, ...] | None = None
    value_names: Mapping[int, str] = field(default_factory=dict)  # of mask values, from a dataset.json

    @property
    def has_classes(self) -> bool:
        """Whether the user named several classes, so that each label needs one."""
        return len(self.classes or ()) > 1


@dataclass(slots=True, eq=False)  # not frozen, which is several times slower to make, as a table may have 300,000
class Annotation:
    """One row, point, box or outline, as one reader gave it."""

    box: np.ndarray  # centre and size in LPS mm
    measured: bool = True  # if not, the size is the assumed one
    role: Role = "nodule"
    names: tuple[str, ...] = ()  # what `structures` and `classes` may call it; messages show the first
    label: int | None = None  # a class number that the file states
    value: int | None = None  # a mask's value: the first class is 1
    reader: str = ""
    votes: int = 1  # how many readers it stands for
    nodule: str = ""  # where the file says which annotations are one nodule
    layer: str = ""  # annotations of one layer of a mask are different nodules, however close they are
    outline: np.ndarray | None = None  # its points in LPS mm, if it was drawn on one slice
    draw: Callable[[], Outline | None] = lambda: None  # gives its voxels; called only for nodules, never for organs
    rows: tuple[Cells, ...] = ()  # its rows in a review
    volume_mm3: float = 0.0  # of its voxels, if it has any
    # These count only if its structure is taken as nodules.
    is_speck: bool = False  # a stray part of that structure, which becomes an excluded finding
    warning: Event | None = None
    problem: str = ""  # a message, if it is not understood. Its scan is then set aside


@dataclass(frozen=True, eq=False)
class Content:
    """What one file says about one scan."""

    annotations: Sequence[Annotation] = ()
    # What its names are. "structures" must be chosen from; "segments" and "values" may be organs; "notes" are not.
    naming: Literal["structures", "segments", "values", "notes"] = "notes"
    names: Sequence[tuple[str, ...]] = ()  # of all its structures, the empty ones too
    readers: int = 0  # how many read the scan, where the file says so
    reader: str = ""  # who made the file, where its path says so
    used_coordinates: bool = False  # whether the key `coordinates` applied to it
    rows: tuple[Cells, ...] = ()  # all of the scan's, in a review
    warning: Event | None = None


@dataclass(frozen=True, eq=False)
class DrawnOn:
    """What a DICOM label file says about its scan, beside the series."""

    study: str = ""
    spaces: frozenset[str] = frozenset()  # its FrameOfReferenceUIDs
    # Each reads SOPInstanceUIDs, with the index of a frame where the file gives one.
    images: Callable[[], set[tuple[str, int | None]]] = set  # those that its frames, contours or shapes lie on
    listed: Callable[[], set[tuple[str, int | None]]] = set  # all that it mentions


@dataclass(frozen=True, eq=False)
class Labels:
    """A label file, or the rows of a table that bear one name. Reading is put off until its scan is known."""

    path: Path
    read: Callable[[Source | None], Content]  # None where the scans are not at hand
    where: str = ""  # for messages, if more than the path; never with a name that may be a PatientID
    name: str = ""  # the scan's name in a table
    quotable: bool = False  # whether a message may repeat that name, if it matches no scan
    series: tuple[str, ...] = ()  # the SeriesInstanceUIDs that it refers to
    names_slice: bool = False  # if so, `series` holds the SOPInstanceUID of one slice instead
    drawn_on: DrawnOn | None = None
    patient: str = ""
    # A "copy" gives way to the LIDC XML that it was made from, and a "companion" to any other labels of its scan.
    rank: Literal["original", "ordinary", "copy", "companion"] = "ordinary"
    form: str = ""  # the name of its format
    error: str = ""  # why the file cannot be read, where that is known already
    is_review: bool = False  # rows of a table of detections with verdicts, such as findings.csv
    is_export: bool = False  # a file that lungdet wrote. A scan may lack one for many reasons other than health
    unreviewed: str = ""  # why it says nothing about its scan
    keys: tuple[str, ...] = ()  # the hashes of the scan's id in the row_key of a review
    is_added: bool = False  # its rows were all typed into a review
    is_blind: bool = False  # it names its scan by a pseudonym

    def __str__(self) -> str:
        return self.where or str(self.path)

    @classmethod
    def unreadable(cls, path: Path, error: str, **fields: Any) -> "Labels":
        """Labels that raise `error` when they are read."""

        def read(_: Source | None) -> Content:
            raise LungdetError(error)

        return cls(path, read, error=error, **fields)


@dataclass(frozen=True, eq=False)
class Unlabelled(Case):
    """A scan that can be searched, but must never be trained on or scored as a healthy one."""

    reason: str = ""

    @property
    def problem(self) -> Event:
        """The reason, as an event that fails the scan."""
        return problem("no_labels", self.source, self.reason)


def problem(kind: str, source: Source, message: str, status: Status = "failed", **details: Any) -> Event:
    """An event that says which scan it is about, in its message and in `details["scan_id"]`."""
    return Event(kind, f"{source.scan_id}: {message}", status, {"scan_id": source.scan_id, **details})


def require_scan(source: Source | None, path: Path) -> Source:
    """For a label file at `path` that cannot be placed without its scan."""
    if source is None:
        raise LungdetError(f"{path} gives positions in pixels, which need the scans. Give them with --dataset_dir.")
    return source


def require_complete(description: str, path: Path) -> None:
    """A mask or SEG that lungdet exported says in its `description` if it lacks a finding."""
    if description.startswith(INCOMPLETE):
        raise LungdetError(
            f"{path} is an export that lacks the findings that could not be outlined, so they would be background. "
            "Use the reviewed findings.csv, or add them to the mask in a viewer."
        )


def listed(names: Sequence[str], most: int = 20, between: str = ", ") -> str:
    """The first `most` names for a message, and a count of the rest."""
    if len(names) > most:
        names = [*names[:most], f"and {len(names) - most} more"]
    return between.join(names)


def place_text(box: np.ndarray) -> str:
    """A box's centre, for a message."""
    return f"LPS ({', '.join(f'{value:.0f}' for value in box[:3])}) mm"


def findings_of(annotations: Sequence[Annotation]) -> Findings:
    """Their boxes and classes. One without a class gets 0."""
    return Findings.of([a.box for a in annotations], [a.label or 0 for a in annotations])


def joined(*parts: Findings) -> Findings:
    """All their boxes and classes, in order. Scores are not kept."""
    parts = (Findings.of(), *parts)
    return Findings.of(np.concatenate([p.boxes for p in parts]), np.concatenate([p.labels for p in parts]))


def cube(centre: ArrayLike, side: float = ASSUMED_DIAMETER_MM) -> np.ndarray:
    """(6,): a box as its centre and size."""
    return np.append(centre, [side] * 3)


def box_around(points: np.ndarray, margin: ArrayLike = 0.0) -> np.ndarray:
    """`margin` is added to each side's length."""
    low, high = points.min(axis=0), points.max(axis=0)
    return np.concatenate([(low + high) / 2, high - low + margin])


def from_ras(boxes: np.ndarray) -> np.ndarray:
    """(N, 6) boxes from RAS to LPS. Their sizes stay as given, even if invalid."""
    return np.hstack([transform_boxes(boxes, RAS_TO_LPS)[:, :3], boxes[:, 3:]])


def from_voxels(boxes: np.ndarray, grid: Grid) -> np.ndarray:
    """(N, 6) boxes from the voxels of `grid` to LPS mm."""
    sizes = turned_sizes(boxes[:, 3:], grid.affine[:3, :3])
    return np.hstack([grid.to_world(boxes[:, :3]), sizes])


def turned_sizes(sizes: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """`transform_sizes` for boxes whose sides run along the columns of `axes`. A box without size stays so."""
    return transform_sizes(sizes, axes) * (sizes > 0).all(axis=1, keepdims=True)
