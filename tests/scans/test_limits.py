"""Small files that would fill the memory, or never end, are refused before much is allocated."""

import gzip
import os
import tracemalloc
import zipfile
import zlib

import nibabel
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from lungdet.errors import LungdetError
from lungdet.preprocess.resampling import covering_grid
from lungdet.records import Scan
from lungdet.scans.formats import open_layers
from tests.writing import chest, ct_slices, read_only_scan, write_series, write_volume

MIB = 2**20


def deflated_zeros(mebibytes, start=b""):
    """A raw deflate stream, made from one block that is repeated."""
    packer = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    first, block = (packer.compress(data) + packer.flush(zlib.Z_FULL_FLUSH) for data in (start, bytes(MIB)))
    return first + block * mebibytes + packer.flush()


def gzipped_zeros(mebibytes, start=b""):
    return gzip.compress(start) + gzip.compress(bytes(MIB)) * mebibytes


def nifti_header(shape, **fields):
    header = nibabel.Nifti1Image(chest(), np.diag([0.4, 0.4, 0.4, 1])).header
    header.set_data_shape(shape)
    for name, value in fields.items():
        header[name] = value
    return header.binaryblock + bytes(4)


def nrrd_header(sizes):
    return f"NRRD0005\ntype: int16\ndimension: 3\nsizes: {sizes}\nendian: little\nencoding: gzip\n\n".encode()


def assert_refused(path, cause, read=read_only_scan):
    tracemalloc.start()
    try:
        with pytest.raises(LungdetError, match=cause) as error:
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()
    assert path.name in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.nii.gz", lambda: gzipped_zeros(4000, nifti_header((1024, 1024, 2000))), "No CT compresses"),
        ("a.nii.gz", lambda: gzipped_zeros(4000, nifti_header((20, 16, 12))), "at least"),
        ("a.nii.gz", lambda: gzipped_zeros(4000, nifti_header((20, 16, 12), vox_offset=4e9)), "puts the voxels at"),
        ("a.nii.gz", lambda: gzipped_zeros(4000), "NIfTI header"),
        ("a.nrrd", lambda: nrrd_header("1024 1024 400") + gzipped_zeros(800), "No CT compresses"),
        ("a.nrrd", lambda: nrrd_header("20 16 12") + gzipped_zeros(4000), "at least"),
    ],
)
def test_compressed_data_that_expands_to_gigabytes(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content())
    assert_refused(tmp_path / name, cause)


def test_a_mask_that_expands_to_gigabytes(tmp_path):
    (tmp_path / "a.nii.gz").write_bytes(gzipped_zeros(4000, nifti_header((1024, 1024, 2000))))
    assert_refused(tmp_path / "a.nii.gz", "would expand", open_layers)


def test_a_zip_that_expands_too_far(tmp_path):
    archive = zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("a.nii", "w") as member:
        member.write(nifti_header((1024, 1024, 130)))
        for _ in range(260):
            member.write(bytes(MIB))
    assert_refused(tmp_path / "a.zip", "No CT compresses")


def test_a_deflated_dicom_file_that_expands_to_gigabytes(tmp_path):
    (dataset,) = ct_slices()[:1]
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    (file,) = write_series(tmp_path, [dataset])
    content = file.read_bytes()
    file.write_bytes(content[: 144 + int.from_bytes(content[140:144], "little")] + deflated_zeros(2000))
    assert_refused(file, "No CT compresses")


def test_compressed_slices_that_promise_gigabytes(tmp_path):
    slices = ct_slices(Rows=10_000, Columns=10_000, PixelSpacing=[0.04, 0.04], PixelData=encapsulate([bytes(64)]))
    for dataset in slices:
        dataset.file_meta.TransferSyntaxUID = uid.RLELossless
    write_series(tmp_path / "series", slices)
    assert_refused(tmp_path / "series", "No CT compresses")


@pytest.mark.parametrize(("side", "spacing"), [(60, 20), (30, 25), (64, 9)])
def test_a_small_file_whose_spacing_makes_a_huge_volume(tmp_path, side, spacing):
    nibabel.save(nibabel.Nifti1Image(np.resize(chest(), (side,) * 3), np.diag([spacing] * 3 + [1])), tmp_path / "a.nii")
    assert_refused(tmp_path / "a.nii", "too large once resampled")


def test_resampling_takes_a_whole_body_but_not_a_chest_at_a_tenth_of_a_millimetre():
    body = Scan(np.broadcast_to(np.int16(0), (512, 512, 200)), np.diag([1.37, 1.37, 10, 1]))
    assert covering_grid(body, (0.703125, 0.703125, 1.25)).shape == (997, 997, 1593)
    with pytest.raises(LungdetError, match="too large to resample"):
        covering_grid(Scan(chest(), np.diag([5, 5, 5, 1])), (0.1, 0.1, 0.1))


@pytest.mark.parametrize("suffix", [".mhd", ".mha", ".nhdr", ".nrrd", ".hdr"])
def test_a_header_that_points_at_a_pipe(tmp_path, suffix):
    written = write_volume(tmp_path / f"a{ {'.mha': '.mhd', '.nrrd': '.nhdr'}.get(suffix, suffix) }")
    (data,) = set(tmp_path.iterdir()) - {written}
    written.rename(tmp_path / f"a{suffix}")
    data.unlink()
    os.mkfifo(data)
    with pytest.raises(LungdetError, match=f"{data.name} is a pipe"):
        read_only_scan(tmp_path)


def test_a_header_that_points_at_a_device(tmp_path):
    path = write_volume(tmp_path / "a.mhd")
    path.write_text(path.read_text().replace("a.raw", os.devnull))
    with pytest.raises(LungdetError, match=r"a\.mhd.* is a device"):
        read_only_scan(path)
