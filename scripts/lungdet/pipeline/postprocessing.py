"""Running a user's `postprocessing`, and bringing its boxes to centre and size in LPS millimetres."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import from_corners, to_indices
from lungdet.pipeline.transforms import BoxesToWorldd, Transform, steps_of
from lungdet.preprocess.volume import Volume
from lungdet.records import Findings

_STOCK_TO_WORLD, _STOCK_MODE = "AffineBoxToWorldCoordinated", "ConvertBoxModed"  # as in the model zoo's config


def converts_to_world(transform: Transform | None) -> bool:
    """Whether one of its steps brings the boxes to millimetres."""
    return any(type(step).__name__ in (BoxesToWorldd.__name__, _STOCK_TO_WORLD) for step in steps_of(transform))


def postprocess(transform: Transform | None, data: dict[str, Any], volume: Volume) -> Findings:
    """Boxes that `transform` leaves in voxels are converted here."""
    if transform is not None:
        output = transform(dict(data))
        if not isinstance(output, Mapping) or not {"box", "label", "label_scores"} <= output.keys():
            raise LungdetError("postprocessing must return a dictionary with box, label and label_scores.")
        data |= output
    boxes = _world_boxes(list(steps_of(transform)), data)
    labels, scores = (np.asarray(data[name]).reshape(-1) for name in ("label", "label_scores"))

    if not len(boxes) == len(labels) == len(scores):
        raise LungdetError(
            f"postprocessing left {len(boxes)} boxes, {len(labels)} labels and {len(scores)} scores. "
            "Filter box, label and label_scores together."
        )
    centres = to_indices(boxes[:, :3], volume.affine)
    inside = ((centres > -2) & (centres < np.array(volume.image.shape) + 2)).all()
    if not (inside and (boxes[:, 3:] > 0).all() and np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise LungdetError(
            "postprocessing gave boxes that lie outside the scan, have no size or are not finite. "
            "Leave them as corners in voxels, or convert them with lungdet.BoxesToWorldd."
        )
    return Findings.of(boxes, labels, scores)[np.argsort(-scores, kind="stable")]


def _world_boxes(steps: list[Any], data: dict[str, Any]) -> np.ndarray:
    """Follow what MONAI's box transforms have done to the boxes' space and form."""
    converter, mode = None, None
    for step in steps:
        name = type(step).__name__
        is_stock_box_transform = type(step).__module__.startswith("monai.apps.detection")
        if converter and is_stock_box_transform and (converter != _STOCK_TO_WORLD or name != _STOCK_MODE):
            raise LungdetError(f"postprocessing has {name} after {converter}, but it needs voxels. Put it first.")
        if name == _STOCK_TO_WORLD and not step.affine_lps_to_ras:
            raise LungdetError(
                f"postprocessing would give RAS, but results are in LPS. Set affine_lps_to_ras in {name}."
            )
        if name in (BoxesToWorldd.__name__, _STOCK_TO_WORLD):
            if mode or converter:
                raise LungdetError(
                    f"postprocessing has {name} after another conversion, but it needs corners in voxels."
                )
            converter = name
        elif name == _STOCK_MODE:
            mode = step.converter.dst_mode

    boxes = np.asarray(data["box"], np.float64).reshape(-1, 6)
    if mode:
        from monai.data.box_utils import convert_box_to_standard_mode

        boxes = np.asarray(convert_box_to_standard_mode(boxes, mode), np.float64)
    if converter == _STOCK_TO_WORLD:
        return from_corners(boxes)
    return np.asarray(BoxesToWorldd()(data | {"box": boxes})["box"])
