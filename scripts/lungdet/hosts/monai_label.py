"""What MONAI Label's bundle task needs beyond the parts that every run uses."""

import logging
from typing import Any

from monai.data import MetaTensor
from monai.transforms import Compose
from torch import nn

from lungdet.detector.custom import as_detection_network
from lungdet.detector.recipe import Recipe
from lungdet.errors import LungdetError
from lungdet.pipeline.ensemble import Ensemble
from lungdet.pipeline.pipeline import build_pipeline
from lungdet.pipeline.postprocessing import converts_to_world
from lungdet.pipeline.transforms import UNNAMED, BoxesToWorldd, lps_affine
from lungdet.preprocess.volume import Volume
from lungdet.records import Result

log = logging.getLogger(__name__)


class MonaiLabelDetector:
    """MONAI Label shows neither scores nor statuses, so it gets only findings, and an error for an unusable result.

    Args:
        network: MONAI Label replaces it with a copy that has the weights.
        recipe: What `make_recipe` returned.
        inferer: See `DetectionEvaluator`.
        postprocessing: The transforms that MONAI Label runs next. If none converts to millimetres, this part does.
        precision: "fp32", "bf16", "fp16" or "auto".
        threshold: The operating threshold; by default the weights'.
        ensemble: What `initialize_network` returned. If that is an ensemble, it runs in place of `network`.
        flips: Also search the mirror images of each scan.
    """

    def __init__(
        self,
        network: nn.Module,
        recipe: Recipe,
        inferer: Any = None,
        postprocessing: Any = None,
        precision: str = "auto",
        threshold: float | None = None,
        ensemble: nn.Module | None = None,
        flips: bool = False,
    ) -> None:
        self.network, self.recipe, self.precision, self.threshold = network, recipe, precision, threshold
        self._inferer, self._flips = inferer, flips
        self._ensemble = ensemble if isinstance(ensemble, Ensemble) else None
        self._converts = not converts_to_world(postprocessing)

    def __call__(self, images: MetaTensor, use_inferer: bool = True) -> list[dict[str, Any]]:
        network = self._ensemble or as_detection_network(self.network, self.recipe)
        pipeline = build_pipeline(
            network,
            Compose(),  # MONAI Label has run the preprocessing
            device=next(network.parameters()).device,
            precision=self.precision,
            inferer=self._inferer,
            threshold=self.threshold,
            flips=self._flips,
        )
        volume = Volume(images.as_tensor()[0, 0], lps_affine(images), (), "")
        found = pipeline.find_boxes(UNNAMED, volume)
        if error := Result(UNNAMED, events=found.events).error:
            raise LungdetError(error)
        shown = found.scores >= (pipeline.threshold or 0)
        for event in found.events:
            if event.kind == "unexplained_opacity" and not shown.any():  # no boxes would look like a healthy scan
                raise LungdetError(event.message)
            log.warning("%s", event.message)
        data = {"box": found.boxes[shown], "label": found.labels[shown], "label_scores": found.scores[shown]}
        if self._converts:
            data |= {"box": BoxesToWorldd()({**data, "volume": volume})["box"], "box_space": "world"}  # type: ignore[dict-item]
        return [data]
