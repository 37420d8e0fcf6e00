"""Headers and names as other programs write them: lists of data files, notes, and character sets."""

import zipfile

import numpy as np
import pytest

from lungdet.errors import LungdetError
from lungdet.scans.discovery import find_scans
from lungdet.scans.tags import read_tags
from tests.writing import SHAPE, chest, ct_slices, read_only_scan, write_series, write_volume

COUNT = SHAPE[2]
NAMES = [f"s{number:03}.raw" for number in range(1, COUNT + 1)]
SPACED = [f"slice {number}.raw" for number in range(COUNT)]
LISTS = {
    "no step": (f"s%03d.raw 1 {COUNT}\n", NAMES),
    "no numbers": ("s%03d.raw\n", NAMES),
    "counting down": (f"s%03d.raw {COUNT} 1 -1\n", NAMES[::-1]),
    "an empty line": ("LIST\n\n" + "\n".join(NAMES) + "\n", NAMES),
    "no line end": ("LIST 2D\r\n" + "\r\n".join(SPACED), SPACED),
    "a percent sign": ("dose 50%.raw\n", ["dose 50%.raw"]),
}


@pytest.mark.parametrize(("value", "names"), LISTS.values(), ids=LISTS)
def test_a_metaimage_gives_the_voxels_of_all_its_data_files(tmp_path, value, names):
    header = write_volume(tmp_path / "a.mhd")
    (tmp_path / "a.raw").unlink()
    header.write_bytes(header.read_bytes().replace(b"a.raw\n", value.encode()))
    for name, part in zip(names, np.split(chest().T, len(names)), strict=True):
        (tmp_path / name).write_bytes(part.tobytes())
    assert np.array_equal(read_only_scan(header).hu, chest())


@pytest.mark.parametrize(
    ("name", "note"),
    [
        *(("a.nrrd", note) for note in ("Encoding:=UTF-8", "DataFile:=IM1.dcm", "DistanceUnits:=cm", "endian:=big")),
        *(("a.mha", note) for note in ("DataFile = IM1.dcm", 'Units = "cm" "cm" "cm"', "Endian = big")),
    ],
)
def test_a_note_in_a_header_does_not_say_how_to_read_it(tmp_path, name, note):
    path = write_volume(tmp_path / name)
    plain, before = read_only_scan(path), b"\n\n" if name == "a.nrrd" else b"\nElementDataFile"
    path.write_bytes(path.read_bytes().replace(before, b"\n" + note.encode() + before, 1))
    scan = read_only_scan(path)
    assert np.array_equal(scan.hu, plain.hu) and np.array_equal(scan.affine, plain.affine)


@pytest.mark.parametrize(
    ("stated", "patient"), [("ISO_IR 144", "Образец-Я"), ("GB18030", "样本甲"), (["", "ISO 2022 IR 87"], "見本")]
)
def test_a_patient_id_is_read_in_the_stated_character_set(tmp_path, stated, patient):
    write_series(tmp_path, ct_slices(SpecificCharacterSet=stated, PatientID=patient))
    assert read_tags(*find_scans(tmp_path)).patient_id == patient


@pytest.mark.parametrize("codec", ["utf-8", "cp437"])
def test_a_name_in_a_zip_keeps_its_accents_without_the_flag_for_utf8(tmp_path, codec):
    stored, path = "étude_côté".encode(codec), tmp_path / "scans.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(write_volume(tmp_path / "a.nii"), "Q" * len(stored) + ".nii")
    path.write_bytes(path.read_bytes().replace(b"Q" * len(stored), stored))
    assert [source.scan_id for source in find_scans(path)] == ["étude_côté"]


@pytest.mark.parametrize("count", [-1, 4000])
def test_an_impossible_number_of_axes_fails_its_scan_and_not_the_process(tmp_path, count):
    path = write_volume(tmp_path / "a.mha")
    path.write_bytes(path.read_bytes().replace(b"NDims = 3", b"NDims = %d" % count))
    with pytest.raises(LungdetError, match="NDims"):
        read_only_scan(path)
