"""Searching whole training scans for what the network wrongly takes for nodules."""

import logging
from typing import Any

import numpy as np
import torch
from ignite.engine import Events

from lungdet import distributed
from lungdet.errors import LungdetError
from lungdet.geometry import transform_points
from lungdet.inference.detector import Detector
from lungdet.inference.inferer import infer, prepare
from lungdet.training.trainer import DetectionTrainer

log = logging.getLogger(__name__)

_SCANS_A_ROUND = 8  # on each rank
_NEW_A_SCAN, _KEPT_A_SCAN = 25, 75


class HardNegativeHandler:
    """Tells the dataset where to cut more patches. It sees training scans only."""

    def attach(self, trainer: DetectionTrainer) -> None:
        self.trainer, self.dataset = trainer, trainer.data_loader.dataset
        if trainer.plan.mining_interval:
            trainer.add_event_handler(Events.EPOCH_COMPLETED(every=trainer.plan.mining_interval), self._mine)

    def state_dict(self) -> dict[str, Any]:
        return {"mined": {index: torch.from_numpy(places) for index, places in self.dataset.mined.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dataset.mined = {index: places.numpy() for index, places in state["mined"].items()}

    def _mine(self) -> None:
        trainer, scans = self.trainer, len(self.dataset.cases)
        if trainer.in_last_epoch:
            return
        count = min(scans, _SCANS_A_ROUND * distributed.world_size())
        first = (trainer.state.epoch // trainer.plan.mining_interval - 1) * count
        detector = Detector(trainer.average, window=trainer.settings.val_patch_size)
        mine = distributed.shard([(first + n) % scans for n in range(count)])
        found = distributed.all_gather([(index, self._false_positives(detector, index)) for index in mine])
        for index, places in found:
            self.dataset.mined[index] = np.vstack([places, *self.dataset.mined.get(index, ())])[:_KEPT_A_SCAN]
        log.info("Mined %d hard negatives from %d scans.", sum(len(places) for _, places in found), count)

    def _false_positives(self, detector: Detector, index: int) -> np.ndarray:
        case = self.dataset.cases[index]
        try:
            scan = self.dataset.prepared(index).scan
        except LungdetError:  # the next batch that draws this scan reports it
            return np.empty((0, 3))
        volume = prepare(scan, detector.recipe, crop=self.trainer.settings.crop_to_lungs)
        centres = infer(detector, case.source, volume, self.trainer.precision).findings.centres
        known = np.vstack([case.nodules.boxes, case.excluded.boxes])
        explained = (np.abs(centres[:, None] - known[:, :3]) <= known[:, 3:] / 2).all(2).any(1)
        return transform_points(centres[~explained][:_NEW_A_SCAN], np.linalg.inv(scan.affine))
