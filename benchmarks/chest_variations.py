"""Other chests, made from a real one by code that training does not use. None of the changes is a mass."""

import numpy as np
import torch
from scipy import ndimage
from torch.nn.functional import grid_sample, interpolate

from lungdet.anatomy.lungs import lungs_of
from lungdet.geometry import coarser_affine, to_indices
from lungdet.preprocess.resampling import covering_grid, resample
from lungdet.records import Scan

_FIELD_STEP = 4  # voxels between the points at which the deformation is worked out


class Variations:
    """Holds a scan on a grid of `voxel_mm` whose axes run to the right, the front and the head."""

    def __init__(self, scan, voxel_mm=1.25):
        grid, lungs = covering_grid(scan, [voxel_mm] * 3), lungs_of(scan)
        self.hu, self.affine, self.voxel_mm = resample(scan, grid), grid.affine, voxel_mm
        points = to_indices(lungs.points(), grid.affine)
        self.low, self.size = points.min(0), np.ptp(points, axis=0)
        to_cells = np.linalg.solve(lungs.affine, grid.affine)
        in_lung = ndimage.affine_transform(lungs.mask, to_cells, output_shape=grid.shape, order=0)
        beside = (in_lung.cumsum(0, np.int16) > 0) & (in_lung[::-1].cumsum(0, np.int16)[::-1] > 0)
        heights = (np.arange(grid.shape[2]) - self.low[2]) / self.size[2]
        self.below = (in_lung.cumsum(2, np.int16) == 0) & in_lung.any(2, keepdims=True) & (heights < 0.45)
        self.below &= ndimage.minimum_filter(self.hu, 3) > -300
        soft = ndimage.uniform_filter(self.hu, round(4 / voxel_mm) | 1) > 5
        middle = np.abs(np.arange(grid.shape[0]) - self.low[0] - self.size[0] / 2)[:, None, None] < self.size[0] / 3.2
        self.blood = ndimage.binary_opening(soft & beside & middle & ~self.below, iterations=round(3 / voxel_mm))

    def draw(self, rng):
        """A scan, and the names of its changes."""
        hu, names = self.hu.copy(), []
        for change, probability in ((self._contrast, 0.5), (self._fat, 0.3), (self._stomach, 0.5)):
            if rng.random() < probability:
                change(hu, rng)
                names.append(change.__name__[1:])
        hu = self._deformed(hu, rng, names)
        if rng.random() < 0.1:
            hu = hu[:, ::-1]
            names.append("back to front")
        merged = max(1, round(rng.choice([1.25, 2.5, 3.75, 5]) / self.voxel_mm))
        hu = hu[..., : hu.shape[2] // merged * merged].reshape(*hu.shape[:2], -1, merged).mean(3)
        hu += rng.uniform(-0.8, 0.8) * (hu - ndimage.uniform_filter(hu, (3, 3, 1)))
        hu += rng.uniform(0, 35) * rng.standard_normal(hu.shape, np.float32)
        names.append(f"{merged * self.voxel_mm:g} mm")
        return Scan(hu.clip(-1024).astype(np.int16), coarser_affine(self.affine, np.array([1, 1, merged]))), names

    def _place(self, *shares):
        return self.low + self.size * shares

    def _contrast(self, hu, rng):
        """From none to an arterial phase."""
        hu[self.blood] = rng.choice([40, rng.uniform(100, 380)]) + 0.1 * (hu[self.blood] - 40)

    def _fat(self, hu, rng):
        """Under the left dome."""
        left = np.arange(len(hu))[:, None, None] < self._place(0.45, 0, 0)[0]
        hu[self.below & left & (hu < 150)] = rng.uniform(-120, -80)

    def _stomach(self, hu, rng):
        """A ball under the left dome, with gas over a level of fluid."""
        x, y, _ = self._place(rng.uniform(0.2, 0.35), rng.uniform(0.4, 0.6), 0).astype(int)
        radius = rng.uniform(25, 45) / self.voxel_mm
        centre = np.array([x, y, np.flatnonzero(self.below[x, y]).max(initial=0) - 0.75 * radius])
        voxels = np.argwhere(self.below)
        depths = radius - np.linalg.norm(voxels - centre, axis=1)
        hu[tuple(voxels[depths > 0].T)] = 25
        is_gas = (depths > 3 / self.voxel_mm) & (voxels[:, 1] > y + rng.uniform(-0.6, 0.5) * radius)
        hu[tuple(voxels[is_gas].T)] = -990

    def _deformed(self, hu, rng, names):
        shape = np.array(hu.shape)
        axes = [np.linspace(0, side - 1, side // _FIELD_STEP) for side in shape]
        points = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
        waves = sum(np.sin(points @ rng.normal(0, self.voxel_mm / 70, (3, 3)) + rng.uniform(0, 7, 3)) for _ in range(4))
        source = points + rng.uniform(0, 7) / self.voxel_mm * waves
        pushes = {  # the place, as shares of the lungs' box; the widths and the push in mm
            "high dome": ((rng.choice([0.25, 0.75]), 0.5, 0.3), (55, 70, 60), (0, 0, rng.uniform(15, 50))),
            "hump": ((rng.uniform(0.15, 0.85), rng.uniform(0.2, 0.8), 0.25), (25, 25, 35), (0, 0, rng.uniform(10, 30))),
            "unfolded arch": ((0.38, 0.42, 0.8), (28, 45, 28), (-rng.uniform(10, 28), -5, 8)),
            "winding aorta": ((0.38, 0.3, rng.uniform(0.3, 0.65)), (24, 24, 45), (-rng.uniform(10, 25), -6, 0)),
            "large heart": ((0.25, 0.7, 0.35), (45, 45, 40), (-rng.uniform(10, 30), -8, 0)),
        }
        for name, (shares, widths_mm, push_mm) in pushes.items():
            if rng.random() < 0.35:
                weight = np.exp(-(((points - self._place(*shares)) * self.voxel_mm / widths_mm) ** 2).sum(-1) / 2)
                source -= weight[..., None] * push_mm / self.voxel_mm
                names.append(name)
        coarse = torch.from_numpy((2 * source / (shape - 1) - 1)[..., ::-1].astype(np.float32)).movedim(-1, 0)
        stretched = np.round(shape * rng.uniform(0.88, 1.1, 3)).astype(int).tolist()
        grid = interpolate(coarse[None], stretched, mode="trilinear", align_corners=True).movedim(1, -1)
        return grid_sample(torch.from_numpy(hu)[None, None], grid, "bilinear", "border", True)[0, 0].numpy()
