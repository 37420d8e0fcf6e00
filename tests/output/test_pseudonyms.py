import zipfile
from pathlib import Path

import pytest

from lungdet.errors import LungdetError
from lungdet.output.pseudonyms import Pseudonyms
from lungdet.output.scan_warnings import shareable_warnings
from lungdet.records import Event, Result, Source, patient_groups, patient_hash
from lungdet.scans.discovery import find_scans
from lungdet.scans.reading import read_scan
from tests.writing import write_series, write_volume

FILE = Source("Roe, Jane", Path("/data/Dr. Smith/Roe, Jane.nii.gz"))
SERIES = Source("1.2.3", Path("in/Roe, Jane"), tuple(Path(f"in/Roe, Jane/{name}") for name in ("3", "12", "Roe.dcm")))


def hidden(tmp_path, source, message, **details):
    result = Result(source, events=(Event("crop", message, "ok", details),))
    (event,) = Pseudonyms(tmp_path / "key.json", [source]).result(result).events
    return event


@pytest.mark.parametrize(
    ("source", "message", "expected"),
    [
        (FILE, "/data/Dr. Smith/Roe, Jane.nii.gz is a crop. Mind 1/8.", "X is a crop. Mind 1/8."),
        (FILE, "Roe, Jane: the lungs of Roe, Jane.nii.gz are cut off.", "X: the lungs of X are cut off."),
        (FILE, "It uses /data/Dr. Smith/Doe, J. Ann.raw, which is short.", "It uses X, which is short."),
        (FILE, "It uses /other/Doe, Ann. Or not.", "It uses X."),
        (FILE, "It uses 'Ann Doe.raw' and Doe.img. Give .nii.gz files.", "It uses 'X' and X. Give .nii.gz files."),
        (SERIES, "3 of 12 slices of in/Roe, Jane are blank.", "3 of 12 slices of X are blank."),
        (SERIES, "in/Roe, Jane/12 and Roe.dcm are equal.", "X and X are equal."),
        (SERIES, "in/Roe, Jane/Doe, Ann/x.dcm was skipped.", "X was skipped."),
        (Source("Roe", Path("in/Roe.zip")), "in/Roe.zip/Ann Doe/1.dcm is blank.", "X is blank."),
        (Source("5", Path("5.nii")), "5.nii has slices of 5 mm.", "X has slices of 5 mm."),
    ],
)
def test_a_warning_keeps_its_facts_and_loses_every_name(tmp_path, source, message, expected):
    assert hidden(tmp_path, source, message).message == expected.replace("X", "scan-00001")
    (shared,) = shareable_warnings(Result(source, events=(Event("crop", message),)))
    assert shared.replace("This scan", "X").replace("this scan", "X") == expected


def test_the_id_is_hidden_anywhere_in_a_message_and_hiding_twice_changes_nothing(tmp_path):
    assert hidden(tmp_path, FILE, "See Roe, Jane again.").message == "See scan-00001 again."
    assert hidden(tmp_path, Source("scan", Path("scan.nii")), "scan-00002 is small.").message == "scan-00002 is small."


def test_details_keep_only_numbers(tmp_path):
    event = hidden(tmp_path, FILE, "", file="Roe", files=["Roe"], by_file={"Roe": 1}, extent_mm=[50, 50], slices=3)
    assert event.details == {"extent_mm": [50, 50], "slices": 3}


def test_pseudonyms_keep_what_the_leakage_check_and_the_bootstrap_need(tmp_path):
    series = "1.3.6.1.4.1.14519.5.2.1.6279.6001.619372068417051974713149104919"
    sources = [Source(series, Path("a"), patient=patient_hash("Ab")), Source("AB", Path("b")), Source("c", Path("c"))]
    pseudonymous = list(map(Pseudonyms(tmp_path / "key.json", sources).source, sources))
    assert [one.identities for one in pseudonymous] == [one.identities for one in sources]
    assert patient_groups(pseudonymous) == patient_groups(sources)


def test_the_real_messages_of_unreadable_scans_hold_no_name(tmp_path):
    folder = tmp_path / "Dr. Secret"
    write_series(folder / "Secret, Ann")
    with zipfile.ZipFile(folder / "Secret, Bo.zip", "w") as archive:
        archive.writestr("Secret, Bo/CT 1. Secret.nii", b"no scan")
        archive.writestr("Secret, Bo/Secret 1.dcm", b"no scan")
    min((folder / "Secret, Ann").iterdir()).write_bytes(b"")
    (folder / "Secret, Cy.raw").write_bytes(bytes(5000))
    (folder / "Secret, Di.nii").symlink_to("Secret, Di.nii")
    header = write_volume(folder / "e.mhd")
    (folder / "e.raw").unlink()
    header.write_text(header.read_text().replace("e.raw", "Secret, E. Secret.raw"))
    sources = find_scans(folder)
    pseudonyms = Pseudonyms(tmp_path / "key.json", sources)
    assert len(sources) >= 5
    for source in sources:
        with pytest.raises(LungdetError) as error:
            read_scan(source)
        assert "Secret" in str(error.value)
        shown = pseudonyms.result(Result(source, events=(Event("unreadable_scan", str(error.value), "failed"),)))
        assert "Secret" not in shown.error and len(shown.error.split()) > 8
