"""Masks, SEG and RTSTRUCT on the real slices of their scan, and on no other scan."""

import numpy as np
import pytest
import SimpleITK

from lungdet.errors import LungdetError
from lungdet.labels.common import LabelOptions
from lungdet.labels.reference import read_reference
from lungdet.measurement.outlines import volume_mm3
from tests.labels.dicom_writing import (
    CENTRE,
    CORNER,
    PIXEL_MM,
    balls,
    contour,
    reference,
    ring,
    rings,
    rtstruct,
    save,
    saved,
    seg,
    series,
    traced,
)
from tests.labels.test_dicom_labels import lidc_xml, nodule, outline
from tests.labels.writing import FIRST_BOX, boxes, load, mask, messages, only_case, write
from tests.writing import PATIENT_ID, item, itk_image, write_series, write_volume

GTV = {"structures": ("GTV",)}
EVEN = np.arange(26) * 1.25
BALL_MM3 = np.pi / 6 * 16**3


@pytest.fixture
def scans(tmp_path):
    return tmp_path / "scans"


def volumes(case):
    return [volume_mm3(one) for one in case.outlines]


def from_contours(scans, slices, contours):
    return load(scans, save(scans.parent / "rs.dcm", rtstruct(slices, contours)), **GTV)


def viewers_mask(path, slices, values):
    """As ITK stacks a series: upright, and with its mean step."""
    axes = np.reshape(np.array(slices[0].ImageOrientationPatient, float), (2, 3))
    first, last = (np.array(image.ImagePositionPatient, float) for image in (slices[0], slices[-1]))
    image = SimpleITK.GetImageFromArray(values.T.astype(np.uint8))
    image.SetOrigin(first)
    image.SetSpacing([PIXEL_MM, PIXEL_MM, np.linalg.norm(last - first) / (len(slices) - 1)])
    image.SetDirection(np.c_[axes.T, np.cross(*axes) * np.sign((last - first)[2])].ravel())
    SimpleITK.WriteImage(image, path)
    return path


@pytest.mark.parametrize("seed", range(12))
def test_nodules_come_back_from_every_format_on_any_slices(scans, tmp_path, seed):
    rng = np.random.default_rng(seed)
    step, tilt = rng.choice([0.625, 1.0, 1.25, 2.0]), rng.choice([0, rng.uniform(-0.3, 0.3)])
    steps = step * rng.choice([1, 2], int(70 / step), p=[0.8, 0.2] if seed % 2 else [1, 0])
    heights = np.cumsum(steps)[:: rng.choice([-1, 1])]
    slices = saved(scans, series(heights, tilt=tilt, decimals=rng.choice([1, 2, 4]), SliceThickness=step))
    levels = rng.permutation([20, 36, 52])[: rng.integers(1, 4)]
    places = [(np.add(CORNER, [*rng.uniform(12, 22, 2), level]), rng.uniform(8, 11)) for level in np.sort(levels)]
    values = balls(slices, *places)
    contours = [line for own in traced(slices, values) for line in own]
    files = [viewers_mask(tmp_path / "gtv_mask.nrrd", slices, values)]
    files += [
        save(tmp_path / "seg.dcm", seg(slices, values, name="GTV")),
        save(tmp_path / "rs", rtstruct(slices, contours)),
    ]
    for file in files:
        case = only_case(load(scans, file, **({} if file.suffix == ".nrrd" else GTV)))
        order = case.nodules.centres[:, 2].argsort()
        assert len(order) == len(places), file
        np.testing.assert_allclose(case.nodules.centres[order], [centre for centre, _ in places], atol=0.4 + step)
        diameters = np.cbrt(6 / np.pi * np.array(volumes(case)))[order]
        np.testing.assert_allclose(diameters, [diameter for _, diameter in places], atol=0.7)


@pytest.mark.parametrize("kept", [np.delete(np.arange(26), 12), np.r_[0:12, 12:18:2, 18:26]], ids=["lost", "uneven"])
def test_a_seg_on_uneven_slices_is_one_nodule_with_or_without_its_scan(scans, tmp_path, kept):
    slices = saved(scans, series(EVEN[kept]))
    file = save(tmp_path / "seg.dcm", seg(slices, balls(slices, (CENTRE, 16))))
    for case in (only_case(load(scans, file)), read_reference(file, None, ["1.2.3"], LabelOptions()).cases["1.2.3"]):
        assert volumes(case) == [pytest.approx(BALL_MM3, rel=0.04)]


