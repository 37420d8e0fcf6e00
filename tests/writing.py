"""Small scans on disk, written without the code under test."""

import tempfile
import zlib

import numpy as np
import pydicom
import SimpleITK
from pydicom import DataElement, Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate, generate_frames

from lungdet.anatomy.reading import read_scan
from lungdet.scans.discovery import find_scans

SHAPE = (20, 16, 12)
SPACING = (0.8, 0.6, 2.0)
ORIGIN = (30.0, 40.0, -100.0)
MARK, MARK_HU = (5, 9, 3), 700
MARK_MM = (34.0, 45.4, -94.0)
AXIAL = (1, 0, 0, 0, 1, 0)
PATIENT_ID, PATIENT_NAME = "MRN-48151623", "Müller^Zoë"


def chest(seed=0):
    """Noisy air with a slab of tissue, and one bright voxel at MARK. Indexed (i, j, k)."""
    hu = np.random.default_rng(seed).integers(-1000, -850, SHAPE).astype(np.int16)
    hu[12:] += 950
    hu[MARK] = MARK_HU
    return hu


def itk_image(values, origin=ORIGIN):
    image = SimpleITK.GetImageFromArray(values.T)
    image.SetSpacing(SPACING)
    image.SetOrigin(origin)
    return image


def write_volume(path, values=None, origin=ORIGIN, compress=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(itk_image(chest() if values is None else values, origin), path, compress)
    return path


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def ct_slices(hu=None, *, series="1.2.3", orientation=AXIAL, step=(0, 0, SPACING[2]), **tags):
    """One dataset for each slice, numbered against the order of their positions as many scanners do."""
    hu = chest() if hu is None else hu
    study = f"1.2.9.{zlib.crc32(str(tags['PatientID']).encode())}" if "PatientID" in tags else "1.2.9"
    datasets = []
    for k in range(hu.shape[2]):
        dataset = item(
            SpecificCharacterSet="ISO_IR 100",
            SOPClassUID=uid.CTImageStorage,
            SOPInstanceUID=f"{series}.{k + 1}",
            StudyInstanceUID=study,
            SeriesInstanceUID=series,
            Modality="CT",
            ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
            PatientID=PATIENT_ID,
            PatientName=PATIENT_NAME,
            InstanceNumber=hu.shape[2] - k,
            ImagePositionPatient=np.round(ORIGIN + k * np.array(step), 4).tolist(),
            ImageOrientationPatient=list(orientation),
            PixelSpacing=[SPACING[1], SPACING[0]],
            SliceThickness=SPACING[2],
            RescaleSlope=1,
            RescaleIntercept=-1024,
        )
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.set_pixel_data((hu[:, :, k].T + 1024).astype(np.int16), "MONOCHROME2", 16, generate_instance_uid=False)
        dataset.update(tags)
        datasets.append(dataset)
    return datasets


def enhanced_ct(hu, order):
    """One multi-frame dataset with the slices in the given order, each with an intercept of its own."""
    slices = ct_slices(hu)
    dataset = slices[0]
    dataset.SOPClassUID = uid.EnhancedCTImageStorage
    dataset.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=dataset.ImageOrientationPatient)],
            PixelMeasuresSequence=[item(PixelSpacing=dataset.PixelSpacing, SliceThickness=dataset.SliceThickness)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=slices[k].ImagePositionPatient)],
            PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1024 - 10 * k)],
        )
        for k in order
    ]
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "RescaleIntercept"):
        del dataset[keyword]
    frames = np.stack([hu[:, :, k].T + 1024 + 10 * k for k in order]).astype(np.int16)
    dataset.set_pixel_data(frames, "MONOCHROME2", 16, generate_instance_uid=False)
    return dataset


def compress(dataset, kind):
    """Compress in place: as "RLE", or as "JPEG" (lossless) or "JPEG2000" with ITK's encoders."""
    if kind == "RLE":
        return dataset.compress(uid.RLELossless, generate_instance_uid=False)
    frames = []
    for pixels in dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns):
        with tempfile.TemporaryDirectory() as folder:
            SimpleITK.WriteImage(SimpleITK.GetImageFromArray(pixels), f"{folder}/a.dcm", True, compressor=kind)
            encoded = pydicom.dcmread(f"{folder}/a.dcm")
        frames += generate_frames(encoded.PixelData, number_of_frames=1)
    assert encoded.file_meta.TransferSyntaxUID.is_compressed
    dataset.file_meta.TransferSyntaxUID = encoded.file_meta.TransferSyntaxUID
    dataset.add(DataElement("PixelData", "OB", encapsulate(frames), is_undefined_length=True))


def write_series(folder, datasets=None, prefix="IM"):
    """Files without an extension, whose names are in no useful order. Returned in the order of the datasets."""
    datasets = ct_slices() if datasets is None else datasets
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{prefix}{number}" for number in np.random.default_rng(0).permutation(len(datasets))]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.save_as(path, enforce_file_format=True)
    return paths


def read_only_scan(path):
    (source,) = find_scans(path)
    return read_scan(source)


def brightest_mm(scan):
    return (scan.affine @ [*np.unravel_index(scan.hu.argmax(), scan.hu.shape), 1])[:3]


def kinds(events):
    """Without the warning that every scan of this size gets."""
    return [(event.kind, event.status) for event in events if event.kind != "crop"]
