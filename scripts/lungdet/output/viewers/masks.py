"""The findings' outlines as one label map on the scan's own grid, and as a NIfTI file."""

import logging
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.files import atomic
from lungdet.geometry import RAS_TO_LPS
from lungdet.labels.common import INCOMPLETE
from lungdet.labels.formats.masks import EXPORT_DESCRIPTION
from lungdet.measurement.outlines import outline_on_grid
from lungdet.records import Result
from lungdet.scans.grid import Grid
from lungdet.scans.reading import open_scan

log = logging.getLogger(__name__)

# A gzip header with a comment. A program that saves the mask again drops it, which tells ours from a corrected one.
_GZIP_HEADER = b"\x1f\x8b\x08\x10\0\0\0\0\0\xfflungdet\0"

Patch = tuple[tuple[slice, ...], np.ndarray]  # a region of a grid, and which of its voxels are inside


@dataclass(frozen=True, eq=False)
class LabelMap:
    """All outlines of a scan in one array."""

    voxels: np.ndarray  # (i, j, k): the number of a finding, or 0
    absent: dict[int, str]  # why each finding that has no voxel has none


def scan_grid(result: Result) -> Grid:
    """Read from the scan's header. Raises if the result is not usable."""
    if not result.usable:
        raise LungdetError(f"the scan is {result.status}, and an empty outline would look healthy. See scans.csv.")
    try:
        return open_scan(result.source).grid
    except (LungdetError, OSError):
        raise LungdetError("the scan's header can no longer be read. Restore it, then use --resume True.") from None


def place_outlines(result: Result, grid: Grid) -> dict[int, Patch]:
    """By the finding's number."""
    outlines = {number: one.outline for number, one in zip(result.numbers, result.measurements, strict=False)}
    return {number: outline_on_grid(one, grid.shape, grid.affine) for number, one in outlines.items() if one}


def label_map(result: Result, patches: dict[int, Patch], shape: Sequence[int]) -> LabelMap:
    """Where outlines overlap, the smaller finding gets the voxel, so that one inside another is not lost."""
    voxels = np.zeros(shape, np.min_scalar_type(max(result.numbers, default=0)), order="F")
    absent = dict.fromkeys(result.numbers, "it has no outline")
    for number, (region, inside) in sorted(patches.items(), key=lambda item: (item[1][1].sum(), item[0])):
        free = inside & (voxels[region] == 0)
        voxels[region][free] = number
        if free.any():
            del absent[number]
        elif inside.any():
            absent[number] = "other findings cover it"
        else:
            absent[number] = "it is outside the scan"
    if absent and len(absent) == len(result.findings):
        raise LungdetError("none of its findings has an outline in the scan. findings.csv and the report list them.")
    return LabelMap(voxels, absent)


def caveat(result: Result, labels: LabelMap, path: Path) -> str:
    """What a reader of the file must know, in a few words for its header. Absent findings are also logged."""
    if labels.absent:
        reasons = "; ".join(f"{number}, as {reason}" for number, reason in labels.absent.items())
        log.warning("%s lacks these findings: %s.", path, reasons)
        return f"{INCOMPLETE} ({len(labels.absent)} of {len(result.findings)} absent) "
    return "WARNING (see scans.csv) " if result.warnings else ""


def write_mask(path: Path, result: Result, classes: Sequence[str], annotated: bool = False) -> None:
    """Takes the arguments of every export, although a mask holds only numbers."""
    grid = scan_grid(result)
    labels = label_map(result, place_outlines(result, grid), grid.shape)
    header = _header(grid, labels.voxels.dtype, is_dicom=bool(result.source.real.files))
    header["descrip"] = f"{caveat(result, labels, path)}{EXPORT_DESCRIPTION}"
    if not np.allclose(header.get_qform(), header.get_sform(), atol=1e-3):
        log.warning(
            "%s is on a sheared grid, as from a tilted gantry. It fits its scan voxel for voxel, but programs that "
            "ignore shear, such as ITK, give both wrong positions.",
            path,
        )
    slices = (plane.tobytes() for plane in labels.voxels.T)
    with atomic(path) as stream:
        stream.writelines(_gzip(chain([header.binaryblock + bytes(4)], slices)))


def _header(grid: Grid, dtype: np.dtype, *, is_dicom: bool) -> Any:
    from nibabel import Nifti1Header

    header = Nifti1Header()
    header.set_data_shape(grid.shape)
    header.set_data_dtype(dtype)
    header.set_data_offset(header.single_vox_offset)
    header.set_xyzt_units("mm")
    header.set_intent("label")
    affine = RAS_TO_LPS @ grid.affine
    header.set_sform(affine, "scanner")
    if is_dicom:  # a qform has no shear: stack the slices along their normal, as ITK does with the series itself
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / np.linalg.norm(normal) * grid.spacing[2]
    header.set_qform(affine, "scanner")
    return header


def _gzip(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The gzip module cannot write the header's comment."""
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    checksum = size = 0
    yield _GZIP_HEADER
    for block in blocks:
        checksum = zlib.crc32(block, checksum)
        size += len(block)
        yield compressor.compress(block)
    yield compressor.flush() + struct.pack("<II", checksum, size % 2**32)
