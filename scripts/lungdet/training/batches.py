"""Training batches. Each depends only on seed, rank, step and the mined negatives, so that runs resume exactly."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from lungdet import distributed
from lungdet.augment.insertion import Inserter
from lungdet.augment.patches import cut_patch
from lungdet.augment.stamps import Stamp, labelled_stamps, library_stamps
from lungdet.errors import LungdetError, WriteError
from lungdet.geometry import transform_points
from lungdet.inference.cohort import as_it_is
from lungdet.model.loss import Targets
from lungdet.model.network import RetinaNet
from lungdet.preprocess.cache import Prepared
from lungdet.preprocess.volume import scaled
from lungdet.records import Case, Event
from lungdet.settings import Settings
from lungdet.training.intake import TrainingCases, as_cases, scan_cache, usable
from lungdet.training.plan import Plan

log = logging.getLogger(__name__)

_OPEN_SCANS = 128  # each holds a file descriptor
_MINED_SHARE, _LUNG_SHARE = 0.45, 0.88  # of the patches that are not on a nodule, and of those that then remain


@dataclass(frozen=True)
class Batch:
    images: Tensor  # (B, 1, X, Y, Z)
    targets: list[Targets]
    scan_ids: list[str]
    events: list[Event]  # scans that could no longer be read


class PatchDataset(Dataset):
    """Item `n` is the batch of step `n`."""

    def __init__(self, data: Sequence[Case | Mapping], settings: Settings, plan: Plan, network: RetinaNet) -> None:
        self.settings, self.plan, self.recipe, self.rank = settings, plan, network.recipe, distributed.rank()
        self.cases = as_cases(data, settings)
        if not isinstance(data, TrainingCases):
            self.cases = usable(self.cases, settings, self.recipe)
        self.cache = scan_cache(settings, self.recipe)
        self.mined: dict[int, np.ndarray] = {}  # by case: (N, 3) voxels where the network was wrong
        self.nodules = [(n, centre) for n, case in enumerate(self.cases) for centre in case.nodules.centres]

        stamps = self._stamps(data.held_out if isinstance(data, TrainingCases) else set()) if plan.insertion else []
        # A drawn nodule belongs to no class in particular.
        synthetic = plan.insertion and len(self.recipe.classes) == 1
        self.inserter = Inserter(stamps, synthetic=synthetic) if stamps or synthetic else None
        if not self.nodules and self.inserter is None:
            log.warning("No training scan has a nodule and none is pasted, so the network will learn to find nothing.")
        # Where nodules are pasted, a few real ones need not fill half of all patches.
        self.nodule_share = min(0.5, 0.05 + len(self.nodules) / 100) if self.inserter else 0.5
        self.patients = {case.source.group for case in self.cases} | {s.patient for s in stamps if s.patient}

    def __len__(self) -> int:
        one_a_scan = math.ceil(len(self.cases) / distributed.world_size())
        return self.settings.steps_per_epoch or max(one_a_scan, self.plan.least_steps_per_epoch)

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.settings.seed, self.rank, step])
        patches: list = []
        scan_ids: list[str] = []
        events: list[Event] = []
        while len(patches) < self.settings.batch_size:
            index, nodule = self._draw_scan(rng)
            case = self.cases[index]
            try:
                prepared = self.prepared(index)
            except LungdetError as error:
                if isinstance(error, WriteError) or len(events) > 50:
                    raise
                events.append(Event("unreadable_scan", str(error), "failed", {"scan_id": case.source.scan_id}))
                continue
            focus = self._draw_focus(index, prepared, nodule, rng)
            patches.append(cut_patch(case, prepared, focus, self.plan.patch_size, rng, self.inserter))
            scan_ids.append(case.source.scan_id)
        images = scaled(torch.stack([patch.hu for patch in patches])[:, None], self.recipe.window_hu)
        return Batch(images, [Targets(p.boxes, p.labels, p.ignored, p.valid) for p in patches], scan_ids, events)

    @lru_cache(_OPEN_SCANS)  # noqa: B019
    def prepared(self, index: int) -> Prepared:
        return self.cache.load(self.cases[index].source)

    def _draw_scan(self, rng: np.random.Generator) -> tuple[int, np.ndarray | None]:
        if self.nodules and rng.random() < self.nodule_share:
            return self.nodules[rng.integers(len(self.nodules))]
        return int(rng.integers(len(self.cases))), None

    def _draw_focus(
        self, index: int, prepared: Prepared, nodule: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        if nodule is not None:
            return transform_points(nodule, np.linalg.inv(prepared.scan.affine))
        for places, share in ((self.mined.get(index, ()), _MINED_SHARE), (prepared.lung_voxels, _LUNG_SHARE)):
            if len(places) and rng.random() < share:
                return places[rng.integers(len(places))]
        return rng.uniform(0, prepared.scan.hu.shape)

    def _stamps(self, held_out: set[str]) -> list[Stamp]:
        stamps = []
        for index, case in enumerate(self.cases):
            if len(case.nodules):
                stamps += labelled_stamps(case, self.prepared(index).scan, self.prepared(index).resolution_mm)
        if self.settings.library:
            if len(self.recipe.classes) > 1:
                raise LungdetError("A library's nodules have no class. Leave out --library, or train one class.")
            library = library_stamps(self.settings.library)
            allowed = [stamp for stamp in library if stamp.patient not in held_out]
            log.info("Library: %d nodules, less %d of held-out patients.", len(library), len(library) - len(allowed))
            stamps += allowed
        return stamps


class _Steps(Sampler[int]):
    """The steps from where the trainer stands to the end of that epoch."""

    def __init__(self, epoch_length: int) -> None:
        self.epoch_length = epoch_length
        self.done: Callable[[], int] = lambda: 0

    def __len__(self) -> int:
        return self.epoch_length

    def __iter__(self) -> Iterator[int]:
        start = self.done()
        return iter(range(start, (start // self.epoch_length + 1) * self.epoch_length))


class PatchLoader(DataLoader):
    """Workers start anew in each epoch, which is how they learn of newly mined negatives."""

    dataset: PatchDataset
    sampler: _Steps

    def __init__(
        self, dataset: PatchDataset, num_workers: int | None = None, prefetch_factor: int | None = None
    ) -> None:
        if num_workers is None:  # on a CPU the network has better use for the cores
            num_workers = 4 if dataset.settings.device != "cpu" and torch.cuda.is_available() else 0
        super().__init__(
            dataset,
            batch_size=None,
            sampler=_Steps(len(dataset)),
            collate_fn=as_it_is,
            num_workers=num_workers,
            prefetch_factor=prefetch_factor,
        )
