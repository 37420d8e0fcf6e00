import json
from dataclasses import replace

import numpy as np
import pytest

from lungdet.errors import LungdetError
from lungdet.identities import patient_hash, text_hash
from lungdet.records import Event
from lungdet.scoring.bootstrap import Bootstrap
from lungdet.scoring.evaluation import evaluate, summary
from lungdet.scoring.froc import RATES, Froc
from lungdet.scoring.matching import match
from tests.scoring.cohorts import case, random_cohort, result


def test_a_weight_counts_as_that_many_copies_of_a_scan():
    results, cases = random_cohort(0, scans=6)
    matches, weights = list(map(match, cases, results)), np.array([3, 0, 1, 2, 0, 1])
    copies = [one for one, weight in zip(matches, weights, strict=True) for _ in range(weight)]
    assert Froc(matches).sensitivity(RATES, weights) == pytest.approx(Froc(copies).sensitivity(RATES, np.ones(7)))


def test_the_interval_of_a_proportion_is_the_binomial_one():
    share = Bootstrap([str(n) for n in range(400)], 0, 4000).ratio([1, 0] * 200, [1] * 400)
    assert share.interval == pytest.approx([0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025], abs=0.004)


def test_intervals_follow_the_seed_and_not_the_order_of_the_scans():
    results, cases = random_cohort(1)
    interval = evaluate(results, cases, resamples=100).metrics["cpm_ci"]
    assert evaluate(results, cases[::-1], resamples=100).metrics["cpm_ci"] == interval
    assert evaluate(results, cases, resamples=100, seed=1).metrics["cpm_ci"] != interval


def test_scanning_each_patient_again_does_not_narrow_the_interval():
    def interval(visits, known):
        names = [(f"{n}-{visit}", n) for n in range(10) for visit in range(visits)]
        cases = [case(name, (0, 10), patient=str(n) if known else None) for name, n in names]
        return evaluate([result(name, (n % 2 * 50, 0.5 - n % 2 / 4)) for name, n in names], cases).metrics["cpm_ci"]

    assert interval(5, known=True) == pytest.approx(interval(1, known=True))
    assert np.ptp(interval(5, known=False)) < 0.6 * np.ptp(interval(5, known=True))


def test_the_operating_point():
    cases = [case("a", (0, 10), (20, 10)), case("b", (0, 10)), case("c"), case("d"), case("e"), case("f")]
    results = [
        result("a", (0, 0.5), (20, 0.4)),
        result("b", (50, 0.9)),  # flagged, but in the wrong position
        result("c", (50, 0.49)),
        result("d", (50, 0.5), (70, 0.6)),
        result("e", status="failed"),  # never searched: no true negative, and no scan without false positives
        result("f", status="recovered"),
    ]
    point = evaluate(results, cases, threshold=0.5).metrics["operating_point"]
    expected = {"sensitivity": 1 / 3, "false_positives_per_scan": 3 / 5, "scan_sensitivity": 1 / 2}
    for name, value in (expected | {"scan_specificity": 2 / 4}).items():
        low, high = point[f"{name}_ci"]
        assert low < point[name] == value < high


def test_a_size_on_an_edge_belongs_to_the_larger_class():
    scan = case("a", (0, 5.9), (20, 6), (40, 8), (60, 14.9), (80, 15))
    detections = result("a", (20, 0.9), (200, 0.8), (40, 0.3))
    rows = evaluate([detections], [scan], threshold=0.5).metrics["by_size"]
    counts = [(row["nodules"], row["found"], row["found_at_threshold"]) for row in rows]
    assert counts == [(1, 0, 0), (1, 1, 1), (2, 1, 0), (1, 0, 0)]
    assert rows[2]["sensitivity_at_rates"] == [0, 0, 0, 0.5, 0.5, 0.5, 0.5]


def test_centre_and_size_errors_are_those_of_the_best_hits():
    m = evaluate([result("a", (1, 0.9), (0, 0.1), (43, 0.8))], [case("a", (0, 8), (40, 14))]).metrics
    assert m["centre_error_mm"] == pytest.approx({"mean": 2, "median_absolute": 2, "p95_absolute": 2.9})
    assert m["diameter_error_mm"] == pytest.approx({"mean": -1, "median_absolute": 3, "p95_absolute": 3.9})


@pytest.mark.parametrize("status", ["degenerate", "failed"])
def test_an_unusable_scan_has_no_hits_and_keeps_its_false_positives(status):
    results = [result("a", (0, 0.9), status="recovered"), result("b", (0, 0.9), (50, 0.1), status=status)]
    evaluation = evaluate(results, [case("a", (0, 10)), case("b", (0, 10))])
    m = evaluation.metrics
    assert (m["cpm"], m["missed"], m["false_positives"], m["coco"]["AR_IoU_0.10_MaxDet_100"]) == (0.5, 1, 1, 0.5)
    headline = summary(evaluation).splitlines()[0]
    assert "CPM 0.500" in headline and "1 recovered" in headline and f"1 {status}" in headline


