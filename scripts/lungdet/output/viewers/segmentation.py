"""Outlines as a DICOM segmentation (SEG), with one binary segment for each finding. It identifies the patient."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from highdicom import AlgorithmIdentificationSequence, seg
from highdicom.color import CIELabColor
from highdicom.sr import CodedConcept
from pydicom import Dataset, FileMetaDataset
from pydicom.sr.coding import Code
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian
from pydicom.valuerep import DSfloat

from lungdet import __version__
from lungdet.labels.formats.dicom_files import items
from lungdet.output.scan_warnings import shareable_warnings
from lungdet.output.viewers.dicom_content import (
    LESION,
    LUNG,
    NODULE,
    SIDES,
    SourceSeries,
    Uids,
    is_in_lung,
    write_dicom,
)
from lungdet.output.viewers.masks import LabelMap, Patch, caveat, label_map, place_outlines, scan_grid
from lungdet.output.viewers.summaries import finding_name, measurement_of, measurement_text
from lungdet.records import Result
from lungdet.scans.acquisitions import SAME_PLACE_MM
from lungdet.scans.dicom import Frame
from lungdet.scans.dicom_files import read_dataset, text
from lungdet.scans.grid import Grid

ABNORMAL_STRUCTURE = Code("49755003", "SCT", "Morphologically Abnormal Structure")
ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
NO_FINDING = "No finding"  # the one, empty segment of a scan without findings: a SEG must have a segment
_ORANGE = (72.0, 30.0, 77.0)  # CIELab
_LOSSY_SYNTAXES = {"1.2.840.10008.1.2.4.50": "ISO_10918_1", "1.2.840.10008.1.2.4.51": "ISO_10918_1"}  # always, JPEG
_LONG_STRING, _SHORT_TEXT = 64, 1024  # the most characters in those kinds of DICOM value


def write_segmentation(path: Path, result: Result, classes: Sequence[str], annotated: bool = False) -> None:
    """Raises if the scan is not a DICOM series, or if its result is not usable."""
    write_dicom(path, result.source, partial(_segmentation, path, result, classes, annotated), "a DICOM SEG", "masks")


def _segmentation(path: Path, result: Result, classes: Sequence[str], annotated: bool, series: SourceSeries) -> Dataset:
    grid = scan_grid(result)
    uid = Uids(result, classes, series, annotated)
    slices, depths = _slices(series.frames, grid)
    patches = {number: _on_slices(patch, depths) for number, patch in place_outlines(result, grid).items()}
    labels = label_map(result, patches, (*grid.shape[:2], len(slices)))
    segments = [_segment(result, index, classes, uid, labels, annotated) for index in range(len(result.findings))]
    dataset = seg.Segmentation(
        source_images=_source_images(series, slices, grid),
        pixel_array=_as_segments(labels.voxels, result.numbers).T,
        segmentation_type=seg.SegmentationTypeValues.BINARY,
        segment_descriptions=segments or [_description(1, NO_FINDING, annotated)],
        series_instance_uid=uid("segmentation series"),
        series_number=9001,
        sop_instance_uid=uid("segmentation"),
        instance_number=1,
        manufacturer="lungdet",
        manufacturer_model_name="lungdet",
        software_versions=__version__,
        device_serial_number="0",
        series_description=f"{caveat(result, labels, path)}Lung nodules, research use only"[:_LONG_STRING],
        specific_character_set="ISO_IR 192",
    )
    if warnings := shareable_warnings(result):
        dataset.ImageComments = " ".join(f"WARNING: {warning}" for warning in warnings)[: 10 * _SHORT_TEXT]
    _restore_references(dataset, series, slices)
    _admit_loss(dataset, slices)
    series.copy_patient_and_study(dataset)
    return dataset


def _as_segments(voxels: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
    """Segments must count from 1 without a gap, which the findings of a review do not."""
    segments = np.zeros(max(numbers, default=0) + 1, voxels.dtype)
    segments[list(numbers)] = np.arange(1, len(numbers) + 1)
    return segments[voxels]


def _slices(frames: Sequence[Frame], grid: Grid) -> tuple[list[Frame], np.ndarray]:
    """One frame for each position in the stack, in order, and each one's index along the grid's third axis."""
    axes = (grid.affine[:3, :2] / grid.spacing[:2]).T.ravel()
    parallel = [frame for frame in frames if np.allclose(frame.orientation, axes, atol=5e-3)]
    depths = grid.to_indices(np.array([frame.position for frame in parallel]))[:, 2]
    order = np.argsort(depths, kind="stable")
    order = order[np.diff(depths[order], prepend=-np.inf) * grid.spacing[2] > SAME_PLACE_MM]
    return [parallel[index] for index in order], depths[order]


def _on_slices(patch: Patch, depths: np.ndarray) -> Patch:
    """From the scan's even grid to its real slices, which differ from it where their spacing is irregular."""
    (columns, rows, planes), inside = patch
    if not inside.any():
        return patch
    nearest = np.rint(depths).astype(int) - planes.start
    start, stop = np.searchsorted(nearest, [0, inside.shape[2]])
    moved = inside[..., nearest[start:stop]]
    if not moved.any():  # it lies between two slices
        largest = inside.sum(axis=(0, 1)).argmax()
        start, moved = np.abs(nearest - largest).argmin(), inside[..., largest, None]
    return (columns, rows, slice(start, start + moved.shape[2])), moved


