"""The one path from a scan to its result. The command, the configs, the API, MONAI Label and training all take it."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lungdet.errors import LungdetError
from lungdet.geometry import to_voxels, voxel_spacing
from lungdet.inference.detector import Detections, Detector
from lungdet.inference.inferer import WindowInferer
from lungdet.inference.postprocessing import postprocess
from lungdet.inference.second_stage import apply_second_stage
from lungdet.inference.transforms import Transform, image_affine
from lungdet.measurement.findings import FindingMeasurer
from lungdet.model.network import DetectionNetwork
from lungdet.preprocess.volume import Volume
from lungdet.records import Event, Result, Scan, Source

_SPACING_TOLERANCE = 0.02
_LARGEST_INPUT = 10.0  # the network was trained on 0 to 1


@dataclass(frozen=True, eq=False)
class Pipeline:
    """The detector takes its copy of the weights at the first scan: `refreshed` gives a pipeline with a new one."""

    network: DetectionNetwork
    precision: str
    preprocessing: Transform
    inferer: Any = None
    postprocessing: Transform | None = None
    windows: WindowInferer | None = None  # for the detector, where `inferer` is a function around it
    measuring: FindingMeasurer | None = None  # None in training, whose results have no measurements
    threshold: float | None = None  # the user's, in place of the weights' own

    @cached_property
    def detector(self) -> Detector:
        return Detector(self.network, self._detector_inferer)

    @property
    def _detector_inferer(self) -> Any:
        return self.windows if _returns_result(self.inferer) else self.inferer

    @property
    def windowing(self) -> dict[str, Any]:
        """How the volume is divided, for the results to record."""
        inferer, recipe = self._detector_inferer, self.network.recipe
        if not isinstance(inferer, WindowInferer):
            return {"window": None}
        return {"window": inferer.window_size(recipe), "window_mode": "blended" if inferer.blends(recipe) else "tiled"}

    def refreshed(self, **changes: Any) -> "Pipeline":
        return replace(self, **changes)

    def __call__(self, source: Source, scan: Scan) -> Result:
        return self.detect(source, preprocess(self.preprocessing, source, scan) | {"scan": scan})

    def detect(self, source: Source, data: Mapping[str, Any]) -> Result:
        """`data` is what `preprocess` returned and, for measuring, the `scan` as it was read."""
        volume = self._volume(data)
        found = self.find_boxes(source, volume)
        columns = {"box": found.boxes, "label": found.labels, "label_scores": found.scores}
        findings = postprocess(self.postprocessing, {**data, **{k: v.clone() for k, v in columns.items()}}, volume)
        result = Result(source, findings, (*volume.events, *found.events))
        if self.measuring is None:
            return result
        threshold = self.network.operating_threshold(self.threshold)
        return self.measuring.detected(result, data["scan"], self.network.recipe.classes, threshold)

    def find_boxes(self, source: Source, volume: Volume) -> Detections:
        """The detector's detections, rescored by the second stage if the weights have one."""
        found, stage = self._run_detector(source, volume), self.network.second_stage
        if stage is None:
            return found
        threshold = self.network.operating_threshold(self.threshold)
        return apply_second_stage(stage, volume, found, self.network.recipe.window_hu, threshold)

    def _run_detector(self, source: Source, volume: Volume) -> Detections:
        if not _returns_result(self.inferer):
            return self.detector(volume.image, self.precision)
        result = self.inferer(self.detector, source, volume, self.precision)
        found = result.findings
        columns = (to_voxels(found.boxes, volume.affine), found.scores, found.labels)
        boxes, scores, labels = map(torch.from_numpy, columns)
        return Detections(boxes, scores, labels, tuple(event for event in result.events if event not in volume.events))

    def _volume(self, data: Mapping[str, Any]) -> Volume:
        """The preprocessed image, with a warning if it is not what the weights were trained on."""
        image, affine, recipe = data["image"][0], image_affine(data), self.network.recipe
        image = torch.as_tensor(image.as_tensor() if hasattr(image, "as_tensor") else image).float()
        events, spacing = list(data["events"]), voxel_spacing(affine)
        if not np.allclose(spacing, recipe.spacing_mm, rtol=_SPACING_TOLERANCE):
            message = (
                f"preprocessing gave voxels of {spacing.round(3).tolist()} mm, but the weights were trained on "
                f"{list(recipe.spacing_mm)} mm. Nodules may be missed."
            )
            events.append(Event("preprocessing_mismatch", message))
        if not image[::4, ::4, ::4].abs().max() <= _LARGEST_INPUT:
            message = (
                f"preprocessing gave values from {image.min():g} to {image.max():g}, but the weights need "
                f"{recipe.window_hu[0]:g} to {recipe.window_hu[1]:g} HU scaled to 0 to 1. Add that scaling."
            )
            events.append(Event("preprocessing_mismatch", message, "degenerate"))
        return Volume(image, affine, tuple(events), searched_part(data))


def preprocess(transform: Transform, source: Source, scan: Scan) -> dict[str, Any]:
    """The scan has been read and checked, whether or not `transform` loads it again from its path."""
    data = transform({"image": str(source.path), "scan": scan})
    image = data.get("image") if isinstance(data, Mapping) else None
    if getattr(image, "ndim", None) != 4 or len(image) != 1:  # type: ignore[arg-type]
        raise LungdetError(
            "preprocessing must return a dictionary whose image has the shape (1, X, Y, Z). "
            "Start its transforms with lungdet.PrepareScand, or with LoadImaged and EnsureChannelFirstd."
        )
    events = data["volume"].events if "volume" in data else scan.events
    return {name: value for name, value in data.items() if name != "scan"} | {"events": events}


def searched_part(data: Mapping[str, Any]) -> str:
    return data["volume"].note if "volume" in data else "custom preprocessing"


def _returns_result(inferer: Any) -> bool:
    """Whether `inferer` is a function (detector, source, volume, precision) and not one of (inputs, network)."""
    if inferer is None or isinstance(inferer, WindowInferer):
        return False
    if not callable(inferer):
        raise LungdetError(f"inferer is a {type(inferer).__name__}. Give lungdet.WindowInferer or a MONAI Inferer.")
    from monai.inferers import Inferer

    if isinstance(inferer, Inferer):
        return False
    try:
        inspect.signature(inferer).bind("inputs", "network")
    except TypeError:
        return True
    return any(p.kind is p.VAR_POSITIONAL for p in list(inspect.signature(inferer).parameters.values())[:2])