@pytest.mark.parametrize(
    ("results", "cases", "field", "reason"),
    [
        ([result("a", (0, 0.9))], [case("a"), case("b")], "cpm", "no nodules"),
        ([result("a")], [case("a", (0, 10)), case("b")], "cpm", "no marks"),
        ([], [case("a")], "cpm", "no nodules"),
        ([result("a", (0, 0.9))], [case("a", (0, 10))], "cpm_ci", "one scan"),
        ([result("a", (0, 0.9))], [case("a", (0, 10), patient="p"), case("b", patient="p")], "cpm_ci", "patient"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_what_is_undefined_is_null_with_a_reason(results, cases, field, reason):
    evaluation = evaluate(results, cases, threshold=0.5, compare=results, resamples=20)
    m = json.loads(json.dumps(evaluation.metrics, allow_nan=False))
    assert m[field] is None and reason in m["undefined"][field]
    assert "nan" not in summary(evaluation)


def test_leakage_is_flagged_beside_the_cpm():
    cases = [case("a", (0, 10), patient="p"), case("b", patient="p"), case("c"), case("d", patient="q")]
    results = [result("a", (0, 0.9))]
    evaluation = evaluate(results, cases, resamples=0, trained_on=["p", text_hash("c"), "other"])
    assert evaluation.metrics["leakage"] == {"patients": 2, "scans": ["a", "b", "c"]}
    assert "Leakage" in summary(evaluation).splitlines()[1]
    assert "Leakage" not in summary(evaluate(results, cases, resamples=0, trained_on=["other"]))


def test_ids_that_match_nothing_are_named():
    evaluation = evaluate([result("a", (0, 0.9)), result("b.mhd")], [case("a", (0, 10)), case("b")], resamples=0)
    assert evaluation.metrics["unmatched"] == {"not_listed": ["b.mhd"], "not_predicted": ["b"]}
    assert "'b.mhd'" in summary(evaluation) and "'b'" in summary(evaluation)


@pytest.mark.parametrize(("nodules", "warned"), [(29, True), (30, False)])
def test_very_few_nodules_get_a_warning(nodules, warned):
    scan = case("a", *((20 * n, 10) for n in range(nodules)))
    assert bool(evaluate([result("a", (0, 0.9))], [scan], resamples=0).metrics["warnings"]) == warned


def test_a_comparison_is_paired():
    # Scans differ widely, yet on each the second set finds exactly one of four nodules fewer.
    cases = [case(str(n), (0, 10), (20, 10), (40, 10), (60, 10)) for n in range(8)]
    first = [result(str(n), *((20 * k, 0.9) for k in range(1 + n % 4))) for n in range(8)]
    second = [replace(one, findings=one.findings[1:]) for one in first]
    m = evaluate(first, cases, compare=second, resamples=200).metrics
    assert (m["cpm"], m["comparison"]["cpm"]) == (0.625, 0.375)
    assert m["comparison"]["difference_ci"] == pytest.approx([0.25, 0.25])
    assert np.ptp(m["cpm_ci"]) > 0.25


@pytest.mark.parametrize(("cases", "message"), [([], "no scan"), ([case("a"), case("a")], "more than once: 'a'")])
def test_an_empty_or_repeating_list_is_refused(cases, message):
    with pytest.raises(LungdetError, match=message):
        evaluate([], cases)


def test_two_results_for_one_scan_are_refused():
    with pytest.raises(LungdetError, match="more than one result: 'a'"):
        evaluate([result("a", (0, 0.9)), result("a")], [case("a", (0, 10))])


@pytest.mark.parametrize(("first", "second"), [(3, 7), (7, 3), (3, 5)])
def test_a_comparison_uses_only_the_scans_in_both_sets(first, second):
    cases = [case(str(n), (0, 10), (20, 10)) for n in range(7)]
    results = [result(str(n), (0, 0.9)) for n in range(7)]
    evaluation = evaluate(results[:first], cases, compare=results[:second], resamples=50)
    other = evaluation.metrics["comparison"]
    assert (other["first_cpm"], other["cpm"], other["difference"], other["difference_ci"]) == (0.5, 0.5, 0, [0, 0])
    assert (other["scans"], other["nodules"], other["left_out"]) == (3, 6, ["3", "4", "5", "6"])
    assert "only the 3 scans" in summary(evaluation)


def test_an_empty_result_keeps_a_scan_in_the_comparison():
    cases, first = [case("a", (0, 10)), case("b", (0, 10))], [result("a", (0, 0.9)), result("b", (0, 0.9))]
    other = evaluate(first, cases, compare=[first[0], result("b")], resamples=0).metrics["comparison"]
    assert (other["difference"], other["left_out"]) == (0.5, [])


def test_sets_without_a_shared_scan_are_refused():
    with pytest.raises(LungdetError, match="no scan in common"):
        evaluate([result("a", (0, 0.9))], [case("a", (0, 10)), case("b", (0, 10))], compare=[result("b", (0, 0.9))])


def test_a_difference_caused_by_failed_scans_has_a_warning():
    cases, first = [case("a", (0, 10)), case("b", (0, 10))], [result("a", (0, 0.9)), result("b", (0, 0.9))]
    evaluation = evaluate(first, cases, compare=[first[0], result("b", status="failed")], resamples=0)
    assert "second set has 1 degenerate or failed scan" in summary(evaluation)


def test_a_scan_whose_findings_are_all_over_the_limit_is_not_a_true_negative():
    results = [result("tied", *[(50, 0.9)] * 101), result("excluded", (50, 0.9)), result("low", (50, 0.1))]
    cases = [case("tied"), case("excluded", excluded=[(50, 10)]), case("low")]
    assert evaluate(results, cases, threshold=0.5, resamples=0).metrics["operating_point"]["scan_specificity"] == 2 / 3


def test_a_nodule_without_a_size_gives_no_diameter_error():
    results = [result("a", (0, 0.9), (40, 0.9), size=20)]
    m = evaluate(results, [case("a", (0, -1), (40, 19))], resamples=0).metrics
    assert (m["found"], m["diameter_error_mm"]["mean"]) == (2, 1)
    assert "No size is given for 1 nodule" in " ".join(m["warnings"])
    m = evaluate(results, [case("a", (0, -1))], resamples=0).metrics
    assert "no measured size" in m["undefined"]["diameter_error_mm"]


@pytest.mark.parametrize(("patients", "warned"), [(9, True), (10, False)])
def test_many_nodules_from_few_patients_get_a_warning(patients, warned):
    cases = [case(str(n), (0, 10), patient=f"p{n % patients}") for n in range(40)]
    m = evaluate([result(str(n), (0, 0.9)) for n in range(40)], cases, resamples=5).metrics
    assert m["warnings"] == ["The nodules are from only 9 patients: the intervals are too narrow."] * warned


def test_spellings_of_a_patient_id_are_resampled_together():
    def metrics(spell):
        cases = [case(str(n), (0, 10), patient=patient_hash(spell(f"Ünal{n // 2}", n))) for n in range(12)]
        return evaluate([result(str(n), (n // 6 * 50, 0.9)) for n in range(12)], cases).metrics

    same, mixed = metrics(lambda name, n: name), metrics(lambda name, n: name.upper() if n % 2 else name)
    assert (mixed["patients"], mixed["cpm_ci"]) == (6, pytest.approx(same["cpm_ci"], abs=0.02))


def test_leakage_is_found_by_series_uid_and_in_another_case():
    series = "1.3.6.1.4.1.14519.5.2.1.6279.6001.619372068417051974713149104919"  # of LIDC-IDRI-0002
    cases = [case(series, patient=patient_hash("anonymous")), case("lidc-idri-0004"), case("LIDC-IDRI-0001")]
    trained_on = [text_hash("LIDC-IDRI-0002"), text_hash("LIDC-IDRI-0004")]
    leakage = evaluate([], cases, resamples=0, trained_on=trained_on).metrics["leakage"]
    assert leakage == {"patients": 2, "scans": [series, "lidc-idri-0004"]}


def test_scans_with_warnings_are_counted_beside_the_cpm():
    results = [replace(result("a", (0, 0.9)), events=(Event("crop", "A crop."),)), result("b")]
    evaluation = evaluate(results, [case("a", (0, 10)), case("b")], resamples=0)
    assert (evaluation.metrics["scans_with_warnings"], evaluation.metrics["cpm"]) == (1, 1)
    assert "warnings for 1 of 2 scans" in summary(evaluation)


@pytest.mark.parametrize(("threshold", "error_mm"), [(None, -1), (0.5, -1), (0.9, -42)])
def test_a_mass_is_compared_with_the_finding_of_its_size_and_not_a_small_one_inside_it(threshold, error_mm):
    found = result("a", (12, 0.95), (1, 0.85))
    found.findings.boxes[:, 3:] = [[8], [49]]
    metrics = evaluate([found], [case("a", (0, 50))], threshold=threshold, resamples=0).metrics
    assert (metrics["diameter_error_mm"]["mean"], metrics["marks"]["duplicate"]) == (error_mm, 1)
