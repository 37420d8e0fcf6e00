"""Accounts for training scans that become unreadable during a run."""

from ignite.engine import Events

from lungdet import distributed
from lungdet.training.events import stop_training
from lungdet.training.trainer import DetectionTrainer


class LostScanHandler:
    """Logs each such scan once. The dataset draws another in its place.

    Args:
        max_share: Training stops when more than this share of the scans is lost.
    """

    def __init__(self, max_share: float = 0.5) -> None:
        self.max_share = max_share
        self.lost: set[str] = set()

    def attach(self, trainer: DetectionTrainer) -> None:
        """Check after each step."""
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)

    def _after_step(self, trainer: DetectionTrainer) -> None:
        state = trainer.state
        if not state.lost_scans:
            return
        for rank, event in distributed.all_gather([(distributed.rank(), event) for event in state.batch.events]):
            if event.details["scan_id"] not in self.lost:
                self.lost.add(event.details["scan_id"])
                trainer.health.add(event, step=state.iteration, rank=rank)
        if len(self.lost) > self.max_share * len(trainer.dataset.cases):
            stop_training(trainer, "most scans can no longer be read")
