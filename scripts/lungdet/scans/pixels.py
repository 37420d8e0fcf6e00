"""The stored values of DICOM files, compressed or not."""

import errno
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lungdet.errors import LungdetError
from lungdet.scans.dicom import read_dataset

if TYPE_CHECKING:
    from pydicom import Dataset

# Runs in a process of its own: a damaged JPEG stream can crash ITK's decoder, and would take the cohort with it.
DECODER = """
import sys, numpy, SimpleITK
for number in range(int(sys.argv[2])):
    name = f"{sys.argv[1]}/{number}"
    numpy.save(name, SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(f"{name}.dcm", imageIO="GDCMImageIO")))
"""


def read_pixels(paths: Iterable[Path]) -> Iterator[tuple[Path, np.ndarray]]:
    """Each file with its values as (frames, rows, columns), in no promised order."""
    from pydicom import uid

    jpegs: list[tuple[Path, tuple[int, int, int]]] = []
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            with _decoding(path):
                dataset = read_dataset(path, pixels=True)
                shape = (int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
                syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
                if syntax.is_compressed and syntax != uid.RLELossless:
                    _only_pixels(dataset).save_as(f"{folder}/{len(jpegs)}.dcm", enforce_file_format=True)
                    jpegs.append((path, shape))
                else:
                    yield path, dataset.pixel_array.reshape(shape)
        if jpegs:
            subprocess.run([sys.executable, "-P", "-c", DECODER, folder, str(len(jpegs))], capture_output=True)
        for number, (path, shape) in enumerate(jpegs):
            with _decoding(path):  # the first file without a result is the one at which the decoder stopped
                yield path, np.load(f"{folder}/{number}.npy").reshape(shape)


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # its message is left out, as it may quote a tag
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise LungdetError(
                f"{path} cannot be unpacked: {tempfile.gettempdir()} is full. Free some space."
            ) from None
        raise LungdetError(
            f"The pixels of {path} cannot be decoded. It may be damaged or cut short: copy or export the series again."
        ) from None


def _only_pixels(dataset: "Dataset") -> "Dataset":
    """A copy without identifiers, and without the rescale, of which ITK would apply the first frame's to all."""
    from pydicom import Dataset, FileMetaDataset, uid

    bare = Dataset()
    bare.file_meta = FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    bare.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    bare.SOPInstanceUID = uid.generate_uid()
    bare.SamplesPerPixel, bare.PhotometricInterpretation = 1, "MONOCHROME2"
    bare.NumberOfFrames = dataset.get("NumberOfFrames") or 1
    for keyword in ("Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "PixelData"):
        bare[keyword] = dataset[keyword]
    return bare
