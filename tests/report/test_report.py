import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from lungdet.errors import LungdetError
from lungdet.records import Event, Measurement, Result, Scan, Source
from lungdet.report.pages import (
    write_detection_report,
    write_evaluation_report,
    write_label_report,
    write_training_report,
)
from lungdet.report.store import PictureStore
from lungdet.scans.discovery import find_scans
from lungdet.scoring.evaluation import evaluate
from tests.output.outlined import ball, measured
from tests.scoring.cohorts import case, random_cohort, result
from tests.writing import PATIENT_ID, ct_slices, write_series

MARKUP = '<blink a="1">{{ 7 * 7 }}&amp;'
pytestmark = pytest.mark.filterwarnings("error")


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.parts, self.targets, self.ids = [], [], [], [], []
        self.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.text = re.sub(r"\s+", " ", " ".join(self.parts))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href") and not value.startswith("#")]
        self.targets += [value[1:] for name, value in attrs if name == "href" and value.startswith("#")]
        self.ids += [value for name, value in attrs if name == "id"]

    def handle_data(self, data):
        if self.lasttag != "style":
            self.parts.append(data)


def read(source):
    return Scan(np.random.default_rng(0).integers(-1000, 0, (30, 30, 30), np.int16), np.diag([4.0, 4, 4, 1]))


def step(number, **fields):
    usual = {"loss": 1 / number, "learning_rate": 0.01, "loss_scale": None, "gradient_norm": None, "skipped": None}
    return {"step": number, **usual, **fields}


@pytest.mark.parametrize("kind", ["evaluation", "detection", "training", "labels"])
def test_a_page_is_self_contained_repeatable_and_keeps_text_as_text(tmp_path, kind):
    event, scan = Event(MARKUP, MARKUP, "recovered"), case(MARKUP, (0, 10))
    results = [Result(scan.source, result("a", (0, 0.9), (50, 0.8)).findings, (event,))]
    provenance = {"weights": MARKUP, "settings": {MARKUP: MARKUP}}
    events = [{"kind": MARKUP, "message": MARKUP, "scan_id": MARKUP}]
    evaluation = evaluate(results, [scan], trained_on=[scan.source.group])
    write = {
        "evaluation": lambda folder: write_evaluation_report(folder, evaluation, results, provenance, read),
        "detection": lambda folder: write_detection_report(folder, results, provenance, read, 0.5),
        "training": lambda folder: write_training_report(folder, [step(1, skipped=MARKUP)], [], events, provenance),
        "labels": lambda folder: write_label_report(folder, [scan], {"": [event], MARKUP: [event]}, read),
    }[kind]
    write(tmp_path)
    write(tmp_path / "again")
    page = Page(tmp_path)
    assert MARKUP in page.text and not {"blink", "script", "link"} & set(page.tags)
    assert page.links and all(link.startswith("data:image/") for link in page.links)
    assert (tmp_path / "report.html").read_bytes() == (tmp_path / "again" / "report.html").read_bytes()


def test_evaluation_shows_hits_misses_and_false_positives_with_the_warnings(tmp_path):
    cases = [case("a", (0, 7), (20, 12), (40, 17)), case("b", (0, 5))]
    results = [result("a", (0, 0.9), (80, 0.7), (20, 0.2)), result("b", status="failed")]
    evaluation = evaluate(results, cases, threshold=0.5, trained_on=[cases[0].source.group], resamples=50)
    write_evaluation_report(tmp_path, evaluation, results, {}, read)
    page = Page(tmp_path)
    headline, misses, false, hits, health = re.split("Misses|The worst false|Hits|Scan statuses", page.text)
    assert "Leakage" in headline and headline.count("1 failed") == 4
    assert re.search("17.0 mm No detection.*5.0 mm Scan failed.*12.0 mm Score 0.200 Below the threshold", misses)
    assert "Score 0.700" in false and "7.0 mm Score 0.900" in hits and "It is failed." in health
    assert page.tags.count("image") == 5 * 4


@pytest.mark.parametrize("threshold", [None, 0.5])
@pytest.mark.parametrize(("nodules", "reason"), [([], "no nodules"), ([(0, 10)], "no marks")])
def test_an_undefined_evaluation_says_why(tmp_path, nodules, reason, threshold):
    evaluation = evaluate([], [case("a", *nodules)], threshold=threshold, compare=[])
    write_evaluation_report(tmp_path, evaluation, [], {}, None)
    text = Page(tmp_path).text
    assert f"Undefined: the listed scans have {reason}" in text and not re.search(r"\b(None|nan)\b", text)


