"""Training batches. Each depends only on seed, rank, step and the mined negatives, so that runs resume exactly."""

import logging
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose, Randomizable
from torch import Tensor
from torch.utils.data import Dataset

from lungdet import distributed
from lungdet.cohort.loading import as_cases
from lungdet.detector.loss import Targets
from lungdet.detector.network import DetectionNetwork
from lungdet.errors import LungdetError, WriteError
from lungdet.geometry import to_indices, transform_boxes, voxel_spacing
from lungdet.labels.common import LabelOptions
from lungdet.labels.leakage import traces
from lungdet.output.health import HealthLog
from lungdet.pipeline.transforms import steps_of
from lungdet.preprocess.cache import Prepared, ScanCache
from lungdet.preprocess.resampling import needed_block, sample
from lungdet.records import Case, Event
from lungdet.training.augment.acquisition import RandAcquisitiond
from lungdet.training.augment.pasting import RandPasteNodulesd
from lungdet.training.augment.patches import Patch, frame_patch
from lungdet.training.augment.pose import RandPosed
from lungdet.training.augment.resampling import sample_quickly
from lungdet.training.augment.seams import draw_seams
from lungdet.training.augment.stamps import Stamp
from lungdet.training.augment.synthetic import decoy_stock, synthetic_band, synthetic_vessel
from lungdet.training.batch_forms import Batch, RawBatch, RawPatch
from lungdet.training.crops import Sizes
from lungdet.training.intake import TrainingCases, usable_cases

log = logging.getLogger(__name__)

_OPEN_SCANS = 128  # each holds a file descriptor
_MAX_FAILED_DRAWS = 50  # in one batch
_NODULE_SHARE = 0.5  # of all patches
_MINED_SHARE, _LUNG_SHARE = 0.45, 0.88  # of the patches that are not on a nodule, and of those that then remain
_CROPS_PER_STEP = 4  # in an epoch's length: a crop gives about one patch, and a whole scan a batch
_SEAMS_PROB = 0.5  # that a patch of a whole scan gets seams too, where there are crops
# They keep the affine.
_DEFORMATIONS = {"Rand3DElasticd", "RandGridDistortiond", "GridDistortiond", "RandSmoothDeformd"}


