from pathlib import Path

import pytest

from lungdet.identities import patient_hash
from lungdet.output.scan_names import scan_names
from lungdet.records import Source

UID = "1.3.6.1.4.1.14519.5.2.1.6279.6001.17904937363643870505972060319"
TCIA = "01-01-2000-NA-NA-30178/3000566.000000-NA-03192"


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ([f"/home/me/LIDC-IDRI-0001/{TCIA}"], ["LIDC-IDRI-0001"]),
        ([f"/a/first/{UID}/DICOM", "/a/second/baseline/CT"], ["first", "second/baseline"]),
        (["/a/P7/2020/lung", "/a/P7/2020/soft"], ["P7/2020/lung", "P7/2020/soft"]),
        (["/a/both", "/a/both"], ["both (…20603190)", "both (…20603191)"]),
        (["/dicom"], [f"{UID}0"]),
    ],
)
def test_a_dicom_series_is_named_after_its_folder(folders, expected):
    sources = [Source(f"{UID}{n}", Path(at), (Path(at, "1"),), patient_hash("P7")) for n, at in enumerate(folders)]
    assert list(scan_names(sources).values()) == expected


def test_files_of_one_name_are_told_apart_by_their_folders():
    sources = [Source("ct~1a2b3c4d", Path("/x/pat1/ct.nii")), Source("ct~5e6f7a8b", Path("/x/pat2/ct.nii"))]
    assert list(scan_names(sources).values()) == ["pat1/ct", "pat2/ct"]


def test_any_other_id_is_the_name():
    sources = [Source("a", Path("/x/a.nii")), Source("chosen", Path("/x/b"), (Path("/x/b/1"),))]
    assert scan_names(sources) == {"a": "a", "chosen": "chosen"}
