"""Volume files whose header lacks geometry, contradicts itself, or does not match the data."""

import gzip
import zlib

import nibabel
import numpy as np
import pytest
import SimpleITK

from lungdet.errors import LungdetError
from lungdet.scans.formats import open_layers
from tests.writing import MARK_MM, brightest_mm, chest, itk_image, kinds, read_only_scan, write_volume

pytestmark = pytest.mark.usefixtures("without_plausibility")

RAS_AFFINE = np.array([[-0.8, 0, 0, -30], [0, -0.6, 0, -40], [0, 0, 2, -100], [0, 0, 0, 1]])
NRRD_GEOMETRY = "space: LPS\nspace directions: (0.8,0,0) (0,0.6,0) (0,0,2)\nspace origin: (30,40,-100)\n"
META_GEOMETRY = "ElementSpacing = 0.8 0.6 2\nOffset = 30 40 -100\nTransformMatrix = 1 0 0 0 1 0 0 0 1\n"


def write_nrrd(folder, fields=NRRD_GEOMETRY, data=None, encoding="raw"):
    header = f"NRRD0005\ntype: int16\ndimension: 3\nsizes: 20 16 12\nendian: little\nencoding: {encoding}\n{fields}\n"
    (folder / "a.nrrd").write_bytes(header.encode() + (chest().T.tobytes() if data is None else data))
    return folder / "a.nrrd"


def write_meta(folder, fields=META_GEOMETRY, data=None, name="LOCAL"):
    header = f"NDims = 3\nDimSize = 20 16 12\nElementType = MET_SHORT\n{fields}ElementDataFile = {name}\n"
    (folder / "a.mha").write_bytes(header.encode() + (chest().T.tobytes() if data is None else data))
    return folder / "a.mha"


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("suffix", [".mhd", ".mha", ".nrrd", ".nhdr"])
@pytest.mark.parametrize(
    "edits",
    [
        {b"20 16 12": b"20 16 11"},
        {b"20 16 12": b"19 16 12"},
        {b"20 16 12": b"20 16 13"},
        {b"MET_SHORT": b"MET_CHAR", b"type: short": b"type: int8"},
        {b"MET_SHORT": b"MET_FLOAT", b"type: short": b"type: float"},
    ],
)
def test_a_text_header_that_does_not_match_its_data_is_refused(tmp_path, suffix, compress, edits):
    path = write_volume(tmp_path / f"a{suffix}", compress=compress)
    for old, new in edits.items():
        path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(LungdetError, match=rf"a\{suffix} does not match its data.* 7,680"):
        read_only_scan(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("shape", "dtype"), [((20, 16, 11), "i2"), ((20, 16, 13), "i2"), ((20, 16, 12), "i1")])
def test_a_nifti_header_that_does_not_match_its_data_is_refused(tmp_path, pack, shape, dtype):
    header = nibabel.Nifti1Image(np.zeros(shape, dtype), RAS_AFFINE).to_bytes()[:352]
    (tmp_path / "a.nii.gz").write_bytes(pack(header + chest().T.tobytes()))
    with pytest.raises(LungdetError, match=r"does not match its data.* 7,680"):
        read_only_scan(tmp_path)


def test_signed_values_under_an_unsigned_type_are_refused(tmp_path):
    with pytest.raises(LungdetError, match="unsigned"):
        read_only_scan(write_volume(tmp_path / "a.mhd", chest().view(np.uint16)))


@pytest.mark.parametrize(
    "write",
    [
        lambda folder, data: write_nrrd(folder, data=data + b"\n"),
        lambda folder, data: write_nrrd(folder, NRRD_GEOMETRY + "byte skip: 512\n", bytes(512) + data),
        lambda folder, data: write_nrrd(folder, NRRD_GEOMETRY + "byte skip: -1\n", bytes(512) + data),
        lambda folder, data: write_nrrd(folder, NRRD_GEOMETRY + "line skip: 1\n", b"x" * 500 + b"\n" + data),
        lambda folder, data: write_nrrd(folder, data=gzip.compress(data), encoding="gz"),
        lambda folder, _: write_nrrd(folder, data=" ".join(map(str, chest().T.ravel())).encode(), encoding="ascii"),
        lambda folder, data: write_meta(folder, META_GEOMETRY + "HeaderSize = -1\n", bytes(512) + data),
        lambda folder, data: write_meta(
            folder,
            META_GEOMETRY + f"CompressedData = True\nCompressedDataSize = {len(zlib.compress(data))}\n",
            zlib.compress(data),
        ),
    ],
)
def test_padding_preambles_and_rare_encodings_are_no_mismatch(tmp_path, write):
    scan = read_only_scan(write(tmp_path, chest().T.tobytes()))
    np.testing.assert_array_equal(scan.hu, chest())
    assert scan.events == ()