def test_nodules_that_one_empty_slice_parts_stay_two(scans, tmp_path):
    slices, places = saved(scans), [(np.add(CENTRE, [0, 0, rise]), 9.6) for rise in (-5.6, 5.6)]
    assert np.flatnonzero(~balls(slices, *places).any((0, 1))[6:20]).tolist() == [6]
    assert len(only_case(load(scans, save(tmp_path / "s.dcm", seg(slices, balls(slices, *places))))).nodules) == 2
    contours = [one for place in places for one in rings(slices, *place)]
    assert len(only_case(from_contours(scans, slices, contours)).nodules) == 2


def test_a_seg_that_was_resampled_keeps_its_own_slices(scans, tmp_path):
    saved(scans)
    for step in (0.625, 2.5):
        other = series(np.arange(0, 32, step), SliceThickness=step)
        case = only_case(load(scans, save(tmp_path / "s.dcm", seg(other, balls(other, (CENTRE, 16))))))
        assert volumes(case) == [pytest.approx(BALL_MM3, rel=0.04)]


def test_frames_without_a_position_lie_on_their_source_images(scans, tmp_path):
    dataset = seg(slices := saved(scans), balls(slices, (CENTRE, 16)))
    for frame in dataset.PerFrameFunctionalGroupsSequence:
        del frame.PlanePositionSequence
    assert only_case(load(scans, save(tmp_path / "s.dcm", dataset))).nodules.centres.tolist() == [CENTRE.tolist()]


def test_a_fractional_seg_never_vanishes(scans, tmp_path):
    inside = balls(slices := saved(scans), (CENTRE, 16))
    case = only_case(load(scans, save(tmp_path / "s.dcm", seg(slices, inside, "FRACTIONAL"))))
    assert volumes(case) == [pytest.approx(inside.sum() * PIXEL_MM**2 * 1.25)]
    study = load(scans, save(tmp_path / "s.dcm", seg(slices, 100 * inside, "FRACTIONAL")))
    assert study.training == [] and "reaches half" in messages(study.problems)