def _source_images(series: SourceSeries, slices: Sequence[Frame], grid: Grid) -> list[Dataset]:
    """Each slice as a single-frame image with a stand-in UID, as highdicom takes no mixture of multi-frame files.

    All get one orientation and spacing, and the nearest axes that are at a right angle: headers round them.
    """
    left, _, right = np.linalg.svd(np.reshape(slices[0].orientation, (2, 3)), full_matrices=False)
    axes = left @ right
    step_mm = round(abs(float(grid.affine[:3, 2] @ np.cross(*axes))), 6)
    images = []
    for index, frame in enumerate(slices):
        image = series.image(f"1.{index}")
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        image.Modality, image.SOPClassUID = "CT", CTImageStorage
        image.Columns, image.Rows = frame.shape
        numbers = {
            "ImagePositionPatient": frame.position,
            "ImageOrientationPatient": (axes.round(10) + 0.0).ravel().tolist(),
            "PixelSpacing": slices[0].spacing[::-1],
            "SliceThickness": [slices[0].thickness or step_mm],
            "SpacingBetweenSlices": [step_mm],
        }
        for keyword, values in numbers.items():
            setattr(image, keyword, [DSfloat(value, auto_format=len(str(value)) > 16) for value in values])
        images.append(image)
    return images


def _restore_references(dataset: Dataset, series: SourceSeries, slices: Sequence[Frame]) -> None:
    """Put each slice's file and frame number in place of its stand-in. Without a UID of its own, it gets none."""
    groups = [*dataset.SharedFunctionalGroupsSequence, *dataset.PerFrameFunctionalGroupsSequence]
    if not series.names_slices:
        for group in groups:
            group.pop("DerivationImageSequence", None)
    sources = [one for group in groups for one in items(group, "DerivationImageSequence", "SourceImageSequence")]
    # The frames of several segments may share one item, so read all stand-ins before replacing any.
    frames = [slices[int(source.ReferencedSOPInstanceUID.removeprefix("1."))] for source in sources]
    for source, frame in zip(sources, frames, strict=True):
        source.ReferencedSOPClassUID, source.ReferencedSOPInstanceUID = series.sop_class, frame.uid
        if series.is_multiframe:
            source.ReferencedFrameNumber = frame.index + 1
    if instances := series.instances():
        dataset.SourceImageSequence = dataset.ReferencedSeriesSequence[0].ReferencedInstanceSequence = instances
    else:
        del dataset.SourceImageSequence, dataset.ReferencedSeriesSequence


def _admit_loss(dataset: Dataset, slices: Sequence[Frame]) -> None:
    """The standard has a SEG say so if any of its source images was ever compressed with loss."""
    for image in map(read_dataset, dict.fromkeys(frame.path for frame in slices)):
        method = _LOSSY_SYNTAXES.get(text(image.file_meta, "TransferSyntaxUID"))
        if method or text(image, "LossyImageCompression") in ("01", "1"):
            dataset.LossyImageCompression = "01"
            if method := image.get("LossyImageCompressionMethod") or method:
                dataset.LossyImageCompressionMethod = method
            if ratio := image.get("LossyImageCompressionRatio"):
                dataset.LossyImageCompressionRatio = ratio
            return


def _segment(
    result: Result, index: int, classes: Sequence[str], uid: Uids, labels: LabelMap, annotated: bool
) -> seg.SegmentDescription:
    name = finding_name(result, classes, index)
    in_lung = is_in_lung(result, classes, index)
    segment = _description(index + 1, name, annotated, in_lung=in_lung)
    segment.TrackingID, segment.TrackingUID = name, uid(f"finding {index}")  # as in the structured report
    measurement = measurement_of(result, index)
    if in_lung and (side := SIDES.get(measurement.side or "")):
        segment.AnatomicRegionSequence[0].AnatomicRegionModifierSequence = [CodedConcept.from_code(side)]
    described = measurement_text(measurement)
    if why_absent := labels.absent.get(result.numbers[index]):
        described = f"EMPTY, as {why_absent}. {described}"
    segment.SegmentDescription = described[:_SHORT_TEXT]
    return segment


def _description(number: int, label: str, annotated: bool, *, in_lung: bool = True) -> seg.SegmentDescription:
    return seg.SegmentDescription(
        number,
        label.replace("\\", "/")[-_LONG_STRING:],  # a backslash would part it into two values
        ABNORMAL_STRUCTURE,
        NODULE if in_lung else LESION,
        "SEMIAUTOMATIC" if annotated else "AUTOMATIC",
        AlgorithmIdentificationSequence("lungdet", ARTIFICIAL_INTELLIGENCE, __version__),
        anatomic_regions=[LUNG] if in_lung else None,
        display_color=CIELabColor(*_ORANGE),
    )
