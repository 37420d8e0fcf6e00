"""Volumes that lie in one file, or in a header and its data: NIfTI, Analyze, MetaImage and NRRD."""

import math
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.scans.image import Image, reading_errors
from lungdet.scans.itk_formats import open_itk
from lungdet.scans.nifti import open_nifti, pair_files
from lungdet.scans.storage import require_ct_compression, stored_size
from lungdet.scans.text_headers import read_text_header

READERS = {
    **dict.fromkeys((".nii.gz", ".nii", ".hdr", ".hdr.gz"), open_nifti),
    **dict.fromkeys((".mhd", ".mha", ".nrrd", ".nhdr"), open_itk),
}
# Masks compress a thousand times, so up to this size (512 x 512 x 2048) their compression is not questioned.
MAX_SPARSE_VOXELS = 2**29
MASK_WORD = re.compile(r"(?<![a-z])(mask|seg|segmentation|label|labelmap|outline|annotation|gt|roi)s?(tr|ts)?(?![a-z])")


def format_suffix(name: str) -> str | None:
    """The lower-case suffix of a volume file's name. None for any other file, DICOM included."""
    return next((suffix for suffix in READERS if name.lower().endswith(suffix)), None)


def stem(name: str) -> str:
    """A file's name without the suffix of its format, or of a zip archive."""
    if suffix := format_suffix(name):
        return name[: -len(suffix)]
    return re.sub(r"\.zip\Z", "", name, flags=re.IGNORECASE)


def data_files(path: Path) -> list[Path]:
    """The other files that belong to a header. Empty if the header cannot be read: opening it will say why."""
    suffix = format_suffix(path.name)
    with suppress(LungdetError), reading_errors(path):
        if suffix in (".hdr", ".hdr.gz"):
            return pair_files(path)
        if suffix and READERS[suffix] is open_itk:
            return read_text_header(path).data_files
    return []


def open_layers(path: Path) -> Image:
    """Open a mask, which may have a fourth axis or be one voxel thick. Its `read` gives (layers, i, j, k)."""
    return _open(path, layers=True)


def open_volume(path: Path) -> Image:
    """Open a file that should be CT."""
    image = _open(path, layers=False)
    require_ct_compression(image.voxel_bytes, _stored_bytes(path), path)
    return image


def is_mask_file(path: Path) -> bool:
    """Whether a volume is clearly a mask: its name or its folder's says so, and its values are not CT."""
    if path.name.lower().endswith((".seg.nrrd", ".seg.nhdr")):
        return True
    folders = (path.parent.name, path.parent.parent.name)
    if not MASK_WORD.search(path.name.lower()) and not any(MASK_WORD.fullmatch(name.lower()) for name in folders):
        return False
    try:
        image = open_layers(path)
        values = image.sample() if image.sample else np.zeros(0)
        if not values.size or values.min() < 0 or len(np.unique(values)) > 64:
            return False
        # CT that was cut out with a mask starts with zeros too, but needs more than one byte a voxel.
        could_be_ct = math.prod(image.grid.shape) < image.voxel_bytes <= 2 * MAX_SPARSE_VOXELS
        return not could_be_ct or bool(image.read().min() >= 0)
    except LungdetError:
        return False


def _open(path: Path, *, layers: bool) -> Image:
    suffix = format_suffix(path.name)
    if suffix is None:
        raise LungdetError(f"{path} is not NIfTI, MetaImage or NRRD. Its name must end in the format's suffix.")
    with reading_errors(path):
        image = READERS[suffix](path, layers=layers)
    if math.prod(image.grid.shape) > MAX_SPARSE_VOXELS or image.voxel_bytes > 4 * MAX_SPARSE_VOXELS:
        require_ct_compression(image.voxel_bytes, _stored_bytes(path), path)
    return image


def _stored_bytes(path: Path) -> int:
    return sum(map(stored_size, [path, *data_files(path)]))