def test_unusable_scans_come_first_and_never_read_as_healthy(tmp_path):
    results = [result("clear", (0, 0.1)), result("found", (0, 0.9))]
    results += [result("odd", status="degenerate"), result("lost", status="failed")]
    write_detection_report(tmp_path, results, {}, None, 0.5)
    text = Page(tmp_path).text
    assert re.search("lost failed No usable.*odd degenerate No usable.*found ok 1 finding.*clear ok No findings", text)
    assert text.count("No findings") == 2  # in the table, and in its own section


def test_the_table_comes_first_and_gives_each_finding_its_measurements_or_the_reason(tmp_path):
    first = Measurement("left", 43, 6512.34, 23.17, 27.04, 19.96, -0.2, "part-solid", 8.0, False, "It is on the wall.")
    measurements = (
        replace(first, outline=ball((0, 0, 0), 5), mean_axis_mm=24.01, solid_mean_mm=7.0, longest_axis_mm=28.0),
        Measurement("right", 7, note="The output is not finite."),
    )
    found = replace(result("a", (0, 0.99912), (50, 0.6), (80, 0.1)), measurements=measurements)
    write_detection_report(tmp_path, [found], {}, read, 0.5)
    page = Page(tmp_path)
    table, cards = page.text.split("Each scan")
    assert "a 1 0.999 left 43 6,512 23.2 27.0 20.0 0 part-solid 8.0 no 24.0 7.0 28.0 It is on the wall." in table
    assert "2 0.600 right 7 The output is not finite." in table and "0.100" not in table
    assert re.search("1 Score 0.999 Side left Slice 43 Volume 6,512 mm³.*2 Score 0.600.*not finite", cards)
    assert len(page.targets) == 3 and set(page.targets) <= set(page.ids)


def test_annotations_have_no_score(tmp_path):
    write_detection_report(tmp_path, [measured(result("a", (0, 1.0))), result("b")], {}, read, None, annotated=True)
    text = Page(tmp_path).text
    assert "1 of them outlined" in text and "b No annotations" in text and not re.search("[Ss]core|1.000", text)


def test_an_unexplained_opacity_comes_before_findings_and_is_drawn(tmp_path):
    event = Event("unexplained_opacity", "Look there.", details={"centre_mm": [40, 50, 60], "volume_ml": 113})
    write_detection_report(tmp_path, [result("a", (0, 0.9)), replace(result("b"), events=(event,))], {}, read, 0.5)
    text = Page(tmp_path).text
    assert "b Warning: unexplained opacity No findings, but see the warning a 1" in text
    assert "Unexplained opacity, about 113 ml LPS 40.0, 50.0, 60.0" in text
    assert (tmp_path / "report.html").read_text().count('<rect class="warning"') == 4


def test_a_scan_is_headed_by_its_folder_and_its_id_stays_findable(tmp_path):
    uids = [f"1.3.6.1.4.1.14519.5.2.1.6279.6001.17904937363643870505972060319{n}" for n in range(3)]
    for number, kernel in enumerate(("Sharp", "Soft")):
        slices = ct_slices(series=uids[number][4:], SeriesNumber=number + 2, SeriesDescription=kernel)
        write_series(tmp_path / "Case 17", slices, prefix=kernel)
    sources = [*find_scans(tmp_path / "Case 17"), Source(uids[2], Path(f"{uids[2]}.mhd"))]
    write_detection_report(tmp_path, list(map(Result, sources)), {}, None, 0.5)
    table, sections = Page(tmp_path).text.split("Each scan")
    assert re.search("Case 17.*series 2, Sharp No findings.*series 3, Soft No findings …059720603192 No", table)
    assert all(source.scan_id in sections and source.scan_id not in table for source in sources)
    assert PATIENT_ID not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("labelled", [False, True])
def test_with_stored_pictures_no_scan_is_read_again_and_the_page_is_the_same(tmp_path, labelled):
    results, cases = random_cohort(0, scans=5)
    results = [measured(one, threshold=0.8) for one in results]
    store = PictureStore(tmp_path / "journal")
    for one, labels in zip(results, cases, strict=True):
        store.take(one, read(one.source), labels if labelled else None)

    def page(reader, store):
        if labelled:
            evaluation = evaluate(results, cases, threshold=0.8, resamples=0)
            write_evaluation_report(tmp_path, evaluation, results, {}, reader, store=store)
        else:
            write_detection_report(tmp_path, results, {}, reader, 0.8, store=store)
        return (tmp_path / "report.html").read_text()

    expected = page(read, None)
    assert "<image" in expected and page(pytest.fail, PictureStore(store.folder)) == expected
    for file in store.folder.iterdir():
        file.write_text("{")
    assert page(read, store) == expected


