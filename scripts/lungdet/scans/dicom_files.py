"""Opening one DICOM file with pydicom, within bounds on time and memory."""

import re
import struct
import zlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from lungdet.scans.storage import as_utf8, inflate, open_file, require_ct_compression, stored_size

if TYPE_CHECKING:
    from pydicom import Dataset

START_BYTES = 2048  # enough for the file meta information
GE_PRIVATE_SYNTAX = "1.2.840.113619.5.2"  # implicit little endian, with big-endian pixels
DEFLATED_SYNTAX = "1.2.840.10008.1.2.1.99"
STORAGE_CLASS, TRANSFER_SYNTAX = 0x02, 0x10  # elements of the file meta group
_PIXEL_TAGS = (0x7FE00008, 0x7FE00009, 0x7FE00010)


def is_dicom(start: bytes) -> bool:
    """Judge by a file's first bytes. Some old files have no preamble."""
    is_little_endian = start[:2] in (b"\x02\0", b"\x08\0") and start[3:4] == b"\0"
    return start[128:132] == b"DICM" or is_little_endian or start.startswith(b"\0\x08\0")


def meta_uid(start: bytes, element: int) -> str:
    """A UID from the file meta information, which can be found even if the rest cannot be parsed."""
    found = re.search(re.escape(struct.pack("<HH", 2, element)) + rb"UI(.)\0([0-9.]+)", start, re.DOTALL)
    if not found:
        return ""
    length, uid = found[1][0], found[2]
    return uid[:length].decode() if len(uid) >= length - 1 else ""


def read_dataset(path: Path, *, pixels: bool = False) -> "Dataset":
    """Parse a file up to its pixel data, or with it. Raises whatever pydicom raises."""
    with open_file(path) as stream:
        return parse(path, stream, stream.read(START_BYTES), pixels=pixels)


def parse(path: Path, stream: BinaryIO, start: bytes, *, pixels: bool = False) -> "Dataset":
    """Parse an open file, of which `start` is the first `START_BYTES`."""
    from pydicom.filereader import read_partial

    _register_private_syntax()
    if start[128:132] == b"DICM":
        body = 132
        if start[132:140] == b"\x02\0\0\0UL\x04\0":  # the meta information states its length
            body = 144 + int.from_bytes(start[140:144], "little")
        if start[body : body + 16] == bytes(16):  # pydicom would parse the zeros eight bytes at a time
            raise ValueError("the file is zeroed after its meta information")
        if meta_uid(start, TRANSFER_SYNTAX) == DEFLATED_SYNTAX:  # which pydicom unpacks without a limit
            stream.seek(body)
            unpacked, stored = 0, stored_size(path)
            for block in inflate(stream, -zlib.MAX_WBITS):
                unpacked += len(block)
                require_ct_compression(unpacked, stored, path)
    stream.seek(0)
    stop_tags = {0} if pixels else {0, *_PIXEL_TAGS}  # 0 is where a zeroed part begins
    return read_partial(stream, lambda tag, _vr, _length: int(tag) in stop_tags, force=True)


def text(dataset: "Dataset", keyword: str) -> str:
    """A tag's text from its bytes: pydicom's own conversion is slow, and logs any value that breaks the standard."""
    element = dataset.get_item(_tag(keyword))
    value: Any = getattr(element, "value", None)
    if not isinstance(value, bytes):
        if isinstance(value, str) or not hasattr(value, "__iter__"):
            value = [value]
        return "\\".join(str(one) for one in value if one is not None).strip("\0 ")
    if value.isascii() and b"\x1b" not in value:  # an escape changes the character set
        return value.decode().strip("\0 ")
    return decoded(value, dataset).strip("\0 ")


def decoded(value: bytes, dataset: "Dataset") -> str:
    """By the dataset's SpecificCharacterSet. Files that state none, Latin-1 or UTF-8 hold either of those two."""
    from pydicom.charset import convert_encodings, decode_bytes

    stated = dataset.get("SpecificCharacterSet")
    if stated in (None, "", "ISO_IR 6", "ISO_IR 100", "ISO_IR 192"):
        return as_utf8(value.decode("latin-1"), "latin-1")
    return decode_bytes(value, convert_encodings(stated), set(b"\\^="))


@cache
def _tag(keyword: str) -> int:
    from pydicom.tag import Tag

    return Tag(keyword)


@cache
def _register_private_syntax() -> None:
    from pydicom.uid import register_transfer_syntax

    register_transfer_syntax(GE_PRIVATE_SYNTAX, implicit_vr=True, little_endian=True)
