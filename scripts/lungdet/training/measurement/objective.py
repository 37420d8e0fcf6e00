"""The outline network's batches and loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from lungdet.geometry import voxel_spacing
from lungdet.measurement.crops import CROP_SHAPE, CROP_SIDE, centred_affine, crop_side_mm, grid_points, resample
from lungdet.preprocess.reconstruction import resliced, sharpened
from lungdet.records import Scan
from lungdet.training.augment.intensity import shift_density, smooth_noise, thicken_slices
from lungdet.training.loop import run_network
from lungdet.training.measurement import drawing
from lungdet.training.measurement.examples import TISSUE_HU, Background, Example

_BATCH = 8
_KINDS = {"real": 0.54, "enlarged": 0.04, "library": 0.1, "ellipsoid": 0.22, "mass": 0.07, "nothing": 0.03}
# Most crops fit their nodule, as a measurement's last pass does. The others are as far off as a first guess can be.
_GUESS_PROB, _FITTED, _GUESSED = 0.3, (0.035, 0.1), (0.14, 0.4)  # deviations: of the centre per length, of log length
_TILT, _STRETCH, _ZOOM = 0.2, 0.07, 0.08
_THICK_PROB, _SHARPEN_PROB, _NOISE_PROB, _NEIGHBOUR_PROB, _REAL_LUNG_PROB = 0.33, 0.2, 0.35, 0.12, 0.3
_SLICE_MM, _MASS_SLICE_MM, _OVERLAP_PROB = (1.8, 5.8), (2.0, 10.0), 0.12
_FADE_PROB, _FADE_FACTOR, _FADE_MIN_MM = 0.15, (0.16, 0.55), 6.0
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
    slice_mm: float


class OutlineObjective(nn.Module):
    """Draws a batch of real and drawn nodules, and returns the network's loss on it."""

    def __init__(
        self,
        network: nn.Module,
        examples: Sequence[Example],
        library: Sequence[Example],
        backgrounds: Sequence[Background],
        precision: str = "fp32",
    ) -> None:
        super().__init__()
        self.network, self.backgrounds, self.precision = network, backgrounds, precision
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
        hu, fractions, *sizes_mm = zip(*(self.sample(kind, rng) for kind in kinds), strict=True)
        logits = run_network(self.network, self.precision, torch.stack(hu), *torch.tensor(sizes_mm).float())
        return outline_loss(logits, torch.stack(fractions).to(logits.device))

    def sample(self, kind: str, rng: np.random.Generator) -> Sample:
        """One augmented crop. `kind` is a key of `_KINDS`, and the name of the method that draws it."""
        hu, fraction, voxel_mm, slice_mm = getattr(self, f"_{kind}")(rng)
        if rng.random() < _NEIGHBOUR_PROB and kind != "nothing":
            hu = drawing.draw_neighbour(hu, fraction, voxel_mm, rng)
        return Sample(_vary_intensity(hu, voxel_mm, rng), fraction, voxel_mm, slice_mm)

    def _real(self, rng: np.random.Generator) -> Sample:
        return _view(self.real.draw(rng), np.exp(rng.normal(0, _ZOOM)), rng)[0]

    def _enlarged(self, rng: np.random.Generator) -> Sample:
        return _view(self.large.draw(rng), rng.uniform(1.3, 3.5), rng)[0]

    def _library(self, rng: np.random.Generator) -> Sample:
        """A library block ends with its nodule's last slices, so it is faded into another lung."""
        example = self.library.draw(rng)
        (hu, fraction, voxel_mm, slice_mm), crop = _view(example, np.exp(rng.normal(0, _ZOOM)), rng)
        lung = self._lung(self.backgrounds, voxel_mm, rng)
        block, spacing = example.scan, voxel_spacing(example.scan.affine)
        indices = grid_points(CROP_SHAPE, np.linalg.inv(block.affine) @ crop)
        depth = torch.minimum(indices, torch.tensor(block.hu.shape) - 1 - indices)
        in_plane = (depth[..., :2].amin(-1) * spacing[0] / 2.5).clamp(0, 1)
        beyond_slices = (-depth[..., 2]).clamp(min=0)
        weight = in_plane * torch.exp(-((beyond_slices * spacing[2] / (0.55 * spacing[2] + 0.45)) ** 2))
        level = float(np.percentile(block.hu, 30))
        lung = lung + (level - lung.quantile(0.3)).clamp(-120, 120) * (-lung / 800).clamp(0, 1)
        return Sample(lung + weight * (hu - lung), fraction, voxel_mm, slice_mm)

    def _ellipsoid(self, rng: np.random.Generator) -> Sample:
        length = _log_uniform(_ELLIPSOID_MM, rng)
        offset, voxel_mm = _guess(length, rng)
        hosts = self.backgrounds if length < _LARGE_MM else self.chests
        lung = self._lung(hosts, voxel_mm, rng) if hosts and rng.random() < _REAL_LUNG_PROB else None
        axes = drawing.ellipsoid_axes(length, rng)
        hu, fraction, slice_mm = drawing.draw_ellipsoid(lung, voxel_mm, offset, axes, rng)
        return Sample(hu, fraction, voxel_mm, slice_mm)

    def _mass(self, rng: np.random.Generator) -> Sample:
        length = _log_uniform(_MASS_MM, rng)
        offset, voxel_mm = _guess(length, rng)
        chest, axes = self._lung(self.chests, voxel_mm, rng), drawing.ellipsoid_axes(1.1 * length, rng, 0.6)
        hu, fraction = drawing.draw_mass(chest, voxel_mm, offset, axes, rng)
        slice_mm = rng.uniform(*_MASS_SLICE_MM) if rng.random() < _THICK_PROB else rng.uniform(0.7, 2.5)
        return Sample(thicken_slices(hu, slice_mm / voxel_mm), fraction, voxel_mm, slice_mm)

    def _nothing(self, rng: np.random.Generator) -> Sample:
        voxel_mm = crop_side_mm(_log_uniform(_ELLIPSOID_MM, rng)) / CROP_SIDE
        hosts = self.chests if voxel_mm * CROP_SIDE > crop_side_mm(_LARGE_MM) else self.backgrounds
        if hosts and rng.random() < 0.85:
            host = hosts[int(rng.integers(len(hosts)))]
            hu = _surroundings(host, host.anywhere_mm, voxel_mm, rng)
        else:
            hu = torch.full(CROP_SHAPE, rng.choice([rng.uniform(-1000, -700), rng.uniform(-100, 100)]))
        return Sample(hu, torch.zeros(CROP_SHAPE), voxel_mm, _log_uniform((0.7, 6.0), rng))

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
        weights = np.array([one.length_mm**0.75 * (2.5 if _centre_hu(one) < _FAINT_HU else 1) for one in examples])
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
    scan = example.scan
    if rng.random() < _FADE_PROB and example.length_mm > _FADE_MIN_MM and example.is_free:
        scan = example.faded(rng.uniform(*_FADE_FACTOR), rng)
    scan = _vary_resolution(scan, rng)
    fraction = resample(example.outline.fraction, example.outline.affine, crop, mirror=False)
    slice_mm = zoom * voxel_spacing(scan.affine).max()
    return Sample(resample(scan.hu, scan.affine, crop), fraction, voxel_mm, slice_mm), crop


def _surroundings(host: Background, places: np.ndarray, voxel_mm: float, rng: np.random.Generator) -> Tensor:
    turn = Rotation.from_euler("z", rng.normal(0, _TILT)).as_matrix() * rng.choice([-1, 1], 3)
    crop = centred_affine(places[rng.integers(len(places))], turn * voxel_mm * np.exp(rng.normal(0, _ZOOM, 3)))
    return resample(host.scan.hu, host.scan.affine, crop)


def _vary_resolution(scan: Scan, rng: np.random.Generator) -> Scan:
    """Thicker slices or a sharper kernel, now and then."""
    chance = rng.random()
    if chance < _THICK_PROB:
        thickness_mm = rng.uniform(*_SLICE_MM)
        overlap = rng.uniform(0.3, 0.8) if rng.random() < _OVERLAP_PROB else 0.0
        return resliced(scan, thickness_mm, thickness_mm * (1 - overlap), rng.random())
    if chance > 1 - _SHARPEN_PROB:
        return sharpened(scan, rng.uniform(0.3, 1.2))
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
