"""No scan vanishes from a cohort, and zip archives are read like folders."""

import gzip
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid

from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.preprocess.cache import fingerprint
from lungdet.records import Source
from lungdet.scans.dicom_files import read_dataset
from lungdet.scans.discovery import find_scans
from tests.writing import MARK_MM, brightest_mm, chest, ct_slices, read_only_scan, write_series, write_volume

pytestmark = pytest.mark.usefixtures("without_plausibility")

NOISE = np.random.default_rng(0).bytes(100_000)


def write(path, content=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def pack(folder, kind="zip"):
    """Replace a folder by an archive."""
    archive = shutil.make_archive(folder, kind, folder)
    shutil.rmtree(folder)
    return Path(archive)


def series_as(folder, kind):
    write_series(folder)
    return pack(folder, kind)


def zip_with(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def encrypted_zip(folder):
    archive = series_as(folder, "zip")
    content = bytearray(archive.read_bytes())
    for start in (index for index in range(len(content)) if content.startswith(b"PK\x01\x02", index)):
        content[start + 8] |= 1
    archive.write_bytes(content)


BROKEN = {
    "empty slices": (lambda p: [write(p / f"IM{n}") for n in range(5)], "5 of the 5 files"),
    "empty files": (lambda p: [write(p / name) for name in ("a", "b.xyz")], "empty"),
    "zeroed slices": (lambda p: [write(p / f"1.2.{n}", bytes(900)) for n in range(5)], "zeroed"),
    "scrambled slices": (lambda p: [write(p / f"I{n}", NOISE[n : 900 + n]) for n in range(5)], "damaged"),
    "empty file": (lambda p: write(p), "is empty"),
    "empty volume": (lambda p: write(p.with_suffix(".nii.gz")), "is empty"),
    "empty header": (lambda p: [write(p.with_suffix(".mhd")), write(p.with_suffix(".raw"), NOISE)], "is empty"),
    "raw": (lambda p: write(p.with_suffix(".raw"), NOISE), "without their header"),
    "img": (lambda p: write(p / "ct.img", NOISE), "without their header"),
    "raw that starts with padding": (
        lambda p: write(p.with_suffix(".dat"), np.full(512, -3024, "<i2").tobytes() + NOISE),
        "without their header",
    ),
    "TIFF stack": (lambda p: write(p.with_suffix(".tif"), b"II*\0" + bytes(2**23)), "is a picture"),
    "npy": (lambda p: np.save(p, chest()), r"not read \(.npy\)"),
    "unknown": (lambda p: write(p.with_suffix(".xyz"), NOISE), "not NIfTI"),
    "misnamed": (lambda p: write_volume(p.with_suffix(".nrrd")).rename(p), "does not end in .nrrd"),
    "download": (lambda p: write(p.with_suffix(".nii.gz.part"), b"\x1f"), "unfinished download"),
    "pictures": (lambda p: [write(p / f"{n}.png", b"\x89PNG") for n in range(30)], "is a picture"),
    "tar": (lambda p: series_as(p, "gztar"), "unpack it"),
    "gzip": (lambda p: write(p.with_suffix(".gz"), gzip.compress(NOISE)), "unpack it"),
    "cut zip": (lambda p: os.truncate(series_as(p, "zip"), 3000), "cannot be opened as a zip"),
    "empty zip": (lambda p: zip_with(p.with_suffix(".zip"), {}), "no scan among its 0"),
    "nested zip": (lambda p: zip_with(p.with_suffix(".zip"), {"inner.zip": NOISE}), "not inside another"),
    "encrypted zip": (encrypted_zip, "password"),
    "loop": (lambda p: p.symlink_to(p), "link that loops"),
    "loop named as a slice": (lambda p: p.with_suffix(".dcm").symlink_to(p.with_suffix(".dcm")), "link that loops"),
    "loop named as a volume": (lambda p: p.with_suffix(".mhd").symlink_to(p.with_suffix(".mhd")), "link that loops"),
    "dead link": (lambda p: p.symlink_to(p / ".." / "gone"), "link"),
    "pipe": (lambda p: os.mkfifo(p), "is a pipe"),
    "pipe named as a volume": (lambda p: os.mkfifo(p.with_suffix(".nrrd")), "is a pipe"),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_scan_is_listed_and_fails_with_its_cause(tmp_path, kind):
    make, cause = BROKEN[kind]
    write_volume(tmp_path / "p1.nii")
    make(tmp_path / "p2")
    good, broken = find_scans(tmp_path)
    assert (good.scan_id, broken.path.relative_to(tmp_path).parts[0][:2]) == ("p1", "p2")
    with pytest.raises(LungdetError, match=cause) as error:
        read_scan(broken)
    assert "p2" in str(error.value)
    with pytest.raises(LungdetError, match=cause):  # also when it is given directly
        read_only_scan(broken.path)


def test_each_dead_link_in_a_cohort_is_a_scan_of_its_own(tmp_path):
    write_series(tmp_path / "p1")
    for name in ("p2", "p3"):
        (tmp_path / name).symlink_to(tmp_path / "unmounted" / name)
    assert [source.scan_id for source in find_scans(tmp_path)] == ["1.2.3", "p2", "p3"]


def test_labels_and_other_files_among_the_scans_are_not_listed(tmp_path):
    write_series(tmp_path / "p1")
    write_volume(tmp_path / "p2.mhd")
    mask = (chest() > 0).astype(np.uint8)
    for name in ("p2_mask.nii.gz", "p2.seg.nrrd", "labelsTr/p2.mhd", "labels/final/p2.nii"):
        write_volume(tmp_path / name, mask if "Tr" in name else mask.astype(np.float32))
    classes = (uid.SegmentationStorage, uid.RTStructureSetStorage, uid.ComprehensiveSRStorage)
    labels = [ct_slices(series="1.2.5", SOPClassUID=storage)[0] for storage in classes]  # even with the modality CT
    write_series(tmp_path / "p1", labels, "IM10")
    os.truncate(write_series(tmp_path / "seg", labels)[0], 400)
    pack(tmp_path / "seg")
    for name in ("p1/069.xml", "p1/LICENSE", "p1/COMPLETE", "a.xlsx", "a.csv.gz", "a.pkl", "Thumbs.db", "v/a.exe"):
        write(tmp_path / name, b"" if name.isupper() or "COMPLETE" in name else NOISE)
    write(tmp_path / "notes.2", b"Some text.\n" * 10_000)
    zip_with(tmp_path / "scene.mrb", {"Data/Segmentation.seg.nrrd": b""})
    assert [source.scan_id for source in find_scans(tmp_path)] == ["1.2.3", "p2"]


def test_ct_whose_name_suggests_a_mask_is_still_a_scan(tmp_path):
    cut_out = np.zeros((20, 16, 2000), np.int16)
    cut_out[:, :, -12:] = chest()
    write_volume(tmp_path / "a_seg.nii.gz", cut_out)
    write_volume(tmp_path / "labels" / "b.mha")
    assert [source.scan_id for source in find_scans(tmp_path)] == ["a_seg", "b"]


def test_a_folder_that_stands_for_one_scan_may_hold_other_files(tmp_path):
    write_series(tmp_path)
    np.save(tmp_path / "lungs.npy", chest())
    np.testing.assert_array_equal(read_scan(Source("a", tmp_path)).hu, chest())


def test_permission_errors_are_not_called_damage(tmp_path, monkeypatch):
    locked = [write_series(tmp_path / "a")[0], write_volume(tmp_path / "b.nii"), series_as(tmp_path / "c", "zip")]
    locked.append(write_volume(tmp_path / "d.mhd").with_suffix(".raw"))

    def guarded(function):  # permissions would not stop root
        def call(path, *arguments, **keywords):
            if path in locked:
                raise PermissionError(13, "Permission denied")
            return function(path, *arguments, **keywords)

        return call

    monkeypatch.setattr(Path, "open", guarded(Path.open))
    monkeypatch.setattr(zipfile, "ZipFile", guarded(zipfile.ZipFile))
    for source, file in zip(find_scans(tmp_path), locked, strict=True):
        with pytest.raises(LungdetError, match=f"{file.name} cannot be opened: Permission denied") as error:
            read_scan(source)
        assert "damaged" not in str(error.value)


@pytest.mark.parametrize("name", ["series", "a.nii", "a.nii.gz", "a.hdr", "a.mha", "a.mhd", "a.nrrd", "a.nhdr"])
def test_a_zipped_scan_is_read_by_its_folder_its_archive_or_its_own_path(tmp_path, name):
    (write_series if name == "series" else write_volume)(tmp_path / "p" / "x" / name)
    write(tmp_path / "p" / "__MACOSX" / "x" / f"._{name}", NOISE)
    archive = pack(tmp_path / "p")
    (source,) = find_scans(tmp_path)
    assert (source.scan_id, source.path) == ("1.2.3" if name == "series" else "a", archive / "x" / name)
    assert find_scans(archive) == find_scans(source.path) == find_scans([*source.files, source.path][0]) == [source]
    for scan in (read_scan(source), read_scan(Source("listed", archive))):
        np.testing.assert_array_equal(scan.hu, chest())
        assert (brightest_mm(scan).tolist(), scan.events) == (pytest.approx(MARK_MM), ())
    assert list(tmp_path.iterdir()) == [archive]


def test_the_tags_of_a_zipped_slice_can_be_read_for_exports(tmp_path):
    (source,) = find_scans(series_as(tmp_path / "p", "zip"))
    assert {read_dataset(file).SOPInstanceUID for file in source.files} == {f"1.2.3.{k}" for k in range(1, 13)}


@pytest.mark.parametrize("name", ["series", "a.nii", "a.mhd"])
def test_a_changed_byte_in_an_archive_is_noticed(tmp_path, name):
    (write_series if name == "series" else write_volume)(tmp_path / "p" / name)
    files = {str(file.relative_to(tmp_path)): file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    zip_with(tmp_path / "p.zip", files)
    (source,) = find_scans(tmp_path / "p.zip")
    before, row = fingerprint(source), (chest()[:, 7, 5] + (1024 if name == "series" else 0)).tobytes()
    write(tmp_path / "p.zip", (tmp_path / "p.zip").read_bytes().replace(row, row[::-1]) + b"\0")
    assert fingerprint(source) != before
    with pytest.raises(LungdetError, match="damaged"):
        read_only_scan(tmp_path / "p.zip")


def test_an_archive_beside_its_unpacked_copy_is_one_scan_but_another_patient_is_not(tmp_path):
    write_series(tmp_path / "a")
    write_volume(tmp_path / "a" / "ct.mhd")
    shutil.make_archive(tmp_path / "a", "zip", tmp_path / "a")
    assert [source.scan_id for source in find_scans(tmp_path)] == ["1.2.3", "ct"]
    write_volume(tmp_path / "b" / "ct.mhd", chest(1))
    pack(tmp_path / "b")
    assert len(find_scans(tmp_path)) == 3


def test_names_in_an_archive_stay_inside_it(tmp_path):
    content = write_volume(tmp_path / "a.mha").read_bytes()
    zip_with(tmp_path / "p.zip", {"../b.mha": content, "x\\c.mha": content})
    sources = find_scans(tmp_path / "p.zip")
    assert [source.path for source in sources] == [tmp_path / "p.zip" / name for name in ("b.mha", "x/c.mha")]
    np.testing.assert_array_equal(read_scan(sources[0]).hu, chest())
