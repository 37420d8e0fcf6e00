"""Every patient gets one scan or one failed row, whatever has happened to their files."""

import shutil
from pathlib import Path

import pytest

from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.scans.discovery import find_scans
from tests.labels.writing import write
from tests.writing import SHAPE, ct_slices, kinds, write_series, write_volume

pytestmark = pytest.mark.usefixtures("without_plausibility")


def scout(patient):
    return ct_slices(series="1.2.7", PatientID=patient, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[:1]


@pytest.mark.parametrize("packing", ["folders", "one zip", "a zip each"])
def test_a_patient_with_nothing_or_with_only_a_scout_or_a_letter_fails(tmp_path, packing):
    write_series((root := tmp_path / "scans") / "Ann")
    (root / "Bo").mkdir()
    write_series(root / "Cy", scout("MRN-3"))
    write(root / "Di/letter.txt", "The scan follows.")
    if packing == "one zip":
        root = Path(shutil.make_archive(root, "zip", root))
    for folder in list(root.iterdir()) if packing == "a zip each" else ():
        shutil.make_archive(folder, "zip", folder)
        shutil.rmtree(folder)
    sources = {source.scan_id: source for source in find_scans(root)}
    assert read_scan(sources.pop("1.2.3")).hu.shape == SHAPE
    assert [source.path.stem for source in sources.values()] == ["Bo", "Cy", "Di"]
    for source in sources.values():
        with pytest.raises(LungdetError):
            read_scan(source)


def test_what_belongs_with_a_scan_gets_no_row(tmp_path):
    write_series(tmp_path / "Ann/ct", ct_slices(PatientID="MRN-1"))
    write_series(tmp_path / "Ann/topogram", scout("MRN-1"))
    write_series(tmp_path / "Bo", ct_slices(series="1.2.4", PatientID="MRN-2"))
    for name in ("docs/protocol.txt", "Ann/letters/1.txt", "RA64/viewer.exe"):
        write(tmp_path / name, "Text.")
    assert [source.scan_id for source in find_scans(tmp_path)] == ["1.2.3", "1.2.4"]


@pytest.mark.parametrize(
    ("scans", "others", "absent"),
    [
        (["north/Ann/ct", "south/Bo/ct"], ["north/Cy"], ["Cy"]),
        (["north/p1", "north/p2"], ["south/p3", "south/p4"], ["p3", "p4"]),
        (["Ann", "Bo"], ["Roi_Martin"], ["Roi_Martin"]),
        (["Ann/first", "Ann/second", "Bo/first", "Bo/second"], ["Ann/forms", "Bo/forms"], []),
        (["Ann/ct", "Bo/ct"], ["Ann/forms", "phenotype"], []),
        (["DICOM"], ["Befund"], []),
    ],
)
def test_a_folder_with_only_a_document_gets_a_row_where_patients_folders_lie(tmp_path, scans, others, absent):
    for name in scans:
        write_volume(tmp_path / name / "ct.nii")
    for name in others:
        write(tmp_path / name / "letter.pdf", "%PDF")
    assert [source.scan_id for source in find_scans(tmp_path) if source.path.is_dir()] == absent


def test_slices_with_different_patient_ids_are_one_scan_with_a_warning(tmp_path):
    datasets = ct_slices()
    for number, dataset in enumerate(datasets):
        dataset.PatientID = f"ANON{number // 5}x"
    write_series(tmp_path, datasets)
    (scan,) = map(read_scan, find_scans(tmp_path))
    assert (scan.hu.shape, kinds(scan.events)) == (SHAPE, [("mixed_patient_ids", "ok")])


def test_two_patients_who_were_given_one_series_uid_stay_two_scans(tmp_path):
    for name in ("Ann", "Bo"):
        write_series(tmp_path / name, ct_slices(PatientID=name))
    assert [read_scan(source).hu.shape for source in find_scans(tmp_path)] == [SHAPE] * 2
