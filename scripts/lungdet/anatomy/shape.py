"""Measurements of the lungs in the patient's frame: their size, whether they are a pair, and where they are cut."""

from dataclasses import dataclass

import numpy as np

from lungdet.anatomy.segmentation import Segmentation

_MAX_POINTS = 12_000
_BINS = 20
_PAIR_GAP = 0.62  # between two lungs, the cross-section falls below this share of the smaller lung's largest
_MIN_PARTS = (0.06, 0.2)  # of the volume. Less above a break may be the airways, and less below it the bowel
_TAIL = 0.005  # of the volume, left out at each end of a span: the trachea, and stray cells


@dataclass(frozen=True, eq=False)
class LungShape:
    """Of both lungs together."""

    volume_ml: float
    size_mm: np.ndarray  # width, depth and height. The width of a pair is measured from one lung to the other
    pair_axis: int | None  # the patient's axis (0 left, 1 posterior, 2 superior) along which two lungs lie, if any
    smaller_share: float  # of the volume, in the smaller lung
    is_interrupted: bool  # the lungs' cross-section shrinks to little between their top and their base, and grows again
    top_to_base: float  # how far a pair reaches from its midline near the top, over how far near the base
    lies_along_y: bool  # the body leaves the scan at its front and back, and not at its top and bottom
    face_cm2: np.ndarray  # (3, 2): the area of lung on the first and last slice across each of the array's axes
    cut_cm2: np.ndarray  # (3,): the area of lung that ends at the scan's edge, facing along each of the patient's axes


def measure_lungs(segmentation: Segmentation) -> LungShape | None:
    """None if there is too little lung to measure."""
    lungs, grid = segmentation.lungs, segmentation.grid
    cells = np.flatnonzero(lungs)
    if len(cells) < _BINS**2:
        return None
    # Random points within the cells, as a regular grid would beat against the histograms' bins.
    rng = np.random.default_rng(0)
    indices = np.column_stack(np.unravel_index(cells[rng.integers(len(cells), size=_MAX_POINTS)], lungs.shape))
    points = grid.to_world(indices + rng.uniform(-0.5, 0.5, indices.shape))

    # A patient may lie turned about the long axis.
    turns = np.radians(np.arange(0, 180, 15))
    directions = np.vstack([np.c_[np.cos(turns), np.sin(turns), 0 * turns], [0, 0, 1]])
    gaps = [_gap(along) for along in (directions @ points.T).astype(np.float32)]
    best = int(np.argmin([gap for gap, _, _ in gaps[:-1]]))  # the direction that best separates two lungs
    lengthwise_gap, lengthwise_share, waist = gaps[-1]
    has_waist = lengthwise_gap < _PAIR_GAP / 2
    if gaps[best][0] > _PAIR_GAP or (has_waist and lengthwise_share > 0.3):
        best = -1  # from the feet to the head
    gap, smaller_share, midline = gaps[best]
    pair_axis = int(np.abs(directions[best]).argmax()) if gap <= _PAIR_GAP else None
    across = directions[best if pair_axis in (0, 1) else 0]
    x, y, z = np.array([across, [-across[1], across[0], 0], [0, 0, 1]]) @ points.T

    sideways = np.abs(x - midline)
    base, top = np.quantile(z, [0.1, 0.9])
    cell_cm2 = grid.spacing.prod() / grid.spacing / 100
    faces = np.array([[lungs.take(end, axis).sum() for end in (0, -1)] for axis in range(3)]) * cell_cm2[:, None]
    patient_axes = np.abs(grid.affine[:3, :3]).argmax(axis=0)
    cut = np.bincount(patient_axes, faces.sum(1) + _cells_at_padding(segmentation) * cell_cm2, 3)
    tissue = np.array([[segmentation.tissue.take(end, axis).mean() for end in (0, -1)] for axis in range(3)])
    at_y, at_z = tissue[patient_axes == 1], tissue[patient_axes == 2]
    return LungShape(
        volume_ml=len(cells) * abs(float(np.linalg.det(grid.affine[:3, :3]))) / 1000,
        size_mm=np.array([_span(x), _span(y), _span(z)]),
        pair_axis=pair_axis,
        smaller_share=smaller_share if pair_axis is not None else 0.0,
        is_interrupted=bool(has_waist and _MIN_PARTS[0] < np.mean(z > waist) < 1 - _MIN_PARTS[1]),
        top_to_base=_ends(sideways[z >= top])[1] / _ends(sideways[z <= base])[1],
        lies_along_y=bool(at_y.size and at_z.size and at_y.min() > 0.1 + 1.5 * at_z.max()),
        face_cm2=faces,
        cut_cm2=cut,
    )


def _ends(values: np.ndarray) -> tuple[float, float]:
    ordered, skipped = np.sort(values), int(_TAIL * len(values))
    return float(ordered[skipped]), float(ordered[-1 - skipped])


def _span(values: np.ndarray) -> float:
    low, high = _ends(values)
    return high - low


def _gap(along: np.ndarray) -> tuple[float, float, float]:
    """The deepest valley in the cross-section along a direction (1 is none), the smaller side's share, its place."""
    ordered = np.sort(along)
    edges = np.linspace(*_ends(ordered), _BINS + 1)
    area = np.diff(np.searchsorted(ordered, edges))
    peaks = np.minimum(np.maximum.accumulate(area), np.maximum.accumulate(area[::-1])[::-1])
    valley = int(np.argmax(peaks - area))
    if peaks[valley] < 0.15 * area.max():  # an airway or a fold, not a second lung
        return 1.0, 0.0, float(edges.mean())
    share = (area[:valley].sum() + area[valley] / 2) / area.sum()
    return float(area[valley] / peaks[valley]), float(min(share, 1 - share)), float(edges[valley : valley + 2].mean())


def _cells_at_padding(segmentation: Segmentation) -> np.ndarray:
    """For each axis, how many faces of lung cells touch the padding around the field of view."""
    lungs, padding = segmentation.lungs, segmentation.padding
    if not padding.any():
        return np.zeros(3)
    # A bulla can be as dark as padding, but lies inside the body.
    padding = padding & (segmentation.walls < 6)
    pairs = ((np.moveaxis(lungs, axis, 0), np.moveaxis(padding, axis, 0)) for axis in range(3))
    return np.array([np.count_nonzero(a[1:] & b[:-1]) + np.count_nonzero(a[:-1] & b[1:]) for a, b in pairs])
