"""Run by `make monai-label-check`, which installs MONAI Label."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from monailabel.tasks.infer.bundle import BundleInferTask
from monailabel.tasks.train.bundle import BundleTrainTask

import lungdet
from lungdet.detector.weights import load_network
from tests.running import SHIPPED, read_json


def infer(bundle, phantoms):
    task = BundleInferTask(str(bundle), {})
    assert (task.is_valid(), task.type, task.labels) == (True, "detection", {"nodule": 0})
    return task({"image": str(phantoms.parent / "phantom-05.nii.gz"), "device": "cpu"})


def test_monai_label_shows_the_findings_at_the_threshold(bundle, phantoms):
    markups, result = infer(bundle, phantoms)
    model = lungdet.load_model(SHIPPED, device="cpu")
    found = model.detect(phantoms.parent / "phantom-05.nii.gz").findings
    expected = found.boxes[found.scores >= model.threshold]
    assert len(expected) >= 2
    np.testing.assert_allclose(result["box"], expected, atol=0.01)
    centres = [markup["center"] for markup in read_json(Path(markups))["markups"]]
    np.testing.assert_allclose(centres, expected[:, :3], atol=0.01)


def test_a_degenerate_result_is_an_error_there(bundle, phantoms):
    state = torch.load(SHIPPED)
    state["classification_head.cls_logits.bias"].fill_(math.nan)
    torch.save(state, bundle / "models/model.pt")
    with pytest.raises(lungdet.LungdetError, match="NaN"):
        infer(bundle, phantoms)


def test_the_training_task_continues_from_the_bundles_weights(bundle, phantoms, tmp_path):
    config = read_json(bundle / "configs/train.json") | {
        "steps_per_epoch": 2,
        "patch_size": [24] * 3,
        "learning_rate": 1e-5,
    }
    (bundle / "configs/train.json").write_text(json.dumps(config))
    entries = []
    for entry in read_json(phantoms)["training"][::-1]:
        label = tmp_path / f"{entry['patient']}.json"
        label.write_text(json.dumps({"markups": [{"center": box[:3], "size": box[3:]} for box in entry["box"]]}))
        entries.append({"image": str(phantoms.parent / entry["image"]), "label": str(label)})
    request = {"model": bundle.name, "max_epochs": 2, "device": "cpu"}
    BundleTrainTask(str(bundle), {})(request, SimpleNamespace(datalist=lambda: entries))

    assert (bundle / "models/model.1.pt").read_bytes() == SHIPPED.read_bytes()
    before, after = load_network(SHIPPED), load_network(bundle / "models/model.pt")
    assert (
        0
        < (before.classification_head.cls_logits.weight - after.classification_head.cls_logits.weight).abs().max()
        < 1e-3
    )
    assert set(before.recipe.patients) < set(after.recipe.patients)
    assert len(infer(bundle, phantoms)[1]["box"]) >= 2
