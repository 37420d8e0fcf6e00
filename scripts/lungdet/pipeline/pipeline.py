"""The one path from a scan to its result. The command, the configs, the API, MONAI Label and training all take it."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from lungdet.detector.cpu.compact import is_plain_compact_on_cpu
from lungdet.detector.detector import Detections
from lungdet.detector.inferer import WindowInferer
from lungdet.detector.network import DetectionNetwork
from lungdet.detector.recipe import Recipe
from lungdet.devices import choose_device, choose_precision
from lungdet.errors import LungdetError
from lungdet.geometry import from_corners, shifted_affine, voxel_spacing
from lungdet.measurement.findings import FindingMeasurer
from lungdet.pipeline.ensemble import Ensemble, stored_threshold
from lungdet.pipeline.ensemble_search import EnsembleSearch, Spacing
from lungdet.pipeline.measuring import finding_measurer
from lungdet.pipeline.postprocessing import postprocess
from lungdet.pipeline.search import Search
from lungdet.pipeline.transforms import PrepareScand, Transform, image_affine, steps_of
from lungdet.preprocess.volume import Volume, to_hu, to_volume
from lungdet.records import Event, Result, Scan, Source
from lungdet.scans.reading import hiding_names
from lungdet.second_stage.classifier import CropClassifier
from lungdet.second_stage.masses import masses_not_searched
from lungdet.second_stage.stage import stage_of

_SPACING_TOLERANCE = 0.02
_LARGEST_INPUT = 10.0  # the network was trained on 0 to 1


@dataclass(frozen=True, eq=False)
class Pipeline:
    """`build_pipeline` makes one. It copies the weights at its first scan, and a `replace` of it copies them anew."""

    network: DetectionNetwork
    precision: str
    preprocessing: Transform
    inferer: Any
    postprocessing: Transform | None
    measuring: FindingMeasurer | None  # None in training, whose results have no measurements
    given_threshold: float | None
    flips: bool
    second_stage: bool = True  # False in mining, which looks for the detector's own errors

    @cached_property
    def _searches(self) -> list[Search]:
        searches = []
        for network in _members(self.network):
            stage = stage_of(network) if self.second_stage else None
            searches.append(Search(network, stage, self.precision, self.inferer, self.flips))
        return searches

    @property
    def threshold(self) -> float | None:
        """The operating threshold: the user's, or else the weights'."""
        if self.given_threshold is None:
            return stored_threshold(self.network)
        return self.given_threshold

    @property
    def needs_scan(self) -> bool:
        """Whether `detect` needs the scan as it was acquired: to measure, or for a member with another spacing."""
        return self.measuring is not None or isinstance(self.network, Ensemble)

    @property
    def windowing(self) -> dict[str, Any]:
        """How the volume is divided, for the results to record."""
        inferer, recipe = self.inferer, self.network.recipe
        if not isinstance(inferer, WindowInferer):
            return {"window": None}
        mode = "blended" if inferer.blends(recipe) else "tiled"
        return {"window": inferer.window_size(recipe), "window_mode": mode}

    @property
    def runs_two_at_once(self) -> bool:
        """Only our own parts are known to be thread-safe, and only `compact` is small enough to run twice."""
        measurer = self.measuring and self.measuring.measurer
        stage = stage_of(self.network)
        return (
            self.measuring is not None
            and (measurer is None or getattr(measurer, "thread_safe", False))
            and (stage is None or all(type(classifier) is CropClassifier for classifier in stage.classifiers))
            and type(self.inferer) is WindowInferer
            and all(step is None for step in steps_of(self.postprocessing))
            and is_plain_compact_on_cpu(self.network)
        )

    def without_measuring(self, **changes: Any) -> "Pipeline":
        """A copy for training, which scores detections and shows nobody its findings."""
        return replace(self, measuring=None, **changes)

    def __call__(self, source: Source, scan: Scan) -> Result:
        """Preprocess, detect and measure."""
        return self.detect(source, preprocess(self.preprocessing, source, scan) | {"scan": scan})

    def detect(self, source: Source, data: Mapping[str, Any]) -> Result:
        """`data` is what `preprocess` returned and, for measuring, the `scan` as it was read."""
        volume = _volume(data, self.network.recipe)
        found = self.find_boxes(source, volume, data.get("scan"))
        columns = {"box": found.boxes, "label": found.labels, "label_scores": found.scores}
        copies = {name: column.clone() for name, column in columns.items()}
        searched = _extended_to(found.boxes, volume) if isinstance(self.network, Ensemble) else volume
        findings = postprocess(self.postprocessing, {**data, **copies}, searched)
        result = Result(source, findings, (*volume.events, *found.events))
        if self.measuring is None:
            return result
        return self.measuring.detected(result, data["scan"], self.network.recipe.classes, self.threshold)

    def find_boxes(self, source: Source, volume: Volume, scan: Scan | None = None) -> Detections:
        """The detections in `volume`. An ensemble resamples `scan` for its members that have another spacing."""
        recipe, threshold = self.network.recipe, self.threshold
        if isinstance(self.network, Ensemble):
            ensemble = EnsembleSearch(self._searches, recipe, threshold)
            found = ensemble(volume, partial(self._resampled, source, scan, volume))
        else:
            (search,) = self._searches
            found = search.rescore(volume, search.run_detector(volume), recipe.window_hu, threshold)
        if any(search.finds_masses for search in self._searches):
            return found
        return replace(found, events=(*found.events, *masses_not_searched(recipe, volume)))

    def _resampled(self, source: Source, scan: Scan | None, volume: Volume, spacing_mm: Spacing) -> Volume:
        recipe = replace(self.network.recipe, spacing_mm=spacing_mm)
        if scan is not None and prepares_from_recipe(self.preprocessing):
            return _volume(preprocess(_with_recipe(self.preprocessing, recipe), source, scan), recipe)
        # A host, or a user's own preprocessing, gives only the one image.
        prepared = Scan(to_hu(volume.image.cpu().numpy(), recipe.window_hu), volume.affine, volume.events, volume.lungs)
        return to_volume(prepared, spacing_mm, recipe.window_hu, recipe.multiple, crop=False)


def build_pipeline(
    network: DetectionNetwork,
    preprocessing: Transform,
    *,
    device: str | torch.device,
    precision: str,
    inferer: Any = None,
    postprocessing: Transform | None = None,
    measurer: Any = None,
    threshold: float | None = None,
    flips: bool = False,
) -> Pipeline:
    """Check that the parts go together, and put `network` on its device. `DetectionEvaluator` explains each."""
    device = choose_device(device)
    precision = choose_precision(precision, device)
    network = network.to(device)
    measuring = finding_measurer(measurer, network.recipe.domain)
    return Pipeline(network, precision, preprocessing, _checked(inferer), postprocessing, measuring, threshold, flips)


def _members(network: DetectionNetwork) -> Sequence[DetectionNetwork]:
    return list(network.members) if isinstance(network, Ensemble) else [network]


def _checked(inferer: Any) -> Any:
    if inferer is None:
        return WindowInferer()
    if isinstance(inferer, WindowInferer):
        return inferer
    try:
        inspect.signature(inferer).bind("inputs", "network")
    except TypeError:
        raise LungdetError(
            f"inferer is a {type(inferer).__name__} that cannot be called with (inputs, network). "
            "Give lungdet.WindowInferer or a MONAI Inferer."
        ) from None
    return inferer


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
    return Volume(image, affine, tuple(events), searched_part(data), lungs=data["lungs"])


def _extended_to(boxes: torch.Tensor, volume: Volume) -> Volume:
    """The bounds of all that was searched: on another grid, the lung crop ends at slightly other places."""
    centres = from_corners(boxes.numpy())[:, :3]
    start, stop = np.floor(centres.min(0, initial=0)), np.maximum(centres.max(0, initial=0), volume.image.shape)
    without_voxels = torch.zeros(()).expand(np.ceil(stop - start).astype(int).tolist())
    return replace(volume, image=without_voxels, affine=shifted_affine(volume.affine, start))


def prepares_from_recipe(transform: Transform) -> bool:
    """Whether a preprocessing follows the weights' spacing and window."""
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
    return {name: value for name, value in data.items() if name != "scan"} | {"events": events, "lungs": scan.lungs}


def searched_part(data: Mapping[str, Any]) -> str:
    """For the log: what part of the scan the preprocessed `data` holds."""
    return data["volume"].note if "volume" in data else "custom preprocessing"
