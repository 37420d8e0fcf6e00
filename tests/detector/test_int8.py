import numpy as np
import pytest
import torch
from torch import nn

import lungdet
from lungdet.detector.cpu.int8 import Int8Compact
from lungdet.detector.detector import Detector
from lungdet.detector.network import inference_copy
from lungdet.detector.weights import load_network
from lungdet.errors import LungdetError, root_cause
from tests.detector.test_detector import SOURCE, image_of, pipeline, scan_of
from tests.running import SHIPPED, build_trainer, read_json, run

pytestmark = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="int8 needs an x86 CPU with AVX2")


@pytest.fixture
def network():
    return load_network(SHIPPED).eval().requires_grad_(False)


@pytest.mark.parametrize("has_vnni", sorted({False, torch.cpu._is_vnni_supported()}))
def test_every_anchor_is_near_the_plain_networks(network, monkeypatch, has_vnni):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: has_vnni)
    image = image_of(network)[:80, :64, :40]
    images = torch.stack([image, image.flip(0)])[:, None]
    output, expected = Int8Compact(inference_copy(network))(images), network(images)
    assert expected[:, :3].sigmoid().max() > 0.5
    assert not torch.equal(output, expected)
    torch.testing.assert_close(output[:, :3].sigmoid(), expected[:, :3].sigmoid(), atol=0.04, rtol=0)
    torch.testing.assert_close(output[:, 3:], expected[:, 3:], atol=0.15, rtol=0)


def test_the_command_gives_the_findings_of_fp32_and_records_its_precision(phantoms, tmp_path):
    scan, keys = phantoms.parent / "phantom-05.nii.gz", {"weights": str(SHIPPED), "measurement": False}
    run("detect", keys, input=str(scan), output_dir=str(tmp_path), precision="int8")
    (found,), expected = (
        read_json(tmp_path / "detections.json"),
        lungdet.load_model(precision="fp32", **keys).detect(scan),
    )
    assert (found["status"], read_json(tmp_path / "run.json")["precision"]) == ("ok", "int8")
    assert expected.findings.scores[1] > 0.5
    np.testing.assert_allclose(found["label_scores"][:2], expected.findings.scores[:2], atol=0.04)
    np.testing.assert_allclose(found["box"][:2], expected.findings.boxes[:2], atol=0.5)


@pytest.mark.parametrize(
    ("entry", "value", "kind"),
    [
        ("feature_extractor.body.fine.1.0.weight", torch.inf, "nonfinite_weights"),
        ("feature_extractor.body.fine.1.1.running_var", -1.0, "nonfinite_output"),
        ("feature_extractor.body.fine.0.0.weight", 0.0, "constant_scores"),
        ("classification_head.cls_logits.bias", 50.0, "saturated_scores"),
    ],
)
def test_integers_hide_no_broken_weights(network, entry, value, kind):
    network.state_dict()[entry].fill_(value)
    result = pipeline(network, "int8")(SOURCE, scan_of((60, 50, 40)))
    assert result.status == "degenerate"
    assert kind in [event.kind for event in result.events]


@pytest.mark.parametrize(
    ("value", "kind"), [(1.5, "precision_rerun"), (-0.2, "precision_rerun"), (torch.nan, "nonfinite_output")]
)
def test_an_input_that_integers_cannot_hold_is_run_in_fp32(network, value, kind):
    image = image_of(network, (60, 50, 40))
    image[30, 20, 10] = value
    found, expected = (Detector(network)(image, precision) for precision in ("int8", "fp32"))
    assert "outside 0 to 1" in found.events[0].message
    assert found.events[-1].kind == kind
    assert torch.equal(found.scores, expected.scores)


def test_another_network_is_refused(network):
    network.feature_extractor.fine_level[0][2] = nn.ReLU()
    with pytest.raises(LungdetError, match="only the built-in compact network"):
        pipeline(network, "int8")


def test_an_ensemble_runs_in_int8():
    scan = scan_of()
    models = (lungdet.load_model(weights, precision="int8", measurement=False) for weights in (SHIPPED, [SHIPPED] * 2))
    alone, twice = (model.detect(scan.hu, scan.affine).findings for model in models)
    assert len(alone) >= 2
    np.testing.assert_allclose(twice.scores, alone.scores, atol=1e-6)


def test_training_is_refused_before_anything_is_written(tiny, tmp_path):
    with pytest.raises(SystemExit, match="only for detect and evaluate"):
        run("train", tiny, precision="int8")
    assert not list(tmp_path.iterdir())
    with pytest.raises(RuntimeError) as raised:  # a host builds the trainer itself, and MONAI wraps the error
        build_trainer(tiny, precision="int8")
    assert "cannot train" in str(root_cause(raised.value))
