"""The classifier's examples: labelled nodules, pasted nodules, and the detector's false positives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from torch import Tensor

from lungdet.geometry import to_indices, to_world, voxel_spacing
from lungdet.preprocess.crops import SEAM_MM
from lungdet.preprocess.volume import Volume, scaled, to_hu
from lungdet.records import Case, Findings
from lungdet.scoring.matching import diameters
from lungdet.second_stage.classifier import crop_reach_mm
from lungdet.training.augment.insertion import Host, paste
from lungdet.training.augment.stamps import Stamp
from lungdet.training.augment.synthetic import synthetic_nodule

Detect = Callable[[Tensor], tuple[Tensor, Tensor]]  # from an image to corner boxes in voxels, and scores

MIN_NEGATIVE_SCORE = 0.07
_CLEARANCE_MM = 2.0  # between a negative and a labelled or excluded finding
_LUNG_MARGIN_MM = 8.0
_FAINT_HU = -400
_DRAWN_KINDS = ("ground-glass", "ground-glass", "part-solid", "spiculated", "lobulated", "cavitary")


@dataclass(frozen=True, eq=False)
class Example:
    """A nodule or a false positive, with the voxels that its crops are sampled from."""

    image: Tensor  # (X, Y, Z) float16, 0..1: a whole crop, or a block of a whole scan
    centre: np.ndarray  # in its voxels
    diameter_mm: float
    is_nodule: bool
    weight: float  # how often it is drawn, within its class
    in_crop: bool  # whether the image's faces are the edge of what is known
    group: str  # the patient


@dataclass(frozen=True, eq=False)
class TrainingVolume(Volume):
    """A volume that knows whether it was cut out of a body."""

    is_crop: bool


def detect_mirrored(detect: Detect, volume: Volume, margin_mm: float) -> Findings:
    """The detections inside a volume that is surrounded by its mirror image. Plain padding would mark its edge."""
    margin = np.round(margin_mm / voxel_spacing(volume.affine)).astype(int)
    padded = np.pad(volume.image.numpy(), np.c_[margin, margin], mode="symmetric")
    boxes, scores = (column.numpy() for column in detect(torch.from_numpy(padded)))
    found = Findings.of(to_world(boxes - np.r_[margin, margin], volume.affine), scores=scores)
    return found[_depth_mm(found.centres, volume) >= -0.5]


def detect_flipped(detect: Detect, volume: Volume) -> Findings:
    """The detections in the volume turned upside down and back to front, where the detector makes other errors."""
    boxes, scores = (column.numpy() for column in detect(volume.image.flip(0, 1, 2)))
    last = np.tile(np.array(volume.image.shape) - 1, 2)
    return Findings.of(to_world(np.roll(last - boxes, 3, axis=1), volume.affine), scores=scores)


def false_positives(
    case: Case, volume: TrainingVolume, found: Findings, unread_points: np.ndarray | None = None
) -> Findings:
    """The detections that are surely background, best first. `unread_points` fill lungs that nobody has labelled."""
    usable = found.scores >= MIN_NEGATIVE_SCORE
    for labelled in (case.nodules, case.excluded):
        distances = np.linalg.norm(found.centres[:, None] - labelled.centres, axis=2)
        usable &= (distances > diameters(labelled) / 2 + _CLEARANCE_MM).all(1)
    if volume.is_crop:
        usable &= _depth_mm(found.centres, volume) >= SEAM_MM
    if unread_points is not None and len(unread_points):
        usable &= KDTree(unread_points).query(found.centres)[0] > _LUNG_MARGIN_MM
    found = found[usable]
    return found[np.argsort(-found.scores, kind="stable")]


def case_examples(case: Case, volume: TrainingVolume, negatives: Findings, window_hu: Sequence[float]) -> list[Example]:
    """The case's nodules, except those at a crop's face, and then its `negatives`."""
    spacing, in_crop, image = voxel_spacing(volume.affine), volume.is_crop, volume.image.half()

    def example(centre_mm: np.ndarray, diameter_mm: float, is_nodule: bool, weight: float) -> Example:
        centre, block = to_indices(centre_mm, volume.affine), image
        if not in_crop:
            reach = 1.5 * crop_reach_mm(diameter_mm) / spacing
            low = np.floor(centre - reach).clip(0).astype(int)
            centre, block = centre - low, image[tuple(map(slice, low, np.ceil(centre + reach).astype(int)))].clone()
        return Example(block, centre, float(diameter_mm), is_nodule, float(weight), in_crop, case.source.group)

    nodules = case.nodules[_depth_mm(case.nodules.centres, volume) >= (SEAM_MM if in_crop else 0)]
    positives = [example(c, d, True, 1) for c, d in zip(nodules.centres, diameters(nodules), strict=True)]
    rows = zip(negatives.centres, negatives.diameters, negatives.scores, strict=True)
    positives = [replace(one, weight=_nodule_weight(one, window_hu)) for one in positives]
    return positives + [example(centre, diameter, False, score - 0.05) for centre, diameter, score in rows]


def pasted_examples(
    examples: Sequence[Example],
    stamps: Sequence[Stamp],
    count: int,
    spacing_mm: np.ndarray,
    window_hu: Sequence[float],
    rng: np.random.Generator,
) -> list[Example]:
    """Up to `count` faint or large nodules, which labels have few of, each pasted into the lung near a negative."""
    hosts = [one for one in examples if not one.is_nodule]
    if not hosts:
        return []
    rare = [s for s in stamps if s.diameter_mm > 12 or (s.diameter_mm > 4.5 and np.median(s.excess[s.core > 0]) < 450)]
    pasted: list[Example] = []
    for _ in range(5 * count):
        if rng.random() < min(0.7, len(rare) / 100):
            stamp = rare[rng.integers(len(rare))]
        else:
            stamp = synthetic_nodule(rng, str(rng.choice(_DRAWN_KINDS)), float(np.exp(rng.uniform(1.8, 3.1))))
        if one := _pasted(stamp, hosts[rng.integers(len(hosts))], spacing_mm, window_hu, rng):
            pasted.append(one)
        if len(pasted) == count:
            break
    return pasted


def _pasted(
    stamp: Stamp, host: Example, spacing_mm: np.ndarray, window_hu: Sequence[float], rng: np.random.Generator
) -> Example | None:
    hu = to_hu(host.image.float().numpy(), window_hu)
    margin = np.minimum((stamp.diameter_mm / 2 + 8) / spacing_mm, np.array(hu.shape) / 2)
    centre = rng.uniform(margin, hu.shape - margin)
    around = _around(hu, centre, stamp.diameter_mm / 2 / spacing_mm)
    if not -940 < np.median(around) < -650 or (around > -300).mean() > 0.35:  # room air, bowel gas, or too little lung
        return None
    warp = Rotation.from_euler("z", rng.uniform(0, 2 * np.pi)).as_matrix() * rng.uniform(0.9, 1.25, 3)
    target = Host(hu, spacing_mm, np.array([0.8, 0.8, rng.uniform(1, 2.5)]), np.empty((0, 3)), [])
    if not paste(stamp, target, centre, warp, rng.uniform(10, 35), rng):
        return None
    box, image = target.boxes[0], scaled(torch.from_numpy(hu), window_hu).half()
    return Example(image, box[:3], float((box[3:] * spacing_mm).mean()), True, 1.0, host.in_crop, host.group)


def _nodule_weight(nodule: Example, window_hu: Sequence[float]) -> float:
    """Large and faint nodules are few and varied, so they are drawn more often."""
    value = _around(nodule.image.float().numpy(), nodule.centre, np.ones(3)).mean()
    is_faint = to_hu(value, window_hu) < _FAINT_HU
    return float(np.sqrt(nodule.diameter_mm / 6) * (1.5 if is_faint else 1))


def _around(values: np.ndarray, centre: np.ndarray, reach: np.ndarray) -> np.ndarray:
    low = np.round(centre - reach).clip(0, np.array(values.shape) - 1).astype(int)
    return values[tuple(map(slice, low, np.round(centre + reach).astype(int) + 1))]


def _depth_mm(points_mm: np.ndarray, volume: Volume) -> np.ndarray:
    """How far each point lies inside the volume's outermost voxel centres."""
    indices = to_indices(points_mm, volume.affine)
    return (np.minimum(indices, np.array(volume.image.shape) - 1 - indices) * voxel_spacing(volume.affine)).min(1)
