import shutil
import zipfile
from pathlib import Path

import pytest

from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.identities import patient_hash
from lungdet.output.scan_warnings import shareable_warnings
from lungdet.records import Event, Result, Source, patient_groups
from lungdet.scans.discovery import find_scans
from lungdet.scans.pseudonyms import Key
from lungdet.scans.reading import hiding_names
from tests.running import read_json
from tests.writing import chest, ct_slices, write_series, write_volume

FILE = Source("Roe, Jane", Path("/data/Dr. Smith/Roe, Jane.nii.gz"))
SERIES = Source("1.2.3", Path("in/Roe, Jane"), tuple(Path(f"in/Roe, Jane/{name}") for name in ("3", "12", "Roe.dcm")))


def hidden(tmp_path, source, message):
    (pseudonymous,) = Key(tmp_path / "key.json").hide([source])
    with pytest.raises(LungdetError) as error, hiding_names(pseudonymous):
        raise LungdetError(message)
    return str(error.value)


def pseudonyms(tmp_path, scans):
    return [source.scan_id for source in Key(tmp_path / "key.json").hide(find_scans(scans))]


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
        (Source("a", Path("in/a.nii")), "in/a.nii is a piece of a chest.", "X is a piece of a chest."),
    ],
)
def test_a_message_keeps_its_facts_and_loses_every_name(tmp_path, source, message, expected):
    assert hidden(tmp_path, source, message) == expected.replace("X", "scan-00001")
    (shared,) = shareable_warnings(Result(source, events=(Event("crop", message),)))
    assert shared.replace("This scan", "X").replace("this scan", "X") == expected


def test_a_scan_keeps_its_pseudonym_when_it_is_run_alone_or_through_a_link_or_is_moved(tmp_path):
    for seed, name in enumerate(["Ann", "Bo"]):
        write_volume(tmp_path / "scans" / name / "ct.nii.gz", chest(seed))
    for series in ("1.2.3", "1.2.4"):
        write_series(tmp_path / "scans/Cy", ct_slices(series=series), prefix=series[-1])
    assert len(set(pseudonyms(tmp_path, tmp_path / "scans"))) == 4
    (own,) = (row["pseudonym"] for row in read_json(tmp_path / "key.json")["scans"] if "/Bo/" in row["path"])
    (tmp_path / "link").symlink_to("scans/Bo")
    assert pseudonyms(tmp_path, tmp_path / "scans/Bo") == pseudonyms(tmp_path, tmp_path / "link") == [own]
    assert pseudonyms(tmp_path, shutil.move(tmp_path / "scans/Bo", tmp_path / "moved")) == [own]
    assert pseudonyms(tmp_path, write_volume(tmp_path / "Di/ct.nii.gz", chest(5))) == ["scan-00005"]


def test_another_scan_under_the_same_name_never_gets_a_scans_pseudonym_but_a_repaired_one_does(tmp_path):
    write_volume(tmp_path / "scans/a.nii")
    (tmp_path / "scans/b.nii").write_text("A broken copy.")
    assert pseudonyms(tmp_path, tmp_path / "scans") == ["scan-00001", "scan-00002"]
    (tmp_path / "scans/a.nii").rename(tmp_path / "scans/c.nii")
    for seed, name in enumerate("ab", 1):
        write_volume(tmp_path / f"scans/{name}.nii", chest(seed))
    assert pseudonyms(tmp_path, tmp_path / "scans") == ["scan-00003", "scan-00002", "scan-00001"]


def test_the_key_names_a_linked_scan_as_the_user_sees_it_and_only_its_owner_may_read_it(tmp_path):
    target = write_volume(tmp_path / "annex/MD5E-s1--0a1b.nii.gz")
    (link := tmp_path / "scans/Ann/ct.nii.gz").parent.mkdir(parents=True)
    link.symlink_to(target)
    pseudonyms(tmp_path, tmp_path / "scans")
    assert [row["path"] for row in read_json(tmp_path / "key.json")["scans"]] == [str(link)]
    assert (tmp_path / "key.json").stat().st_mode & 0o077 == 0


def test_a_file_that_is_no_key_is_refused_and_kept(tmp_path):
    (path := tmp_path / "key.json").write_text('{"training": []}')
    with pytest.raises(LungdetError, match="not a pseudonym key"):
        Key(path)
    assert path.read_text() == '{"training": []}'


def test_pseudonyms_keep_what_the_leakage_check_and_the_bootstrap_need(tmp_path):
    series = "1.3.6.1.4.1.14519.5.2.1.6279.6001.619372068417051974713149104919"
    sources = [Source(series, Path("a"), patient=patient_hash("Ab")), Source("AB", Path("b")), Source("c", Path("c"))]
    pseudonymous = Key(tmp_path / "key.json").hide(sources)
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
    assert len(sources) >= 5
    for source, pseudonymous in zip(sources, Key(tmp_path / "key.json").hide(sources), strict=True):
        with pytest.raises(LungdetError, match="Secret"):
            read_scan(source)
        with pytest.raises(LungdetError) as error:
            read_scan(pseudonymous)
        assert "Secret" not in str(error.value) and len(str(error.value).split()) > 8
