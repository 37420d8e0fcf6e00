"""Masks are read back with SimpleITK and nibabel, and segmentations with highdicom."""

from dataclasses import replace

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

from lungdet.labels.common import LabelOptions
from lungdet.labels.reference import read_reference
from lungdet.output.ownership import written_by_lungdet
from lungdet.output.viewers.exports import write_exports
from lungdet.records import Event, Findings, Measurement, Result
from lungdet.scans.discovery import find_scans
from lungdet.scans.pseudonyms import Key
from tests.labels.writing import load, only_case, read_mask
from tests.output.outlined import measured
from tests.writing import MARK_MM, ORIGIN, PATIENT_NAME, SPACING, chest, ct_slices, enhanced_ct, itk_image, write_series

TURNED = Rotation.from_euler("xyz", [20, -15, 35], degrees=True).as_matrix()
FLIPPED = np.array([[0, -1.0, 0], [1, 0, 0], [0, 0, -1]])
TILTED = (1, 0, 0, 0, 0.96, -0.28)
SECOND_MM = (41.2, 43.6, -86.0)
BOXES = [[*MARK_MM, 5, 5, 5], [*SECOND_MM, 6, 4, 7]]
VOXEL_MM3 = np.prod(SPACING)


def found(scan, boxes=BOXES, **changes):
    (source,) = find_scans(scan)
    return replace(measured(Result(source, Findings.of(boxes)), voxel_mm=0.25), **changes)


def export(folder, result, *formats):
    write_exports(folder, [result], formats, ["nodule"], None)
    return [next((folder / name).glob("[!.]*"), None) for name in formats]


def itk_shapes(path):
    """Each number's centre and volume."""
    shapes = SimpleITK.LabelShapeStatisticsImageFilter()
    shapes.Execute(SimpleITK.ReadImage(path))
    return {number: (shapes.GetCentroid(number), shapes.GetPhysicalSize(number)) for number in shapes.GetLabels()}


def seg_points(path, series):
    """Each segment's pixels in LPS mm, by the geometry of the source image that each frame refers to."""
    seg, points = highdicom.seg.segread(path), {}
    images = {image.SOPInstanceUID: image for image in map(pydicom.dcmread, series.iterdir())}
    frames = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
    for group, pixels in zip(seg.PerFrameFunctionalGroupsSequence, frames, strict=True):
        source = group.DerivationImageSequence[0].SourceImageSequence[0]
        to_mm = highdicom.spatial.PixelToReferenceTransformer.for_image(
            images[source.ReferencedSOPInstanceUID], frame_number=source.get("ReferencedFrameNumber")
        )
        assert group.PlanePositionSequence[0].ImagePositionPatient == pytest.approx(to_mm.affine[:3, 3])
        shared = seg.SharedFunctionalGroupsSequence[0].get("SegmentIdentificationSequence")
        number = (shared or group.SegmentIdentificationSequence)[0].ReferencedSegmentNumber
        points.setdefault(number, []).extend(to_mm(np.argwhere(pixels)[:, ::-1]))
    return {number: np.array(own) for number, own in points.items()}


@pytest.fixture
def series(tmp_path):
    write_series(tmp_path / "ct", ct_slices(FrameOfReferenceUID="1.2.8"))
    return tmp_path / "ct"


@pytest.mark.parametrize("suffix", [".nii.gz", ".mhd", ".nrrd"])
@pytest.mark.parametrize("axes", [np.eye(3), TURNED, FLIPPED])
def test_a_mask_is_on_the_scans_own_grid_and_each_finding_at_its_place(tmp_path, suffix, axes):
    image = itk_image(chest())
    image.SetDirection(axes.ravel())
    SimpleITK.WriteImage(image, scan := tmp_path / f"a{suffix}")
    centres = [image.TransformIndexToPhysicalPoint(index) for index in ((5, 9, 3), (14, 7, 7))]
    (path,) = export(tmp_path, found(scan, [[*centres[0], 5, 5, 5], [*centres[1], 7, 7, 7]]), "masks")
    assert path.name == "a.nii.gz" and SimpleITK.ReadImage(path).IsSameImageGeometryAs(image, 1e-4, 1e-4)
    for (centre, volume), expected, diameter in zip(itk_shapes(path).values(), centres, (5, 7), strict=True):
        assert centre == pytest.approx(expected, abs=0.15)
        assert volume == pytest.approx(np.pi / 6 * diameter**3, rel=0.03)
    np.testing.assert_allclose(read_mask(path).centres, centres, atol=0.5)


