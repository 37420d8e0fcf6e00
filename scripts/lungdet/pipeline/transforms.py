"""From a path or an image in memory to a scan, and our transforms for `preprocessing` and `postprocessing`."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, bfloat16

from lungdet.anatomy.reading import checked_scan, read_scan
from lungdet.detector.network import DetectionNetwork
from lungdet.errors import LungdetError
from lungdet.geometry import RAS_TO_LPS, to_world
from lungdet.labels.visits import with_visits
from lungdet.preprocess.volume import to_volume
from lungdet.records import Result, Scan, ScanProfile, Source
from lungdet.scans.discovery import find_scans, without_unreadable_files

log = logging.getLogger(__name__)

Transform = Callable[[Any], Any]
UNNAMED = Source("image", Path("image"))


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


def load_image(
    image: Any, affine: ArrayLike | None = None, profile: ScanProfile | None = None, *, identify: bool = False
) -> tuple[Source, Scan]:
    """The checked scan, from anything that `Model.detect` takes."""
    if isinstance(image, str | os.PathLike):
        if affine is not None:
            raise LungdetError(f"{image} has an affine of its own. Give an affine only with an array.")
        source, *others = without_unreadable_files(find_scans(Path(image)))
        if others:
            raise LungdetError(f"{image} holds {len(others) + 1} scans. Give one, or use `lungdet detect` for all.")
        (source,) = with_visits([source], {}, identify=identify)
        return source, read_scan(source, profile)
    if affine is None:
        image, affine = _array_and_affine(image)
    return UNNAMED, checked_scan(_on_host(image), _on_host(affine), "The image", profile)


def is_meta_tensor(image: Any) -> bool:
    """Without importing MONAI."""
    return isinstance(image, Tensor) and hasattr(image, "meta")


def lps_affine(image: Any) -> np.ndarray:
    """The affine of a MetaTensor, which MONAI keeps in RAS unless it was told otherwise."""
    affine = image.affine.reshape(4, 4).cpu().numpy()
    return affine if image.meta.get("space") == "LPS" else RAS_TO_LPS @ affine


def _on_host(values: Any) -> Any:
    """NumPy takes no tensor that is on a GPU, has a gradient or is bf16."""
    if not isinstance(values, Tensor):
        return values
    values = values.detach().cpu()
    return (values.float() if values.dtype == bfloat16 else values).numpy()


def _array_and_affine(image: Any) -> tuple[np.ndarray, np.ndarray]:
    import nibabel
    import SimpleITK

    if isinstance(image, nibabel.spatialimages.SpatialImage):
        return np.asanyarray(image.dataobj), RAS_TO_LPS @ image.affine
    if is_meta_tensor(image):
        values = _on_host(image)
        return values[0] if values.ndim == 4 and len(values) == 1 else values, lps_affine(image)
    if isinstance(image, SimpleITK.Image) and image.GetDimension() == 3:
        affine = np.eye(4)
        affine[:3] = np.c_[np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()]
        return SimpleITK.GetArrayViewFromImage(image).T, affine
    raise LungdetError(f"A {type(image).__name__} has no position or spacing. Give its affine, to LPS mm.")
