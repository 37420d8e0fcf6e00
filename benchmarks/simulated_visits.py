"""Later visits made from one real scan: another breath, pose and reconstruction, with real nodules pasted in."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn.functional import grid_sample, interpolate

from lungdet.anatomy.lungs import lungs_of
from lungdet.followup.images import between_sides
from lungdet.geometry import RAS_TO_LPS, shifted_affine, to_indices, transform_points, voxel_spacing
from lungdet.labels.tables.reading import read_table
from lungdet.records import Scan
from lungdet.training.augment.stamps import Stamp, cut_out

_BUMPS, _BUMP_WIDTH_MM = 24, 35.0
_CLEARANCE_MM = 14.0  # between the edges of two nodules


@dataclass(frozen=True)
class Protocol:
    """How a visit is scanned. The defaults leave the scan as it is."""

    slice_mm: float | None = None
    pixel_scale: float = 1.0
    kernel: float = 0.0  # over 0 sharpens, and under 0 softens
    noise_hu: float = 0.0
    contrast_hu: float = 0.0  # added to all that is solid in and between the lungs, and a fifth of it to pasted nodules
    heights: tuple[float, float] = (0.0, 1.0)  # the part that is scanned, from the feet


@dataclass(frozen=True)
class Nodule:
    """One that is pasted. `centre` is in the original scan."""

    stamp: Stamp
    centre: np.ndarray
    is_solid: bool
    scale: float = 1.0  # of its diameter; 0 leaves it out


class Motion:
    """A breath that moves the diaphragm by `breath_mm`, smooth bumps, a turn and another table position."""

    def __init__(self, scan: Scan, rng: np.random.Generator, breath_mm: float, strength: float = 1.0) -> None:
        points = lungs_of(scan).points()
        self.centre, self.top, self.back = points.mean(0), points[:, 2].max(), points[:, 1].max()
        self.size, self.breath_mm = np.ptp(points, axis=0), breath_mm
        self.bumps, self.pushes = rng.choice(points, _BUMPS), strength * rng.normal(0, 2, (_BUMPS, 3))
        self.turn = Rotation.from_rotvec(strength * rng.uniform(-1, 1, 3) * (4, 4, 7), degrees=True).as_matrix()
        self.shift = strength * rng.uniform(-1, 1, 3) * (30, 100, 400)

    def to_original(self, points: np.ndarray) -> np.ndarray:
        points = (points - self.shift - self.centre) @ self.turn + self.centre
        depth = ((self.top - points[:, 2]) / self.size[2]).clip(0)
        front = (self.back - points[:, 1]) / self.size[1]
        sideways = (self.centre[0] - points[:, 0]) / self.size[0]
        breath = np.column_stack([0.3 * sideways * depth, 0.3 * front, depth**1.5 * (1.2 - 0.5 * front)])
        weights = np.exp(-((points[:, None] - self.bumps) ** 2).sum(2) / (2 * _BUMP_WIDTH_MM**2))
        return points + self.breath_mm * breath + weights @ self.pushes

    def from_original(self, points: np.ndarray) -> np.ndarray:
        moved = points + self.shift
        for _ in range(40):
            moved = moved + (points - self.to_original(moved)) @ self.turn.T
        return moved


def visit(scan: Scan, motion: Motion, protocol: Protocol, nodules: Sequence[Nodule], rng: np.random.Generator) -> Scan:
    """`scan` must be axial. Its own nodules move and stretch with the lung; the pasted ones keep their shape."""
    own_mm = voxel_spacing(scan.affine)[2]
    slice_mm = protocol.slice_mm or own_mm
    affine = scan.affine @ np.diag([protocol.pixel_scale, protocol.pixel_scale, slice_mm / own_mm, 1])
    box = np.stack(np.meshgrid(*(np.linspace(0, side - 1, 5) for side in scan.hu.shape)), -1).reshape(-1, 3)
    ends = to_indices(motion.from_original(transform_points(box, scan.affine)), affine).round(3)
    start, stop = np.floor(ends.min(0)), np.ceil(ends.max(0)) + 1
    start[2], stop[2] = np.round(start[2] + (stop[2] - start[2]) * np.array(protocol.heights))
    shape, affine = tuple((stop - start).astype(int)), shifted_affine(affine, start)

    hu = _moved(_enhanced(scan, protocol.contrast_hu), motion, shape, affine, _across_slice(slice_mm, own_mm))
    lung = (hu + 1000) * (1 - 0.8 * motion.breath_mm / motion.size[2]) - 1000  # a deeper breath thins the lung
    hu += (lung - hu) * ((-500 - hu) / 200).clip(0, 1)
    for nodule in nodules:
        if nodule.scale:
            _paste(hu, affine, nodule, motion, protocol.contrast_hu / 5)
    hu += protocol.noise_hu * rng.standard_normal(shape, np.float32)
    if protocol.kernel:
        hu += protocol.kernel * (hu - ndimage.gaussian_filter(hu, (0.8, 0.8, 0) / voxel_spacing(affine)))
    return Scan(hu.clip(-1024, 3000).round().astype(np.int16), affine)


def _enhanced(scan: Scan, contrast_hu: float) -> Scan:
    if not contrast_hu:
        return scan
    lungs = lungs_of(scan)
    inner = ndimage.binary_erosion(between_sides(lungs.mask, lungs.affine)).astype(np.float32)
    inside = ndimage.affine_transform(inner, np.linalg.inv(lungs.affine) @ scan.affine, 0, scan.hu.shape, order=1)
    return Scan(scan.hu + contrast_hu * inside * ((scan.hu + 850) / 890).clip(0, 1), scan.affine)


def _across_slice(slice_mm: float, own_mm: float) -> np.ndarray:
    """The offsets to average over, so that slices of `own_mm` become as thick as `slice_mm`."""
    width = np.sqrt(max(slice_mm**2 - own_mm**2, 0))
    count = max(1, int(np.ceil(width / 1.2)))
    return ((np.arange(count) + 0.5) / count - 0.5) * width


def _moved(scan: Scan, motion: Motion, shape: tuple, affine: np.ndarray, offsets_mm: np.ndarray) -> np.ndarray:
    axes = [np.linspace(0, side - 1, 48) for side in shape]
    coarse = transform_points(np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 3), affine)
    frame = to_indices(motion.to_original(coarse), scan.affine) / (np.array(scan.hu.shape) - 1) * 2 - 1
    field = torch.from_numpy(frame[:, ::-1].T.reshape(1, 3, 48, 48, 48).astype(np.float32))
    points = interpolate(field, shape, mode="trilinear", align_corners=True).movedim(1, -1)
    values = torch.from_numpy(np.array(scan.hu, np.float32, order="C"))[None, None]
    step = torch.tensor([2 / (scan.hu.shape[2] - 1) / voxel_spacing(scan.affine)[2], 0, 0], dtype=torch.float32)
    samples = (grid_sample(values, points + mm * step, "bilinear", "border", True) for mm in offsets_mm.tolist())
    return sum(samples)[0, 0].numpy() / len(offsets_mm)


def _paste(hu: np.ndarray, affine: np.ndarray, nodule: Nodule, motion: Motion, enhancement_hu: float) -> None:
    stamp, centre, spacing = nodule.stamp, motion.from_original(nodule.centre[None])[0], voxel_spacing(affine)
    reach = (nodule.scale * max(stamp.excess.shape) * 0.7 + 3) / spacing
    low, high = ((to_indices(centre, affine) + side * reach).clip(0, hu.shape).astype(int) for side in (-1, 1))
    block = hu[tuple(map(slice, low, high))]
    offsets = transform_points(np.indices(block.shape).reshape(3, -1).T + low, affine) - centre
    samples = []
    for mm in _across_slice(spacing[2], 1.0):
        indices = (offsets + np.array([0, 0, mm])) @ motion.turn / nodule.scale + stamp.middle
        samples.append(ndimage.map_coordinates(stamp.excess, indices.T, order=1))
    excess = np.mean(samples, 0).reshape(block.shape) * (1 + enhancement_hu / 850)
    block += excess * ((20 - block) / 870).clip(0, 1)  # it displaces air, and not vessels or the wall


def cube_stamps(data: Path, part: str) -> list[tuple[Stamp, bool]]:
    """The outlined nodules of 4 to 22 mm in one part of luna_cubes, each with whether its readers called it solid."""
    folder = data / "luna_cubes"
    table = read_table(folder / "nodules.csv", ["name", "part", "texture", "diameter_mm"])
    stamps = []
    columns = table.text("name"), table.text("part"), table.numbers("texture"), table.numbers("diameter_mm")
    for name, own_part, texture, diameter_mm in zip(*columns, strict=True):
        if own_part == part and 4 <= diameter_mm <= 22:
            image, outline = (nibabel.load(folder / kind / f"{name}.nii.gz") for kind in ("images", "outlines"))
            assert np.allclose(voxel_spacing(RAS_TO_LPS @ image.affine), 1)
            stamp = cut_out(image.get_fdata(), outline.get_fdata() > 0.5, np.ones(3), np.ones(3))
            stamps.append((stamp, bool(texture > 3.67)))
    return stamps


def scattered(
    scan: Scan, stamps: Sequence[tuple[Stamp, bool]], avoid: np.ndarray, rng: np.random.Generator
) -> list[Nodule]:
    """A place for each stamp, clear of the (N, 6) boxes in `avoid`. About a quarter touch the wall."""
    lungs = lungs_of(scan)
    depth_mm = ndimage.distance_transform_edt(lungs.mask, sampling=voxel_spacing(lungs.affine))[lungs.mask] - 3
    points = lungs.points()
    is_open = scan.hu[tuple(np.rint(to_indices(points, scan.affine)).astype(int).T)] < -700
    taken, nodules = [(box[:3], box[3:].max() / 2) for box in avoid], []
    for stamp, is_solid in stamps:
        radius = 0.65 * stamp.diameter_mm  # once its volume has doubled
        free = is_open & (depth_mm > 0.6 * radius)
        for centre, other in taken:
            free &= np.linalg.norm(points - centre, axis=1) > radius + other + _CLEARANCE_MM
        if free.any():
            nodules.append(Nodule(stamp, rng.choice(points[free]) + rng.uniform(-1, 1, 3), is_solid))
            taken.append((nodules[-1].centre, radius))
    return nodules
