"""Opening the small files that users bring: what kind a file is, its text, and the limits on it."""

import io
import json
import re
import stat
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

from charset_normalizer import from_bytes

from lungdet.errors import LungdetError
from lungdet.scans.storage import access_error, archive_of, file_size, open_file

LARGEST_FILE_MB = 500
LARGEST_XML_MB, DEEPEST_XML = 50, 50
LONGEST_LINE = 2**20  # bytes, in a table

TEXT, JSON, XML, DICOM, WORKBOOK, ZIP = "text", "JSON", "XML", "a DICOM file", "an Excel workbook", "a zip archive"
PICTURE, BINARY = "a picture", "a binary file of an unknown kind"
_START_BYTES, _NOT_ASCII = 2**16, bytes(range(128, 256))
# The likeliest first. The library's own ranking takes UTF-8 with a minus sign (U+2212) for cp1252.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "utf_16_le", "utf_16_be"]
_SIGNATURES = {
    rb"(?s).{128}DICM|[\x02\x08]\x00[\x00-\x18]\x00(UL|UI|CS|OB|.\x00\x00\x00)": DICOM,
    rb"PK\x03\x04": ZIP,
    rb"\xd0\xcf\x11\xe0": "an old (.xls) or password-protected Office file",
    rb"\x1f\x8b|\xfd7zXZ|BZh\d1AY|7z\xbc\xaf|Rar!\x1a": "a compressed file",
    rb"\x80[\x02-\x05]|\((dp|lp)\d+\n": "a Python pickle, which is never opened because it can run code",
    rb"\x93NUMPY": "a NumPy array, which has no position in the patient",
    rb"\x89HDF|MATLAB \d": "an HDF5 or MATLAB file",
    rb"%PDF": "a PDF document",
    rb"\x89PNG|\xff\xd8\xff|GIF8|II\*\x00|MM\x00\*": PICTURE,
    rb"NRRD000": "an NRRD volume",
}


@contextmanager
def opening(path: Path) -> Iterator[BinaryIO]:
    """Open a file, which may lie in a zip archive. Errors of the system are named until the block ends."""
    try:
        if archive_of(path) in (None, path) and not stat.S_ISREG(mode := path.stat().st_mode):
            what = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise LungdetError(f"{path} is {what}, not a file. Give an ordinary file.")
        with open_file(path) as stream:
            yield stream
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise access_error(path, error) from error
    except MemoryError as error:
        raise LungdetError(f"{path} does not fit in memory. Check that it is the right file, or split it.") from error


def require_small(path: Path, limit_mb: int = LARGEST_FILE_MB) -> None:
    """Call this before loading a file whole."""
    with opening(path):
        if (size_mb := file_size(path) / 1e6) > limit_mb:
            raise LungdetError(
                f"{path} has {size_mb:,.0f} MB, over the limit of {limit_mb} MB for such a file. "
                "Check that it is the right file, or split it."
            )


def require_short_lines(path: Path) -> None:
    """Call this before loading a table whole."""
    with opening(path) as stream:
        while len(block := stream.read(LONGEST_LINE)) == LONGEST_LINE:
            if b"\n" not in block and b"\r" not in block:
                raise LungdetError(
                    f"{path} has a line of over 1 MB, so it is no table. Check that it is the right file."
                )


def first_bytes(path: Path) -> bytes:
    """The first 64 KiB."""
    with opening(path) as stream:
        return stream.read(_START_BYTES)


def kind_of(path: Path) -> str:
    """What a file is by its content, in words that complete "the file is ..."."""
    start = first_bytes(path)
    kind = next((kind for signature, kind in _SIGNATURES.items() if re.match(signature, start)), None)
    if kind == ZIP:
        return _kind_of_zip(path)
    if kind:
        return kind
    is_cut = len(start) == _START_BYTES  # its last character may then be cut in two
    text = decode(start.rstrip(_NOT_ASCII) if is_cut else start).lstrip()
    if len(re.findall(r"[\0-\x08\x0e-\x19]", text)) > len(text) / 20 or (len(start.strip()) > 4 and not text):
        return BINARY
    if re.match(r"""\{\s*(["'{},/]|$)|\[\s*([\[\]{"]|-?\d+(\.\d+)?\s*,|$)""", text):
        return JSON
    return XML if re.match(r"<[?!]|<[\w:]+(\s[^>]*)?>\s*<", text) else TEXT


def _kind_of_zip(path: Path) -> str:
    try:
        with open_file(path) as stream:
            names = zipfile.ZipFile(stream).namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return "a damaged workbook or zip archive"
    if "xl/workbook.xml" in names:
        return WORKBOOK
    return "an OpenDocument file" if "content.xml" in names else ZIP


def decode(content: bytes) -> str:
    """Text in any encoding that editors and spreadsheets commonly write, with plain line ends. Empty if in none."""
    matches = from_bytes(content, threshold=1, cp_isolation=_ENCODINGS)
    text = str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=""))
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_text(path: Path) -> str:
    """The whole file, through `decode`. Raises if it is too large, damaged or in another encoding."""
    require_small(path)
    with opening(path) as stream:
        content = stream.read()
    if b"\0" * 32 in content:
        raise LungdetError(f"{path} is damaged: a stretch of it holds only zero bytes. Copy it again.")
    if not (text := decode(content)) and len(content) > 4:
        raise LungdetError(f"{path} is in an encoding that is not known. Save it as UTF-8.")
    return text


def read_json(path: Path) -> Any:
    """Unlike `json.load`, it refuses a repeated key, which would lose labels."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise LungdetError(f'{path} has "{key}" twice in one object. Merge the two.')
        return content

    require_small(path)
    if (kind := kind_of(path)) not in (JSON, TEXT):
        raise LungdetError(f"{path} is {kind}. A JSON file is needed here.")
    try:
        with opening(path):
            return json.loads(read_text(path), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise LungdetError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. Correct it there."
        ) from error
    except RecursionError:
        raise LungdetError(f"{path} is JSON that is nested too deeply. Check that it is the right file.") from None
    except ValueError as error:
        raise LungdetError(f"{path} holds a number with too many digits. Check that it is the right file.") from error


def read_xml(path: Path) -> ElementTree.Element:
    """The root element. Entities and deep nesting are refused."""
    require_small(path, LARGEST_XML_MB)
    text = read_text(path).lstrip()
    if "<!ENTITY" in text:
        raise LungdetError(f"{path} defines XML entities, which label files never do. Give the original file.")
    depth = 0
    try:
        for event, element in ElementTree.iterparse(io.StringIO(text), ["start", "end"]):
            depth += 1 if event == "start" else -1
            root = element  # it ends last
            if depth > DEEPEST_XML:
                raise LungdetError(f"{path} is XML that is nested too deeply. Check that it is the right file.")
    except ElementTree.ParseError as error:
        raise LungdetError(f"{path} is damaged XML ({error}). Copy it again.") from error
    return root
