import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from lungdet.output.results import write_evaluation
from lungdet.records import Measurement, Outline
from lungdet.report.pages import write_evaluation_report
from lungdet.scoring.agreement import dice
from lungdet.scoring.evaluation import evaluate, summary
from tests.output.outlined import ball, measured
from tests.scoring.cohorts import case, result

pytestmark = pytest.mark.filterwarnings("error")
CUBE = Outline(np.ones((10, 10, 5), np.float32), np.diag([1.0, 1, 2, 1]))  # 1,000 mm³


def write_agreement(folder, evaluation):
    write_evaluation(folder, evaluation, {})
    write_evaluation_report(folder, evaluation, [], {}, None)


@pytest.mark.parametrize(("shift", "expected"), [(0, 1), (5, 5 / 16), (-5, 5 / 16), (30, 0)])
def test_dice_of_two_balls_is_the_share_of_their_lens(shift, expected):
    reference = ball((0, 0, 0), 5)
    flipped = Outline(reference.fraction, reference.affine * [[-1], [1], [1], [1]])
    assert dice(ball((shift, 0, 0), 5, 0.3), flipped) == pytest.approx(expected, abs=0.02)


def test_what_lies_beyond_the_references_grid_counts():
    assert dice(ball((4.5, 4.5, 4), 10), CUBE) == pytest.approx(2000 / (1000 + 4189), abs=0.005)


def cohort(*volumes):
    cases = [replace(case(f"s{n}", (0, 10)), outlines=(CUBE,)) for n in range(len(volumes))]
    results = [
        replace(result(f"s{n}", (0, 0.9)), measurements=(Measurement(volume_mm3=volume, outline=CUBE),))
        for n, volume in enumerate(volumes)
    ]
    return results, cases


def test_bias_and_limits_of_agreement_match_a_hand_calculation(tmp_path):
    results, cases = cohort(900, 1100, 1300)
    evaluation = evaluate(results, cases, measurement_trained_on=[cases[1].source.group])
    m = json.loads(json.dumps(evaluation.metrics["outlines"], allow_nan=False))
    assert m["volume_difference_mm3"]["bias"] == pytest.approx(100)
    assert m["volume_difference_mm3"]["limits_of_agreement"] == pytest.approx([100 - 392, 100 + 392])
    assert m["volume_difference_percent"]["bias"] == pytest.approx((-10.526 + 9.524 + 26.087) / 3, abs=1e-3)
    assert (m["median_volume_error_percent"], m["dice"]) == pytest.approx((10, 1))
    assert m["leakage"] == {"patients": 1, "scans": ["s1"]}
    assert "the measurement weights were trained on 1 patient" in summary(evaluation)

    write_agreement(tmp_path, evaluation)
    rows = list(csv.DictReader((tmp_path / "outlines.csv").read_text().splitlines()))
    assert [(row["finding"], row["volume_mm3"], row["trained_on"]) for row in rows[:2]] == [
        ("1", "900.0", "False"),
        ("1", "1100.0", "True"),
    ]
    assert (tmp_path / "bland_altman.pdf").read_bytes().startswith(b"%PDF")


def test_every_nodule_that_is_not_compared_is_counted_with_its_reason(tmp_path):
    cases = [
        replace(case("a", (0, 10), (20, 10), (40, 10), (60, 10)), outlines=(CUBE, None, CUBE, CUBE)),
        replace(case("b", (0, 10)), outlines=(CUBE,)),
        case("c", (0, 10)),
    ]
    unmeasured = replace(result("a", (0, 0.9), (20, 0.8), (40, 0.1)), measurements=(Measurement(),) * 2)
    results = [unmeasured, measured(result("b", (0, 0.9), status="degenerate")), measured(result("c", (0, 0.9)))]
    evaluation = evaluate(results, cases, threshold=0.5)
    m = evaluation.metrics["outlines"]
    assert [m[key] for key in ("compared", "without_reference", "not_found", "without_outline")] == [0, 2, 3, 1]
    assert m["dice"] is None and "outlines.dice" in evaluation.metrics["undefined"]
    write_agreement(tmp_path, evaluation)
    assert len((tmp_path / "outlines.csv").read_text().splitlines()) == 1


def test_another_tools_boxes_are_not_counted_as_failed_outlines():
    metrics = evaluate([result("s0", (0, 0.9))], cohort(1000)[1]).metrics
    assert metrics["outlines"] is None and "no finding has a measurement" in metrics["undefined"]["outlines"]


def test_without_reference_outlines_nothing_is_written(tmp_path):
    evaluation = evaluate([measured(result("a", (0, 0.9)))], [case("a", (0, 10))])
    write_agreement(tmp_path, evaluation)
    assert evaluation.metrics["outlines"] is None
    assert {path.name for path in tmp_path.iterdir()} == {"metrics.json", "outcomes.csv", "froc.pdf", "report.html"}
