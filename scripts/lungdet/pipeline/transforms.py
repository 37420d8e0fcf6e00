"""Our transforms for `preprocessing` and `postprocessing`."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lungdet.detector.network import DetectionNetwork
from lungdet.errors import LungdetError
from lungdet.geometry import RAS_TO_LPS, to_world
from lungdet.pipeline.images import is_meta_tensor, load_image, lps_affine
from lungdet.preprocess.volume import to_volume
from lungdet.records import Result, Scan, ScanProfile

log = logging.getLogger(__name__)

Transform = Callable[[Any], Any]


class PrepareScand:
    """Resamples the scan in `image`, a path, to a (1, X, Y, Z) tensor in RAS order with values from 0 to 1.

    Args:
        network: Its recipe gives the spacing and the intensity window.
        crop_to_lungs: Keep only the box around the lungs, if the weights are for lung nodules.
        meta_tensor: Return a MetaTensor, which stock transforms need. False avoids importing MONAI.
    """

    def __init__(self, network: DetectionNetwork, *, crop_to_lungs: bool = True, meta_tensor: bool = True) -> None:
        self.recipe, self.crop, self.meta_tensor = network.recipe, crop_to_lungs, meta_tensor

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        scan, recipe = data.get("scan") or _read_for_host(data["image"], self.recipe.profile), self.recipe
        crop = self.crop and recipe.domain == "lung_nodules"
        volume = to_volume(scan, recipe.spacing_mm, recipe.window_hu, recipe.multiple, crop=crop)
        image = volume.image[None]
        if self.meta_tensor:
            from monai.data import MetaTensor

            image = MetaTensor(image, torch.from_numpy(RAS_TO_LPS @ volume.affine))
        return {**data, "image": image, "volume": volume}


@dataclass(frozen=True)
class BoxesToWorldd:
    """Converts `box` from corners in the voxels of `image` to centre and size in LPS millimetres.

    That happens at the end of `postprocessing` anyway. Add it where the transforms after it need millimetres.
    """

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if data.get("box_space") == "world":
            return dict(data)
        boxes = to_world(np.asarray(data["box"]).reshape(-1, 6), image_affine(data))
        return {**data, "box": torch.from_numpy(boxes), "box_space": "world"}


def steps_of(transform: Any) -> Iterator[Any]:
    """The transforms inside any nest of Compose."""
    if not hasattr(transform, "transforms"):
        yield transform
        return
    for inner in transform.transforms:
        yield from steps_of(inner)


def image_affine(data: Mapping[str, Any]) -> np.ndarray:
    """From the voxels of `image` to LPS millimetres."""
    image, volume = data.get("image"), data.get("volume")
    if is_meta_tensor(image) and not np.array_equal(image.affine, np.eye(4)):  # type: ignore[union-attr]
        return lps_affine(image)
    if volume is not None and (image is None or tuple(image.shape[1:]) == volume.image.shape):
        return volume.affine
    if is_meta_tensor(image) and volume is None:
        return lps_affine(image)
    raise LungdetError("preprocessing lost the image's affine. Use transforms that keep it a MetaTensor.")


def _read_for_host(image: Any, profile: ScanProfile | None) -> Scan:
    """A host such as MONAI Label shows no status, so an unusable scan is an error there."""
    source, scan = load_image(image, profile=profile)
    result = Result(source, events=scan.events)
    if result.error:
        raise LungdetError(result.error)
    for warning in result.warnings:
        log.warning("%s", warning)
    return scan
