"""The fault drill's peer: the loop that one writes from stock MONAI parts, around a small network."""

import json
from pathlib import Path

import torch
from monai.apps.detection.networks.retinanet_network import RetinaNet
from monai.apps.detection.transforms.dictionary import (
    AffineBoxToImageCoordinated,
    ConvertBoxToStandardModed,
    RandCropBoxByPosNegLabeld,
)
from monai.networks.blocks.backbone_fpn_utils import BackboneWithFPN
from monai.networks.nets import ResNet
from monai.transforms import Compose, EnsureTyped
from monai.utils import set_determinism

from benchmarks import stock
from benchmarks.sabotage import inject
from lungdet.devices import DTYPES


def small_detector():
    body = ResNet("basic", [1] * 4, [8, 16, 16, 16], n_input_channels=1, conv1_t_size=3, conv1_t_stride=[2, 2, 1])
    features = BackboneWithFPN(body, {"layer1": "0", "layer2": "1"}, [8, 16], 16, spatial_dims=3)
    return stock.zoo_detector(RetinaNet(3, 1, 3, features, [16, 16, 8]))


def evaluate(detector, entries, precision):
    """Each scan's boxes and scores."""
    scans = [Compose(stock.loading(resample=False))(dict(entry))["image"] for entry in entries]
    with torch.no_grad(), torch.autocast("cpu", DTYPES[precision], enabled=precision != "fp32"):
        return [detector.eval()([scan])[0] for scan in scans]


def train(keys, fault=None, steps=()):
    """It takes lungdet's keys, validates and saves after each epoch, and resumes from what it saved."""
    set_determinism(0)
    entries = json.loads(Path(keys["data_list_file_path"]).read_text())["training"]
    training, validation = entries[: int(0.95 * len(entries))], entries[int(0.95 * len(entries)) :]
    prepare = Compose(
        [
            *stock.loading(resample=False),
            EnsureTyped(["box", "label"], dtype=[torch.float32, torch.long]),
            ConvertBoxToStandardModed("box", "cccwhd"),
            AffineBoxToImageCoordinated("box", "image", affine_lps_to_ras=True),
            RandCropBoxByPosNegLabeld("image", "box", "label", keys["patch_size"], num_samples=keys["batch_size"]),
        ]
    )
    detector, precision, path = small_detector(), keys["precision"], Path(keys["bundle_root"], "checkpoint.pt")
    optimizer = torch.optim.SGD(detector.parameters(), keys.get("learning_rate", 0.01), momentum=0.9, nesterov=True)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    parts, done = {"model": detector.network, "optimizer": optimizer, "scaler": scaler}, 0
    if path.exists():
        saved = torch.load(path)
        done = saved["epoch"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    for epoch in range(done, keys["epochs"]):
        loader = torch.utils.data.DataLoader(training, batch_size=None, shuffle=True, collate_fn=dict)
        for step in range(epoch * keys["steps_per_epoch"], (epoch + 1) * keys["steps_per_epoch"]):
            patches = prepare(next(iter(loader)))
            images = torch.stack([patch["image"].as_tensor() for patch in patches])
            if fault and step + 1 in steps:
                inject(fault, detector.network, images)
            optimizer.zero_grad()
            with torch.autocast("cpu", DTYPES[precision], enabled=precision != "fp32"):
                loss = sum(detector.train()(list(images), patches).values())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        evaluate(detector, validation, "fp32")
        torch.save({"epoch": epoch + 1} | {name: part.state_dict() for name, part in parts.items()}, path)
