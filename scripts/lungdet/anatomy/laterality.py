"""Whether the spine lies where the header has the back, and the heart on the side that it calls left."""

import numpy as np
from scipy import ndimage

from lungdet.anatomy.segmentation import TISSUE_HU, Segmentation
from lungdet.records import Event

# The lungs' box is sampled on a fixed grid: to the left, to the back, and to the head. All below counts its cells.
_SHAPE = (80, 40, 40)
_HEART_ROWS, _HEART_SLICES = range(4, 28), range(8, 28)
_ARCH_SLICES = range(24, 36)
_MIDDLE = slice(32, 48)  # the gap between the lungs reaches into these columns
_TRACHEA_HU, _TRACHEA_CELLS, _TRACHEA_ROWS = -600, range(4, 60), range(10, 28)
_BESIDE_TRACHEA = 10
_MIN_ROWS = 100  # of those that cross both lungs
_MIRRORED_UNDER = -2.0
_BONE_HU, _END_SLICES, _END_ROWS = 130, np.r_[:6, -6:0], 14  # no heart with contrast agent reaches those slices
_MIN_SPINE_CELLS, _SPINE_PER_BREASTBONE = 150, 2.0


def check_laterality(cells: Segmentation, name: str) -> list[Event]:
    """Disease can push the heart aside, so the aortic arch has a say too. For a scan that shows a pair of lungs."""
    low, high = np.quantile(cells.lung_points, [0.005, 0.995], axis=0)
    axes = [np.linspace(start, stop, count) for start, stop, count in zip(low, high, _SHAPE, strict=True)]
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 3)
    indices = cells.grid.to_indices(points).T
    hu = ndimage.map_coordinates(cells.hu, indices, np.float32, order=1, mode="nearest").reshape(_SHAPE)
    lungs = ndimage.map_coordinates(cells.lungs.view(np.uint8), indices, np.float32, order=1).reshape(_SHAPE) > 0.5

    front, back = _bone_in_middle(hu)
    if front > max(_MIN_SPINE_CELLS, _SPINE_PER_BREASTBONE * back):
        message = (
            f"{name} shows the spine in front. Its front and back seem to be swapped, and then so are the coordinates "
            "of its findings: convert it again from DICOM."
        )
        return [Event("odd_orientation", message)]
    heart = _heart_offset(lungs)
    if heart >= 0 or heart + _arch_offset(hu) >= _MIRRORED_UNDER:
        return []
    message = (
        f"{name} shows the heart on the right. Its left and right may be swapped, and then so are the coordinates of "
        "its findings: convert it again from DICOM. Situs inversus or a displaced heart looks the same."
    )
    return [Event("mirrored", message)]


def _bone_in_middle(hu: np.ndarray) -> tuple[int, int]:
    """How many cells of bone lie between the lungs' tops and bases, at the front and at the back."""
    bone = hu[_MIDDLE][..., _END_SLICES] > _BONE_HU
    return int(bone[:, :_END_ROWS].sum()), int(bone[:, -_END_ROWS:].sum())


def _heart_offset(lungs: np.ndarray) -> float:
    """How far the middle of the mediastinum lies to the left of that of the chest."""
    lungs = ndimage.binary_opening(lungs, np.ones((3, 3, 1)))  # without the airways
    offsets = []
    for row in _HEART_ROWS:
        for level in _HEART_SLICES:
            columns = np.flatnonzero(lungs[:, row, level])
            gaps = np.diff(columns) * (columns[:-1] < _MIDDLE.stop) * (columns[1:] > _MIDDLE.start)
            if gaps.max(initial=0) > 1:
                right, left = columns[gaps.argmax()], columns[gaps.argmax() + 1]
                offsets.append((right + left - columns[0] - columns[-1]) / 2)
    return float(np.median(offsets)) if len(offsets) >= _MIN_ROWS else 0.0


def _arch_offset(hu: np.ndarray) -> float:
    """How much more tissue lies to the left of the trachea than to its right. 0 if no trachea is seen."""
    offsets = []
    for level in _ARCH_SLICES:
        if trachea := _trachea(hu[..., level]):
            column, row = trachea
            tissue = (hu[:, row - 1 : row + 2, level] > TISSUE_HU).mean(axis=1)
            left = tissue[column + 1 : column + 1 + _BESIDE_TRACHEA]
            right = tissue[column - _BESIDE_TRACHEA : column]
            offsets.append(left.sum() - right.sum())
    return float(np.median(offsets)) if offsets else 0.0


def _trachea(hu: np.ndarray) -> tuple[int, int] | None:
    """The column and row of the largest small pocket of air in the middle of a slice."""
    labels, _ = ndimage.label(hu < _TRACHEA_HU)
    sizes = np.bincount(labels.ravel())
    for label in np.argsort(-sizes, kind="stable"):
        if label and sizes[label] in _TRACHEA_CELLS:
            column, row = np.argwhere(labels == label).mean(axis=0).round().astype(int).tolist()
            if _MIDDLE.start <= column <= _MIDDLE.stop and row in _TRACHEA_ROWS:
                return column, row
    return None