CHANGES = {
    "middle skipped": lambda own: [one for k, one in enumerate(own) if k not in (5, 7)],
    "one skipped": lambda own: own[:3] + own[4:],
    "every second": lambda own: own[::2],
    "whole millimetres": lambda own: [np.c_[one[:, :2], one[:, 2].round()] for one in own],
    "oversampled": lambda _: rings(series(np.arange(50) * 0.625 + 0.3125), CENTRE, 16),
    "with a point beside it": lambda own: [*own, contour(own[6][:1] + 0.5, "POINT")],
    "with an empty contour": lambda own: [*own, contour(own[0][:0])],
    "stored twice": lambda own: own + own,
    "closed but called open": lambda own: [contour(np.vstack([one, one[:1]]), "OPEN_PLANAR") for one in own],
    "with crumbs": lambda own: [
        *own,
        np.add(own[-1][:1], [-1, 0, 1.25]),
        np.add(own[6][:2], [1, 0, 0]),
        ring(CENTRE - [0, 9, 0], 0.4),
    ],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_contoured_ball_is_one_nodule_of_its_volume(scans, change):
    study = from_contours(scans, slices := saved(scans), change(rings(slices, CENTRE, 16)))
    case = only_case(study)
    assert (volumes(case), len(case.excluded)) == ([pytest.approx(BALL_MM3, rel=0.05)], 0)
    np.testing.assert_allclose(case.nodules.centres, [CENTRE], atol=0.1)


def test_contours_with_rounded_heights_go_to_the_slices_that_they_name(scans):
    slices = saved(scans, series(np.arange(50) * 0.625))
    traces = zip(slices, traced(slices, balls(slices, (CENTRE, 16))), strict=True)
    contours = [contour(np.c_[one[:, :2], one[:, 2].round()], image=image) for image, own in traces for one in own]
    assert volumes(only_case(from_contours(scans, slices, contours))) == [pytest.approx(BALL_MM3, rel=0.03)]


def test_oblique_contours_keep_their_area_without_a_scan(tmp_path):
    turn = np.array([[1, 0, 0], [0, 0.8, -0.6], [0, 0.6, 0.8]])
    file = save(tmp_path / "rs", rtstruct(series(), [ring(np.array([0, 0, depth]), 5) @ turn for depth in (0, 2, 4)]))
    case = read_reference(file, None, ["1.2.3"], LabelOptions(**GTV)).cases["1.2.3"]
    assert volumes(case) == [pytest.approx(np.pi * 25 * 6, rel=0.02)]


def test_a_contours_geometric_type_says_what_it_encloses(scans):
    ball = rings(slices := saved(scans), CENTRE, 16)
    (plain,) = volumes(only_case(from_contours(scans, slices, ball)))
    bent = contour(np.add(CENTRE, [[-6, -2, 0], [0, 6, 0], [6, -2, 0]]), "OPEN_PLANAR")
    study = from_contours(scans, slices, [*ball, bent])
    assert volumes(only_case(study)) == [plain] and "open contour" in messages(study.warnings)
    assert "Close it" in messages(from_contours(scans, slices, [bent]).problems)

    lens_mm2 = 2 * 25 * np.arccos(0.5) - 2.5 * np.sqrt(75)  # of two circles of 5 mm that are 5 mm apart
    for kind, cut_out in (("CLOSED_PLANAR", 1), ("CLOSEDPLANAR_XOR", 2)):
        pair = [contour(ring(np.add(CENTRE, [x, 0, 0]), 5), kind) for x in (0, 5)]
        found = sum(volumes(only_case(from_contours(scans, slices, pair))))
        assert found == pytest.approx(1.25 * (50 * np.pi - cut_out * lens_mm2), rel=0.03)
    upright = [*ball, ring(np.zeros(3), 5)[:, ::-1] + CENTRE]
    assert "parallel slices" in messages(from_contours(scans, slices, upright).problems)


def test_a_speck_far_from_its_nodule_is_an_excluded_finding_with_a_warning(scans, tmp_path):
    values = balls(slices := saved(scans), (CENTRE, 16))
    values[2, 2, 1] = values[37, 24, 12] = True  # the second is beside the ball
    study = load(scans, viewers_mask(tmp_path / "mask.nrrd", slices, values))
    case = only_case(study)
    assert (len(case.nodules), case.excluded.centres.tolist()) == (1, [(np.add(CORNER, [1.5, 1.5, 1.25])).tolist()])
    assert "has a speck" in messages(study.warnings)


def test_lidcs_outlines_fill_the_depth_of_uneven_slices(scans, tmp_path):
    slices = saved(scans, series([0, 2, 4, 8, 10, 12]))
    square = [(2, 6), (8, 6), (8, 12), (2, 12)]
    rois = [outline(*square, z=0, image=image.SOPInstanceUID) for image in slices[2:4]]
    case = only_case(load(scans, write(tmp_path / "1.xml", lidc_xml(nodule(*rois)))))
    assert volumes(case) == [pytest.approx(25 * PIXEL_MM**2 * 6)]


@pytest.mark.parametrize("names_series", [True, False])
def test_labels_of_an_earlier_study_are_not_laid_on_the_later_one(scans, tmp_path, names_series):
    saved(scans / PATIENT_ID)
    earlier = series(name="1.4.3", StudyInstanceUID="1.4.9", FrameOfReferenceUID="1.4.8")
    dataset = seg(earlier, balls(earlier, (CENTRE, 10)))
    if not names_series:
        del dataset.ReferencedSeriesSequence
    file = save(tmp_path / "labels" / f"{PATIENT_ID}.dcm", dataset)
    with pytest.raises(LungdetError, match="names a scan"):
        load(scans, file.parent)
    saved(scans / "earlier", earlier)
    assert list(boxes(load(scans, file.parent).training)) == ["1.4.3"]


def test_labels_of_two_studies_are_not_both_laid_on_a_converted_scan(scans, tmp_path):
    write_volume(scans / f"{PATIENT_ID}.nii")
    for number in (4, 5):
        slices = series(name=f"1.{number}.3", FrameOfReferenceUID=f"1.{number}.8")
        save(tmp_path / "labels" / f"{number}.dcm", seg(slices, balls(slices, (CENTRE, 10))))
    assert "different studies" in messages(load(scans, tmp_path / "labels").problems)


def test_an_rtstruct_that_names_only_its_frame_of_reference_finds_its_scan(scans, tmp_path):
    saved(scans / "a", series(name="1.4.3", FrameOfReferenceUID="1.4.8"))
    dataset = rtstruct(slices := saved(scans / "b"), rings(slices, CENTRE, 10))
    dataset.ReferencedFrameOfReferenceSequence = [item(FrameOfReferenceUID="1.2.8")]
    assert list(boxes(load(scans, save(tmp_path / "rs.dcm", dataset), **GTV).training)) == ["1.2.3"]


def test_a_structures_name_is_read_in_utf8_if_the_file_states_no_character_set(scans, tmp_path):
    file = save(tmp_path / "rs.dcm", rtstruct(slices := saved(scans), rings(slices, CENTRE, 10), "Läsion".encode()))
    assert len(only_case(load(scans, file, structures=("Läsion",))).nodules) == 1


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.8, 0.6, 2)])
def test_a_mask_without_geometry_is_laid_on_a_volume_of_its_shape_and_refused_otherwise(scan, tmp_path, spacing):
    def bare(values):
        image = itk_image(values, origin=(0, 0, 0))
        image.SetSpacing(spacing)
        SimpleITK.WriteImage(image, tmp_path / "a_mask.nii.gz")
        return tmp_path / "a_mask.nii.gz"

    study = load(scan, bare(mask()))
    assert boxes(study.training) == {"a": [FIRST_BOX]} and "voxel for voxel" in messages(study.warnings)
    write_series(tmp_path / "dicom" / "a")  # whose slices an array may hold in either order
    assert "lacks its scan's geometry" in messages(load(tmp_path / "dicom", bare(mask())).problems)
    if spacing == (1, 1, 1):
        assert "12 x 16 x 20 against 20 x 16 x 12" in messages(load(scan, bare(mask().T)).problems)


