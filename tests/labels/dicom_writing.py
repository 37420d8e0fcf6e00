"""Series with any slice positions, and SEG, RTSTRUCT and SR files for them, written without the code under test."""

import contourpy
import numpy as np
from pydicom import FileMetaDataset, uid

from tests.writing import ct_slices, item, write_series

PIXEL_MM, SIDE = 0.75, 48
CORNER = np.array([-20.0, 10.0, -100.0])
CENTRE = np.add(CORNER, [18, 18, 15])


def series(heights=None, *, tilt=0.0, hu=-800, name="1.2.3", decimals=4, **tags):
    """Slices at these heights over the corner. A tilted gantry turns each about its first row."""
    heights = np.arange(26) * 1.25 if heights is None else heights
    orientation = np.round([1, 0, 0, 0, np.cos(tilt), np.sin(tilt)], 6).tolist()
    values = np.broadcast_to(hu, (SIDE, SIDE, len(heights))).astype(np.int16)
    tags = {"FrameOfReferenceUID": "1.2.8", "PixelSpacing": [PIXEL_MM] * 2, "SliceThickness": 1.25} | tags
    slices = ct_slices(values, series=name, orientation=orientation, **tags)
    for image, height in zip(slices, heights, strict=True):
        image.ImagePositionPatient = np.round(np.add(CORNER, [0, 0, height]), decimals).tolist()
    return slices


def saved(folder, slices=None):
    """The slices, once they are in `folder`."""
    slices = slices or series()
    write_series(folder, slices)
    return slices


def pixel_centres(image):
    """(columns, rows, 3) in LPS mm."""
    axes = np.reshape(np.array(image.ImageOrientationPatient, float), (2, 3)) * PIXEL_MM
    return np.moveaxis(np.indices((SIDE, SIDE)), 0, -1) @ axes + np.array(image.ImagePositionPatient, float)


def balls(slices, *places):
    """(columns, rows, slices): the voxels within each pair of a centre and a diameter."""
    points = np.stack([pixel_centres(image) for image in slices], axis=2)
    return np.any([np.linalg.norm(points - centre, axis=-1) < diameter / 2 for centre, diameter in places], axis=0)


def traced(slices, mask):
    """For each slice, the closed lines along the edges of the mask's pixels, as (N, 3) points."""
    found = []
    for image, plane in zip(slices, mask.T, strict=True):
        centres = pixel_centres(image)
        steps = np.array([centres[1, 0], centres[0, 1]]) - centres[0, 0]
        lines = contourpy.contour_generator(z=np.pad(plane, 1) * 1.0).lines(0.5)
        found.append([centres[0, 0] + (line[:-1] - 1) @ steps for line in lines])
    return found


def ring(centre, radius):
    turn = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    return centre + radius * np.c_[np.cos(turn), np.sin(turn), 0 * turn]


def rings(slices, centre, diameter):
    """A ball's contours on the axial slices that cut it."""
    rises = [float(image.ImagePositionPatient[2]) - centre[2] for image in slices]
    return [
        ring(np.add(centre, [0, 0, z]), np.sqrt(diameter**2 / 4 - z**2)) for z in rises if abs(z) < diameter / 2 - 0.1
    ]


def reference(image):
    return item(ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID)


def derived(slices, storage, modality, **tags):
    first = slices[0]
    dataset = item(SOPClassUID=storage, SOPInstanceUID="1.7", Modality=modality, SeriesInstanceUID="1.8", **tags)
    dataset.update(item(PatientID=first.PatientID, StudyInstanceUID=first.StudyInstanceUID))
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def save(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def seg(slices, values, kind="BINARY", name="Nodule"):
    """One segment, with 8 bits a pixel and without its empty frames."""
    first, kept = slices[0], np.flatnonzero(values.any(axis=(0, 1)))
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=first.ImageOrientationPatient)],
        PixelMeasuresSequence=[item(PixelSpacing=first.PixelSpacing, SliceThickness=first.SliceThickness)],
        SegmentIdentificationSequence=[item(ReferencedSegmentNumber=1)],
    )
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=slices[k].ImagePositionPatient)],
            DerivationImageSequence=[item(SourceImageSequence=[reference(slices[k])])],
        )
        for k in kept
    ]
    dataset = derived(
        slices,
        uid.SegmentationStorage,
        "SEG",
        FrameOfReferenceUID=first.FrameOfReferenceUID,
        ReferencedSeriesSequence=[item(SeriesInstanceUID=first.SeriesInstanceUID)],
        SegmentationType=kind,
        MaximumFractionalValue=255,
        SegmentSequence=[item(SegmentNumber=1, SegmentLabel=name)],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=frames,
    )
    dataset.set_pixel_data(values.T[kept].astype(np.uint8), "MONOCHROME2", 8, generate_instance_uid=False)
    return dataset


def contour(points, kind="CLOSED_PLANAR", image=None):
    data = np.round(np.ravel(points), 3).tolist()
    on = {"ContourImageSequence": [reference(image)]} if image else {}
    return item(ContourGeometricType=kind, NumberOfContourPoints=len(points), ContourData=data, **on)


def rtstruct(slices, contours, name="GTV"):
    """One structure. A contour may be given as its points alone."""
    contours = [contour(one) if isinstance(one, np.ndarray) else one for one in contours]
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=slices[0].SeriesInstanceUID)])
    space = item(FrameOfReferenceUID=slices[0].FrameOfReferenceUID, RTReferencedStudySequence=[study])
    return derived(
        slices,
        uid.RTStructureSetStorage,
        "RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[space],
        StructureSetROISequence=[item(ROINumber=1, ROIName=name)],
        ROIContourSequence=[item(ReferencedROINumber=1, ContourSequence=contours)],
    )


def code(value, meaning="-"):
    return [item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)]


def node(concept, *children, **tags):
    return item(ConceptNameCodeSequence=code(concept), ContentSequence=list(children), **tags)


def coded(concept, value, meaning="-", *children):
    return node(concept, *children, ValueType="CODE", ConceptCodeSequence=code(value, meaning))


def number(concept, value, unit, *children):
    measured = item(NumericValue=value, MeasurementUnitsCodeSequence=code(unit))
    return node(concept, *children, ValueType="NUM", MeasuredValueSequence=[measured])


def shape(slices, kind, points):
    """Points in LPS mm, in the pixels of the axial slice at their height."""
    points = np.array(points, float)
    (image,) = (one for one in slices if np.isclose(float(one.ImagePositionPatient[2]), points[0, 2]))
    pixels = (points[:, :2] - CORNER[:2]) / PIXEL_MM + 0.5
    source = item(ValueType="IMAGE", ReferencedSOPSequence=[reference(image)])
    return node("111030", source, ValueType="SCOORD", GraphicType=kind, GraphicData=pixels.ravel().tolist())


def group(*content, name="Nodule"):
    """A finding of a measurement report."""
    return node("125007", node("112039", ValueType="TEXT", TextValue=name), *content)


def report(slices, *content):
    evidence = item(ReferencedSeriesSequence=[item(SeriesInstanceUID=slices[0].SeriesInstanceUID)])
    tags = {"ContentSequence": list(content), "CurrentRequestedProcedureEvidenceSequence": [evidence]}
    return derived(slices, uid.ComprehensiveSRStorage, "SR", ConceptNameCodeSequence=code("1", "A report"), **tags)
