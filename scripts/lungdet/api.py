"""Detection from Python."""

import logging
import os
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from lungdet.devices import choose_device, choose_precision
from lungdet.errors import LungdetError
from lungdet.geometry import RAS_TO_LPS
from lungdet.inference.detector import Detector
from lungdet.inference.inferer import infer, prepare
from lungdet.records import Result, Scan, Source
from lungdet.scans.discovery import find_scans
from lungdet.scans.reading import checked_scan, read_scan
from lungdet.settings import Settings
from lungdet.tasks.networks import trained_network

log = logging.getLogger(__name__)


class Model:
    """A detector that is ready to run. `load_model` makes one."""

    def __init__(self, settings: Settings) -> None:
        device = choose_device(settings.device)
        network = trained_network(settings).to(device)
        self.classes: tuple[str, ...] = network.recipe.classes
        self.threshold: float | None = network.recipe.threshold if settings.threshold is None else settings.threshold
        self._crop, self._precision = settings.crop_to_lungs, choose_precision(settings, device)
        self._detector = Detector(network, window=settings.infer_patch_size, exact=not self._crop)

    def detect(self, image: Any, affine: ArrayLike | None = None) -> Result:
        """Find the nodules in one scan.

        `image` is a path, a nibabel, SimpleITK or MONAI image, or an array of HU with the `affine` that takes its
        indices to LPS millimetres. A scan that cannot be read raises LungdetError.
        """
        source, scan = load_image(image, affine)
        volume = prepare(scan, self._detector.recipe, crop=self._crop)
        result = infer(self._detector, source, volume, self._precision)
        for event in result.events:
            log.warning("%s: %s", source.scan_id, event.message)
        return result


def load_model(weights: str | os.PathLike | None = None, **keys: Any) -> Model:
    """The weights in a file, "zoo", or by default those that `lungdet detect` would use. `keys` are its keys."""
    return Model(Settings.of({"weights": weights, **keys}))


def load_image(image: Any, affine: ArrayLike | None = None) -> tuple[Source, Scan]:
    if isinstance(image, str | os.PathLike):
        source, *others = find_scans(Path(image))
        if others:
            raise LungdetError(f"{image} holds {len(others) + 1} scans. Give one, or use `lungdet detect` for all.")
        return source, read_scan(source)
    if affine is None:
        image, affine = _unpacked(image)
    return Source("image", Path("image")), checked_scan(image, affine, "The image")


def _unpacked(image: Any) -> tuple[np.ndarray, np.ndarray]:
    import SimpleITK

    if isinstance(image, nibabel.spatialimages.SpatialImage):
        return np.asanyarray(image.dataobj), RAS_TO_LPS @ image.affine
    if isinstance(image, Tensor) and hasattr(image, "meta"):  # MONAI's MetaTensor, without importing MONAI
        values, affine = image.numpy(), image.meta["affine"].numpy()
        in_lps = image.meta.get("space") == "LPS"
        return values[0] if values.ndim == 4 and len(values) == 1 else values, affine if in_lps else RAS_TO_LPS @ affine
    if isinstance(image, SimpleITK.Image) and image.GetDimension() == 3:
        affine = np.eye(4)
        affine[:3] = np.c_[np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()]
        return SimpleITK.GetArrayViewFromImage(image).T, affine
    raise LungdetError(f"A {type(image).__name__} does not say where its voxels lie. Give its affine, to LPS mm.")
