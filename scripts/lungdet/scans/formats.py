"""Volumes that lie in one file, or in a header and its data: NIfTI, MetaImage and NRRD."""

import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from lungdet.errors import LungdetError
from lungdet.records import Event
from lungdet.scans.grid import Grid, checked_grid
from lungdet.scans.hounsfield import rescale

NIFTI = (".nii.gz", ".nii")
ITK_READERS = {".mhd": "MetaImageIO", ".mha": "MetaImageIO", ".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO"}
BEST_COMPRESSION = 1032  # deflate cannot do better, so a file smaller than this allows is cut short


@dataclass(frozen=True)
class Image:
    """An opened scan or mask: its header is read and checked, its voxels are not."""

    grid: Grid
    read: Callable[[], np.ndarray]  # (i, j, k), int16 or float32, the caller's own
    events: tuple[Event, ...] = ()
    slice_thickness: float = 0.0  # mm, where the header gives one beside the spacing


def format_suffix(name: str) -> str | None:
    return next((suffix for suffix in (*NIFTI, *ITK_READERS) if name.lower().endswith(suffix)), None)


def stem(name: str) -> str:
    """A file's name less its format's suffix."""
    return name[: len(name) - len(format_suffix(name) or "")]


def data_files(path: Path) -> list[Path]:
    """The files in which a detached header says that its voxels are."""
    if format_suffix(path.name) not in (".mhd", ".nhdr") or not path.is_file():
        return []
    with path.open(errors="surrogateescape") as stream:
        found = re.search(r"^\s*(?:ElementDataFile\s*=|data ?file:)\s*(.+)((?s:.*))", stream.read(2**20), re.MULTILINE)
    if not found or found[1].strip().upper() == "LOCAL":
        return []
    if found[1].startswith("LIST"):
        return [path.parent / line.strip() for line in found[2].splitlines() if line.strip()]
    if numbered := re.fullmatch(r"(.*)%\d*d(\S*)(\s+-?\d+)*\s*", found[1]):
        return sorted(path.parent.glob(f"{numbered[1]}*{numbered[2]}"))
    return [path.parent / found[1].strip()]


def open_image(path: Path) -> Image:
    suffix = format_suffix(path.name)
    if suffix is None:
        raise LungdetError(f"{path} is not NIfTI, MetaImage or NRRD. Its name must end in the format's suffix.")
    with _reading(path):
        files = [path, *data_files(path)]
        if missing := [file for file in files if not file.is_file()]:
            raise LungdetError(f"{missing[0]} does not exist. Check the path; a header and its data move together.")
        image = _open_nifti(path) if suffix in NIFTI else _open_itk(path, ITK_READERS[suffix])
        if math.prod(image.grid.shape) > BEST_COMPRESSION * sum(file.stat().st_size for file in files):
            raise EOFError("its header promises more voxels than it can hold")
    return image


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except LungdetError:
        raise
    except MemoryError as error:
        raise LungdetError(f"{path} does not fit in memory. Free some, or crop the scan to the chest.") from error
    except Exception as error:  # the libraries raise a dozen types for a damaged file
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1].strip(" -")
        if cause.startswith("Reason:"):  # ITK quotes errno, which is often "Success"
            cause = "its data is incomplete"
        raise LungdetError(
            f"{path} cannot be read ({cause}). It may be damaged or cut short: copy or export it again."
        ) from error


def _open_nifti(path: Path) -> Image:
    import nibabel
    from nibabel.arrayproxy import ArrayProxy
    from nibabel.openers import ImageOpener
    from nibabel.volumeutils import array_from_file

    image = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Image) or image.get_data_dtype().kind not in "iuf":
        raise LungdetError(f"{path} holds colours or complex numbers. Give a volume with one value a voxel.")
    header, events = image.header, []
    to_mm = {1: 1000.0, 3: 0.001}.get(int(header["xyzt_units"]) % 8, 1.0)  # metres, microns
    if header["sform_code"] or header["qform_code"]:
        affine = np.diag([-to_mm, -to_mm, to_mm, 1]) @ header.get_best_affine()  # NIfTI's world is RAS
    else:
        affine = np.diag([*(np.array(header.get_zooms())[:3] * to_mm), 1])
        message = f"{path} does not say how it lies in the patient; its axes were taken as LPS, from the origin."
        events.append(Event("no_orientation", message))
    grid = checked_grid(image.shape, affine, str(path))

    def read() -> np.ndarray:
        stored = cast(ArrayProxy, image.dataobj)
        with _reading(path), ImageOpener(str(path)) as stream:
            values = array_from_file(grid.shape, stored.dtype, stream.fobj, stored.offset, mmap=False)
            stream.read(1)  # gzip compares its checksum only on reaching the end
            return rescale(values, stored.slope, stored.inter)

    return Image(grid, read, tuple(events))


def _open_itk(path: Path, image_io: str) -> Image:
    import SimpleITK

    str(path).encode()  # raises for a name that is not Unicode, on which SimpleITK would abort the process
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    shape, axes = reader.GetSize(), reader.GetDimension()
    affine = np.eye(4)
    if axes >= 3:
        affine[:3, :3] = (np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing())[:3, :3]
        affine[:3, 3] = reader.GetOrigin()[:3]
    channels = reader.GetNumberOfComponents()
    grid = checked_grid(shape if channels == 1 or axes < 3 else (*shape, channels), affine, str(path))

    def read() -> np.ndarray:
        with _reading(path):
            _verify_checksums(path)
            image = reader.Execute()
            return rescale(SimpleITK.GetArrayViewFromImage(image).reshape(grid.shape[::-1]).T)

    return Image(grid, read)


def _verify_checksums(path: Path) -> None:
    """Raise if compressed voxels are damaged. ITK returns whatever comes out of them, with no error."""
    with path.open("rb") as stream:
        start = stream.read(2**20)
    end = re.search(rb"\r?\n\r?\n" if start.startswith(b"NRRD") else rb"ElementDataFile.*\n", start)
    header = start[: end.end()] if end else start
    if not re.search(rb"(?im)^\s*(CompressedData\s*=\s*t|encoding:\s*gz)", header):
        return
    for file in data_files(path) or [path]:
        with file.open("rb") as stream:
            stream.seek(len(header) if file == path else 0)
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with a zlib or a gzip wrapper
            while not inflater.eof:
                if not (block := stream.read(2**16)):
                    raise EOFError("the compressed voxels end early")
                inflater.decompress(block)
