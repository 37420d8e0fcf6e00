"""Air, tissue and the enclosed lungs on a coarse grid. It assumes nothing about the scan's orientation or scale."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from scipy import ndimage

from lungdet.anatomy.sampling import Region, evenly, take
from lungdet.geometry import coarser_affine
from lungdet.scans.grid import Grid
from lungdet.scans.hounsfield import AIR

TISSUE_HU = -400
_CELL_MM = 4.0
_CELLS = (40, 160)  # the fewest and the most along an axis
_MAX_POCKETS = 12  # the largest pockets of air are examined
_MIN_POCKET_SHARE = 0.05  # of the largest pocket of lung
_GAS_HU = -980  # the median of bowel gas, of the sinuses and of room air is lower; that of severe emphysema is -960
# For a pocket of air: (the least share of solid tissue around it, the fewest `walls`, its lowest median). The clearer
# one sign is, the less is asked of the others. Real lungs have a share of over 0.8, and tables under 0.5.
_LUNG_SIGNS = ((0.75, 3.9, _GAS_HU), (0.55, 3.0, -940))


@dataclass(frozen=True, eq=False)
class Segmentation:
    """One voxel from the centre of each cell of a coarse grid, and masks on that grid."""

    hu: np.ndarray
    grid: Grid
    indices: list[np.ndarray]  # for each axis, where the samples lie in the scan
    padding: np.ndarray  # outside the scanner's field of view
    air: np.ndarray  # air or lung, without thin layers and single voxels
    tissue: np.ndarray  # likewise
    walls: np.ndarray  # in how many of the six directions along the axes there is tissue

    @cached_property
    def lungs(self) -> np.ndarray:
        """The pockets of air that are thick, denser than gas and surrounded by tissue."""
        # Taking only their cores separates the lungs from the airways, and so from the room.
        labels, count = ndimage.label((neighbours(self.air) >= 23) & (self.walls >= 3))
        sizes = np.bincount(labels.ravel(), minlength=count + 1)
        boxes = ndimage.find_objects(labels)
        lungs = np.zeros(self.hu.shape, bool)
        largest, gas_hu = 0, -np.inf  # until the first lung is found
        for label in 1 + np.argsort(-sizes[1:], kind="stable")[:_MAX_POCKETS]:
            if sizes[label] < _MIN_POCKET_SHARE * largest:
                break
            box = tuple(slice(max(0, part.start - 4), part.stop + 4) for part in boxes[label - 1])
            core, hu, scanned = labels[box] == label, self.hu[box], ~self.padding[box]
            pocket = grown(core, 2)
            rim = grown(pocket, 2) & ~pocket & scanned
            enclosure = self.tissue[box][rim].mean() if rim.any() else 1.0
            walls, median = np.mean(self.walls[box][core]), float(np.median(hu[core]))
            signs = np.array([enclosure, walls, median])
            looks_like_lung = any((signs >= least).all() for least in _LUNG_SIGNS)
            if looks_like_lung and (median > gas_hu or sizes[label] > 0.4 * largest):
                lungs[box] |= grown(pocket & self.air[box], 1) & (hu < TISSUE_HU) & scanned
                if not largest:  # a small pocket that is much darker than the first lung is stomach or colon
                    largest, gas_hu = sizes[label], min(median - 60, -955)
        return lungs

    @property
    def lung_points(self) -> np.ndarray:
        """(N, 3): the centres of the lungs' cells, in LPS mm."""
        return self.grid.to_world(np.argwhere(self.lungs))

    @property
    def lung_like_share(self) -> float:
        """The share of the scan that has the density of lung, whether or not tissue surrounds it."""
        hu = self.hu[self.air]
        return len(hu) / self.hu.size if len(hu) and np.median(hu) > _GAS_HU else 0.0

    def around_lungs(self, shape: tuple[int, ...], margin_cells: int) -> Region:
        """The lungs' bounding box in the scan of this `shape`, or all of the scan if there are no lungs."""
        if not self.lungs.any():
            return tuple(slice(0, length) for length in shape)
        region = []
        for axis, length in enumerate(shape):
            cells = np.flatnonzero(self.lungs.any(axis=tuple({0, 1, 2} - {axis})))
            step = length / self.hu.shape[axis]
            start, stop = cells[0] - margin_cells, cells[-1] + 1 + margin_cells
            region.append(slice(max(0, int(start * step)), min(length, int(np.ceil(stop * step)))))
        return tuple(region)


def segment(hu: np.ndarray, grid: Grid) -> Segmentation:
    """Sample a scan in cells of about 4 mm, and classify them. The lungs are found on first use."""
    counts = np.clip(grid.spacing * grid.shape / _CELL_MM, *_CELLS).astype(int)
    indices = [evenly(length, count) for length, count in zip(hu.shape, counts, strict=True)]
    cells = np.ascontiguousarray(take(hu, indices))
    coarse = Grid(cells.shape, coarser_affine(grid.affine, np.divide(hu.shape, cells.shape)))

    blank = cells <= AIR
    if cells[0, 0, 0] < -900:  # other programs pad with -1000
        blank |= cells == cells[0, 0, 0]
    padding = grown(neighbours(blank) == 27, 1)
    dark = neighbours(cells < TISSUE_HU)
    air, tissue = (dark > 19) & ~padding, dark < 6
    return Segmentation(cells, coarse, indices, padding, air, tissue, _walls(tissue))


def neighbours(mask: np.ndarray) -> np.ndarray:
    """How many of the 27 cells around each cell are set. The outermost cells are repeated."""
    count = np.pad(mask.view(np.uint8), 1, mode="edge")
    count = count[:-2] + count[1:-1] + count[2:]
    count = count[:, :-2] + count[:, 1:-1] + count[:, 2:]
    return count[:, :, :-2] + count[:, :, 1:-1] + count[:, :, 2:]


def grown(mask: np.ndarray, cells: int) -> np.ndarray:
    """The mask dilated by a cube."""
    for _ in range(cells):
        mask = neighbours(mask) > 0
    return mask


def _walls(tissue: np.ndarray) -> np.ndarray:
    count = np.zeros(tissue.shape, np.uint8)
    for axis, length in enumerate(tissue.shape):
        place = np.arange(length, dtype=np.int16).reshape(np.roll([-1, 1, 1], axis))
        found = tissue.any(axis, keepdims=True)
        first = np.where(found, tissue.argmax(axis, keepdims=True), length).astype(np.int16)
        last = np.where(found, length - 1 - np.flip(tissue, axis).argmax(axis, keepdims=True), -1).astype(np.int16)
        count += place > first
        count += place < last
    return count


def dilated(mask: np.ndarray) -> np.ndarray:
    """The mask with one more layer of voxels."""
    return reduce(np.logical_or, _with_neighbours(mask))


def eroded(mask: np.ndarray) -> np.ndarray:
    """The mask without its outer layer, also where it touches the array's edge."""
    return reduce(np.logical_and, _with_neighbours(mask))


def _with_neighbours(mask: np.ndarray) -> list[np.ndarray]:
    """The mask, and the mask moved by one voxel in each direction. Nothing is set outside it."""
    padded, middle = np.pad(mask, 1), slice(1, -1)
    views = [mask]
    for moved in (slice(None, -2), slice(2, None)):
        views += [padded[moved, middle, middle], padded[middle, moved, middle], padded[middle, middle, moved]]
    return views