def test_a_scan_that_fails_loses_the_pictures_of_an_earlier_run(tmp_path):
    store, found = PictureStore(tmp_path), measured(result("a", (0, 0.9)))
    store.take(found, read(found.source))
    assert len(store.load(found.source)) == 1
    store.take(result("a", status="failed"), None)
    assert store.load(found.source) == {}


def test_with_reference_outlines_an_evaluation_shows_their_agreement(tmp_path):
    cases = [replace(case("a", (0, 10), (30, 10), (60, 10)), outlines=(ball((0, 0, 0), 5), None, ball((60, 0, 0), 5)))]
    results = [measured(result("a", (0, 0.9), (30, 0.8), (90, 0.7)))]
    evaluation = evaluate(results, cases, threshold=0.5, measurement_trained_on=[cases[0].source.group])
    write_evaluation_report(tmp_path, evaluation, results, {}, read)
    text = Page(tmp_path).text
    assert re.search("Leakage: the measurement.*a 1 nodule missed 1 0.900 hit 1.000.*3 0.700 false positive", text)
    assert "1 of 3 Left out: 1 without a reference outline, 1 not found, 0 found but not outlined" in text


def warned_cohort(scans):
    """Crops of different sizes without findings, of which the last is also noisy."""
    cases = [case(f"s{n}", (0, 10)) for n in range(scans)]
    events = [(Event("crop", f"{one.source.path} is a crop of {40 + n} mm."),) for n, one in enumerate(cases)]
    events[-1] += (Event("heavy_noise", "The noise is 200 HU."),)
    return [Result(one.source, events=own) for one, own in zip(cases, events, strict=True)], cases


def test_no_findings_is_never_stated_without_the_scans_warning(tmp_path):
    results, _ = warned_cohort(2)
    write_detection_report(tmp_path, [result("clear"), *results], {}, None, 0.5)
    text = Page(tmp_path).text
    assert "Usable scans with warnings 2 2 of them without findings" in text
    assert "clear ok No findings clear.nii.gz" in text
    assert "s0 ok Warning: crop No findings, but see the warning s0.nii.gz is a crop of 40 mm." in text
    assert "s1 ok Warning: crop Warning: heavy noise No findings, but see the warnings" in text


@pytest.mark.parametrize("kind", ["detection", "evaluation"])
def test_a_shared_warning_is_summarised_once_and_does_not_hide_a_rare_one(tmp_path, kind):
    results, cases = warned_cohort(300)
    if kind == "detection":
        write_detection_report(tmp_path, results, {}, None, 0.5)
    else:
        write_evaluation_report(tmp_path, evaluate(results, cases, resamples=0), results, {}, None)
    text = Page(tmp_path).text.partition("Each scan s0")[0]
    assert "300 scans This scan is a crop of 40 mm. s0, s1, s2 and 297 more" in text
    assert text.count("is a crop") == 1
    assert "1 scan The noise is 200 HU. s299" in text


def test_a_miss_shows_the_warning_of_its_scan(tmp_path):
    results, cases = warned_cohort(2)
    write_evaluation_report(tmp_path, evaluate(results, cases, resamples=0), results, {}, None)
    text = Page(tmp_path).text
    assert "warnings for 2 of 2 scans" in text and "s1 Warning: crop Warning: heavy noise" in text


def test_a_comparison_shows_both_sets_on_the_shared_scans(tmp_path):
    cases = [case(name, (0, 10)) for name in "abcd"]
    first = [result("a", (0, 0.9)), result("b", (0, 0.9)), result("c"), result("d")]
    write_evaluation_report(tmp_path, evaluate(first, cases, compare=first[:2], resamples=20), first, {}, None)
    pattern = r"On 2 scans with 2 nodules.*first set 1\.000.*second set 1\.000.*First minus second \+0\.000"
    assert re.search(pattern, Page(tmp_path).text)


