from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lungdet.detector import detector as detector_module
from lungdet.detector.cpu import compact, convolutions
from lungdet.detector.detector import Detector
from lungdet.detector.inferer import WindowInferer, windows
from lungdet.detector.weights import load_network
from lungdet.pipeline.pipeline import build_pipeline
from lungdet.pipeline.transforms import PrepareScand
from lungdet.records import Source
from lungdet.scans.phantoms import phantom
from tests.running import SHIPPED

SOURCE = Source("a", Path("a"))


@pytest.fixture
def network():
    return load_network(SHIPPED).requires_grad_(False)


def scan_of(extent_mm=(90, 70, 50)):
    return phantom(1, extent_mm=extent_mm, nodules=min(4, extent_mm[0] // 22))[0]


def image_of(network, extent_mm=(90, 70, 50)):
    return PrepareScand(network, meta_tensor=False)({"scan": scan_of(extent_mm)})["image"][0]


def pipeline(network, precision="fp32"):
    preprocessing = PrepareScand(network, crop_to_lungs=False, meta_tensor=False)
    return build_pipeline(network, preprocessing, device="cpu", precision=precision).without_measuring()


def assert_same_detections(found, expected):
    """In any order, as rounding can swap two boxes of nearly equal score."""
    order = (expected.boxes[:, None] - found.boxes).abs().amax(2).argmin(1)
    assert sorted(order.tolist()) == list(range(len(found.boxes)))
    torch.testing.assert_close(found.boxes[order], expected.boxes, atol=1e-3, rtol=0)
    torch.testing.assert_close(found.scores[order], expected.scores, atol=1e-5, rtol=0)


@given(length=st.integers(1, 900), limit=st.integers(1, 400), halo=st.integers(1, 60))
def test_windows_own_every_voxel_once_and_give_it_context(length, limit, halo):
    spans = [span for (span,) in windows([length], [limit], [8], [halo])]
    assert [voxel for span in spans for voxel in range(span.own_start, span.own_stop)] == list(range(length))
    for span in spans:
        assert span.stop - span.start <= max(limit, 3 * (halo + 7))
        assert span.start <= max(span.own_start - halo, 0)
        assert span.stop >= min(span.own_stop + halo, length)


def test_compact_gives_the_same_boxes_however_the_scan_is_cut(network):
    image = image_of(network, (330, 70, 40))
    whole, cut = (Detector(network, WindowInferer(window))(image) for window in ([400] * 3, [168] * 3))
    assert len(whole.boxes) >= 3
    assert_same_detections(cut, whole)


def test_fast_convolutions_give_the_boxes_of_direct_ones(network, monkeypatch):
    image = image_of(network)
    plain = Detector(network)
    plain.fast_network = plain.network
    direct = plain(image)
    monkeypatch.setattr(compact, "_MIN_PLANE", 0)
    monkeypatch.setattr(convolutions, "_MIN_PLANE", 0)
    fast = Detector(network)(image)
    assert len(direct.boxes) >= 3
    assert not torch.equal(fast.scores, direct.scores)
    assert_same_detections(fast, direct)


def test_anchors_in_padding_are_not_reported(network):
    network.classification_head.cls_logits.weight.zero_()
    network.regression_head.bbox_reg.weight.zero_()
    network.classification_head.cls_logits.bias.fill_(-2)
    network.regression_head.bbox_reg.bias[::6] = -1  # would move the padding's boxes into the scan
    found = Detector(network)(torch.rand(9, 9, 9))
    assert found.faults[0].details["anchors"] == 3 * (3**3 + 2**3)
    assert found.boxes.max() <= 9


def test_skipping_the_box_head_changes_nothing(network, monkeypatch):
    image = image_of(network)
    lazy = Detector(network)(image)
    monkeypatch.setattr(detector_module, "_QUIET_LOGIT", -torch.inf)
    assert torch.equal(Detector(network)(image).boxes, lazy.boxes)


@pytest.mark.parametrize(
    ("entry", "value", "kind"),
    [
        ("feature_extractor.body.fine.1.1.running_var", torch.nan, "nonfinite_weights"),
        ("feature_extractor.body.fine.1.1.running_var", torch.inf, "nonfinite_weights"),
        ("feature_extractor.body.fine.1.1.running_var", -1.0, "nonfinite_output"),
        ("feature_extractor.body.fine.0.1.running_var", 1e30, "constant_scores"),
        ("classification_head.cls_logits.weight", 0.0, "constant_scores"),
        ("classification_head.cls_logits.bias", 50.0, "saturated_scores"),
        ("classification_head.cls_logits.bias", -90.0, "saturated_scores"),
        ("regression_head.bbox_reg.bias", -30.0, "collapsed_boxes"),
        ("regression_head.bbox_reg.bias", 4.0, "absurd_boxes"),
    ],
)
@pytest.mark.parametrize("min_plane", [0, torch.inf], ids=["fast", "direct"])
def test_unusable_output_is_degenerate(network, monkeypatch, entry, value, kind, min_plane):
    monkeypatch.setattr(compact, "_MIN_PLANE", min_plane)
    network.state_dict()[entry].fill_(value)
    result = pipeline(network)(SOURCE, scan_of())
    assert (result.status, result.events[0].kind) == ("degenerate", kind)
    assert np.isfinite(result.findings.boxes).all()


def test_a_healthy_lung_is_ok(network):
    assert pipeline(network)(SOURCE, phantom(2, extent_mm=(90, 70, 50), nodules=0)[0]).status == "ok"


def test_weights_that_learnt_nothing_make_every_scan_degenerate(network):
    network.recipe = replace(network.recipe, nothing_learnt=True)
    result = pipeline(network)(SOURCE, scan_of())
    assert (result.status, result.events[0].kind) == ("degenerate", "nothing_learnt")


def test_a_few_nonfinite_anchors_leave_the_other_boxes_listed(network):
    scan, detect = scan_of(), pipeline(network)
    healthy = detect(SOURCE, scan)

    def spoil(_module, _inputs, logits):
        logits[0, 0, 0, 0, 0] = torch.nan

    detect._searches[0].detector.network.classification_head.register_forward_hook(spoil)
    result = detect(SOURCE, scan)
    assert (result.status, result.events[0].details["levels"]) == ("degenerate", [1, 1])
    assert np.array_equal(result.findings.boxes, healthy.findings.boxes)


def test_a_real_fp16_overflow_is_rerun_in_fp32(network):
    head = network.classification_head  # the same function, with weights that fp16 cannot hold
    head.conv[0].weight[0] = head.conv[0].bias[0] = 0
    head.cls_logits.weight[:, 0] = 1e5
    result, exact = (pipeline(network, precision)(SOURCE, scan_of((40, 32, 24))) for precision in ("fp16", "fp32"))
    assert (result.status, [event.kind for event in result.events]) == ("recovered", ["precision_rerun"])
    assert exact.status == "ok"
    assert np.array_equal(result.findings.scores, exact.findings.scores)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("GET was unable to find an engine")])
@pytest.mark.parametrize(("longest", "status"), [(200, "recovered"), (50, "failed")])
def test_running_out_of_memory_is_retried_with_smaller_windows(network, longest, status, error):
    def limit(_module, inputs):
        if inputs[0].shape[2] > longest:
            raise error

    detect = pipeline(network)
    detect._searches[0].detector.network.feature_extractor.register_forward_pre_hook(limit)
    assert detect(SOURCE, scan_of((260, 50, 30))).status == status