class PatchDataset(Dataset):
    """Cuts patches around nodules, mined negatives and lung, and augments them. Item `n` is the batch of step `n`.

    Crops may be mixed with whole scans. They are drawn by their volume, and surrounded by their mirror image.

    Args:
        data: Cases, or the entries of a data list.
        network: Its recipe gives the classes and the intensity window.
        cache: Where the resampled scans are kept.
        patch_size: In voxels.
        output_dir: The folder of health.jsonl, which gets the scans that are left out.
        transforms: Dictionary transforms on `image` (1, X, Y, Z, scaled to 0..1), `box` (corners in voxels) and
            `label`. They are seeded by the step.
        batch_size: Patches in a step.
        steps_per_epoch: By default one for each whole scan or four crops, and at least `min_steps_per_epoch`.
        min_steps_per_epoch: See `steps_per_epoch`.
        seed: Fixes every batch.
        dataset_dir: The folder that the entries' paths are relative to.
        label_options: How to read the label files that entries name.
    """

    def __init__(
        self,
        data: Sequence[Case | Mapping],
        network: DetectionNetwork,
        cache: ScanCache,
        patch_size: Sequence[int],
        output_dir: str | Path,
        *,
        transforms: Sequence[Callable[[Any], Any]] = (),
        batch_size: int = 4,
        steps_per_epoch: int | None = None,
        min_steps_per_epoch: int = 1,
        seed: int = 0,
        dataset_dir: str | Path | None = None,
        label_options: LabelOptions | None = None,
    ) -> None:
        self.recipe, self.cache, self.batch_size, self.seed = network.recipe, cache, batch_size, seed
        self.patch_size = self.recipe.padded(patch_size)
        self.rank = distributed.rank()
        self.pose, self.transforms = _split_off_pose(transforms)
        self.cases = as_cases(data, dataset_dir, label_options)
        if not isinstance(data, TrainingCases):
            self.cases = usable_cases(self.cases, cache, self.recipe.classes, HealthLog(Path(output_dir)))
        self.knows_crops = True
        self.sizes = Sizes.of(self.cases, cache)
        self._given_steps, self._min_steps = steps_per_epoch, min_steps_per_epoch
        self.mined: dict[int, np.ndarray] = {}  # by case: (N, 3) voxels where the network was wrong
        self.nodules = [(n, centre) for n, case in enumerate(self.cases) for centre in case.nodules.centres]

        pasters = [step for entry in self.transforms for step in steps_of(entry) if isinstance(step, RandPasteNodulesd)]
        for paster in pasters:
            scans = ((case, self.prepared(n)) for n, case in enumerate(self.cases) if len(case.nodules))
            paster.collect(scans, len(self.recipe.classes), getattr(data, "held_out", set()), self.recipe.domain)
        self._for_gpu = False
        self._in_worker = [step for step in self.transforms if type(step) is not RandPasteNodulesd or step.inserter]
        self._acquisition: RandAcquisitiond | None = None  # where the GPU applies it
        pastes = any(paster.inserter for paster in pasters)
        self._draws = pastes and self.recipe.domain == "lung_nodules"
        if self.cases and not self.nodules and not pastes:
            log.warning("No training scan has a nodule and none is pasted, so the network will learn to find nothing.")
        self.nodule_share = _NODULE_SHARE
        if self._draws:  # where lung nodules are pasted, a few real ones need not fill half of all patches
            self.nodule_share = min(_NODULE_SHARE, 0.05 + len(self.nodules) / 100)
        pasted = (patient for paster in pasters for patient in paster.patients)
        self.patients = traces((case.source for case in self.cases), pasted)

    @property
    def steps_per_epoch(self) -> int:
        """For each rank. See the argument of this name."""
        scans = len(self.cases) - len(self.sizes.crops) * (1 - 1 / _CROPS_PER_STEP)
        return self._given_steps or max(math.ceil(scans / distributed.world_size()), self._min_steps)

    @property
    def batch_bytes(self) -> int:
        """A float and a mask for each voxel or, for a GPU to resample, a block that is larger than the patch."""
        bytes_per_voxel = 12 if self._for_gpu and not self._in_worker else 5
        return bytes_per_voxel * self.batch_size * math.prod(self.patch_size)

    def for_gpu(self) -> None:
        """From now on items are `RawBatch`es, unless a stock transform comes last, and pasting is quicker.

        The patches are of the same kind as before, but not the same ones.
        """
        if self._in_worker and type(self._in_worker[-1]) is RandAcquisitiond and not self._for_gpu:
            *self._in_worker, self._acquisition = self._in_worker
        self._for_gpu = True
        if self._draws:  # once, for all workers
            decoy_stock(synthetic_vessel)
            decoy_stock(synthetic_band)

    def treat_crops_as_scans(self) -> None:
        """For a resumed run that began that way."""
        self.knows_crops = False
        self.sizes = Sizes(self.sizes.volumes_ml, {}, [])

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __getitem__(self, step: int) -> Batch | RawBatch:
        rng = np.random.default_rng([self.seed, self.rank, step])
        self._seed_stock_transforms(step)
        patches: list[Any] = []
        scan_ids: list[str] = []
        drawn: list[Stamp] = []
        events: list[Event] = []
        while len(patches) < self.batch_size:
            index, nodule, mined = self._draw_scan(rng)
            case = self.cases[index]
            try:
                prepared = self.prepared(index)
            except LungdetError as error:
                if isinstance(error, WriteError) or len(events) > _MAX_FAILED_DRAWS:
                    raise
                events.append(Event("unreadable_scan", str(error), "failed", {"scan_id": case.source.scan_id}))
                continue
            focus = self._draw_focus(index, prepared, nodule, rng) if mined is None else mined
            seams = self._draw_seams(index, prepared, focus, rng)
            pose = self.pose.matrix(rng, voxel_spacing(prepared.scan.affine)) if self.pose else np.eye(3)
            patch, *source = frame_patch(
                case, prepared, focus, pose, self.patch_size, self.recipe.window_hu, rng, seams
            )
            patches.append(self._filled(replace(patch, quick=self._for_gpu, drawn=drawn), *source))
            scan_ids.append(case.source.scan_id)
        if self._is_raw:
            return RawBatch(patches, scan_ids, events, self.patch_size, self.recipe.window_hu, self._acquisition)
        images = torch.stack([patch.image.masked_fill(~patch.valid, 0) for patch in patches])[:, None]
        return Batch(images, [_targets(patch) for patch in patches], scan_ids, events)

    @property
    def _is_raw(self) -> bool:
        return self._for_gpu and (self._acquisition is not None or not self._in_worker)

    @lru_cache(_OPEN_SCANS)  # noqa: B019
    def prepared(self, index: int) -> Prepared:
        """The resampled scan of case `index`. Recent ones stay open."""
        return self.cache.load(self.cases[index].source)

    def _filled(self, patch: Patch, values: np.ndarray, to_values: np.ndarray) -> Patch | RawPatch:
        if self._for_gpu and not self._in_worker:  # nothing here needs the voxels
            block, to_block = needed_block(values, to_values, self.patch_size)
            return _raw(patch, torch.from_numpy(block.copy()), to_block)
        resample = sample_quickly if self._for_gpu else sample
        hu, valid = resample(values, to_values, self.patch_size)
        patch = _transformed(replace(patch, hu=hu, valid=valid), self._in_worker)
        return _raw(patch, patch.hu, None) if self._is_raw else patch

    def _seed_stock_transforms(self, step: int) -> None:
        """From a stream of their own, so that adding one does not change what ours draw."""
        if all(type(transform).__module__.startswith("lungdet.") for transform in self.transforms):
            return
        seeds = np.random.SeedSequence([self.seed, self.rank, step, 1]).generate_state(len(self.transforms) + 1)
        random.seed(int(seeds[-1]))
        np.random.seed(seeds[-1])
        torch.default_generator.manual_seed(int(seeds[-1]))
        for transform, seed in zip(self.transforms, seeds, strict=False):
            if isinstance(transform, Randomizable):
                transform.set_random_state(int(seed))

    def _draw_scan(self, rng: np.random.Generator) -> tuple[int, np.ndarray | None, np.ndarray | None]:
        """A case, and perhaps the centre of one of its nodules in millimetres, or a mined voxel of a crop."""
        if self.nodules and rng.random() < self.nodule_share:
            return *self.nodules[rng.integers(len(self.nodules))], None
        if not self.sizes.crops:
            return int(rng.integers(len(self.cases))), None, None
        index = int(rng.choice(len(self.cases), p=self.sizes.chances))
        if index in self.sizes.crops and rng.random() < _MINED_SHARE:
            # Most crops have no false positive, so all crops draw from one pool.
            pool = sorted(crop for crop, places in self.mined.items() if crop in self.sizes.crops and len(places))
            if pool:
                index = pool[rng.integers(len(pool))]
                return index, None, self.mined[index][rng.integers(len(self.mined[index]))]
        return index, None, None

    def _draw_focus(
        self, index: int, prepared: Prepared, nodule: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        if nodule is not None:
            return to_indices(nodule, prepared.scan.affine)
        mined = () if index in self.sizes.crops else self.mined.get(index, ())
        for places, share in ((mined, _MINED_SHARE), (prepared.lung_voxels, _LUNG_SHARE)):
            if len(places) and rng.random() < share:
                return places[rng.integers(len(places))]
        return rng.uniform(0, prepared.scan.hu.shape)

    def _draw_seams(
        self, index: int, prepared: Prepared, focus: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray | None:
        bounds = self.sizes.crops.get(index)
        if bounds is None:
            around_nodules = self.sizes.nodule_bounds
            if not around_nodules or rng.random() >= _SEAMS_PROB:
                return None
            # As if it had been cropped like one of the crops' nodules.
            shape = np.array(prepared.scan.hu.shape)
            low, high = np.round(focus + around_nodules[rng.integers(len(around_nodules))]).astype(int)
            bounds = np.array([low.clip(0, shape - 1), high.clip(low.clip(0) + 1).clip(max=shape)])
        nodules = transform_boxes(self.cases[index].nodules.boxes, np.linalg.inv(prepared.scan.affine))
        return draw_seams(focus, bounds, nodules, rng)


def _transformed(patch: Patch, transforms: Sequence[Any]) -> Patch:
    """Ours need no dictionary, so one is made only from the first other transform on."""
    remaining = list(transforms)
    while remaining and type(remaining[0]) in (RandPasteNodulesd, RandAcquisitiond):
        patch = remaining.pop(0).on_patch(patch)
    if not remaining:
        return patch
    data = patch.to_dict()
    for transform in remaining:
        data = transform(data)
        if not isinstance(data, Mapping):
            break
    return Patch.from_dict(data)


def _targets(patch: Patch) -> Targets:
    return Targets(patch.boxes, patch.labels, patch.ignored, patch.valid)


def _raw(patch: Patch, hu: Tensor, to_block: np.ndarray | None) -> RawPatch:
    return RawPatch(hu, to_block, _targets(patch), patch.spacing_mm, int(patch.rng.integers(2**63)))


def _split_off_pose(transforms: Any) -> tuple[RandPosed | None, list[Any]]:
    entries = transforms.transforms if type(transforms) is Compose else transforms
    if not isinstance(entries, list | tuple) or not all(map(callable, entries)):
        raise LungdetError("train#random_transforms must be a list of dictionary transforms.")
    for step in (step for entry in entries for step in steps_of(entry)):
        if type(step).__name__ in _DEFORMATIONS and len(step.keys) == 1:
            raise LungdetError(
                f"{type(step).__name__} would move the image but not its boxes. Put it between BoxToMaskd and "
                "MaskToBoxd, and give it the mask too."
            )
    if entries and isinstance(entries[0], RandPosed):
        return entries[0], list(entries[1:])
    return None, list(entries)
