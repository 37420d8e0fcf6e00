import numpy as np
import pytest
from monai.apps.detection.metrics.coco import COCOMetric
from monai.apps.detection.metrics.matching import matching_batch
from monai.data.box_utils import box_iou

from lungdet.scoring.evaluation import evaluate
from tests.scoring.cohorts import case, random_cohort, result


def monai_coco(results, cases, classes):
    def fields(findings):
        corners = [np.hstack([f.centres - f.boxes[:, 3:] / 2, f.centres + f.boxes[:, 3:] / 2]) for f in findings]
        return corners, [f.labels for f in findings], [f.scores for f in findings]

    metric = COCOMetric([str(label) for label in range(classes)], iou_list=[0.1], max_detection=[100], verbose=False)
    predicted, (boxes, labels, _) = fields([r.findings for r in results]), fields([c.nodules for c in cases])
    return metric(matching_batch(box_iou, metric.iou_thresholds, *predicted, boxes, labels))[0]


@pytest.mark.parametrize(("seed", "classes", "false_detections"), [(0, 1, 8), (1, 1, 300), (2, 2, 8), (3, 3, 500)])
def test_equals_monai(seed, classes, false_detections):
    results, cases = random_cohort(seed, classes=classes, false_detections=false_detections)
    m, expected = evaluate(results, cases, resamples=0).metrics, monai_coco(results, cases, classes)
    by_class = {f"{label}_{key}": value for label, row in m["coco_by_class"].items() for key, value in row.items()}
    assert m["coco"] | by_class == pytest.approx(expected, abs=1e-6)


def test_equals_monai_where_recall_falls_exactly_on_a_step():
    cases = [case(str(n), (0, 10)) for n in range(10)]
    results = [result(str(n), (0, 1 - n / 20), (50, 0.99 - n / 20)) for n in range(10)]
    expected = monai_coco(results, cases, 1)
    for key, value in evaluate(results, cases, resamples=0).metrics["coco"].items():
        assert value == pytest.approx(expected[key], abs=1e-6)


def test_a_class_without_nodules_is_left_out_of_the_mean():
    detections = result("a", (0, 0.9), (50, 0.95))
    detections.findings.labels[1] = 1
    assert set(evaluate([detections], [case("a", (0, 10))]).metrics["coco"].values()) == {1}


def test_detections_without_sizes_have_no_overlap_metrics():
    m = evaluate([result("a", (0, 0.9), size=0)], [case("a", (0, 10))]).metrics
    assert set(m["coco"].values()) == {None} and m["diameter_error_mm"] is None
    assert "no sizes" in m["undefined"]["coco"]
