from dataclasses import replace

import numpy as np
import pytest

from lungdet.anatomy.reading import checked_scan
from lungdet.output.predictions import read_predictions
from lungdet.output.results import write_results
from lungdet.records import Event
from lungdet.scoring.evaluation import evaluate
from tests.scoring.cohorts import case, result


@pytest.fixture(scope="module")
def cohort():
    """A chest whose two false positives outscore its nodule, and three cubes with a nodule and a false positive."""
    hu = np.random.default_rng(0).normal(-850, 20, (50, 50, 50))
    hu[20:30, 20:30, 20:30] += 850
    events = checked_scan(hu, np.eye(4), "cube").events
    assert [event.kind for event in events] == ["crop"]
    cubes = [replace(result(name, (50, 0.7), (0, 0.5)), events=events) for name in "abc"]
    results = [result("chest", (50, 0.9), (80, 0.8), (0, 0.5)), *cubes]
    return results, [case(one.source.scan_id, (0, 10)) for one in results]


def crop_warnings(*arguments, **keys):
    return [text for text in evaluate(*arguments, resamples=0, **keys).metrics["warnings"] if text.startswith("Crops")]


def test_crops_do_not_dilute_the_false_positives_of_whole_scans(cohort):
    results, cases = cohort
    results = [results[0], *(replace(one, findings=one.findings[1:]) for one in results[1:])]
    # Every nodule is found at 2 false positives a scan, so at three of the seven rates.
    assert evaluate(results, cases, resamples=0).metrics["cpm"] == pytest.approx(3 / 7)
    (warning,) = crop_warnings(results, cases)
    assert warning == "Crops: 3 of 4 scans. False positives are counted only in the 1 whole scan."


@pytest.mark.parametrize("name", ["detections.json", "detections.csv"])
def test_result_files_give_the_same_figure_which_ignores_false_positives_in_crops(cohort, tmp_path, name):
    results, cases = cohort
    write_results(tmp_path, results)
    metrics = evaluate(read_predictions(tmp_path / name).results, cases, resamples=0).metrics
    assert (metrics["cpm"], metrics["false_positives"]) == (pytest.approx(3 / 7), 2)


def test_without_whole_scans_crops_count_and_there_is_no_warning_where_shares_are_given(cohort):
    results, cases = cohort
    (warning,) = crop_warnings(results[1:], cases[1:])
    assert "counted only" not in warning
    assert crop_warnings(results[:1], cases[:1]) == []
    assert crop_warnings(results, cases, scan_shares=np.array([1.0, 0, 0, 0])) == []


def test_a_failed_scan_is_not_taken_for_a_whole_one(cohort):
    results, cases = cohort
    failed = replace(result("chest"), events=(Event("unreadable_scan", "It is cut short.", "failed"),))
    (warning,) = crop_warnings([failed, *results[1:]], cases)
    assert "Crops: 3 of 4 scans" in warning and "counted only" not in warning
