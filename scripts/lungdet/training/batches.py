"""Training batches. Each depends only on seed, rank, step and the mined negatives, so that runs resume exactly."""

import logging
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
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
from lungdet.training.augment.resampling import Block
from lungdet.training.augment.seams import draw_seams
from lungdet.training.augment.synthetic import stock, synthetic_band, synthetic_nodule, synthetic_vessel
from lungdet.training.batch_forms import Batch, RawBatch
from lungdet.training.crops import Sizes
from lungdet.training.intake import TrainingCases, usable_cases

log = logging.getLogger(__name__)

_OPEN_SCANS = 128  # each holds a file descriptor
_MAX_KEPT_VOXELS = 2**29  # 1 GB on the device
_MAX_FAILED_DRAWS = 50  # in one batch
_NODULE_SHARE = 0.5  # of all patches
_MINED_SHARE, _LUNG_SHARE = 0.45, 0.88  # of the patches that are not on a nodule, and of those that then remain
_CROPS_PER_STEP = 4  # in an epoch's length: a crop gives about one patch, and a whole scan a batch
_SEAMS_PROB = 0.5  # that a patch of a whole scan gets seams too, where there are crops
# They keep the affine.
_DEFORMATIONS = {"Rand3DElasticd", "RandGridDistortiond", "GridDistortiond", "RandSmoothDeformd"}

_Source = tuple[int, np.ndarray, np.ndarray]  # a case, the array to cut a patch from, and the affine to that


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
        self._for_gpu = self._is_raw = False
        self._kept: list[tuple[int, Sequence[int]]] = []  # each scan's start and shape, if the device keeps them
        self._pastes = any(paster.inserter for paster in pasters)
        self._draws = self._pastes and self.recipe.domain == "lung_nodules"
        if self.cases and not self.nodules and not self._pastes:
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
        bytes_per_voxel = 12 if self._is_raw else 5
        return bytes_per_voxel * self.batch_size * math.prod(self.patch_size)

    def for_gpu(self) -> Tensor:
        """From now on pasting is quicker, and items are `RawBatch`es unless there are stock transforms.

        The patches are of the same kind as before, but not the same ones. Returns the scans for the device to keep,
        end to end. There are none if they are too large, or if the host must paste into them or mirror them.
        """
        self._for_gpu = True
        self._is_raw = [type(step) for step in self._after_cutting] in ([], [RandAcquisitiond])
        if self._draws:  # once, for all workers
            for draw in (synthetic_nodule, synthetic_vessel, synthetic_band):
                stock(draw)
        is_small = 0 < len(self.sizes.whole) == len(self.cases) <= _OPEN_SCANS
        if self._is_raw and is_small and not self._pastes:
            scans = [self.prepared(index).scan.hu for index in range(len(self.cases))]
            if sum(scan.size for scan in scans) <= _MAX_KEPT_VOXELS:
                values, self._kept = _end_to_end(scans)
                return values
        return torch.empty(0)

    def treat_crops_as_scans(self) -> None:
        """For a resumed run that began that way."""
        self.knows_crops = False
        self.sizes = Sizes(self.sizes.volumes_ml, {}, [])

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __getitem__(self, step: int) -> Batch | RawBatch:
        rng = np.random.default_rng([self.seed, self.rank, step])
        self._seed_stock_transforms(step)
        patches: list[Patch] = []
        sources: list[_Source] = []
        scan_ids: list[str] = []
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
            patch, values, to_values = frame_patch(
                case, prepared, focus, pose, self.patch_size, self.recipe.window_hu, rng, seams
            )
            patches.append(patch if self._for_gpu else self._filled(patch, values, to_values))
            sources.append((index, values, to_values))
            scan_ids.append(case.source.scan_id)
        if self._for_gpu:
            flat, blocks = self._blocks(sources)
            if flat is not None and self._paster:
                patches = [
                    self._paster.on_block(one, at.of(flat), at.to_block)
                    for one, at in zip(patches, blocks, strict=True)
                ]
            if self._is_raw:
                return self._raw(patches, flat, blocks, scan_ids, events)
            assert flat is not None
            patches = [self._filled(one, at.of(flat), at.to_block) for one, at in zip(patches, blocks, strict=True)]
        images = torch.stack([patch.image.masked_fill(~patch.valid, 0) for patch in patches])[:, None]
        targets = [Targets(patch.boxes, patch.labels, patch.ignored, patch.valid) for patch in patches]
        return Batch(images, targets, scan_ids, events)

    @lru_cache(_OPEN_SCANS)  # noqa: B019
    def prepared(self, index: int) -> Prepared:
        """The resampled scan of case `index`. Recent ones stay open."""
        return self.cache.load(self.cases[index].source)

    @property
    def _paster(self) -> RandPasteNodulesd | None:
        """For a GPU, a first transform that pastes does so before the patch is cut."""
        first = next(iter(self.transforms), None)
        return first if self._for_gpu and type(first) is RandPasteNodulesd else None

    @property
    def _after_cutting(self) -> list[Any]:
        return self.transforms[1:] if self._paster else self.transforms

    def _blocks(self, sources: Sequence[_Source]) -> tuple[Tensor | None, list[Block]]:
        """A copy of what the patches are cut from, unless the device keeps that, and where each part lies."""
        if self._kept:
            return None, [Block(*self._kept[index], to_scan) for index, _, to_scan in sources]
        needed = [needed_block(values, to_values, self.patch_size) for _, values, to_values in sources]
        flat, places = _end_to_end([values for values, _ in needed])
        return flat, [Block(*place, to_block) for place, (_, to_block) in zip(places, needed, strict=True)]

    def _raw(
        self, patches: list[Patch], flat: Tensor | None, blocks: list[Block], scan_ids: list[str], events: list[Event]
    ) -> RawBatch:
        ignored, last = [patch.ignored for patch in patches], self._after_cutting
        return RawBatch(
            values=flat,
            blocks=blocks,
            boxes=torch.cat([patch.boxes for patch in patches]),
            labels=torch.cat([patch.labels for patch in patches]),
            ignored=torch.cat(ignored),
            box_counts=[len(patch.boxes) for patch in patches],
            ignored_counts=[len(boxes) for boxes in ignored],
            acquisitions=[step.draw(one.spacing_mm, one.window_hu, one.rng) for step in last for one in patches],
            scan_ids=scan_ids,
            events=events,
        )

    def _filled(self, patch: Patch, values: np.ndarray, to_values: np.ndarray) -> Patch:
        hu, valid = sample(values, to_values, self.patch_size)
        return _transformed(replace(patch, hu=hu, valid=valid), self._after_cutting)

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


def _end_to_end(arrays: Sequence[np.ndarray]) -> tuple[Tensor, list[tuple[int, Sequence[int]]]]:
    """One flat tensor, and each array's start and shape."""
    *starts, end = accumulate((array.size for array in arrays), initial=0)
    flat = np.empty(end, arrays[0].dtype)
    for start, array in zip(starts, arrays, strict=True):
        flat[start : start + array.size].reshape(array.shape)[:] = array  # `concatenate` would copy each twice
    return torch.from_numpy(flat), [(start, array.shape) for start, array in zip(starts, arrays, strict=True)]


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