@pytest.mark.parametrize(
    "slices",
    [
        lambda: ct_slices(),
        lambda: ct_slices(orientation=TURNED.T[:2].ravel().round(8), step=2 * TURNED[:, 2]),
        lambda: ct_slices(orientation=(0, 1, 0, 1, 0, 0)),
        lambda: ct_slices(orientation=TILTED),
        lambda: [enhanced_ct(chest(), [5, 0, 11, 3, 2, 1, 4, 10, 9, 8, 7, 6])],
    ],
    ids=["axial", "oblique", "transposed", "tilted", "multi-frame"],
)
def test_the_mask_and_the_seg_of_a_series_are_on_its_bright_voxel(tmp_path, slices):
    datasets = slices()
    for dataset in datasets:
        dataset.FrameOfReferenceUID = "1.2.8"
    write_series(series := tmp_path / "ct", datasets)
    place = MARK_MM
    if len(datasets) > 1:
        place = highdicom.spatial.PixelToReferenceTransformer.for_image(datasets[3])(np.array([[5, 9]]))[0]
    mask, seg = export(tmp_path, found(series, [[*place, 5, 5, 5]]), "masks", "seg")
    points, image = seg_points(seg, series)[1], nibabel.load(mask)
    assert points.mean(axis=0) == pytest.approx(place, abs=0.15)
    assert len(points) * VOXEL_MM3 == pytest.approx(np.pi / 6 * 125, rel=0.06)
    inside = nibabel.affines.apply_affine(image.affine, np.argwhere(image.get_fdata())) * [-1, -1, 1]
    assert inside.mean(axis=0) == pytest.approx(place, abs=0.15) and len(inside) == len(points)
    if len(datasets) > 1:
        scan, mask = (
            SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(series)),
            SimpleITK.ReadImage(mask),
        )
        assert mask.IsSameImageGeometryAs(scan, 1e-3, 1e-3)
        assert SimpleITK.GetArrayFromImage(mask).flat[SimpleITK.GetArrayFromImage(scan).argmax()] == 1


def test_with_a_missing_slice_the_seg_is_on_the_real_slices_and_keeps_a_finding_in_the_gap(tmp_path):
    slices = ct_slices(FrameOfReferenceUID="1.2.8")
    write_series(series := tmp_path / "ct", slices[:3] + slices[4:])
    mask, seg = export(tmp_path, found(series, [[*MARK_MM, 3, 3, 1.5], BOXES[1]]), "masks", "seg")
    points = seg_points(seg, series)
    assert points[1].mean(axis=0) == pytest.approx(MARK_MM, abs=2.01)
    assert points[2].mean(axis=0) == pytest.approx(SECOND_MM, abs=0.15)
    assert itk_shapes(mask)[1][0] == pytest.approx(MARK_MM, abs=0.2)


def test_a_seg_has_the_numbers_of_the_structured_report_and_is_filed_with_its_series(tmp_path, series):
    path, report = export(tmp_path, found(series), "seg", "sr")
    seg = highdicom.seg.segread(path)
    groups = highdicom.sr.srread(report).content.get_planar_roi_measurement_groups()
    segments = [(one.segment_number, one.segment_label, one.tracking_uid) for one in seg.SegmentSequence]
    assert segments == [(n, f"nodule {n}", group.tracking_uid) for n, group in enumerate(groups, 1)]
    assert (seg.PatientName, seg.StudyInstanceUID, seg.FrameOfReferenceUID) == (PATIENT_NAME, "1.2.9", "1.2.8")
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == "1.2.3"
    pixels = seg.get_pixels_by_source_instance(["1.2.3.4", "1.2.3.8"], combine_segments=True)
    assert (pixels[0, 9, 5], pixels[1, 6, 14]) == (1, 2)
    volume = seg.get_volume(combine_segments=True)
    assert volume.map_indices_to_reference(np.argwhere(volume.array == 2)).mean(0) == pytest.approx(SECOND_MM, abs=0.15)


