"""Opening the files of a scan, on disk or inside a zip archive.

An archive is treated as a folder: a file in it has a path such as `cohort/p2.zip/series/IM1.dcm`.
"""

import errno
import io
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

from lungdet.errors import LungdetError

MAX_DEFLATE_RATIO = 1032  # the format cannot compress better
MAX_CT_RATIO = 100  # lossless compression shrinks CT 2 to 10 times
ALWAYS_UNPACKED_BYTES = 2**28  # up to this size the ratio does not matter
_BLOCK_BYTES = 2**20
_UTF8_FLAG = 0x800

# Unlike the methods of Path, these do not raise without permission.
is_folder, is_file = os.path.isdir, os.path.isfile


def archive_of(path: Path) -> Path | None:
    """The zip archive that `path` is, or lies in."""
    if ".zip" not in str(path).lower():
        return None
    return next((part for part in (path, *path.parents) if part.suffix.lower() == ".zip" and is_file(part)), None)


def members(archive: Path) -> list[Path]:
    """The paths of the files in an archive, sorted."""
    return [archive / name for name in sorted(_index(archive)[1])]


def folders_in(archive: Path) -> list[Path]:
    """The folders that an archive lists by themselves. Only these can be empty."""
    names = map(_stored_name, _index(archive)[0].infolist())
    return [archive / _inner_name(name) for name in names if name.endswith("/")]


def exists(path: Path) -> bool:
    """Whether there is a file, folder or link at `path`. What may not be looked at is taken to exist."""
    archive = archive_of(path)
    if archive is not None and archive != path:
        name, names = _member_name(path, archive), _index(archive)[1]
        return name in names or any(other.startswith(f"{name}/") for other in names)
    try:
        path.lstat()
    except (OSError, ValueError) as error:
        return isinstance(error, PermissionError)
    return True


def open_file(path: Path) -> BinaryIO:
    """Open a regular file or an archive's member. Anything else is refused, as reading a pipe would never end."""
    if found := _member(path):
        return _open_member(path, *found)
    file_size(path)
    try:
        return path.open("rb")
    except OSError as error:
        raise access_error(path, error) from error


def read_start(path: Path, count: int) -> bytes:
    """The first `count` bytes, or all of a shorter file."""
    with open_file(path) as stream:
        try:
            return stream.read(count)
        except Exception as error:  # each of zipfile's decompressors has its own type
            raise access_error(path, error) from error


def file_size(path: Path) -> int:
    """The number of bytes that `open_file` gives."""
    if found := _member(path):
        return found[1].file_size
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise access_error(path, error) from error
    if not stat.S_ISREG(status.st_mode):
        what = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket"}
        raise LungdetError(
            f"{path} is {what.get(stat.S_IFMT(status.st_mode), 'a device')}, not a regular file. "
            "Save the scan to a file, and give that."
        )
    return status.st_size


def stored_size(path: Path) -> int:
    """The number of bytes that a file takes on disk."""
    found = _member(path)
    return found[1].compress_size if found else file_size(path)


def checksum(path: Path) -> int:
    """The CRC-32 of a file's content."""
    if found := _member(path):
        return found[1].CRC
    value = 0
    with open_file(path) as stream:
        while block := stream.read(_BLOCK_BYTES):
            value = zlib.crc32(block, value)
    return value


def access_error(path: Path, error: Exception) -> LungdetError:
    """Why a file or folder cannot be opened, in the user's terms."""
    code = getattr(error, "errno", None)
    if isinstance(error, PermissionError):
        return LungdetError(f"{path} cannot be opened: Permission denied. Give your user permission to read it.")
    if code == errno.ELOOP:
        return LungdetError(f"{path} is a symbolic link that loops. Point it at the scan, or remove it.")
    if code in (errno.ENOENT, errno.ENOTDIR):
        if os.path.islink(path):  # noqa: PTH114
            return LungdetError(f"{path} is a symbolic link whose target does not exist. Restore it, or remove it.")
        return LungdetError(f"{path} does not exist. Restore the missing file, or correct the path.")
    if isinstance(error, zipfile.BadZipFile | zlib.error | EOFError):
        return LungdetError(f"{path} is damaged inside its archive. Copy the archive again.")
    cause = getattr(error, "strerror", None) or error
    return LungdetError(f"{path} cannot be read ({cause}). Copy it again.")


