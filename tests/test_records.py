import hashlib
from pathlib import Path

import pytest

from lungdet.identities import patient_hash
from lungdet.records import Event, Result, Source, patient_groups

LIDC_0001_SERIES = "1.3.6.1.4.1.14519.5.2.1.6279.6001.179049373636438705059720603192"
LIDC_0002_SERIES = "1.3.6.1.4.1.14519.5.2.1.6279.6001.619372068417051974713149104919"
SPELLINGS = ["Müller-7", "MÜLLER-7", "müller-7", "Mu\u0308ller-7", "MU\u0308LLER-7"]


def stored_hash(text):
    """What version 0.1.0 stored in weights and in split.json."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def source(scan_id="a", patient=None, path="a.nii"):
    return Source(scan_id, Path(path), patient=patient and patient_hash(patient))


@pytest.mark.parametrize("names", [SPELLINGS, ["Straße", "STRASSE"], ["P12", "\uff30\uff11\uff12", " p12 "]])
def test_ids_that_differ_in_case_or_unicode_form_are_one_patient(names):
    for sources in ([source(patient=name) for name in names], [source(name) for name in names]):
        assert len({one.group for one in sources}) == len(set(patient_groups(sources))) == 1
        assert set.intersection(*(one.identities for one in sources))


def test_different_ids_are_different_patients():
    sources = [source(patient=name) for name in ("Müller-7", "Muller-7", "Müller-07", "7", "07")]
    assert len(set(patient_groups(sources))) == 5
    assert len(set().union(*(one.identities for one in sources))) == sum(len(one.identities) for one in sources)


@pytest.mark.parametrize("trained", SPELLINGS[:4])
def test_hashes_in_older_weights_match_the_usual_spellings(trained):
    assert all(stored_hash(trained) in source(patient=name).identities for name in SPELLINGS)


def test_a_hash_from_an_older_split_matches_the_id_that_it_was_made_from():
    old, new = Source("a", Path("a"), patient=stored_hash("aBc")), source("b", "aBc")
    assert old.identities <= new.identities
    assert len(set(patient_groups([old, new, source("c", "ABC")]))) == 1


@pytest.mark.parametrize(
    "scan",
    [
        source(LIDC_0002_SERIES),
        source(f"{LIDC_0002_SERIES}_0000"),
        source(f"{LIDC_0002_SERIES}~0a1b2c3d", "anonymous", "LIDC-IDRI-0001-to-0100/dicom"),
        source("image", path=f"luna/{LIDC_0002_SERIES}/image.nii.gz"),
        source("lidc-idri-0002_crop"),
        source(patient="lidc-idri-0002"),
    ],
)
def test_an_lidc_scan_is_recognised_by_patient_id_or_series_uid(scan):
    assert {stored_hash("LIDC-IDRI-0002"), stored_hash(LIDC_0002_SERIES)} <= scan.identities
    assert scan.identities.isdisjoint(source(LIDC_0001_SERIES).identities)


def test_a_series_uid_identifies_a_scan_but_a_shared_folder_does_not():
    uid = "1.2.826.0.1.3680043.8.498.1234"
    assert source(uid, "Jane").identities & source(uid, "anonymous").identities
    assert not source("a", path=f"{uid}/a.nii").identities & source("b", path=f"{uid}/b.nii").identities


def test_every_luna16_scan_is_linked_to_an_lidc_patient(real_data):
    patients = {stored_hash(f"LIDC-IDRI-{number:04d}") for number in range(1, 1013)}
    series = (real_data / "luna16/seriesuids.csv").read_text().split()
    assert [len(source(uid).identities & patients) for uid in series] == [1] * 888


def test_warnings_and_errors_are_kept_apart():
    events = [Event("crop", "A crop."), Event("rerun", "Run again.", "recovered"), Event("nan", "NaN.", "degenerate")]
    usable, unusable = Result(source(), events=tuple(events[:2])), Result(source(), events=tuple(events))
    assert usable.warnings == unusable.warnings == ["A crop.", "Run again."]
    assert (usable.usable, usable.error, unusable.usable, unusable.error) == (True, "", False, "NaN.")
