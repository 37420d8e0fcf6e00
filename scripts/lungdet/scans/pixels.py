"""The stored values of DICOM files, compressed or not."""

import errno
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Self

import numpy as np

from lungdet.errors import LungdetError
from lungdet.scans.dicom_files import (
    DEFLATED_SYNTAX,
    GE_PRIVATE_SYNTAX,
    Prefix,
    little_endian_short,
    read_dataset,
    syntax_name,
    text,
)
from lungdet.scans.storage import open_file

if TYPE_CHECKING:
    from pydicom import Dataset

Padding = tuple[int, int]  # the lowest and highest stored value that means "outside the field of view"

_IMPLICIT_SYNTAX, _RLE_SYNTAX = "1.2.840.10008.1.2", "1.2.840.10008.1.2.5"
_EXPLICIT_SYNTAX, _BIG_ENDIAN_SYNTAX = "1.2.840.10008.1.2.1", "1.2.840.10008.1.2.2"
_EXPLICIT_SYNTAXES = (_EXPLICIT_SYNTAX, _BIG_ENDIAN_SYNTAX)
# The bytes before the length of uncompressed little-endian PixelData.
_PIXEL_ELEMENTS = {_IMPLICIT_SYNTAX: b"\xe0\x7f\x10\0", _EXPLICIT_SYNTAX: b"\xe0\x7f\x10\0OW\0\0"}
_PYDICOM_SYNTAXES = (_IMPLICIT_SYNTAX, *_EXPLICIT_SYNTAXES, DEFLATED_SYNTAX, _RLE_SYNTAX, GE_PRIVATE_SYNTAX)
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


@dataclass(frozen=True, slots=True)
class RawPixels:
    """One uncompressed 16-bit slice, as most CT files are. Reading it without pydicom is ten times as fast."""

    header: Prefix  # all that comes before the pixels
    shape: tuple[int, int]  # rows, columns
    dtype: str
    unused_bits: int
    padding: Padding | None

    @classmethod
    def locate(cls, dataset: "Dataset", stream: BinaryIO) -> Self | None:
        """`stream` stands where the parsing of `dataset` stopped. None for any other kind of file."""
        element = _PIXEL_ELEMENTS.get(text(dataset.file_meta, "TransferSyntaxUID"))
        keywords = ("Rows", "Columns", "SamplesPerPixel", "BitsAllocated", "BitsStored", "PixelRepresentation")
        rows, columns, samples, allocated, stored, signed = (little_endian_short(dataset, one) for one in keywords)
        if not (element and rows and columns and stored) or allocated != 16 or stored > 16 or signed not in (0, 1):
            return None
        is_grey = samples == 1 and text(dataset, "PhotometricInterpretation") in ("MONOCHROME1", "MONOCHROME2")
        if not is_grey or text(dataset, "NumberOfFrames") not in ("", "1"):
            return None
        if stream.read(len(element)) != element or int.from_bytes(stream.read(4), "little") != 2 * rows * columns:
            return None
        header = Prefix.read(stream, stream.tell())
        return cls(header, (rows, columns), "<i2" if signed else "<u2", 16 - stored, _padding(dataset))

    def read(self, path: Path) -> np.ndarray | None:
        """None if the header has changed, or the file does not end with its pixels."""
        size = 2 * math.prod(self.shape)
        with open_file(path) as stream:
            content = stream.read(size + 1) if self.header.is_unchanged(stream) else b""
        if len(content) != size:
            return None
        values = np.frombuffer(content, self.dtype).reshape(1, *self.shape)
        return values << self.unused_bits >> self.unused_bits if self.unused_bits else values


def read_pixels(files: Mapping[Path, RawPixels | None]) -> Iterator[tuple[Path, np.ndarray, Padding | None]]:
    """Each file with its values as (frames, rows, columns) and its padding, in no promised order."""
    jpegs: list[tuple[Path, str, tuple[int, int, int], Padding | None]] = []
    with tempfile.TemporaryDirectory() as folder:
        for path, raw in files.items():
            with _decoding(path):
                if raw and (values := raw.read(path)) is not None:
                    yield path, values, raw.padding
                    continue
                dataset = read_dataset(path, pixels=True)
                guess = _IMPLICIT_SYNTAX if dataset.original_encoding[1] else _BIG_ENDIAN_SYNTAX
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
    return LungdetError(
        f"{path} uses the transfer syntax {syntax_name(syntax)}, which is not supported. "
        "Export or convert the series uncompressed (Explicit VR Little Endian)."
    )


def _decode(path: Path, dataset: "Dataset", syntax: str, shape: tuple[int, int, int]) -> np.ndarray:
    if syntax == GE_PRIVATE_SYNTAX:
        dataset.PixelData = np.frombuffer(dataset.PixelData, f"u{dataset.BitsAllocated // 8}").byteswap().tobytes()
        dataset.file_meta["TransferSyntaxUID"].value = _IMPLICIT_SYNTAX
    expected = math.prod(shape) * dataset.BitsAllocated // 8
    found = len(dataset.get("PixelData") or b"")
    if syntax != _RLE_SYNTAX and found - expected >= max(2, expected // max(shape)):  # pydicom would drop the rest
        raise LungdetError(
            f"{path} does not match its data: its Rows, Columns and BitsAllocated mean {expected:,} bytes, but there "
            f"are {found:,}. Export the series again."
        )
    return dataset.pixel_array.reshape(shape)


def _padding(dataset: "Dataset") -> Padding | None:
    """Read from the tags' bytes: scanners often declare a signed padding value as unsigned."""
    ends = []
    for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit"):
        element = dataset.get_item(keyword)
        value = None if element is None else element.value
        if isinstance(value, bytes) and len(value) == 2:
            value = int.from_bytes(value, "little" if dataset.original_encoding[1] else "big")
        if isinstance(value, int):
            ends.append((value + 2**15) % 2**16 - 2**15 if dataset.PixelRepresentation else value % 2**16)
    return (min(ends), max(ends)) if ends else None


@contextmanager
def _decoding(path: Path, syntax: str = _IMPLICIT_SYNTAX) -> Iterator[None]:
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
