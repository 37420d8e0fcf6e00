"""What all forms of labels share: the ways to LPS millimetres, and the mark of a scan whose labels are unknown."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import transform_sizes
from lungdet.labels.tables import read_text
from lungdet.records import Case, Event, Findings, Source, Status
from lungdet.scans.grid import Grid


@dataclass(frozen=True, eq=False)
class Unlabelled(Case):
    """A scan that can be searched, but must never be trained on or scored as a healthy one."""

    reason: str = ""

    @property
    def problem(self) -> Event:
        return problem("no_labels", self.source, self.reason)


def problem(kind: str, source: Source, message: str, status: Status = "failed", **details: Any) -> Event:
    """An event that says which scan it is about, in its message and in `details["scan_id"]`."""
    return Event(kind, f"{source.scan_id}: {message}", status, {"scan_id": source.scan_id, **details})


def joined(*parts: Findings) -> Findings:
    parts = (Findings.of(), *parts)
    return Findings.of(np.concatenate([p.boxes for p in parts]), np.concatenate([p.labels for p in parts]))


def from_ras(boxes: np.ndarray) -> np.ndarray:
    return boxes * (-1, -1, 1, 1, 1, 1)


def from_voxels(boxes: np.ndarray, grid: Grid) -> np.ndarray:
    sizes = turned_sizes(boxes[:, 3:], grid.affine[:3, :3])
    return np.hstack([grid.to_world(boxes[:, :3]), sizes])


def turned_sizes(sizes: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """`transform_sizes` for boxes whose sides run along the columns of `axes`. A box without size stays so."""
    return transform_sizes(sizes, axes) * (sizes > 0).all(axis=1, keepdims=True)


def read_json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise LungdetError(f'{path} has "{max(keys, key=keys.count)}" twice in one object. Merge the two.')
        return dict(pairs)

    try:
        return json.loads(read_text(path), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise LungdetError(
            f"{path} is not JSON: {error.msg} at line {error.lineno}, column {error.colno}. Correct it there."
        ) from error
