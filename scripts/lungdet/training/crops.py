"""Training on crops together with whole scans: which is which, how often each is drawn, and how crops are searched."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from lungdet import distributed
from lungdet.errors import LungdetError
from lungdet.geometry import RAS_TO_LPS, to_indices, voxel_spacing
from lungdet.pipeline.transforms import Transform, image_affine
from lungdet.preprocess.cache import ScanCache
from lungdet.preprocess.crops import SEAM_MM, depth_mm, is_crop, mirror_padded, scanned_bounds
from lungdet.records import Case, Result, Scan
from lungdet.scoring.evaluation import Evaluation, evaluate
from lungdet.scoring.matching import Outcome, match

LUNGS_ML = 5000.0  # crops of this volume count as one scan, as they hold little but lung


@dataclass(frozen=True, eq=False)
class Sizes:
    """How large each of a list of cases is, and which are crops."""

    volumes_ml: np.ndarray  # 0 for a scan that cannot be read
    crops: dict[int, np.ndarray]  # by case: its `scanned_bounds`
    nodule_bounds: list[np.ndarray]  # for each nodule in a crop: the crop's bounds, counted from that nodule

    @classmethod
    def of(cls, cases: Sequence[Case], cache: ScanCache) -> "Sizes":
        """Loads each scan from the cache."""
        volumes = np.zeros(len(cases))
        crops, nodule_bounds = {}, []
        for index, case in enumerate(cases):
            with suppress(LungdetError):  # whatever uses the scan reports it
                scan = cache.load(case.source).scan
                shape = scan.hu.shape
                if is_crop(scan):
                    crops[index] = bounds = scanned_bounds(scan.hu)
                    shape = bounds[1] - bounds[0]
                    nodule_bounds += [bounds - voxel for voxel in to_indices(case.nodules.centres, scan.affine)]
                volumes[index] = math.prod(shape * voxel_spacing(scan.affine)) / 1000
        return cls(volumes, crops, nodule_bounds)

    @property
    def whole(self) -> list[int]:
        """The indices of the readable cases that are not crops."""
        return [index for index in np.flatnonzero(self.volumes_ml).tolist() if index not in self.crops]

    def scan_shares(self, among: Sequence[int] | None = None) -> np.ndarray:
        """How much of a scan each case counts as for false positives. Beside a whole scan, a crop counts as none."""
        indices = np.arange(len(self.volumes_ml)) if among is None else np.array(among, int)
        is_whole = np.isin(indices, self.whole)
        return is_whole.astype(np.float64) if is_whole.any() else self.volumes_ml[indices] / LUNGS_ML

    @cached_property
    def chances(self) -> np.ndarray:
        """Of drawing each case, by volume. Whole scans get equal ones: a wider field of view holds no more lung."""
        weights = self.volumes_ml.copy()
        if self.whole:
            weights[self.whole] = weights[self.whole].mean()
        return weights / weights.sum()


@dataclass(frozen=True)
class MirrorCrops:
    """A preprocessing that surrounds a crop with its mirror image, after `transform`. Whole scans stay as they are."""

    transform: Transform

    def __call__(self, data: Mapping[str, Any]) -> Any:
        crop = is_crop(data["scan"])
        output = self.transform(data)
        if not crop or not isinstance(output, Mapping) or getattr(output.get("image"), "ndim", None) != 4:
            return output
        image, affine = mirror_padded(torch.as_tensor(output["image"][0]).cpu().numpy(), image_affine(output))
        return {**output, "image": MetaTensor(image[None], torch.from_numpy(RAS_TO_LPS @ affine))}


def without_mirror_images(case: Case, scan: Scan, result: Result) -> Result:
    """A mirrored crop's detections that are clear of its faces, or on one of its nodules."""
    centres = result.findings.centres
    on_nodule = np.isin(match(case, result).outcomes, (Outcome.HIT, Outcome.DUPLICATE))
    return replace(result, findings=result.findings[(depth_mm(centres, scan) >= SEAM_MM) | on_nodule])


class CropScoring:
    """Validation with crops. Every nodule counts for the sensitivity, but a crop is no scan for the false positives.

    Those are counted in the whole scans alone. Without one they are counted in the crops, for each `LUNGS_ML`.
    """

    def __init__(self, cases: Sequence[Case], cache: ScanCache) -> None:
        self.cases, self.cache = cases, cache
        self.sizes = distributed.from_main_process(lambda: Sizes.of(cases, cache))

    @property
    def scans(self) -> float:
        """What the number of false positives is divided by."""
        return float(self.sizes.scan_shares().sum())

    def __call__(self, results: Sequence[Result]) -> Evaluation:
        results = self.without_mirror_images(results)
        evaluation = evaluate(results, self.cases, resamples=0, scan_shares=self.sizes.scan_shares())
        return replace(evaluation, metrics=evaluation.metrics | {"scans": self.scans})

    def without_mirror_images(self, results: Sequence[Result]) -> list[Result]:
        """One result for each case. A crop's loses the detections in its mirror images."""
        kept = list(results)
        for index in self.sizes.crops:
            case = self.cases[index]
            with suppress(LungdetError):  # then its result has failed
                kept[index] = without_mirror_images(case, self.cache.load(case.source).scan, kept[index])
        return kept
