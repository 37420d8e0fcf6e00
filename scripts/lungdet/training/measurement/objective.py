"""The outline network's batches and loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from lungdet.anatomy.sampling import axial_axis
from lungdet.geometry import coarser_affine, voxel_extent, voxel_spacing
from lungdet.measurement.crops import CROP_SHAPE, CROP_SIDE, centred_affine, crop_side_mm, grid_points, resample
from lungdet.records import Scan
from lungdet.scans.grid import Grid
from lungdet.training.augment.intensity import shift_density, smooth_noise
from lungdet.training.measurement import drawing
from lungdet.training.measurement.examples import TISSUE_HU, Background, Example

_BATCH = 8
_KINDS = {"real": 0.56, "enlarged": 0.03, "library": 0.1, "ellipsoid": 0.2, "mass": 0.07, "nothing": 0.04}
# Most crops fit their nodule, as a measurement's last pass does. The others are as far off as a first guess can be.
_GUESS_PROB, _FITTED, _GUESSED = 0.3, (0.035, 0.1), (0.14, 0.4)  # deviations: of the centre per length, of log length
_TILT, _STRETCH, _ZOOM = 0.2, 0.07, 0.08
_THICK_PROB, _SHARPEN_PROB, _NOISE_PROB, _NEIGHBOUR_PROB, _REAL_LUNG_PROB = 0.15, 0.2, 0.35, 0.12, 0.25
_NOISE_HU, _LUNG_SHIFT_HU, _TISSUE_SHIFT_HU = 70.0, 25.0, 25.0
_LEVELS_HU, _FINEST_GRAIN = (-850, 0), 0.93  # of lung and tissue; of noise, in voxels
_FAINT_HU, _LARGE_MM = -450, 18.0
_ELLIPSOID_MM, _MASS_MM = (4.0, 90.0), (25.0, 130.0)  # their lengths
_ATTEMPTS, _MIN_IN_LUNG = 5, 0.65
_BCE_WEIGHT, _VOLUME_WEIGHT = 5.0, 0.35


class Sample(NamedTuple):
    """A crop, and how much of each of its voxels the nodule fills."""

    hu: Tensor
    fraction: Tensor
    voxel_mm: float


class OutlineObjective(nn.Module):
    """Draws a batch of real and drawn nodules, and returns the network's loss on it."""

    def __init__(
        self,
        network: nn.Module,
        examples: Sequence[Example],
        library: Sequence[Example],
        backgrounds: Sequence[Background],
    ) -> None:
        super().__init__()
        self.network, self.backgrounds = network, backgrounds
        self.real, self.library = _Pool(examples), _Pool(library if backgrounds else [])
        self.large = _Pool([one for one in examples if one.length_mm > _LARGE_MM])
        self.chests = [one for one in backgrounds if one.is_chest]
        sources = {"enlarged": self.large.examples, "library": self.library.examples, "mass": self.chests}
        shares = _KINDS | {kind: 0.0 for kind, source in sources.items() if not source}
        chances = np.array(list(shares.values()))
        self.chances = chances / chances.sum()

    def forward(self, rng: np.random.Generator) -> Tensor:
        """The loss on one batch, whose kinds of crop are drawn by their shares."""
        kinds = rng.choice(list(_KINDS), _BATCH, p=self.chances)
        hu, fractions, voxels_mm = zip(*(self.sample(kind, rng) for kind in kinds), strict=True)
        device = next(self.network.parameters()).device
        logits = self.network(torch.stack(hu).to(device), torch.tensor(voxels_mm, dtype=torch.float32, device=device))
        return outline_loss(logits, torch.stack(fractions).to(device))

    def sample(self, kind: str, rng: np.random.Generator) -> Sample:
        """One augmented crop. `kind` is a key of `_KINDS`, and the name of the method that draws it."""
        hu, fraction, voxel_mm = getattr(self, f"_{kind}")(rng)
        if rng.random() < _NEIGHBOUR_PROB and kind != "nothing":
            hu = drawing.draw_neighbour(hu, fraction, voxel_mm, rng)
        return Sample(_vary_intensity(hu, voxel_mm, rng), fraction, voxel_mm)

    def _real(self, rng: np.random.Generator) -> Sample:
        return _view(self.real.draw(rng), np.exp(rng.normal(0, _ZOOM)), rng)[0]

    def _enlarged(self, rng: np.random.Generator) -> Sample:
        return _view(self.large.draw(rng), rng.uniform(1.3, 3.5), rng)[0]

    def _library(self, rng: np.random.Generator) -> Sample:
        """A library block ends with its nodule's last slices, so it is faded into another lung."""
        example = self.library.draw(rng)
        (hu, fraction, voxel_mm), crop = _view(example, np.exp(rng.normal(0, _ZOOM)), rng)
        lung = self._lung(self.backgrounds, voxel_mm, rng)
        block, spacing = example.scan, voxel_spacing(example.scan.affine)
        indices = grid_points(CROP_SHAPE, np.linalg.inv(block.affine) @ crop)
        depth = torch.minimum(indices, torch.tensor(block.hu.shape) - 1 - indices)
        in_plane = (depth[..., :2].amin(-1) * spacing[0] / 2.5).clamp(0, 1)
        beyond_slices = (-depth[..., 2]).clamp(min=0)
        weight = in_plane * torch.exp(-((beyond_slices * spacing[2] / (0.55 * spacing[2] + 0.45)) ** 2))
        level = float(np.percentile(block.hu, 30))
        lung = lung + (level - lung.quantile(0.3)).clamp(-120, 120) * (-lung / 800).clamp(0, 1)
        return Sample(lung + weight * (hu - lung), fraction, voxel_mm)

    def _ellipsoid(self, rng: np.random.Generator) -> Sample:
        length = _log_uniform(_ELLIPSOID_MM, rng)
        offset, voxel_mm = _guess(length, rng)
        hosts = self.backgrounds if length < _LARGE_MM else self.chests
        lung = self._lung(hosts, voxel_mm, rng) if hosts and rng.random() < _REAL_LUNG_PROB else None
        axes = drawing.ellipsoid_axes(length, rng)
        return Sample(*drawing.draw_ellipsoid(lung, voxel_mm, offset, axes, rng), voxel_mm)

    def _mass(self, rng: np.random.Generator) -> Sample:
        length = _log_uniform(_MASS_MM, rng)
        offset, voxel_mm = _guess(length, rng)
        chest, axes = self._lung(self.chests, voxel_mm, rng), drawing.ellipsoid_axes(1.1 * length, rng, 0.6)
        return Sample(*drawing.draw_mass(chest, voxel_mm, offset, axes, rng), voxel_mm)

    def _nothing(self, rng: np.random.Generator) -> Sample:
        voxel_mm = crop_side_mm(_log_uniform(_ELLIPSOID_MM, rng)) / CROP_SIDE
        hosts = self.chests if voxel_mm * CROP_SIDE > crop_side_mm(_LARGE_MM) else self.backgrounds
        if hosts and rng.random() < 0.85:
            host = hosts[int(rng.integers(len(hosts)))]
            hu = _surroundings(host, host.anywhere_mm, voxel_mm, rng)
        else:
            hu = torch.full(CROP_SHAPE, rng.choice([rng.uniform(-1000, -700), rng.uniform(-100, 100)]))
        return Sample(hu, torch.zeros(CROP_SHAPE), voxel_mm)

    def _lung(self, hosts: Sequence[Background], voxel_mm: float, rng: np.random.Generator) -> Tensor:
        """A crop without a nodule, whose middle is mostly lung."""
        middle = (slice(CROP_SIDE // 4, -CROP_SIDE // 4),) * 3
        enough = _MIN_IN_LUNG if voxel_mm > 1.3 else 0.85
        tried = []
        for _ in range(_ATTEMPTS):
            host = hosts[int(rng.integers(len(hosts)))]
            hu = _surroundings(host, host.lung_mm, voxel_mm, rng)
            tried.append((float((hu[middle] < TISSUE_HU).float().mean()), hu))
            if tried[-1][0] > enough:
                break
        return max(tried, key=lambda one: one[0])[1]


def outline_loss(logits: Tensor, fractions: Tensor) -> Tensor:
    """Cross-entropy, Dice and the relative volume error. Each is least where the probabilities equal the fractions."""
    probabilities, voxels = logits.sigmoid(), (1, 2, 3)
    overlap = 2 * (probabilities * fractions).sum(voxels) + 20
    dice = overlap / ((probabilities**2 + fractions**2).sum(voxels) + 20)
    volumes = fractions.sum(voxels)
    volume_error = ((probabilities.sum(voxels) + 1) / (volumes + 1)).log().abs() * (volumes > 0)
    cross_entropy = binary_cross_entropy_with_logits(logits, fractions)
    return _BCE_WEIGHT * cross_entropy + (1 - dice).mean() + _VOLUME_WEIGHT * volume_error.mean()


class _Pool:
    """Large and faint nodules are few and varied, so they are drawn more often."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples
        weights = np.array([one.length_mm**0.75 * (2 if _centre_hu(one) < _FAINT_HU else 1) for one in examples])
        self.chances = weights / weights.sum()

    def draw(self, rng: np.random.Generator) -> Example:
        return self.examples[rng.choice(len(self.examples), p=self.chances)]


def _centre_hu(example: Example) -> float:
    around = centred_affine(example.centre_mm, np.eye(3) * example.length_mm / 12, (3, 3, 3))
    return float(resample(example.scan.hu, example.scan.affine, around, (3, 3, 3)).mean())


def _guess(length_mm: float, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """The nodule's offset from the centre of a crop, and that crop's voxel size."""
    centre_error, length_error = _GUESSED if rng.random() < _GUESS_PROB else _FITTED
    side = crop_side_mm(length_mm * np.exp(rng.normal(0, length_error)))
    return (rng.normal(0, centre_error, 3) * (length_mm + 2)).clip(-0.22 * side, 0.22 * side), side / CROP_SIDE


def _view(example: Example, zoom: float, rng: np.random.Generator) -> tuple[Sample, np.ndarray]:
    """The example, turned, mirrored and `zoom` times as large, and the affine of that crop in its scan."""
    offset, voxel_mm = _guess(example.length_mm * zoom, rng)
    turn = Rotation.from_euler("zxy", [rng.uniform(0, 2 * np.pi), *rng.normal(0, _TILT, 2)]).as_matrix()
    warp = turn * rng.choice([-1, 1], 3) * np.exp(rng.normal(0, _STRETCH, 3)) / zoom
    crop = centred_affine(example.centre_mm - warp @ offset, warp * voxel_mm)
    scan = _vary_resolution(example.scan, rng)
    fraction = resample(example.outline.fraction, example.outline.affine, crop, mirror=False)
    return Sample(resample(scan.hu, scan.affine, crop), fraction, voxel_mm), crop


def _surroundings(host: Background, places: np.ndarray, voxel_mm: float, rng: np.random.Generator) -> Tensor:
    turn = Rotation.from_euler("z", rng.normal(0, _TILT)).as_matrix() * rng.choice([-1, 1], 3)
    crop = centred_affine(places[rng.integers(len(places))], turn * voxel_mm * np.exp(rng.normal(0, _ZOOM, 3)))
    return resample(host.scan.hu, host.scan.affine, crop)


def _vary_resolution(scan: Scan, rng: np.random.Generator) -> Scan:
    """Thicker slices or a sharper kernel, now and then."""
    chance = rng.random()
    axis = axial_axis(Grid(scan.hu.shape, scan.affine))
    merged = round(rng.uniform(2, 5) / voxel_extent(scan.affine)[2])
    if chance < _THICK_PROB and 1 < merged < scan.hu.shape[axis] / 4:
        first, factors = rng.integers(merged), np.where(np.arange(3) == axis, merged, 1)
        slices = np.moveaxis(scan.hu, axis, 0)[first:]
        slices = slices[: len(slices) // merged * merged].reshape(-1, merged, *slices.shape[1:]).mean(1)
        affine = coarser_affine(scan.affine, factors)
        affine[:3, 3] += first * scan.affine[:3, axis]
        return Scan(np.moveaxis(slices, 0, axis), affine)
    if chance > 1 - _SHARPEN_PROB:
        hu = scan.hu.astype(np.float32)
        blurred = ndimage.uniform_filter(hu, np.where(np.arange(3) == axis, 1, 3))
        return Scan(hu + rng.uniform(0.3, 1.2) * (hu - blurred), scan.affine)
    return scan


def _vary_intensity(hu: Tensor, voxel_mm: float, rng: np.random.Generator) -> Tensor:
    """Another depth of breath, dose of contrast agent and level of noise."""
    hu = shift_density(hu, rng.normal(0, _LUNG_SHIFT_HU), rng.normal(0, _TISSUE_SHIFT_HU), _LEVELS_HU)
    if rng.random() < _NOISE_PROB:
        grain = max(rng.uniform(0.6, 1.3) / voxel_mm, _FINEST_GRAIN)
        hu = hu + _NOISE_HU * rng.random() / max(1, voxel_mm) * smooth_noise(CROP_SHAPE, grain, rng)
    return hu


def _log_uniform(limits: tuple[float, float], rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(limits))))
