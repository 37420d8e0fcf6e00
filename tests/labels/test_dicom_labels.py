"""LIDC-IDRI's XML, DICOM SEG, RTSTRUCT and structured reports."""

import shutil
import zipfile

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom import FileMetaDataset, uid
from pydicom.sr.coding import Code

from lungdet.errors import LungdetError
from lungdet.labels.common import LabelOptions
from lungdet.labels.reference import read_reference
from lungdet.output.viewers.structured_report import write_structured_report
from lungdet.records import Event, Findings, Result
from lungdet.scans.discovery import find_scans
from tests.labels.writing import FIRST_BOX, SECOND_BOX, boxes, load, mask, messages, only_case, read_mask, write
from tests.writing import MARK_MM, PATIENT_ID, chest, ct_slices, item, write_series, write_volume

BLANKS = dict.fromkeys(["PatientBirthDate", "PatientSex", "StudyID", "StudyDate", "StudyTime", "AccessionNumber"], "")
LUNA16_NODULE = [56.208, 86.343, -115.868, 23.351, 23.351, 23.351]  # of LIDC-IDRI-0001


@pytest.fixture
def tree(tmp_path):
    write_series(tmp_path / "tcia" / "p1" / "ct")
    return tmp_path / "tcia"


def write_seg(path, values, names, kind="BINARY", series="1.2.3"):
    tissue = Code("85756007", "SCT", "Tissue")
    segments = [highdicom.seg.SegmentDescription(k, name, tissue, tissue, "MANUAL") for k, name in enumerate(names, 1)]
    slices = ct_slices(np.zeros(values.shape, np.int16), series=series, FrameOfReferenceUID="1.2.8", **BLANKS)
    path.parent.mkdir(parents=True, exist_ok=True)
    highdicom.seg.Segmentation(slices, values.T, kind, segments, "1.5", 2, "1.6", 1, "x", "x", "1", "1").save_as(path)
    return path