@pytest.mark.parametrize("name", ["s%02d.raw 1 12 1", "LIST\n" + "\n".join(f"s{k:02}.raw" for k in range(1, 13))])
def test_a_header_with_a_data_file_for_each_slice(tmp_path, name):
    for k in range(12):
        (tmp_path / f"s{k + 1:02}.raw").write_bytes(bytes(512) + chest()[:, :, k].T.tobytes())
    write_meta(tmp_path, META_GEOMETRY + "HeaderSize = 512\n", b"", name)
    np.testing.assert_array_equal(read_only_scan(tmp_path).hu, chest())


@pytest.mark.parametrize(
    ("write", "fields", "expected"),
    [
        (write_nrrd, "", ("no_spacing", "degenerate")),
        (write_nrrd, "spacings: nan nan nan\n", ("no_spacing", "degenerate")),
        (write_nrrd, "spacings: 0.8 0.6 2\n", ("no_orientation", "ok")),
        (write_nrrd, NRRD_GEOMETRY.replace("space: LPS", "space dimension: 3"), ("no_orientation", "ok")),
        (write_nrrd, NRRD_GEOMETRY.partition("space origin")[0], ("no_orientation", "ok")),
        (write_meta, "", ("no_spacing", "degenerate")),
        (write_meta, "ElementSpacing = 0.8 0.6 2\n", ("no_orientation", "ok")),
        (write_meta, META_GEOMETRY + "AnatomicalOrientation = LPI\n", ("conflicting_geometry", "ok")),
        (write_meta, META_GEOMETRY.replace("0 0 1\n", "0 0 2\n"), ("conflicting_geometry", "ok")),
    ],
)
def test_absent_or_contradictory_geometry_is_reported(tmp_path, write, fields, expected):
    assert kinds(read_only_scan(write(tmp_path, fields)).events) == [expected]


def test_nrrd_units_are_applied(tmp_path):
    fields = "space: LPS\nspace directions: (0.08,0,0) (0,0.06,0) (0,0,0.2)\nspace origin: (3,4,-10)\n"
    scan = read_only_scan(write_nrrd(tmp_path, fields + 'space units: "cm" "cm" "cm"\n'))
    assert brightest_mm(scan) == pytest.approx(MARK_MM)


def write_nifti(path, sform, qform, pixdim=None):
    header = nibabel.Nifti1Image(chest(), RAS_AFFINE).header
    header.set_sform(RAS_AFFINE if sform is None else sform, int(sform is not None))
    header.set_qform(RAS_AFFINE if qform is None else qform, int(qform is not None))
    header["pixdim"][1:4] = pixdim or header["pixdim"][1:4]
    path.write_bytes(header.binaryblock + bytes(4) + chest().T.tobytes())
    return path


@pytest.mark.parametrize(
    ("sform", "qform", "pixdim", "words"),
    [
        (RAS_AFFINE, np.diag([-1, 1, 1, 1]) @ RAS_AFFINE, None, "mirror images"),
        (RAS_AFFINE, np.diag([-1, -1, 1, 1]) @ RAS_AFFINE, None, "mm apart"),
        (RAS_AFFINE, RAS_AFFINE + np.outer([0, 0, 25, 0], [0, 0, 0, 1]), None, "25 mm apart"),
        (RAS_AFFINE, RAS_AFFINE @ np.diag([1, 1, 2, 1]), None, "0.8 x 0.6 x 4 mm"),
        (RAS_AFFINE, None, (1, 1, 1), "1 x 1 x 1 mm"),
        (np.zeros((4, 4)), RAS_AFFINE, None, "qform was used"),
    ],
)
def test_a_nifti_that_contradicts_itself_is_read_with_a_warning(tmp_path, sform, qform, pixdim, words):
    scan = read_only_scan(write_nifti(tmp_path / "a.nii", sform, qform, pixdim))
    assert brightest_mm(scan) == pytest.approx(MARK_MM)
    assert kinds(scan.events) == [("conflicting_geometry", "ok")]
    assert words in scan.events[0].message


