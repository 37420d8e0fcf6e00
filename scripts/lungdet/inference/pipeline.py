"""The one path from a scan to its result. The command, the configs, the API, MONAI Label and training all take it."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from lungdet.errors import LungdetError
from lungdet.geometry import from_corners, shifted_affine, to_voxels, voxel_spacing
from lungdet.inference.compact import is_plain_compact_on_cpu
from lungdet.inference.detector import Detections, Detector
from lungdet.inference.ensemble import EnsembleSearch, Spacing
from lungdet.inference.flips import detect_with_flips
from lungdet.inference.inferer import WindowInferer
from lungdet.inference.int8 import require_int8
from lungdet.inference.masses import masses_not_searched
from lungdet.inference.postprocessing import postprocess
from lungdet.inference.second_stage import apply_second_stage
from lungdet.inference.transforms import PrepareScand, Transform, image_affine, steps_of
from lungdet.measurement.findings import FindingMeasurer
from lungdet.model.classifier import CropClassifier
from lungdet.model.ensemble import Ensemble
from lungdet.model.network import DetectionNetwork
from lungdet.model.recipe import Recipe
from lungdet.preprocess.volume import Volume, to_hu, to_volume
from lungdet.records import Event, Result, Scan, Source
from lungdet.scans.reading import hiding_names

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
    flips: bool = False  # whether the detector also searches each mirror image
    exact_fp32: bool = False  # True in training; see `Detector`
    second_stage: bool = True  # False in mining, which looks for the detector's own errors

    def __post_init__(self) -> None:
        if self.precision == "int8":
            for network in self.network.members if isinstance(self.network, Ensemble) else [self.network]:
                require_int8(network)

    @cached_property
    def detector(self) -> Detector:
        return Detector(self.network, self._detector_inferer, exact_fp32=self.exact_fp32)

    @cached_property
    def _members(self) -> list["Pipeline"]:
        members = self.network.members if isinstance(self.network, Ensemble) else []
        return [replace(self, network=member) for member in members]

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

    @property
    def runs_two_at_once(self) -> bool:
        """Only our own parts are known to be thread-safe, and only `compact` is small enough to run twice."""
        measurer = self.measuring and self.measuring.measurer
        stage = self.network.second_stage
        return (
            self.measuring is not None
            and (measurer is None or getattr(measurer, "thread_safe", False))
            and (stage is None or all(type(classifier) is CropClassifier for classifier in stage.classifiers))
            and (self.inferer is None or type(self.inferer) is WindowInferer)
            and all(step is None for step in steps_of(self.postprocessing))
            and is_plain_compact_on_cpu(self.network)
        )

    def refreshed(self, **changes: Any) -> "Pipeline":
        return replace(self, **changes)

    def __call__(self, source: Source, scan: Scan) -> Result:
        return self.detect(source, preprocess(self.preprocessing, source, scan) | {"scan": scan})

    def detect(self, source: Source, data: Mapping[str, Any]) -> Result:
        """`data` is what `preprocess` returned and, for measuring, the `scan` as it was read."""
        volume = _volume(data, self.network.recipe)
        found = self.find_boxes(source, volume, data.get("scan"))
        columns = {"box": found.boxes, "label": found.labels, "label_scores": found.scores}
        searched = _extended_to(found.boxes, volume) if self._members else volume
        findings = postprocess(self.postprocessing, {**data, **{k: v.clone() for k, v in columns.items()}}, searched)
        result = Result(source, findings, (*volume.events, *found.events))
        if self.measuring is None:
            return result
        threshold = self.network.operating_threshold(self.threshold)
        return self.measuring.detected(result, data["scan"], self.network.recipe.classes, threshold)

    def find_boxes(self, source: Source, volume: Volume, scan: Scan | None = None) -> Detections:
        """The detections in `volume`. An ensemble resamples `scan` for its members that have another spacing."""
        recipe, threshold = self.network.recipe, self.network.operating_threshold(self.threshold)
        if self._members:
            search = EnsembleSearch(self._members, recipe, threshold)
            found = search(source, volume, partial(self._resampled, source, scan, volume))
        else:
            found = self.rescore(volume, self.run_detector(source, volume), recipe.window_hu, threshold)
        stages = [member.network.second_stage for member in self._members or [self]]
        if any(stage and stage.mass_network is not None for stage in stages):
            return found
        return replace(found, events=(*found.events, *masses_not_searched(recipe, volume)))

    def run_detector(self, source: Source, volume: Volume) -> Detections:
        if self.flips:
            return detect_with_flips(partial(self.run_one_pass, source), volume, self.network.recipe.nms_iou)
        return self.run_one_pass(source, volume)

    def rescore(
        self, volume: Volume, found: Detections, window_hu: Sequence[float], threshold: float | None
    ) -> Detections:
        """Apply the second stage, if the weights have one. `volume` was scaled from `window_hu`."""
        stage = self.network.second_stage if self.second_stage else None
        return found if stage is None else apply_second_stage(stage, volume, found, window_hu, threshold)

    def run_one_pass(self, source: Source, volume: Volume) -> Detections:
        if not _returns_result(self.inferer):
            return self.detector(volume.image, self.precision)
        result = self.inferer(self.detector, source, volume, self.precision)
        found = result.findings
        columns = (to_voxels(found.boxes, volume.affine), found.scores, found.labels)
        boxes, scores, labels = map(torch.from_numpy, columns)
        return Detections(boxes, scores, labels, tuple(event for event in result.events if event not in volume.events))

    def _resampled(self, source: Source, scan: Scan | None, volume: Volume, spacing_mm: Spacing) -> Volume:
        recipe = replace(self.network.recipe, spacing_mm=spacing_mm)
        if scan is not None and prepares_from_recipe(self.preprocessing):
            return _volume(preprocess(_with_recipe(self.preprocessing, recipe), source, scan), recipe)
        # A host, or a user's own preprocessing, gives only the one image.
        prepared = Scan(to_hu(volume.image.cpu().numpy(), recipe.window_hu), volume.affine, volume.events)
        return to_volume(prepared, spacing_mm, recipe.window_hu, recipe.multiple, crop=False)


def _volume(data: Mapping[str, Any], recipe: Recipe) -> Volume:
    """The preprocessed image, with a warning if it is not what the weights were trained on."""
    image, affine = data["image"][0], image_affine(data)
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


def _extended_to(boxes: torch.Tensor, volume: Volume) -> Volume:
    """The bounds of all that was searched: on another grid, the lung crop ends at slightly other places."""
    centres = from_corners(boxes.numpy())[:, :3]
    start, stop = np.floor(centres.min(0, initial=0)), np.maximum(centres.max(0, initial=0), volume.image.shape)
    without_voxels = torch.zeros(()).expand(np.ceil(stop - start).astype(int).tolist())
    return replace(volume, image=without_voxels, affine=shifted_affine(volume.affine, start))


def prepares_from_recipe(transform: Transform) -> bool:
    return any(isinstance(step, PrepareScand) for step in steps_of(transform))


def _with_recipe(transform: Any, recipe: Recipe) -> Any:
    """A shallow copy of a preprocessing, in which PrepareScand follows `recipe`."""
    if isinstance(transform, PrepareScand):
        transform = copy.copy(transform)
        transform.recipe = recipe
    elif hasattr(transform, "transforms"):
        transform = copy.copy(transform)
        transform.transforms = tuple(_with_recipe(step, recipe) for step in transform.transforms)
    return transform


def preprocess(transform: Transform, source: Source, scan: Scan) -> dict[str, Any]:
    """The scan has been read and checked, whether or not `transform` loads it again from its path."""
    with hiding_names(source):
        data = transform({"image": str(source.real.path), "scan": scan})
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
