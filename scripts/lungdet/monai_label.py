"""The three parts that MONAI Label's bundle task asks a detection bundle for."""

from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import Compose

from lungdet.api import load_image
from lungdet.devices import choose_precision
from lungdet.errors import LungdetError
from lungdet.inference.detector import Detector
from lungdet.inference.inferer import infer, prepare
from lungdet.model.network import RetinaNet
from lungdet.preprocess.volume import Volume
from lungdet.records import Source
from lungdet.settings import Settings


def preprocessing(settings: Settings, network: RetinaNet) -> Compose:
    def load(data: dict[str, Any]) -> dict[str, Any]:
        volume = prepare(load_image(data["image"])[1], network.recipe, crop=settings.crop_to_lungs)
        for event in volume.events:
            if event.status == "degenerate":
                raise LungdetError(event.message)
        return {**data, "image": MetaTensor(volume.image[None], torch.tensor(volume.affine), meta={"space": "LPS"})}

    return Compose([load])


class LabelDetector:
    """Gives boxes in LPS millimetres. MONAI Label shows no status, so an unusable result is an error."""

    def __init__(self, settings: Settings, network: RetinaNet) -> None:
        self.settings, self.network = settings, network  # MONAI Label replaces the network

    def __call__(self, images: MetaTensor, use_inferer: bool = True) -> list[dict[str, Any]]:
        detector = Detector(self.network, window=self.settings.infer_patch_size, exact=not self.settings.crop_to_lungs)
        volume = Volume(images.as_tensor()[0, 0], images.affine.reshape(4, 4).cpu().numpy(), (), "")
        precision = choose_precision(self.settings, detector.device)
        result = infer(detector, Source("image", Path("image")), volume, precision)
        if result.error:
            raise LungdetError(result.error)
        found = result.findings
        columns = {"box": found.boxes, "label": found.labels, "label_scores": found.scores}
        return [{name: torch.from_numpy(values) for name, values in columns.items()}]


def postprocessing(settings: Settings, network: RetinaNet) -> Compose:
    """MONAI Label shows no scores either, so only what reaches the operating threshold is passed on."""
    threshold = network.recipe.threshold if settings.threshold is None else settings.threshold

    def select(data: dict[str, Any]) -> dict[str, Any]:
        shown = data["label_scores"] >= (threshold or 0)
        return data | {name: data[name][shown] for name in ("box", "label", "label_scores")}

    return Compose([select])
