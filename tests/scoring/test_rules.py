"""LUNA16's rules, one by one, with expected values derived from the rules."""

import math

import numpy as np
import pytest

from lungdet.records import Findings, Result
from lungdet.scoring.evaluation import evaluate
from lungdet.scoring.matching import Outcome, match
from tests.scoring.cohorts import case, random_cohort, result


def metrics(results, cases):
    return evaluate(results, cases, resamples=0).metrics


def outcomes(scan, detections):
    return [Outcome(outcome).name.lower() for outcome in match(scan, detections).outcomes]


def test_only_listed_scans_count_and_all_of_them_divide_the_false_positives():
    results = [result("a", (50, 0.9), (0, 0.8)), result("unlisted", (50, 0.99), (70, 0.99))]
    m = metrics(results, [case("a", (0, 10)), case("b"), case("c"), case("d")])
    assert m["false_positives"] == 1
    assert m["sensitivity"] == [0, 1, 1, 1, 1, 1, 1]  # the hit comes after 1 false positive in 4 scans


@pytest.mark.parametrize(
    ("scores", "kept"),
    [([0.5] * 100, 100), (range(101), 100), ([0.9] * 98 + [0.5] * 3, 98), ([0.5] * 101, 0)],
)
def test_of_over_100_detections_those_strictly_above_the_101st_are_kept(scores, kept):
    m = metrics([result("a", *((50, score) for score in scores))], [case("a", (0, 10))])
    assert (m["false_positives"], m["marks"]["over_limit"]) == (kept, len(scores) - kept)
    assert any("none of them counts" in warning for warning in m["warnings"]) == (kept == 0)


def test_a_hit_beyond_the_limit_is_not_counted():
    assert metrics([result("a", (0, 0.1), *[(50, 0.5)] * 100)], [case("a", (0, 10))])["missed"] == 1


@pytest.mark.parametrize(("place", "found"), [((3, 4, 0), 0), ((3, 3.999, 0), 1), ((0, 0, -5), 0), ((4, 4, 0), 0)])
def test_a_hit_is_strictly_closer_than_the_radius(place, found):
    scan = case("a", (0, 10))
    assert metrics([Result(scan.source, Findings.of([*place, 30, 30, 30]))], [scan])["found"] == found


def test_one_detection_may_hit_two_nodules():
    m = metrics([result("a", (3, 0.9))], [case("a", (0, 10), (6, 10))])
    assert (m["found"], m["false_positives"], m["cpm"]) == (2, 0, 1)


def test_a_nodule_takes_its_best_hit_and_its_other_hits_are_ignored():
    scan, detections = case("a", (0, 10)), result("a", (0, 0.2), (4, 0.9), (1, 0.9), (50, 0.5))
    assert outcomes(scan, detections) == ["duplicate", "hit", "duplicate", "false_positive"]
    assert metrics([detections], [scan])["cpm"] == 1


def test_remaining_detections_in_excluded_findings_are_ignored_and_a_negative_diameter_is_10_mm():
    scan = case("a", (0, 10), excluded=[(0, 20), (50, -1)])
    detections = result("a", (1, 0.9), (8, 0.8), (54.9, 0.7), (55, 0.6))
    assert outcomes(scan, detections) == ["hit", "excluded", "excluded", "false_positive"]


def test_missed_nodules_stay_in_the_denominator():
    m = metrics([result("a", (0, 0.9), (50, 0.1))], [case("a", (0, 10), (20, 10)), case("b", (0, 10), (20, 10))])
    assert (m["found"], m["missed"], m["false_positives"], m["cpm"]) == (1, 3, 1, 0.25)


def test_the_curve_has_a_point_per_score_is_interpolated_and_is_flat_past_its_end():
    # Points: (0, 1/4) at 0.9, (2, 3/4) at 0.5, where two hits tie with two false positives.
    detections = result("a", (0, 0.9), (20, 0.5), (40, 0.5), (100, 0.5), (120, 0.5))
    m = metrics([detections], [case("a", (0, 10), (20, 10), (40, 10), (60, 10))])
    assert m["sensitivity"] == [9 / 32, 10 / 32, 12 / 32, 16 / 32, 24 / 32, 24 / 32, 24 / 32]
    assert m["cpm"] == pytest.approx(17 / 32)
    assert m["thresholds"] == [0.9, 0.9, 0.9, 0.9, 0.5, 0.5, 0.5]


def test_the_curve_starts_at_the_origin():
    m = metrics([result("a", (0, 0.9), (50, 0.9))], [case("a", (0, 10))])
    assert m["sensitivity"] == [0.125, 0.25, 0.5, 1, 1, 1, 1]
    assert m["thresholds"] == [None, None, None, 0.9, 0.9, 0.9, 0.9]
    assert "thresholds" in m["undefined"]


@pytest.mark.parametrize("seed", range(5))
def test_agrees_with_counting_at_every_score(seed):
    results, cases = random_cohort(seed, classes=2, false_detections=20)
    best, false = [], []
    for scan, detections in zip(cases, (r.findings for r in results), strict=True):

        def within(detection, box):
            return math.dist(detection[:3], box[:3]) < sum(box[3:]) / 6

        pairs = list(zip(detections.boxes, detections.scores, strict=True))
        best += [max((s for detection, s in pairs if within(detection, box)), default=-1) for box in scan.nodules.boxes]
        known = [*scan.nodules.boxes, *scan.excluded.boxes]
        false += [s for detection, s in pairs if not any(within(detection, box) for box in known)]
    cuts = np.arange(101, -1, -1) / 100
    rates = [sum(s >= cut for s in false) / len(cases) for cut in cuts]
    found = [sum(s >= cut for s in best) / len(best) for cut in cuts]
    expected = np.interp([1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8], rates, found)
    assert metrics(results, cases)["sensitivity"] == pytest.approx(expected)