def test_organs_in_a_mask_without_names_are_no_nodules(tmp_path):
    hu, values = np.full((120, 100, 40), 40, np.int16), np.zeros((120, 100, 40), np.uint8)
    hu[:60], values[:60] = -850, 1
    hu[20:30, 20:30, 10:14], values[20:30, 20:30, 10:14] = 30, 2
    hu[61:62], values[61:62] = -990, 5  # an airway
    scan = write_volume(tmp_path / "scans" / "a.nii", hu).parent
    case = only_case(load(scan, write_volume(tmp_path / "a_mask.nii", values)))
    assert volumes(case) == [pytest.approx(400 * 0.96)]
    values[62:] = 3  # the heart
    assert "may be an organ" in messages(load(scan, write_volume(tmp_path / "a_mask.nii", values)).problems)
    assert len(only_case(load(scan, tmp_path / "a_mask.nii", structures=("2",))).nodules) == 1
    assert "--structures" in messages(
        load(scan, write_volume(tmp_path / "a_mask.nii", values * (values == 1))).problems
    )


@pytest.mark.parametrize("step", [0.625, 0.8])
def test_rounded_heights_that_coincide_make_no_holes(scans, step):
    slices = saved(scans, series(np.arange(45) * step))
    contours = CHANGES["whole millimetres"](rings(slices, CENTRE, 16))
    assert volumes(only_case(from_contours(scans, slices, contours))) == [pytest.approx(BALL_MM3, rel=0.05)]


def test_a_cropped_mask_from_a_viewer_lies_on_the_real_slices(scans, tmp_path):
    slices = saved(scans, series(np.r_[0:8:0.5, 8:30:2], tilt=0.15))
    file = viewers_mask(tmp_path / "mask.nrrd", slices, balls(slices, (CENTRE, 12)))
    SimpleITK.WriteImage(SimpleITK.ReadImage(file)[8:40, 6:44, 10:], file)
    np.testing.assert_allclose(only_case(load(scans, file)).nodules.centres, [CENTRE], atol=1)


def test_a_seg_goes_to_the_acquisition_of_its_frames_whatever_else_it_lists(scans, tmp_path):
    first = series(AcquisitionNumber=1)
    second = series(EVEN[:20], hu=-790, name="1.2.4", SeriesInstanceUID="1.2.3", AcquisitionNumber=2)
    dataset = seg(second, balls(second, (CENTRE, 10)))
    dataset.ReferencedSeriesSequence[0].ReferencedInstanceSequence = [*map(reference, saved(scans, first + second))]
    assert list(boxes(load(scans, save(tmp_path / "s.dcm", dataset)).training)) == ["1.2.3_acq2"]


def test_a_structure_of_a_fused_scan_is_not_laid_on_the_ct(scans, tmp_path):
    dataset = rtstruct(slices := saved(scans), rings(slices, CENTRE, 10))
    dataset.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = "1.4.8"
    assert len(only_case(load(scans, save(tmp_path / "rs", dataset), **GTV)).nodules) == 1  # as anonymisers leave it
    dataset.ReferencedFrameOfReferenceSequence.append(item(FrameOfReferenceUID="1.4.8"))
    assert "another frame of reference" in messages(load(scans, save(tmp_path / "rs", dataset), **GTV).problems)


def test_a_segments_coded_type_says_more_than_its_place(scans, tmp_path):
    dataset = seg(slices := saved(scans), balls(slices, (CENTRE, 10)), name="Left upper lobe")
    dataset.SegmentSequence[0].SegmentedPropertyTypeCodeSequence = [item(CodeMeaning="Nodule")]
    assert len(only_case(load(scans, save(tmp_path / "s.dcm", dataset))).nodules) == 1
    dataset.PixelData = bytes(len(dataset.PixelData))
    assert "is empty" in messages(load(scans, save(tmp_path / "s.dcm", dataset)).warnings)
