"""The values that pass between the layers. All geometry here is in LPS millimetres."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

Status = Literal["ok", "recovered", "degenerate", "failed"]


def patient_hash(name: str) -> str:
    """What stands for a patient in splits and weights files."""
    return hashlib.sha256(name.strip().encode(errors="backslashreplace")).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Findings:
    """The boxes of one scan: labelled ones, which all score 1, or detected ones, best first."""

    boxes: np.ndarray  # (N, 6) float64: centre, then size
    labels: np.ndarray  # (N,) int64 class indices
    scores: np.ndarray  # (N,) float64

    @classmethod
    def of(cls, boxes: ArrayLike = (), labels: ArrayLike | None = None, scores: ArrayLike | None = None) -> Self:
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
        return self.boxes[:, :3]

    @property
    def diameters(self) -> np.ndarray:
        """The mean of each box's three sides."""
        return self.boxes[:, 3:].mean(axis=1)


@dataclass(frozen=True)
class Event:
    """Something a user should know about: one line of health.jsonl."""

    kind: str
    message: str
    status: Status = "ok"  # what it makes of its scan; "ok" is a warning
    details: dict[str, Any] = field(default_factory=dict)  # plain, finite JSON values


@dataclass(frozen=True)
class Source:
    """Where a scan lies. Finding one reads no voxels."""

    scan_id: str
    path: Path  # the file, or the folder of a DICOM series
    files: tuple[Path, ...] = ()  # the files of a DICOM series
    patient: str | None = None  # a `patient_hash`, where the patient is known

    @property
    def group(self) -> str:
        """The patient or, where that is unknown, the scan itself: what a split never divides."""
        return self.patient or patient_hash(self.scan_id)

    @property
    def identities(self) -> set[str]:
        """Every hash by which a weights file may know this scan's patient."""
        return {self.group}


@dataclass(frozen=True, eq=False)
class Scan:
    """A CT volume as it was acquired."""

    hu: np.ndarray  # (i, j, k), int16 or float32, all finite
    affine: np.ndarray  # (4, 4): the index of a voxel's centre to LPS mm
    events: tuple[Event, ...] = ()


@dataclass(frozen=True, eq=False)
class Case:
    """A scan with its labels."""

    source: Source
    nodules: Findings = field(default_factory=Findings.of)
    excluded: Findings = field(default_factory=Findings.of)  # neither nodule nor background


@dataclass(frozen=True, eq=False)
class Result:
    """What the detector made of one scan. Read `status` before `findings`."""

    source: Source
    findings: Findings = field(default_factory=Findings.of)
    events: tuple[Event, ...] = ()

    @property
    def status(self) -> Status:
        """The worst that any event says."""
        worst_first: tuple[Status, ...] = ("failed", "degenerate", "recovered")
        return next((status for status in worst_first if any(e.status == status for e in self.events)), "ok")

    @property
    def warnings(self) -> list[str]:
        """What limits the result, or was repaired, without making it unusable."""
        return [event.message for event in self.events if event.status in ("ok", "recovered")]

    @property
    def error(self) -> str:
        """Why the scan is degenerate or failed; empty otherwise."""
        return " ".join(event.message for event in self.events if event.status in ("degenerate", "failed"))