@pytest.mark.parametrize("kind", ["masks", "seg"])
@pytest.mark.parametrize("boxes", [BOXES, []])
def test_an_export_serves_as_labels(tmp_path, series, kind, boxes):
    export(tmp_path, found(series, boxes), kind)
    case = only_case(load(series, tmp_path / kind))
    np.testing.assert_allclose(case.nodules.centres, Findings.of(boxes).centres, atol=0.5)


@pytest.mark.parametrize("kind", ["masks", "seg"])
def test_a_scan_that_got_no_export_is_not_healthy_in_the_labels(tmp_path, kind, caplog):
    write_series(series := tmp_path / "scans/ct", ct_slices())
    SimpleITK.WriteImage(itk_image(chest()), tmp_path / "scans/broken.nii")
    (source,) = (source for source in find_scans(series.parent) if source.files)
    export(tmp_path, found(series, source=source), kind)
    assert len(only_case(load(series.parent, tmp_path / kind)).nodules) == 2
    assert "1 of 2 scans have no annotation and are left out" in caplog.text
    reference = read_reference(tmp_path / kind, None, [source.scan_id, "broken"], LabelOptions())
    assert reference.is_review


def test_a_finding_on_one_slice_refers_to_that_slice(tmp_path, series):
    (path,) = export(tmp_path, found(series, [[*MARK_MM, 3, 3, 1.5]]), "seg")
    pixels = highdicom.seg.segread(path).get_pixels_by_source_instance(["1.2.3.4"], combine_segments=True)
    assert pixels[0, 9, 5] == 1
    assert only_case(load(series, path)).nodules.centres[0] == pytest.approx(MARK_MM, abs=0.5)


def test_touching_and_nested_findings_keep_their_numbers(tmp_path, series):
    boxes = [[36, 44.5, -90, 8, 8, 8], [36, 44.5, -90, 3, 3, 3], [42, 44.5, -90, 5, 5, 5]]
    mask, seg = export(tmp_path, found(series, boxes), "masks", "seg")
    volumes = [volume for _, volume in itk_shapes(mask).values()]
    assert volumes == pytest.approx(np.pi / 6 * np.array([512 - 27, 27, 125]), rel=0.06)
    assert [len(points) * VOXEL_MM3 for points in seg_points(seg, series).values()] == pytest.approx(volumes)


def test_over_255_findings_keep_their_numbers(tmp_path, series):
    centres = ORIGIN + np.argwhere(np.ones((20, 13, 1))) * SPACING
    mask, seg = export(tmp_path, found(series, [[*centre, 0.6, 0.6, 0.6] for centre in centres]), "masks", "seg")
    np.testing.assert_allclose([centre for centre, _ in itk_shapes(mask).values()], centres, atol=1e-4)
    assert highdicom.seg.segread(seg).segment_numbers == list(range(1, 261))


def test_a_finding_without_an_outline_keeps_its_number_free_and_the_file_says_so(tmp_path, series, caplog):
    result = found(series)
    result = replace(result, measurements=(Measurement(note="It failed."), result.measurements[1]))
    mask, path = export(tmp_path, result, "masks", "seg")
    seg = highdicom.seg.segread(path)
    assert list(itk_shapes(mask)) == list(seg_points(path, series)) == [2]
    assert seg.SegmentSequence[0].SegmentDescription == "EMPTY, as it has no outline. It failed."
    for text in (seg.SeriesDescription, nibabel.load(mask).header["descrip"].item().decode()):
        assert text.startswith("INCOMPLETE (1 of 2 absent)")
    assert caplog.text.count("lacks these findings: 1, as it has no outline") == 2


