from pathlib import Path

import pytest

from lungdet.cohort.inputs import cases_to_detect
from lungdet.followup.best_series import Survey, most_alike, shortlist
from lungdet.followup.timeline import Timeline, by_patient, by_study
from lungdet.records import Result, ScanInfo, Source
from lungdet.settings import Settings
from tests.writing import ct_slices, write_series


def studies(folder, *tags, visits=None):
    for number, own in enumerate(tags):
        own = {"StudyInstanceUID": f"1.2.8.{number}"} | own
        write_series(folder / "scans" / str(number), ct_slices(series=f"1.2.3.{number}", **own))
    if visits:
        (folder / "visits.csv").write_text(visits)
    keys = {"input": folder / "scans", "visits": visits and folder / "visits.csv"}
    return [case.source for case in cases_to_detect(Settings.of(keys))]


def timeline(folder, *tags, visits=None):
    return Timeline([Result(source) for source in studies(folder, *tags, visits=visits)], has_table=bool(visits))


def test_visits_are_ordered_by_date_and_then_by_time(tmp_path):
    late, early = ({"StudyDate": "21870102", "StudyTime": time} for time in ("1400", "091500.5"))
    found = timeline(tmp_path, late, early, {"StudyDate": "19600101"})
    assert [result.source.scan_id[-1] for result in found.results] == ["2", "1", "0"]
    assert not found.problem and not found.has_coded_dates


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"StudyDate": ""}, "no valid date for 1.2.3.1"),
        ({}, {"StudyDate": "20200101"}, "one date"),
        ({"StudyTime": "000000"}, {"StudyDate": "20200101", "StudyTime": "000000"}, "one date"),
        ({"StudyTime": "101010"}, {"StudyDate": "20200101"}, "one date"),
        ({"PatientSex": "F"}, {"PatientSex": "M"}, "two people"),
        ({"PatientBirthDate": "19500304"}, {"PatientBirthDate": "19610708"}, "two people"),
    ],
)
def test_what_cannot_be_ordered_or_is_two_people_gets_a_message_until_a_table_says_better(
    tmp_path, first, second, message
):
    tags = {"StudyDate": "20200101"} | first, {"StudyDate": "20210101"} | second
    problem = timeline(tmp_path, *tags).problem
    assert message in problem and "--visits" in problem and "19" not in problem
    assert not timeline(tmp_path, *tags, visits="scan_id,patient,day\n1.2.3.0,A,0\n1.2.3.1,A,90\n").problem


def test_a_lone_scan_needs_no_date(tmp_path):
    assert not timeline(tmp_path, {}).problem


def test_the_dates_of_nlst_are_known_as_codes_until_the_true_days_are_given(tmp_path):
    tags = {"StudyDate": "19990102"}, {"StudyDate": "20000102"}
    assert timeline(tmp_path, *tags).has_coded_dates
    assert not timeline(tmp_path, *tags, visits="scan_id,patient,day\n1.2.3.0,A,0\n1.2.3.1,A,402\n").has_coded_dates


def test_a_row_for_one_series_takes_its_whole_study_to_the_corrected_patient(tmp_path):
    tags = {}, {"StudyInstanceUID": "1.2.8.0"}, {}
    sources = studies(tmp_path, *tags, visits="scan_id,patient,day\n1.2.3.0,A,0\n1.2.3.2,B,0\n")
    assert [[len(study) for study in by_study(own)] for own in by_patient(sources)] == [[2], [1]]


def series(name, slice_mm, kernel=None):
    return Source(name, Path(name), info=ScanInfo(slice_mm=slice_mm, kernel=kernel))


def choose(*studies, labelled=(), **surveys):
    def survey(source):
        return surveys.get(source.scan_id, Survey(lung_ml=5000))

    choices = most_alike([shortlist(study, survey, lambda one: one.scan_id in labelled) for study in studies])
    return [choice.left[0].scan_id for choice in choices], choices[0].reasons


def test_the_whole_axial_chest_beats_thinner_slices_and_each_other_series_has_its_reason():
    study = [series("broken", 0.5), series("heart", 0.6), series("coronal", 0.7), series("thick", 5), series("good", 2)]
    surveys = {"broken": Survey("no lungs"), "heart": Survey(lung_ml=2000), "coronal": Survey("", 5000, is_axial=False)}
    chosen, reasons = choose(study, **surveys)
    assert chosen == ["good"]
    expected = {"broken": "unusable", "heart": "less lung", "coronal": "reformat", "thick": "thicker"}
    assert reasons.keys() == expected.keys() and all(word in reasons[name] for name, word in expected.items())


def test_the_series_is_as_like_the_other_visits_as_it_can_be_and_else_the_thinnest():
    study = [
        series("thick", 2.5, "B30"),
        series("sharp", 1.0, "B70"),
        series("soft", 1.0, "B30"),
        series("5", 5, "B30"),
    ]
    assert choose(study)[0] == ["sharp"]
    assert choose(study, [series("later", 1.0, "B30")])[0] == ["soft", "later"]
    assert choose(study, [series("later", 2.5, "B30")])[0] == ["thick", "later"]
    assert choose(study, [series("later", 5, "B30")])[0] == ["thick", "later"]
    assert choose(study, labelled=["5"])[0] == ["5"]
