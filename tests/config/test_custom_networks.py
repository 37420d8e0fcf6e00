import numpy as np
import pytest
import torch

import lungdet
from benchmarks.sabotage import overlay
from lungdet.detector.weights import read_weights
from tests.running import SHIPPED, documented_overlay, events, identical, read_json, run, weights_of, write_overlay

pytestmark = pytest.mark.usefixtures("blank_charts")
UNET = {"_target_": "tests.custom_parts.SmallUNet"}
MONAI_RETINANET = {
    "feature_extractor": {"_target_": "tests.custom_parts.PreActivation"},
    "network_def": {
        "_target_": "RetinaNet",
        "_requires_": "$setattr(@feature_extractor, 'out_channels', 8)",
        "feature_extractor": "@feature_extractor",
        "spatial_dims": 3,
        "num_classes": 1,
        "num_anchors": 2,
    },
    "network": "$@network_def.to(@device)",
}
OVERLAYS = {
    "the manual's backbone": lambda folder: documented_overlay("customising.md", "backbone", folder),
    "no BatchNorm": lambda folder: write_overlay(folder, {"feature_extractor": UNET}),
    "MONAI's RetinaNet": lambda folder: write_overlay(folder, MONAI_RETINANET),
    "scripted": lambda folder: write_overlay(
        folder,
        {"feature_extractor": MONAI_RETINANET["feature_extractor"], "network": "$torch.jit.script(@network_def)"},
    ),
}


@pytest.mark.parametrize("name", OVERLAYS)
def test_a_custom_network_trains_through_a_nan_and_detects_only_with_its_overlay(tiny, phantoms, tmp_path, name):
    preset, scan = OVERLAYS[name](tmp_path), phantoms.parent / "phantom-05.nii.gz"
    poison = overlay(tmp_path, "nan_input", [2])
    run("train", tiny, preset=f"{preset},{poison}", val_share=0, mining_interval=1)
    assert [event["step"] for event in events(tmp_path / "eval", "skipped_step")] == [2]
    assert weights_of(tmp_path / "models/model.pt").keys() != read_weights(SHIPPED).state.keys()

    # After so few steps the scores may differ by less than bf16 resolves.
    run("detect", bundle_root=str(tmp_path), input=str(scan), preset=preset, precision="fp32")
    (entry,) = read_json(tmp_path / "eval/detections.json")
    assert entry["status"] == "ok"
    result = lungdet.load_model(tmp_path / "models/model.pt", preset=preset, precision="fp32").detect(scan)
    assert result.findings.boxes.tolist() == entry["box"]
    automatic = lungdet.load_model(tmp_path / "models/model.pt", preset=preset).detect(scan)
    assert automatic.usable
    assert {event.kind for event in automatic.events} - {event.kind for event in result.events} <= {"precision_rerun"}
    with pytest.raises(SystemExit, match=r"model\.pt holds the weights of a custom network.*Give the overlay"):
        run("detect", bundle_root=str(tmp_path), input=str(scan))


def test_a_network_with_dropout_resumes_exactly_and_other_layers_are_refused(tiny, phantoms, tmp_path):
    keys = tiny | {"feature_extractor": UNET, "val_share": 0, "lr_scheduler": None}
    run("train", keys, ckpt_dir=str(tmp_path / "unbroken"))
    run("train", keys, epochs=1)
    run("train", keys, resume=True)
    assert identical(weights_of(tmp_path / "models/model.pt"), weights_of(tmp_path / "unbroken/model.pt"))

    other = {"feature_extractor": UNET | {"activation": "GELU"}}
    with pytest.raises(SystemExit, match="trained with ReLU layers"):
        run("detect", other, bundle_root=str(tmp_path), input=str(phantoms.parent))
    with pytest.raises(SystemExit, match="a run with other feature_extractor"):
        run("train", keys | other, resume=True)


@pytest.mark.parametrize(
    ("network", "shift"),
    [
        ({"_target_": "tests.custom_parts.Wrapper", "inner": "@network_def", "shift": -1}, -1),
        ("$torch.compile(@network_def, backend='eager')", 0),
        ("$torch.jit.script(@network_def)", 0),
    ],
    ids=["wrapped", "compiled", "scripted"],
)
def test_the_detector_calls_forward_of_a_wrapper_around_the_shipped_network(phantoms, tmp_path, network, shift):
    scan, preset = phantoms.parent / "phantom-05.nii.gz", write_overlay(tmp_path, {"network": network})
    plain, wrapped = (
        lungdet.load_model(SHIPPED, precision="fp32", second_stage=False, measurement=False, **keys)
        .detect(scan)
        .findings[:3]
        for keys in ({}, {"preset": preset})
    )
    np.testing.assert_allclose(wrapped.boxes, plain.boxes, atol=1e-3)
    torch.testing.assert_close(
        torch.tensor(wrapped.scores).logit(), torch.tensor(plain.scores).logit() + shift, atol=0.01, rtol=0
    )
