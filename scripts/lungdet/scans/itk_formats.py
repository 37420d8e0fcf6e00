"""MetaImage and NRRD files. ITK reads their header. Their data is checked against that before it is read."""

import bz2
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lungdet.errors import LungdetError
from lungdet.scans.grid import checked_grid, format_sizes
from lungdet.scans.hounsfield import rescale
from lungdet.scans.image import MAX_PADDING_BYTES, SAMPLE_BYTES, Image, data_size, reading_errors, require_data_size
from lungdet.scans.storage import (
    MAX_DEFLATE_RATIO,
    archive_of,
    file_size,
    inflate,
    open_file,
    require_ct_compression,
    stored_size,
)
from lungdet.scans.text_headers import TextHeader, geometry_events, read_text_header

_COMPRESSED = ("gzip", "bzip2", "bz2")


def open_itk(path: Path, *, layers: bool = False) -> Image:
    """Open a MetaImage or NRRD file. With `layers` it is a mask, as in `open_layers`."""
    import SimpleITK

    header = read_text_header(path)
    data_bytes = data_size(path, header.voxel_files)  # refuses a pipe before ITK waits on it
    with _reader(header) as reader:
        shape, axes, channels = reader.GetSize(), reader.GetDimension(), reader.GetNumberOfComponents()
        affine, directions = np.eye(4), np.eye(3)
        if axes >= 3:
            directions = np.reshape(reader.GetDirection(), (axes, axes))[:3, :3]
            affine[:3] = np.c_[directions * reader.GetSpacing()[:3], reader.GetOrigin()[:3]] * header.units_mm[:, None]
        dtype = SimpleITK.GetArrayFromImage(SimpleITK.Image([1, 1], reader.GetPixelID())).dtype
    if channels > 1 and axes >= 3:
        shape = (*shape, channels)
    grid = checked_grid(shape, affine, str(path), layers=layers)
    if dtype.kind not in "iuf":
        raise LungdetError(f"{path} holds complex numbers. Give a volume with one value a voxel.")
    voxel_bytes = math.prod(shape) * dtype.itemsize
    if math.prod(shape) > MAX_DEFLATE_RATIO * data_bytes:
        raise EOFError("its header promises more voxels than it can hold")
    if header.encoding == "raw":
        _check_data(header, shape, dtype)

    def read() -> np.ndarray:
        with reading_errors(path):
            if header.encoding in _COMPRESSED:
                _check_data(header, shape, dtype)
            elif header.encoding != "raw":
                _check_text(header, shape, dtype)
            if header.is_nrrd or not header.data_names:
                with _reader(header, voxel_bytes) as reader:
                    image = reader.Execute()
                stored = SimpleITK.GetArrayViewFromImage(image)
            else:
                stored = _detached_voxels(header, math.prod(shape), dtype)
            # The array is (time, k, j, i, channel), without the axes that the file does not have.
            values = rescale(stored.reshape(-1, *grid.shape[::-1], channels))
            if layers:
                return values.transpose(0, 4, 3, 2, 1).reshape(-1, *grid.shape)
            return values[0, ..., 0].T

    def sample() -> np.ndarray:
        with reading_errors(path), _data_stream(header, header.voxel_files[0]) as stream:
            start = next(filter(None, _blocks(header, stream)), b"")
        stored = dtype.newbyteorder(">" if header.is_big_endian else "<")
        return np.frombuffer(start, stored, min(len(start), voxel_bytes) // dtype.itemsize)

    events = tuple(geometry_events(header, directions))
    return Image(grid, read, events, fields=header.notes, voxel_bytes=voxel_bytes, sample=sample)


@contextmanager
def _reader(header: TextHeader, voxel_bytes: int = 0) -> Iterator[Any]:
    """ITK's reader. Without `voxel_bytes`, only its header may be used."""
    import SimpleITK

    with _on_disk(header, voxel_bytes) as path:
        str(path).encode()  # raises for a name that is not Unicode, on which SimpleITK would abort the process
        reader = SimpleITK.ImageFileReader()
        reader.SetImageIO("NrrdImageIO" if header.is_nrrd else "MetaImageIO")
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        yield reader


@contextmanager
def _on_disk(header: TextHeader, voxel_bytes: int) -> Iterator[Path]:
    """A path that ITK can open. Files in an archive are unpacked to a temporary folder."""
    archive = archive_of(header.path)
    if archive is None:
        yield header.path
        return
    if any(Path(name).is_absolute() for name in header.data_names):
        raise LungdetError(f"{header.path} names a data file outside its archive. Unpack the archive first.")
    files = [header.path, *header.data_files]
    if voxel_bytes and (unpacked := sum(map(file_size, files))) > 2 * voxel_bytes:
        require_ct_compression(unpacked, sum(map(stored_size, files)), header.path)
    with tempfile.TemporaryDirectory() as folder:
        copies = [Path(os.path.normpath(folder / file.relative_to(archive))) for file in files]
        for file, copy in zip(files, copies, strict=True):
            with open_file(file) as stream:
                try:
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    with copy.open("wb") as target:
                        if voxel_bytes:
                            shutil.copyfileobj(stream, target)
                        else:
                            target.write(stream.read(header.length + 1024))
                except OSError as error:
                    raise LungdetError(
                        f"{file} cannot be unpacked to {tempfile.gettempdir()} ({error.strerror or error}). "
                        "Free some space there, or unpack the archive yourself."
                    ) from error
        yield copies[0]


@contextmanager
def _data_stream(header: TextHeader, file: Path) -> Iterator[BinaryIO]:
    """A data file, positioned after the header and the lines that the header says to skip."""
    with open_file(file) as stream:
        stream.seek(0 if header.data_names else header.length)
        for _ in range(min(int(header.get("lineskip") or 0), 10_000)):
            stream.readline(2**16)
        if not header.is_nrrd and header.skipped_bytes > 0:  # MetaImage counts from the file's start
            stream.seek(header.skipped_bytes)
        yield stream


def _blocks(header: TextHeader, stream: BinaryIO) -> Iterator[bytes]:
    if header.encoding == "gzip":
        return inflate(stream)
    unpacked = bz2.BZ2File(stream) if header.encoding in _COMPRESSED else stream
    return iter(lambda: unpacked.read(SAMPLE_BYTES), b"")


def _detached_voxels(header: TextHeader, count: int, dtype: np.dtype) -> np.ndarray:
    """From a MetaImage's data files. ITK leaves some lists of them unread, and others make it kill the process."""
    files = header.voxel_files
    stored = dtype.newbyteorder(">" if header.is_big_endian else "<")
    voxels = np.empty(count, dtype)
    for file, part in zip(files, np.split(voxels, len(files)), strict=True):
        with _data_stream(header, file) as stream:
            if header.skipped_bytes < 0 and header.encoding == "raw":
                stream.seek(-part.nbytes, os.SEEK_END)
            data = b"".join(_blocks(header, stream))
        part[:] = data.split()[: len(part)] if header.encoding == "text" else np.frombuffer(data, stored, len(part))
    return voxels


def _check_text(header: TextHeader, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Count the values that are stored as text. ITK reads as many as the header says, and ignores the rest."""
    value, expected = re.compile(rb"[^\s,]+"), math.prod(shape)
    if header.encoding == "hex":  # its digits are counted
        value, expected = re.compile(rb"[0-9a-fA-F]"), 2 * dtype.itemsize * expected
    found = 0
    for file in header.voxel_files:
        with _data_stream(header, file) as stream:
            stream.seek(header.unpacked_skip, os.SEEK_CUR)
            last = b""
            while found <= expected and (block := stream.read(SAMPLE_BYTES)):
                # A value that spans two blocks is counted once.
                found += len(value.findall(last + block)) - len(value.findall(last))
                last = block[-1:]
    if found != expected:
        raise LungdetError(
            f"{header.path} does not match its data: it holds {'fewer' if found < expected else 'more'} values than "
            f"{format_sizes(shape)} voxels need. It is cut short, or the size in its header is wrong: export it again."
        )


def _check_data(header: TextHeader, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Compare the data's length with the header. This also checks the checksum of compressed data, as ITK does not."""
    expected = math.prod(shape) * dtype.itemsize
    skipped = header.unpacked_skip * len(header.voxel_files)
    require_ct_compression(skipped, 0, header.path)
    # Where the voxels are a file's last bytes, anything as long as half of them is no preamble but a wrong type.
    slack = max(expected // 2 - 1, 0) if header.skipped_bytes < 0 else 0
    found, limit = -skipped, expected + slack + MAX_PADDING_BYTES
    for file in header.voxel_files:
        with _data_stream(header, file) as stream:
            if header.encoding == "raw":
                found += file_size(file) - stream.tell()
                continue
            for block in _blocks(header, stream):
                found += len(block)
                if found > limit:
                    require_data_size(header.path, shape, dtype, found, exact=False)
    if not expected <= found <= expected + slack:
        require_data_size(header.path, shape, dtype, found)
