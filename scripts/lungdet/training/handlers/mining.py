"""Hard-negative mining: searching training scans for false positives."""

import logging
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ignite.engine import Events

from lungdet import distributed
from lungdet.cohort.evaluator import DetectionEvaluator
from lungdet.errors import LungdetError
from lungdet.geometry import to_indices
from lungdet.pipeline.pipeline import Pipeline
from lungdet.preprocess.crops import MARGIN_MM
from lungdet.training.crops import MirrorCrops, without_mirror_images
from lungdet.training.trainer import DetectionTrainer

log = logging.getLogger(__name__)

_SEARCHED_ML = 15_000.0  # about the box around a pair of lungs
_NEW_PER_CROP = 3


class HardNegativeHandler:
    """Tells the dataset where to cut more patches. It sees training scans only.

    Args:
        evaluator: Its preprocessing, inferer and postprocessing do the search. Its scans and handlers are not used.
        interval: Epochs between searches; 0 for none.
        scans: How many whole scans each rank searches each time. It also searches as many crops as take about
            as long as that many chests would.
        new_per_scan: How many false positives a search adds for a scan. The crops together add as many as `scans`
            scans would, those that score highest.
        kept_per_scan: How many of the latest are kept for a scan.
    """

    def __init__(
        self,
        evaluator: DetectionEvaluator,
        interval: int = 10,
        scans: int = 8,
        new_per_scan: int = 25,
        kept_per_scan: int = 75,
    ) -> None:
        self.evaluator, self.interval, self.scans = evaluator, interval, scans
        self.new_per_scan, self.kept_per_scan = new_per_scan, kept_per_scan

    def attach(self, trainer: DetectionTrainer) -> None:
        """Search after every `interval` epochs, except the last."""
        self.dataset = trainer.dataset
        if self.interval:
            trainer.add_event_handler(Events.EPOCH_COMPLETED(every=self.interval), self._mine)

    def state_dict(self) -> dict[str, Any]:
        """The voxels of the false positives, by case."""
        return {"mined": {index: torch.from_numpy(places) for index, places in self.dataset.mined.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Give the saved false positives back to the dataset."""
        self.dataset.mined = {index: places.numpy() for index, places in state["mined"].items()}

    def _mine(self, trainer: DetectionTrainer) -> None:
        if trainer.in_last_epoch:
            return
        sizes, mined = self.dataset.sizes, self.dataset.mined
        scans = self.scans * distributed.world_size()
        search = trainer.state.epoch // self.interval - 1
        optimization = trainer.optimization
        pipeline = self.evaluator.pipeline.without_measuring(
            network=optimization.ema, precision=optimization.precision, second_stage=False
        )
        found = self._search(pipeline, _in_turn(sizes.whole, scans, search), self.new_per_scan)
        searched = f"{len(found)} scans"
        if crops := list(sizes.crops):
            mirrored_ml = np.mean((np.cbrt(1000 * sizes.volumes_ml[crops]) + 2 * MARGIN_MM) ** 3) / 1000
            crops = _in_turn(crops, math.ceil(scans * _SEARCHED_ML / mirrored_ml), search)
            pipeline = replace(pipeline, preprocessing=MirrorCrops(pipeline.preprocessing))
            in_crops = self._search(pipeline, crops, _NEW_PER_CROP)
            best = np.sort(np.concatenate([[], *(rows[:, 3] for _, rows in in_crops)]))[::-1]
            lowest = best[: scans * self.new_per_scan].min(initial=np.inf)
            found += [(index, rows[rows[:, 3] >= lowest]) for index, rows in in_crops]
            searched += f" and {len(crops)} crops"
        for index, rows in found:
            mined[index] = np.vstack([rows[:, :3], *mined.get(index, ())])[: self.kept_per_scan]
        log.info("Mined %d hard negatives from %s.", sum(len(rows) for _, rows in found), searched)

    def _search(self, pipeline: Pipeline, indices: list[int], most: int) -> list[tuple[int, np.ndarray]]:
        mine = distributed.shard(indices)
        return distributed.all_gather([(index, self._false_positives(pipeline, index)[:most]) for index in mine])

    def _false_positives(self, pipeline: Pipeline, index: int) -> np.ndarray:
        """(N, 4): the voxel and the score of each, best first."""
        case = self.dataset.cases[index]
        try:
            scan = self.dataset.prepared(index).scan
        except LungdetError:  # the next batch that draws this scan reports it
            return np.empty((0, 4))
        result = pipeline(case.source, scan)
        if index in self.dataset.sizes.crops:
            result = without_mirror_images(case, scan, result)
        centres = result.findings.centres
        known = np.vstack([case.nodules.boxes, case.excluded.boxes])
        labelled = (np.abs(centres[:, None] - known[:, :3]) <= known[:, 3:] / 2).all(2).any(1)
        return np.c_[to_indices(centres, scan.affine), result.findings.scores][~labelled]


def _in_turn(indices: list[int], count: int, search: int) -> list[int]:
    """The `count` cases that follow those of the search before."""
    count = min(count, len(indices))
    return [indices[(search * count + n) % len(indices)] for n in range(count)]