def require_ct_compression(unpacked_bytes: int, stored_bytes: int, name: object) -> None:
    """Call this before unpacking: it refuses a small file that would fill the memory."""
    if unpacked_bytes > max(ALWAYS_UNPACKED_BYTES, MAX_CT_RATIO * stored_bytes):
        raise LungdetError(
            f"{name} would expand from {stored_bytes / 1e6:,.1f} MB to {unpacked_bytes / 1e6:,.0f} MB or more. No CT "
            "compresses that well, so it is blank or its header is wrong. Export the scan again."
        )


def inflate(stream: BinaryIO, wbits: int = zlib.MAX_WBITS | 32) -> Iterator[bytes]:
    """Decompress in blocks of bounded size. The default `wbits` takes zlib and gzip data, and checks their checksum."""
    inflater, pending = zlib.decompressobj(wbits), b""
    while True:
        pending = pending or stream.read(2**16)
        block = inflater.decompress(pending, _BLOCK_BYTES)
        if not (block or pending or inflater.eof):
            raise EOFError("the compressed data ends early")
        yield block
        pending = inflater.unconsumed_tail
        if inflater.eof:
            pending = inflater.unused_data + stream.read(2)
            if not pending.startswith(b"\x1f\x8b"):  # gzip data may have several parts
                return
            inflater = zlib.decompressobj(wbits)


def as_utf8(text: str, assumed: str) -> str:
    """Zip and DICOM have an `assumed` encoding for text that states none, but many programs write UTF-8 there."""
    try:
        return text.encode(assumed).decode()
    except UnicodeError:
        return text


def _stored_name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename if entry.flag_bits & _UTF8_FLAG else as_utf8(entry.filename, "cp437")
    return name.replace("\\", "/")


def _inner_name(stored_name: str) -> str:
    return "/".join(part for part in PurePosixPath(stored_name).parts if part.strip("/") not in ("", ".."))


def _member_name(path: Path, archive: Path) -> str:
    return Path(os.path.normpath(path.relative_to(archive))).as_posix()


def _member(path: Path) -> tuple[zipfile.ZipFile, zipfile.ZipInfo] | None:
    archive = archive_of(path)
    if archive is None or archive == path:
        return None
    opened, entries = _index(archive)
    if (entry := entries.get(_member_name(path, archive))) is None:
        raise LungdetError(f"{path} does not exist in the archive. Check the name; a header needs its data file.")
    return opened, entry


def _open_member(path: Path, opened: zipfile.ZipFile, entry: zipfile.ZipInfo) -> BinaryIO:
    if entry.flag_bits & 1:
        raise LungdetError(f"{path} is protected by a password. Unpack the archive first.")
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile does not bound their blocks
        require_ct_compression(entry.file_size, entry.compress_size, path)
    try:
        return io.BufferedReader(cast(io.RawIOBase, opened.open(entry)), 2**14)
    except NotImplementedError as error:
        raise LungdetError(f"{path} is compressed by an unsupported method. Unpack the archive first.") from error
    except (OSError, zipfile.BadZipFile, ValueError) as error:
        raise LungdetError(f"{path} is damaged inside its archive. Copy the archive again.") from error


def _index(archive: Path) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    try:
        status = archive.stat()
        # The process id is in the key because forked loader workers would share one file position.
        return _open_archive(archive.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns, os.getpid())
    except PermissionError as error:
        raise access_error(archive, error) from error
    except (OSError, zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise LungdetError(
            f"{archive} cannot be opened as a zip archive. It may be damaged or cut short: copy it again."
        ) from error


@lru_cache(maxsize=4)
def _open_archive(archive: Path, *_version: int) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    opened = zipfile.ZipFile(archive)
    entries: dict[str, zipfile.ZipInfo] = {}
    for number, entry in enumerate(opened.infolist()):
        stored_name = _stored_name(entry)
        name = _inner_name(stored_name)
        if name and not stored_name.endswith("/"):
            if name in entries:  # an archive may repeat a name
                name = f"{number}/{name}"
            entries[name] = entry
    return opened, entries
