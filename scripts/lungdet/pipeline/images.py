"""A scan from a path, or from an image in memory."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, bfloat16

from lungdet.anatomy.reading import checked_scan, read_scan
from lungdet.errors import LungdetError
from lungdet.geometry import RAS_TO_LPS
from lungdet.labels.visits import with_visits
from lungdet.records import Scan, ScanProfile, Source
from lungdet.scans.discovery import find_scans, without_unreadable_files

UNNAMED = Source("image", Path("image"))


def load_image(image: Any, affine: ArrayLike | None = None, profile: ScanProfile | None = None) -> tuple[Source, Scan]:
    """The checked scan, from anything that `Model.detect` takes."""
    if isinstance(image, str | os.PathLike):
        if affine is not None:
            raise LungdetError(f"{image} has an affine of its own. Give an affine only with an array.")
        source, *others = without_unreadable_files(find_scans(Path(image)))
        if others:
            raise LungdetError(f"{image} holds {len(others) + 1} scans. Give one, or use `lungdet detect` for all.")
        (source,) = with_visits([source], {})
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
