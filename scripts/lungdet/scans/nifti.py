"""NIfTI files, and .hdr/.img pairs in NIfTI's or Analyze's form."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

from lungdet.errors import LungdetError
from lungdet.geometry import RAS_TO_LPS, grid_corners, voxel_spacing
from lungdet.records import Event
from lungdet.scans.grid import checked_grid, format_sizes, is_usable_affine
from lungdet.scans.hounsfield import rescale
from lungdet.scans.image import (
    MAX_PADDING_BYTES,
    SAMPLE_BYTES,
    Image,
    conflicting_geometry,
    data_size,
    no_orientation,
    no_spacing,
    reading_errors,
    require_data_size,
)
from lungdet.scans.storage import ALWAYS_UNPACKED_BYTES, MAX_DEFLATE_RATIO, exists, open_file, read_start

_UNIT_MM = {1: 1000.0, 3: 0.001}  # metres, microns
_BLOCK_BYTES = 2**22
_SAME_PLACE_MM = 1.0

_SILENT = logging.Logger("nibabel header fixes", logging.CRITICAL + 1)  # those that matter become events


def pair_files(path: Path) -> list[Path]:
    """The .img file of a .hdr file and, if there is one, the .mat file in which SPM keeps its affine."""
    name = path.name[: path.name.lower().rindex(".hdr")]
    images = [path.with_name(name + suffix) for suffix in (".img", ".img.gz", ".IMG", ".IMG.GZ")]
    images.sort(key=lambda image: (image.suffix.lower() == ".gz") != (path.suffix.lower() == ".gz"))
    matrix = path.with_name(f"{name}.mat")
    image = next(filter(exists, images), images[0])
    return [image, matrix] if exists(matrix) else [image]


def open_nifti(path: Path, *, layers: bool = False) -> Image:
    """Open a NIfTI or Analyze file. With `layers` it is a mask, as in `open_layers`."""
    is_pair = path.name.lower().endswith((".hdr", ".hdr.gz"))
    header = _read_header(path)
    data, *matrix = pair_files(path) if is_pair else [path]
    has_spacing = bool(np.all(np.abs(header["pixdim"][1:4]) > 0))
    header.check_fix(_SILENT, error_level=logging.CRITICAL)
    dtype, shape = header.get_data_dtype(), tuple(map(int, header.get_data_shape()))
    if dtype.kind not in "iuf":
        raise LungdetError(f"{path} holds colours or complex numbers. Give a volume with one value a voxel.")
    if "sform_code" in header:
        affine, events = _nifti_affine(header, shape, has_spacing, path)
    else:
        affine, events = _analyze_affine(header, matrix, has_spacing, path)
    grid = checked_grid(shape, affine, str(path), layers=layers)

    slope, intercept = header.get_slope_inter()
    scaling = (slope or 1.0, intercept or 0.0)  # nibabel gives None for a slope of 0
    offset = max(header.get_data_offset(), 0 if is_pair else header.sizeof_hdr + 4)
    size, voxel_bytes = data_size(path, [data]), math.prod(shape) * dtype.itemsize
    if offset > ALWAYS_UNPACKED_BYTES:
        raise ValueError(f"its header puts the voxels at byte {offset:,}")
    if not _is_gzip(data):
        require_data_size(path, shape, dtype, size - offset)
    elif voxel_bytes > MAX_DEFLATE_RATIO * size:
        raise EOFError("its header promises more voxels than it can hold")

    def read() -> np.ndarray:
        with reading_errors(path), _unpacked(data) as stream:
            stream.seek(offset)
            buffer, filled = np.empty(voxel_bytes, np.uint8), 0
            while count := stream.readinto(buffer[filled : filled + _BLOCK_BYTES].data):
                filled += count
            extra = len(stream.read(MAX_PADDING_BYTES + 1))  # checksums are compared only on reaching the end
            require_data_size(path, shape, dtype, filled + extra, exact=extra <= MAX_PADDING_BYTES)
            values = rescale(buffer.view(dtype).reshape((*grid.shape, -1), order="F"), *scaling)
            return np.moveaxis(values, 3, 0) if layers else values[..., 0]

    def sample() -> np.ndarray:
        with reading_errors(path), _unpacked(data) as stream:
            stream.seek(offset)
            return rescale(np.frombuffer(stream.read(min(SAMPLE_BYTES, voxel_bytes)), dtype), *scaling)

    return Image(grid, read, tuple(events), voxel_bytes=voxel_bytes, sample=sample)


def _is_gzip(path: Path) -> bool:
    """By its content: downloads are often unpacked without being renamed."""
    return read_start(path, 3) == b"\x1f\x8b\x08"


@contextmanager
def _unpacked(path: Path) -> Iterator[Any]:
    with open_file(path) as stream:
        yield igzip.GzipFile(fileobj=stream) if _is_gzip(path) else stream


def _read_header(path: Path) -> Any:
    """The fixed part only: `nibabel.load` would also read extensions, of whatever size they claim."""
    from nibabel import Nifti1Header, Nifti2Header, Spm2AnalyzeHeader

    with _unpacked(path) as stream:
        start = stream.read(Nifti2Header.sizeof_hdr)
    kinds: list[Any] = [Nifti1Header, Nifti2Header]
    if ".hdr" in path.name.lower():
        kinds.append(Spm2AnalyzeHeader)
    for kind in kinds:
        if kind.may_contain_header(start):
            return kind(start[: kind.sizeof_hdr], check=False)
    raise ValueError("it does not start with a NIfTI header" if start else "it is empty")


def _nifti_affine(header: Any, shape: tuple[int, ...], has_spacing: bool, path: Path) -> tuple[np.ndarray, list[Event]]:
    """By the sform, else the qform, else the spacing alone."""
    unit = _UNIT_MM.get(int(header["xyzt_units"]) % 8, 1.0)
    to_lps_mm = RAS_TO_LPS @ np.diag([unit, unit, unit, 1])
    spacing = header["pixdim"][1:4] * unit
    if not header["sform_code"]:
        events = [] if has_spacing else [no_spacing(path)]
        if header["qform_code"]:
            return to_lps_mm @ header.get_qform(), events
        return np.diag([*spacing, 1]), events or [no_orientation(path)]
    sform = to_lps_mm @ header.get_sform()
    qform = None
    if header["qform_code"] and has_spacing:
        with suppress(ValueError):  # not a rotation
            qform = to_lps_mm @ header.get_qform()
    if not is_usable_affine(sform):
        if qform is None:
            return sform, []  # `checked_grid` refuses it
        return qform, [conflicting_geometry(path, "its sform is not invertible", "The qform was used.")]
    if has_spacing and (conflict := _conflict(sform, qform, spacing, shape)):
        return sform, [conflicting_geometry(path, conflict, "The sform was used.")]
    return sform, []


def _conflict(sform: np.ndarray, qform: np.ndarray | None, spacing: np.ndarray, shape: tuple[int, ...]) -> str:
    """How the sform contradicts the pixdim or the qform. Empty if it does not."""
    sizes = voxel_spacing(sform)
    axes = sform[:3, :3] / sizes
    is_sheared = not np.allclose(axes.T @ axes, np.eye(3), atol=1e-3)  # which neither a qform nor pixdim can express
    if not np.allclose(sizes, spacing, rtol=0.2 if is_sheared else 0.01):
        return f"its sform gives voxels of {format_sizes(sizes)} mm and its pixdim {format_sizes(spacing)} mm"
    if qform is None or len(shape) < 3:
        return ""
    if np.linalg.det(sform) * np.linalg.det(qform) < 0:
        return "its sform and its qform are mirror images"
    apart_mm = np.linalg.norm(grid_corners(shape[:3], sform) - grid_corners(shape[:3], qform), axis=1)
    distance = apart_mm[0] if is_sheared else apart_mm.max()
    return f"its sform and its qform are up to {distance:.0f} mm apart" if distance > _SAME_PLACE_MM else ""


def _analyze_affine(header: Any, matrix: list[Path], has_spacing: bool, path: Path) -> tuple[np.ndarray, list[Event]]:
    from nibabel import Spm2AnalyzeImage

    if matrix:
        contents = {"header": header.binaryblock, "image": b"", "mat": read_start(matrix[0], SAMPLE_BYTES)}
        files = Spm2AnalyzeImage.make_file_map({role: io.BytesIO(content) for role, content in contents.items()})
        return RAS_TO_LPS @ Spm2AnalyzeImage.from_file_map(files).affine, []
    event = no_orientation(path, "its axes were taken as LAS, which is usual for Analyze files")
    return RAS_TO_LPS @ header.get_best_affine(), [event if has_spacing else no_spacing(path)]