def test_an_unreadable_scan_loses_only_its_picture(tmp_path):
    def flaky(source):
        if source.scan_id == "a":
            raise LungdetError("It has moved.")
        return read(source)

    write_detection_report(tmp_path, [result("a", (0, 0.9)), result("b", (0, 0.8))], {}, flaky, None)
    page = Page(tmp_path)
    assert page.tags.count("image") == 4 and "No picture: It has moved." in page.text


@pytest.mark.parametrize("shipped", [True, False])
def test_the_shipped_model_is_named_with_its_limits(tmp_path, shipped):
    write_detection_report(tmp_path, [], {"shipped": shipped}, None, None)
    assert bool(re.search("shipped model.*LIDC-IDRI.*model card", Page(tmp_path).text)) == shipped


def test_a_thousand_scans_fit_a_small_page(tmp_path):
    results, _ = random_cohort(0, scans=1000, false_detections=100)
    write_detection_report(tmp_path, results, {}, read, None)
    assert Page(tmp_path).tags.count("details") == 1000
    assert (tmp_path / "report.html").stat().st_size < 6e6


def test_beyond_the_limits_a_picture_is_one_close_up_and_then_none_and_the_table_says_what_it_omits(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("lungdet.report.store.FULL_PICTURES", 1)
    monkeypatch.setattr("lungdet.report.store.MAX_PICTURES", 3)
    monkeypatch.setattr("lungdet.report.cohort.FINDINGS_PER_PAGE", 4)
    results = [measured(result("a", *((20 * n, 0.9) for n in range(5)))), measured(result("b", (0, 0.8)))]
    store = PictureStore(tmp_path / "journal")
    for one in results:
        store.take(one, read(one.source))
    write_detection_report(tmp_path, results, {}, None, 0.5, store=store)
    page = Page(tmp_path)
    assert page.tags.count("image") == 4 + 1 + 1 and set(page.targets) <= set(page.ids)
    assert re.search("And 2 more in findings.csv b 1 0.800.*3 findings without a picture.*1 Score 0.800", page.text)


def test_labels_with_problems_come_first_even_without_a_scan(tmp_path):
    problems = {"b": [Event("odd", "Too large.")], "gone": [Event("lost", "No such file.", "failed")]}
    write_label_report(tmp_path, [case("a", (0, 10)), case("b", (-50, 90))], problems, read)
    assert re.search("gone 1 problem No such file.* b 1 warning.*Outside the scan.* a 1 nodule", Page(tmp_path).text)


def test_a_warning_that_fails_the_check_is_shown_as_a_problem(tmp_path):
    problems = {"a": [Event("crop", "A crop.")], "b": [Event("overlap", "Also in training.")]}
    write_label_report(tmp_path, [case("a"), case("b")], problems, None, failing_kinds=["overlap"])
    assert re.search("Scans with problems 1 .* b 1 problem.* a 1 warning", Page(tmp_path).text)


def test_a_long_training_run_fits_a_small_page(tmp_path):
    overflow = {"loss": None, "skipped": "overflow"}
    steps = [step(n, loss_scale=2.0 ** (n % 7), **(overflow if n % 10 == 0 else {})) for n in range(1, 100_001)]
    cpms = [(None, False), (0.25, True), (0.75, True), (0.5, False)]
    validations = [{"epoch": n, "step": n * 1000, "cpm": cpm, "best": best} for n, (cpm, best) in enumerate(cpms, 1)]
    write_training_report(tmp_path, steps, validations, [{"kind": "skip", "message": "Skipped."}] * 10_000, {})
    text = Page(tmp_path).text
    assert "0.750 Epoch 3" in text and "overflow 10,000 10 100,000" in text and "no loss scale" not in text
    assert (tmp_path / "report.html").stat().st_size < 1e6


@pytest.mark.parametrize("steps", [[], [step(1, loss=None, skipped="overflow")], [step(1, loss=0.0)]])
def test_a_run_of_one_step_or_none_has_a_report(tmp_path, steps):
    write_training_report(tmp_path, steps, [], [], {})
    assert "There was no validation" in Page(tmp_path).text


def test_detection_needs_no_matplotlib_and_scoring_no_torch(tmp_path):
    program = (
        f"import pathlib, sys; sys.path[:] = {sys.path!r};"
        "import lungdet.tasks.score, lungdet.report.pages as r;"
        "r.write_detection_report(pathlib.Path(), [], {}, None, None);"
        "print({'matplotlib', 'torch', 'monai'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).strip() == "set()"
