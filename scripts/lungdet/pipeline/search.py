"""One network's search of a prepared volume: its detector, then its second stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lungdet.detector.detector import Detections, Detector
from lungdet.detector.flips import detect_with_flips
from lungdet.detector.network import DetectionNetwork
from lungdet.preprocess.volume import Volume
from lungdet.second_stage.rescoring import apply_second_stage
from lungdet.second_stage.stage import SecondStage


@dataclass(frozen=True, eq=False)
class Search:
    """The detector takes its copy of the weights at the first scan."""

    network: DetectionNetwork
    stage: SecondStage | None
    precision: str
    inferer: Any
    flips: bool  # whether the detector also searches each mirror image

    @cached_property
    def detector(self) -> Detector:
        """It holds a frozen copy of the network."""
        return Detector(self.network, self.inferer)

    @property
    def finds_masses(self) -> bool:
        """Whether the second stage has a mass network."""
        return self.stage is not None and self.stage.mass_network is not None

    def run_detector(self, volume: Volume) -> Detections:
        """The detections before the second stage."""
        if self.flips:
            return detect_with_flips(self.run_one_pass, volume, self.network.recipe.nms_iou)
        return self.run_one_pass(volume)

    def run_one_pass(self, volume: Volume) -> Detections:
        """The detections in one orientation."""
        return self.detector(volume.image, self.precision)

    def rescore(
        self, volume: Volume, found: Detections, window_hu: Sequence[float], threshold: float | None
    ) -> Detections:
        """Apply the second stage, if there is one. `volume` was scaled from `window_hu`."""
        if self.stage is None:
            return found
        return apply_second_stage(self.stage, volume, found, window_hu, threshold)