def test_a_gantry_tilt_which_a_qform_cannot_hold_is_no_contradiction(tmp_path):
    sheared = RAS_AFFINE + np.outer([0, 0.5, 0, 0], [0, 0, 1, 0])
    assert read_only_scan(write_nifti(tmp_path / "a.nii", sheared, RAS_AFFINE)).events == ()


@pytest.mark.parametrize("qform", [None, RAS_AFFINE])
def test_a_nifti_without_spacing_is_degenerate(tmp_path, qform):
    scan = read_only_scan(write_nifti(tmp_path / "a.nii", None, qform, (0, 0, 0)))
    assert kinds(scan.events) == [("no_spacing", "degenerate")]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (nibabel.Nifti1Pair, "a.img"),
        (nibabel.Nifti1Pair, "a.img.gz"),
        (nibabel.Nifti2Pair, "a.img"),
        (nibabel.Nifti2Image, "a.nii.gz"),
        (nibabel.Spm2AnalyzeImage, "a.img"),  # with a .mat file
    ],
)
def test_a_pair_is_one_scan_by_its_folder_or_by_either_file(tmp_path, kind, name):
    kind(chest(), RAS_AFFINE).to_filename(tmp_path / name)
    for path in (tmp_path, tmp_path / name):
        scan = read_only_scan(path)
        np.testing.assert_array_equal(scan.hu, chest())
        assert (brightest_mm(scan).tolist(), scan.events) == (pytest.approx(MARK_MM), ())


@pytest.mark.parametrize("order", ["<", ">"])
def test_an_analyze_pair_is_placed_as_nibabel_places_it_with_a_warning(tmp_path, order):
    header = nibabel.AnalyzeHeader(endianness=order)
    header.set_data_dtype(np.int16)
    nibabel.AnalyzeImage(chest(), RAS_AFFINE, header).to_filename(tmp_path / "a.img")
    scan = read_only_scan(tmp_path)
    np.testing.assert_array_equal(scan.hu, chest())
    np.testing.assert_allclose(np.diag([-1, -1, 1, 1]) @ scan.affine, nibabel.load(tmp_path / "a.hdr").affine)
    assert kinds(scan.events) == [("no_orientation", "ok")]


@pytest.mark.parametrize(
    ("join", "suffix"),
    [(SimpleITK.Compose, ".seg.nrrd"), (SimpleITK.JoinSeries, ".mha"), (SimpleITK.JoinSeries, ".nii")],
)
@pytest.mark.parametrize("slices", [1, 12])
def test_a_layered_mask_gives_its_layers_first(tmp_path, join, suffix, slices):
    layers = np.stack([chest(seed)[:, :, :slices] % 3 for seed in (0, 1)]).astype(np.uint8)
    SimpleITK.WriteImage(join([itk_image(layer) for layer in layers]), tmp_path / f"a{suffix}", True)
    image = open_layers(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(image.read(), layers)
    assert (image.grid.to_world(np.array([5, 9, 3])).tolist(), image.events) == (pytest.approx(MARK_MM), ())


@pytest.mark.parametrize(
    ("encoding", "encode"),
    [("ascii", lambda hu: " ".join(map(str, hu.T.ravel()))), ("hex", lambda hu: hu.T.tobytes().hex())],
)
def test_values_stored_as_text_are_counted(tmp_path, monkeypatch, encoding, encode):
    monkeypatch.setattr("lungdet.scans.itk_formats.SAMPLE_BYTES", 1001)  # so that values span blocks

    def read(hu):
        return read_only_scan(write_nrrd(tmp_path, data=encode(hu).encode() + b"\n", encoding=encoding))

    np.testing.assert_array_equal(read(chest()).hu, chest())
    with pytest.raises(LungdetError, match="fewer values than 20 x 16 x 12"):
        read(chest()[:, :, 1:])
    with pytest.raises(LungdetError, match="more values than 20 x 16 x 12"):
        read(np.pad(chest(), 1))
