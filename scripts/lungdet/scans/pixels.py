"""The stored values of DICOM files, compressed or not."""

import errno
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lungdet.errors import LungdetError
from lungdet.scans.dicom_files import DEFLATED_SYNTAX, GE_PRIVATE_SYNTAX, read_dataset

if TYPE_CHECKING:
    from pydicom import Dataset

Padding = tuple[int, int]  # the lowest and highest stored value that means "outside the field of view"

_IMPLICIT, _RLE = "1.2.840.10008.1.2", "1.2.840.10008.1.2.5"
_EXPLICIT, _BIG_ENDIAN = "1.2.840.10008.1.2.1", "1.2.840.10008.1.2.2"
_PYDICOM_SYNTAXES = (_IMPLICIT, _EXPLICIT, _BIG_ENDIAN, DEFLATED_SYNTAX, _RLE, GE_PRIVATE_SYNTAX)
_JPEG_FAMILY = "1.2.840.10008.1.2.4."  # ITK is tried on all of these, as newer versions decode more
# In these a failure means damage: JPEG, lossless JPEG, JPEG-LS and JPEG 2000.
KNOWN_SYNTAXES = (*_PYDICOM_SYNTAXES, *(f"{_JPEG_FAMILY}{number}" for number in (50, 51, 57, 70, 80, 81, 90, 91)))

# Runs in a process of its own: a damaged JPEG stream can crash ITK's decoder, and would take the cohort with it.
DECODER = """
import sys, numpy, SimpleITK
for number in range(int(sys.argv[2])):
    name = f"{sys.argv[1]}/{number}"
    numpy.save(name, SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(f"{name}.dcm", imageIO="GDCMImageIO")))
"""


def read_pixels(files: Iterable[Path]) -> Iterator[tuple[Path, np.ndarray, Padding | None]]:
    """Each file with its values as (frames, rows, columns) and its padding, in no promised order."""
    jpegs: list[tuple[Path, str, tuple[int, int, int], Padding | None]] = []
    with tempfile.TemporaryDirectory() as folder:
        for path in files:
            with _decoding(path):
                dataset = read_dataset(path, pixels=True)
                guess = _IMPLICIT if dataset.original_encoding[1] else _BIG_ENDIAN
                syntax = str(dataset.file_meta.setdefault("TransferSyntaxUID", guess).value)
            with _decoding(path, syntax):
                shape = (int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
                if syntax in _PYDICOM_SYNTAXES:
                    yield path, _decode(path, dataset, syntax, shape), _padding(dataset)
                elif syntax.startswith(_JPEG_FAMILY):
                    _only_pixels(dataset).save_as(f"{folder}/{len(jpegs)}.dcm", enforce_file_format=True)
                    jpegs.append((path, syntax, shape, _padding(dataset)))
                else:
                    raise unsupported_syntax(path, syntax)
        if jpegs:
            subprocess.run([sys.executable, "-P", "-c", DECODER, folder, str(len(jpegs))], capture_output=True)
        for number, (path, syntax, shape, padding) in enumerate(jpegs):
            with _decoding(path, syntax):  # the first file without a result is the one at which the decoder stopped
                yield path, np.load(f"{folder}/{number}.npy").reshape(shape), padding


def unsupported_syntax(path: Path, syntax: str) -> LungdetError:
    """The error for a file whose encoding neither pydicom nor ITK can read."""
    from pydicom.uid import UID

    if not re.fullmatch(r"[0-9.]{1,64}", syntax):
        name = "(invalid)"
    elif UID(syntax).name == syntax:
        name = f"{syntax} (private or unknown)"
    else:
        name = f"{UID(syntax).name} ({syntax})"
    return LungdetError(
        f"{path} uses the transfer syntax {name}, which is not supported. "
        "Export or convert the series uncompressed (Explicit VR Little Endian)."
    )


def _decode(path: Path, dataset: "Dataset", syntax: str, shape: tuple[int, int, int]) -> np.ndarray:
    if syntax == GE_PRIVATE_SYNTAX:
        dataset.PixelData = np.frombuffer(dataset.PixelData, f"u{dataset.BitsAllocated // 8}").byteswap().tobytes()
        dataset.file_meta["TransferSyntaxUID"].value = _IMPLICIT
    expected = math.prod(shape) * dataset.BitsAllocated // 8
    found = len(dataset.get("PixelData") or b"")
    if syntax != _RLE and found - expected >= max(2, expected // max(shape)):  # pydicom would drop the rest
        raise LungdetError(
            f"{path} does not match its data: its Rows, Columns and BitsAllocated mean {expected:,} bytes, but there "
            f"are {found:,}. Export the series again."
        )
    return dataset.pixel_array.reshape(shape)


def _padding(dataset: "Dataset") -> Padding | None:
    """Read from the tags' bytes: scanners often declare a signed padding value as unsigned."""
    ends = []
    for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit"):
        value = getattr(dataset.get_item(keyword), "value", None)
        if isinstance(value, bytes) and len(value) == 2:
            value = int.from_bytes(value, "little" if dataset.original_encoding[1] else "big")
        if isinstance(value, int):
            lowest = -(2**15) if dataset.PixelRepresentation else 0
            ends.append((value - lowest) % 2**16 + lowest)  # the same 16 bits, in the pixels' type
    return (min(ends), max(ends)) if ends else None


@contextmanager
def _decoding(path: Path, syntax: str = _IMPLICIT) -> Iterator[None]:
    try:
        yield
    except (MemoryError, LungdetError):
        raise
    except Exception as error:  # its message is left out, as it may quote a tag
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise LungdetError(
                f"{path} cannot be unpacked: {tempfile.gettempdir()} is full. Free some space."
            ) from None
        if syntax not in KNOWN_SYNTAXES:
            raise unsupported_syntax(path, syntax) from None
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