@pytest.mark.parametrize(
    ("boxes", "changes", "reason"),
    [
        ([], {"events": (Event("constant_output", "", "degenerate"),)}, "the scan is degenerate"),
        ([], {"events": (Event("unreadable_scan", "", "failed"),)}, "the scan is failed"),
        (BOXES, {"measurements": (Measurement(),) * 2}, "none of its findings has an outline"),
        ([[500, 0, 0, 5, 5, 5]], {}, "none of its findings has an outline in the scan"),
    ],
)
def test_an_empty_file_is_written_only_for_a_usable_scan_without_findings(
    tmp_path, series, caplog, boxes, changes, reason
):
    assert export(tmp_path, found(series, boxes, **changes), "masks", "seg") == [None, None]
    assert caplog.text.count(reason) == 2


def test_an_empty_file_carries_its_scans_warning(tmp_path, series):
    result = found(series, [], events=(Event("unexplained_opacity", f"{series} has a large opacity."),))
    mask, path = export(tmp_path, result, "masks", "seg")
    seg = highdicom.seg.segread(path)
    assert nibabel.load(mask).header["descrip"].item().startswith(b"WARNING")
    assert seg.SeriesDescription.startswith("WARNING")
    assert seg.ImageComments == "WARNING: This scan has a large opacity."


def test_with_pseudonyms_a_mask_is_on_the_real_grid_and_no_message_names_the_scan(tmp_path, caplog):
    SimpleITK.WriteImage(itk_image(chest()), scan := tmp_path / "Roe.nii")
    result = found(scan)
    shown = replace(result, source=Key(tmp_path / "key.json").hide([result.source])[0])
    write_exports(tmp_path, [shown], ["masks"], ["nodule"], None)
    assert itk_shapes(tmp_path / "masks/scan-00001.nii.gz")[1][0] == pytest.approx(MARK_MM, abs=0.15)
    scan.unlink()
    write_exports(tmp_path, [shown], ["masks"], ["nodule"], None)
    assert "can no longer be read" in caplog.text and "Roe" not in caplog.text


def test_a_scan_that_is_not_dicom_gets_a_mask_and_is_told_why_no_seg(tmp_path, caplog):
    SimpleITK.WriteImage(itk_image(chest()), tmp_path / "a.nii")
    mask, seg = export(tmp_path, found(tmp_path / "a.nii"), "masks", "seg")
    assert mask and not seg and "which a DICOM SEG needs. Use --export masks." in caplog.text


@pytest.mark.parametrize("library", ["nibabel", "SimpleITK"])
def test_a_mask_that_was_saved_again_is_the_users(tmp_path, series, library):
    mask, seg = export(tmp_path, found(series), "masks", "seg")
    assert written_by_lungdet(tmp_path, mask) and written_by_lungdet(tmp_path, seg)
    if library == "nibabel":
        image = nibabel.load(mask)
        nibabel.save(nibabel.Nifti1Image(np.asarray(image.dataobj), None, image.header), mask)
    else:
        SimpleITK.WriteImage(SimpleITK.ReadImage(mask), mask)
    assert not written_by_lungdet(tmp_path, mask)


@pytest.mark.parametrize("boxes", [[], BOXES])
def test_two_patients_with_one_scan_id_and_equal_findings_share_no_uid(tmp_path, boxes):
    uids = []
    for name in ("Ann", "Bo"):  # an anonymiser has even given both one series UID
        write_series(tmp_path / name, ct_slices(PatientID=name, FrameOfReferenceUID="1.2.8"))
        result = found(tmp_path / name, boxes)
        result = replace(result, source=replace(result.source, scan_id="baseline"))
        for dataset in map(pydicom.dcmread, export(tmp_path / f"{name} out", result, "sr", "seg")):
            uids += [dataset.SOPInstanceUID, dataset.SeriesInstanceUID]
    assert len(set(uids)) == 8