def write_rtstruct(path, structures):
    """Each structure is a list of squares: their centre and half their side."""

    def contour(x, y, z, half):
        points = [
            value for dx, dy in ((-1, -1), (1, -1), (1, 1), (-1, 1)) for value in (x + dx * half, y + dy * half, z)
        ]
        return item(ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=4, ContourData=points)

    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID="1.2.3")])
    dataset = item(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID="1.7",
        Modality="RTSTRUCT",
        PatientID=PATIENT_ID,
        ReferencedFrameOfReferenceSequence=[item(RTReferencedStudySequence=[study])],
        StructureSetROISequence=[item(ROINumber=k, ROIName=name) for k, name in enumerate(structures)],
        ROIContourSequence=[
            item(ReferencedROINumber=k, ContourSequence=[contour(*square) for square in squares])
            for k, squares in enumerate(structures.values())
        ],
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    dataset.save_as(path, enforce_file_format=True)
    return path


def lidc_xml(*sessions, series="1.2.3"):
    header = f"<ResponseHeader><SeriesInstanceUid>{series}</SeriesInstanceUid></ResponseHeader>"
    body = "".join(f"<readingSession>{session}</readingSession>" for session in sessions)
    return f'<?xml version="1.0"?>\n<LidcReadMessage xmlns="http://www.nih.gov">{header}{body}</LidcReadMessage>'


def outline(*points, z=-94, inclusion="TRUE", image=""):
    edge = "".join(f"<edgeMap><xCoord>{x}</xCoord><yCoord>{y}</yCoord></edgeMap>" for x, y in points)
    place = f"<imageZposition>{z}</imageZposition><imageSOP_UID>{image}</imageSOP_UID>"
    return f"<roi>{place}<inclusion>{inclusion}</inclusion>{edge}</roi>"


def nodule(*outlines):
    return f"<unblindedReadNodule>{''.join(outlines)}</unblindedReadNodule>"


SQUARE = [(2, 6), (8, 6), (8, 12), (2, 12)]  # around 5 x 5 pixels, with the middle one at MARK_MM


def ball(voxels):
    return [round((6 * voxels * 0.8 * 0.6 * 2 / np.pi) ** (1 / 3), 4)] * 3


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_seg_in_the_tree_of_its_scan_gives_a_box_for_each_segment(tree, kind):
    write_seg(tree / "p1" / "seg" / "1-1.dcm", mask(1, 2), ["solid", "ggo"], kind)
    case = only_case(load(tree, tree, classes=("ggo", "solid")))
    assert (boxes([case]), case.nodules.labels.tolist()) == ({"1.2.3": [FIRST_BOX, SECOND_BOX]}, [1, 0])


def test_a_seg_whose_frames_do_not_fill_whole_bytes_has_a_box_for_each_part(tree):
    path = write_seg(tree / "seg.dcm", mask(1, 1)[:19, :13], ["Nodule"])
    assert boxes(load(tree, path).training) == {"1.2.3": [FIRST_BOX, SECOND_BOX]}


def test_a_seg_of_another_series_is_not_given_to_the_patients_scan(tree):
    write_seg(tree / "p1" / "seg.dcm", mask(), ["Nodule"], series="1.2.4")
    with pytest.raises(LungdetError, match=r"for the series 1\.2\.4"):
        load(tree, tree)


def test_a_seg_that_is_cut_short_leaves_its_scan_unlabelled(tree):
    path = write_seg(tree / "p1" / "seg" / "1-1.dcm", mask(), ["Nodule"])
    path.write_bytes(path.read_bytes()[:-30])
    study = load(tree, tree)
    assert study.training == [] and "damaged or incomplete" in messages(study.problems)


def test_lidc_segs_are_four_readers_and_give_way_to_the_xml(tree):
    for reader, number, values in [(1, 1, mask()), (2, 1, mask()), (3, 1, mask()), (4, 2, mask(0, 1))]:
        write_seg(tree / "p1" / f"{reader}.dcm", values, [f"Nodule {number} - Annotation {reader}"])
    case = only_case(load(tree, tree))
    assert (boxes([case]), len(case.excluded)) == ({"1.2.3": [[34, 45.4, -93, *ball(18)]]}, 1)
    assert len(only_case(load(tree, tree / "p1" / "4.dcm")).nodules) == 1
    write(tree / "p1" / "ct" / "069.xml", lidc_xml(*[nodule(outline(*SQUARE))] * 2, "", ""))
    assert len(only_case(load(tree, tree)).nodules) == 0
    assert len(read_reference(tree, None, ["1.2.3"], LabelOptions()).cases["1.2.3"].nodules) == 1  # the XML needs scans


def test_lidc_xml_gives_the_ball_inside_the_outline_and_excludes_its_points(tree):
    other = (
        "<nonNodule><imageZposition>-90</imageZposition><locus><xCoord>0</xCoord><yCoord>0</yCoord></locus></nonNodule>"
    )
    ring = nodule(outline((4, 8), (6, 8), (6, 10), (4, 10), inclusion="FALSE"), outline(*SQUARE))
    text = lidc_xml(ring + other, ring + nodule(outline((10, 10))), ring, "")
    for name in ("069.xml", "copy.xml"):
        write(tree / "p1" / "ct" / name, text)
    case = only_case(load(tree, tree))
    assert boxes([case]) == {"1.2.3": [[*MARK_MM, *ball(16)]]}  # 5 x 5 pixels, less the hole's 3 x 3
    assert np.unique(case.excluded.boxes, axis=0).tolist() == [[30, 40, -90, 10, 10, 10], [38, 46, -94, 10, 10, 10]]
    assert len(only_case(load(tree, tree, min_readers=4)).nodules) == 0


def test_lidc_xml_is_found_in_a_zip_and_placed_by_the_slices_uid(tree, tmp_path):
    write(tree / "p1" / "ct" / "069.xml", lidc_xml(nodule(outline(*SQUARE, z=94, image="1.2.3.4"))))
    (tmp_path / "zips").mkdir()
    with zipfile.ZipFile(tmp_path / "zips" / "p1.zip", "w") as archive:
        for file in (tree / "p1" / "ct").iterdir():
            archive.write(file, file.name)
    assert boxes(load(tmp_path / "zips", tmp_path / "zips").training) == {"1.2.3": [[*MARK_MM, *ball(25)]]}


def test_lidc_xml_fits_a_converted_scan_only_if_that_is_whole(tmp_path):
    path = write(tmp_path / "xml" / "069.xml", lidc_xml(nodule(outline(*SQUARE))))
    write(tmp_path / "xml" / "070.xml", lidc_xml("", series="1.2.4"))
    write_volume(tmp_path / "whole" / "1.2.3.mhd", np.zeros((512, 512, 4), np.int8))
    assert boxes([only_case(load(tmp_path / "whole", path.parent))]) == {"1.2.3": [[*MARK_MM, *ball(25)]]}
    write_volume(tmp_path / "crop" / "1.2.3.mhd")
    assert "cropped" in messages(load(tmp_path / "crop", path).problems)
    with pytest.raises(LungdetError, match="need the scans"):
        read_reference(path, None, ["1.2.3"], LabelOptions())


def test_lidc_xml_goes_by_its_series_and_not_by_the_number_in_its_name(tmp_path):
    for name in ("LIDC-IDRI-0001", "LIDC-IDRI-0069"):
        write_volume(tmp_path / "scans" / f"{name}.nii.gz", np.zeros((512, 512, 4), np.int8))
    series = "1.3.6.1.4.1.14519.5.2.1.6279.6001.179049373636438705059720603192"
    for folder, own in (("185", series), ("186", "1.2.4")):
        write(tmp_path / "xml" / folder / "069.xml", lidc_xml(nodule(outline(*SQUARE)), series=own))
    study = load(tmp_path / "scans", tmp_path / "xml")
    assert [len(case.nodules) for case in study.training] == [1]  # the other has no XML, so it is not healthy
    assert study.problems == []


def test_beside_damaged_xml_no_scan_is_healthy(tree):
    write_series(tree / "p2", ct_slices(series="1.2.4", PatientID="other"))
    write(tree / "069.xml", lidc_xml(nodule(outline(*SQUARE)))[:-40])
    study = load(tree, tree)
    assert study.training == [] and "damaged XML" in messages(study.problems)


STRUCTURES = {
    "GTV-1": [(34, 45, -94, 2), (34, 45, -92, 3), (34, 45, -84, 1), (44, 45, -94, 1)],
    "Lung_L": [(35, 45, z, 9) for z in range(-100, -80, 2)],
    "GTV-2": [],
}


def test_an_rtstruct_lists_its_structures_until_one_is_chosen(tree):
    write_rtstruct(tree / "p1" / "rs.dcm", STRUCTURES)
    for structures in (None, ("CTV",), ("GTV-2",)):
        study = load(tree, tree, structures=structures)
        assert study.training == [] and "'GTV-1', 'Lung_L'" in messages(study.problems)
    expected = [[34, 45, -93, 6, 6, 4], [34, 45, -84, 2, 2, 2], [44, 45, -94, 2, 2, 2]]
    for structures in (("gtv_1",), ("GTV*",)):
        assert boxes(load(tree, tree, structures=structures).training) == {"1.2.3": expected}


def test_an_rtstruct_finds_a_converted_scan_by_its_patient(tmp_path):
    for name in (PATIENT_ID, "other"):
        write_volume(tmp_path / "scans" / f"{name}.nii", chest())
    study = load(tmp_path / "scans", write_rtstruct(tmp_path / "rs.dcm", STRUCTURES), structures=("GTV-1",))
    assert [len(case.nodules) for case in study.training] == [3, 0]


def test_our_own_report_gives_its_findings_back_unless_it_is_incomplete(tree, tmp_path):
    (source,), path, classes = find_scans(tree), tmp_path / "sr" / "report.dcm", ("solid", "ggo")
    write_structured_report(path, Result(source, Findings.of([[*MARK_MM, 4, 4, 4]], [1], [0.9])), classes)
    case = only_case(load(tree, path.parent, classes=classes))
    assert (boxes([case]), case.nodules.labels.tolist()) == ({"1.2.3": [[*MARK_MM, 4, 4, 4]]}, [1])
    path.write_bytes(path.read_bytes()[:-1500])
    with pytest.raises(LungdetError, match="damaged or incomplete"):
        load(tree, path.parent)
    write_structured_report(path, Result(source), classes)
    with pytest.raises(LungdetError, match="which no one has verified"):
        load(tree, path.parent)
    write_structured_report(path, Result(source, events=(Event("nan", "", "degenerate"),)), classes)
    assert "without a usable result" in messages(load(tree, path.parent).problems)


@pytest.mark.parametrize("pattern", ["*.xml", "*-s*.dcm", "*"])
def test_lidc_idri_0001_gives_luna16s_nodule(real_data, real_dicom, tmp_path, pattern):
    for file in (real_data / "labels").glob(f"LIDC{pattern}"):
        shutil.copy(file, tmp_path)
    case = only_case(load(real_dicom / "LIDC-IDRI-0001", tmp_path))
    np.testing.assert_allclose(case.nodules.boxes, [LUNA16_NODULE], atol=0.4)


def test_the_real_rtstruct_agrees_with_its_mask(real_data):
    path = real_data / "labels" / "113_HM10395-rtstruct.dcm"
    reference = read_reference(path, None, ["113_HM10395"], LabelOptions(structures=("Tumor*",)))
    expected = read_mask(real_data / "more_scans" / "113_HM10395_mask.nii.gz").boxes
    np.testing.assert_allclose(reference.cases["113_HM10395"].nodules.boxes, expected, atol=1)


def test_a_seg_of_slices_that_are_thinner_than_their_distance_is_one_nodule(tree):
    values = mask()
    values[:, :, 5] = values[:, :, 4]
    file = write_seg(tree / "seg.dcm", values, ["Nodule"])
    dataset = pydicom.dcmread(file)
    measures = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.SliceThickness, measures.SpacingBetweenSlices = 1, None
    dataset.save_as(file)
    assert boxes(load(tree, tree).training) == {"1.2.3": [[34, 45.4, -92, 2.4, 1.8, 6]]}
