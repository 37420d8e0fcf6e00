"""Run by `make monai-label-check`, which installs MONAI Label."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from monailabel.tasks.infer.bundle import BundleInferTask

import lungdet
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
